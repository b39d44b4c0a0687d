"""What the gate adds to a push of the typical pair."""

import os
from functools import partial
from unittest import mock

import pulse_cli
from benchmarks import report
from benchmarks.timing import THREADS, race, remove, scratch
from benchmarks.workloads import pair
from pulse_cli.checkpoints.gate import Gate

_ROUNDS = 15


def _pass(*_: object, **__: object) -> None:
    pass


def measure() -> str:
    base, target = pair("typical")
    checks = {name: _pass for name in vars(Gate) if name.startswith("check_")}
    assert checks, "the gate has no checks to patch out"
    with scratch() as folder:
        push = partial(pulse_cli.push, url=str(folder / "stream"), threads=THREADS)

        def start_a_stream() -> None:
            remove(folder / "stream", folder / "cache")
            push(base)
            os.sync()

        def push_unchecked() -> None:
            with mock.patch.multiple(Gate, **checks):
                push(target)

        seconds = race({"with": partial(push, target), "without": push_unchecked}, _ROUNDS, start_a_stream)
    times = [f"{1000 * taken:.0f} ms" for taken in seconds.values()]
    ratio = f"**{seconds['with'] / seconds['without']:.2f}x**"
    return report.table(["`push` with the gate", "without its checks", "ratio"], [(*times, ratio)])
