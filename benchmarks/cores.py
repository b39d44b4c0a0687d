"""What lies around the kernels: against a bare loop, on two threads, and under the GIL."""

import contextlib
import gc
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np

import pulse_cli
from benchmarks import report
from benchmarks.timing import race, scratch
from benchmarks.workloads import enlarged
from pulse_cli.formats.digests import block_digest
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels import _native
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.words import BF16
from pulse_cli.pools import all_of

_ROUNDS = 3
_BATCH_CALLS = ["encode_batch", "scan_batch"]
_WITHOUT_GIL = {
    _native: [*_BATCH_CALLS, "edit_file", "scatter"],
    os: ["pread", "preadv", "pwrite", "posix_fadvise", "fsync", "unlink"],
}
_COMMANDS_GC_THRESHOLD = 10_000_000


def _bare_loop(base: Path, target: Path, share: slice = slice(None)) -> None:
    """Read, encode and both hashes, with no regard for tensors."""
    old, new, encode = np.empty(BLOCK, np.uint8), np.empty(BLOCK, np.uint8), kernel().encode
    for file in sorted(base.iterdir())[share]:
        with file.open("rb", buffering=0) as before, (target / file.name).open("rb", buffering=0) as after:
            while size := min(before.readinto(old.data), after.readinto(new.data)):
                encode(old[:size], new[:size], BF16)
                block_digest(old[:size])
                block_digest(new[:size])


def _two_bare_loops(base: Path, target: Path) -> None:
    """Each takes half of the files. They share nothing, so their gain is what the machine allows."""
    all_of(partial(_bare_loop, base, target), [slice(0, None, 2), slice(1, None, 2)], 2)


def _share_under_gil(work: Callable[[], object]) -> float:
    """An upper bound: all CPU time but that of the calls which are known to release the GIL."""
    free: list[float] = []
    probes: list[float] = []

    def timed(function: Callable[..., object], *arguments: object, **options: object) -> object:
        start = time.thread_time()
        result = function(*arguments, **options)
        free.append(time.thread_time() - start)
        if function.__name__ in _BATCH_CALLS:  # it reads its recipes under the GIL, and then refuses this kernel
            start = time.thread_time()
            with contextlib.suppress(ValueError):
                function(-1, *arguments[1:])
            probes.append(time.thread_time() - start)
        return result

    with contextlib.ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_COMMANDS_GC_THRESHOLD)
        for module, names in _WITHOUT_GIL.items():
            for name in names:
                stack.enter_context(mock.patch.object(module, name, partial(timed, getattr(module, name))))
        start = time.process_time()
        work()
        total = time.process_time() - start - sum(probes)
    return 1 - (sum(free) - sum(probes)) / total


def _under_gil(base: Path, target: Path, folder: Path) -> list[list[str]]:
    back, stream, out, pulled = folder / "back", str(folder / "stream"), folder / "out", folder / "pulled"
    pulse_cli.diff(target, base, back)
    shares = defaultdict(list)
    for number in range(_ROUNDS):
        patch = folder / f"patch-{number}"
        calls: dict[str, Callable[[], object]] = {
            "diff": partial(pulse_cli.diff, base, target, patch, threads=1),
            "apply": partial(pulse_cli.apply, base, patch, out, threads=1),
            "apply --in-place": partial(pulse_cli.apply, out, back, in_place=True, threads=1),
        }
        for verb, call in calls.items():
            shares[verb].append(_share_under_gil(call))
        shutil.rmtree(out)
    pulse_cli.push(base, stream)
    pulse_cli.pull(stream, pulled)
    pulse_cli.push(target, stream)
    shares["pull"].append(_share_under_gil(partial(pulse_cli.pull, stream, pulled, threads=1)))
    return [[f"CPU time under the GIL, `{verb}`", f"at most {median(found):.1%}"] for verb, found in shares.items()]


def _row(what: str, seconds: float, other: float) -> list[str]:
    return [what, f"**{seconds / other:.2f}x** ({seconds:.2f} s and {other:.2f} s)"]


def measure(times: int = 10) -> str:
    base, target = (side.resolve() for side in enlarged(times))
    with scratch() as folder:
        diff = partial(pulse_cli.diff, base, target, folder / "patch")
        diff()  # which warms the page cache
        rivals = {"bare": partial(_bare_loop, base, target), "one": partial(diff, threads=1)}
        rivals |= {"two bare": partial(_two_bare_loops, base, target), "two": partial(diff, threads=2)}
        inside = race(rivals, _ROUNDS)
        rows = [
            _row("`pulse_cli.diff` on one thread, against the bare loop", inside["one"], inside["bare"]),
            _row("The gain of two threads", inside["one"], inside["two"]),
            _row("The gain of two threads, for the bare loop", inside["bare"], inside["two bare"]),
            *_under_gil(base, target, folder),
        ]
    return report.table(["what", "result"], rows)
