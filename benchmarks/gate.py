"""What the gate adds to a push of the typical pair."""

import time
from collections.abc import Callable
from statistics import median
from unittest import mock

import pulse_cli
from benchmarks import report
from benchmarks.timing import THREADS, scratch
from benchmarks.workloads import pair
from pulse_cli.saves.gate import Gate

_ROUNDS = 15


def measure() -> str:
    """The checks are timed inside each push, since the disk makes two pushes differ by far more than they take."""
    sides, spent = pair("typical"), list[float]()

    def timed(check: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object, **options: object) -> None:
            start = time.perf_counter()
            check(*arguments, **options)
            spent.append(time.perf_counter() - start)

        return call

    checks = {name: timed(check) for name, check in vars(Gate).items() if name.startswith("check_")}
    pushes, gates = [], []
    with scratch() as folder, mock.patch.multiple(Gate, **checks):
        pulse_cli.push(sides[0], folder / "stream")
        for number in range(1, _ROUNDS + 1):
            spent.clear()
            start = time.perf_counter()
            pulse_cli.push(sides[number % 2], folder / "stream", threads=THREADS)
            pushes.append(time.perf_counter() - start)
            gates.append(sum(spent))
    push, gate = min(pushes), median(gates)
    row = f"{1000 * push:.0f} ms", f"{1000 * gate:.1f} ms", f"**{gate / (push - gate):.1%}**"
    return report.table([f"the fastest of {_ROUNDS} pushes", "the gate's checks, median", "added"], [row])
