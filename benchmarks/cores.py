"""What lies around the kernels: against a bare loop, on two threads, under the GIL, and against the first release.

PULSE_RELEASED names a built tree of that release. Without it, one is made from git.
The share under the GIL needs py-spy on the PATH, and a quiet machine.
"""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import pulse_cli
from benchmarks import report
from benchmarks.timing import THREADS, assert_same, race, run, scratch
from benchmarks.workloads import enlarged
from pulse_cli.formats.digests import block_digest
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.words import BF16

_RELEASE = "b25bf0d"
_TREE = Path(__file__).parents[1]
_ROUNDS = 3
_SAMPLES_A_SECOND = 500
_SPIED = """import pathlib, time
from pulse_cli import {verb}
def timed():
    start = time.process_time()
    {call}
    return time.process_time() - start
pathlib.Path({seconds!r}).write_text(str(timed()))"""


def _released(folder: Path) -> Path:
    if given := os.environ.get("PULSE_RELEASED"):
        return Path(given)
    run("git", "-C", _TREE, "archive", "--prefix=released/", "-o", folder / "released.tar", _RELEASE)
    run("tar", "-xf", folder / "released.tar", "-C", folder)
    run("env", "-C", folder / "released", sys.executable, "setup.py", "-q", "build_ext", "--inplace")
    return folder / "released"


def _pulse(tree: Path, *arguments: object) -> None:
    run("env", "-C", tree, f"PYTHONPATH={tree}", sys.executable, "-m", "pulse_cli", *arguments, "--threads", THREADS)


def _bare_loop(base: Path, target: Path) -> None:
    """Read, encode and both hashes, with no regard for tensors."""
    old, new, encode = np.empty(BLOCK, np.uint8), np.empty(BLOCK, np.uint8), kernel().encode
    for file in sorted(base.iterdir()):
        with file.open("rb", buffering=0) as before, (target / file.name).open("rb", buffering=0) as after:
            while size := min(before.readinto(old.data), after.readinto(new.data)):
                encode(old[:size], new[:size], BF16)
                block_digest(old[:size])
                block_digest(new[:size])


def _share_under_gil(spy: str, folder: Path, call: str) -> str:
    """The samples that hold the GIL, over those that the CPU time would give. Imports are left out of both."""
    seconds, samples = folder / "seconds", folder / "samples"
    script = _SPIED.format(call=call, verb=call.partition("(")[0], seconds=str(seconds))
    options = ["--gil", "--nonblocking", "--rate", _SAMPLES_A_SECOND, "--format", "raw", "--output", samples]
    command = [spy, "record", *options, "--", sys.executable, "-c", script]
    subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=False)  # it may miss its child's exit
    stacks = [line.rpartition(" ") for line in samples.read_text().splitlines()]
    held = sum(int(count) for stack, _, count in stacks if "timed (" in stack or "_bootstrap (threading" in stack)
    spent = float(seconds.read_text())
    seconds.unlink()
    return f"{held / _SAMPLES_A_SECOND / spent:.1%}"


def _under_gil(base: Path, target: Path, folder: Path) -> list[list[str]]:
    if not (spy := shutil.which("py-spy")):
        return [["CPU time under the GIL", "not measured: it needs py-spy"]]
    patch, out, stream, pulled = (str(folder / name) for name in ("patch", "out", "stream", "pulled"))
    pulse_cli.push(base, stream)
    pulse_cli.pull(stream, pulled)
    pulse_cli.push(target, stream)
    calls = {
        "diff": f"diff({str(base)!r}, {str(target)!r}, {patch!r}, threads=1)",
        "apply": f"apply({str(base)!r}, {patch!r}, {out!r}, threads=1)",
        "pull": f"pull({stream!r}, {pulled!r}, threads=1)",
    }
    return [[f"CPU time under the GIL, `{verb}`", _share_under_gil(spy, folder, call)] for verb, call in calls.items()]


def _in_place(base: Path, target: Path, trees: dict[str, Path]) -> dict[str, float]:
    with scratch(Path("/dev/shm")) as folder:
        model, patches = shutil.copytree(base, folder / "model"), [folder / "back", folder / "forth"]
        pulse_cli.diff(target, base, patches[0])
        pulse_cli.diff(base, target, patches[1])

        def update(tree: Path) -> None:
            patches.reverse()
            _pulse(tree, "apply", model, patches[0], "--in-place")

        seconds = race({name: partial(update, tree) for name, tree in trees.items()}, _ROUNDS)
        assert_same(base, model)
    return seconds


def _row(what: str, seconds: float, other: float) -> list[str]:
    return [what, f"**{seconds / other:.2f}x** ({seconds:.2f} s and {other:.2f} s)"]


def measure(times: int = 10) -> str:
    base, target = (side.resolve() for side in enlarged(times))
    with scratch() as folder:
        trees = {"now": _TREE, "released": _released(folder)}
        diff = partial(pulse_cli.diff, base, target, folder / "patch")
        diff()  # which warms the page cache
        rivals = {"bare": partial(_bare_loop, base, target), "one": partial(diff, threads=1)}
        inside = race(rivals | {"two": partial(diff, threads=2)}, _ROUNDS)
        commands = {n: partial(_pulse, tree, "diff", base, target, "-o", folder / n) for n, tree in trees.items()}
        whole = race(commands, _ROUNDS)
        assert_same(folder / "now", folder / "released")
        in_place = _in_place(base, target, trees)
        rows = [
            _row("`pulse_cli.diff` on one thread, against the bare loop", inside["one"], inside["bare"]),
            _row("The gain of two threads", inside["one"], inside["two"]),
            _row("`pulse diff`, against the first release", whole["now"], whole["released"]),
            _row("`apply --in-place` in a RAM disk, against the first release", in_place["now"], in_place["released"]),
            *_under_gil(base, target, folder),
        ]
    return report.table(["what", "result"], rows)
