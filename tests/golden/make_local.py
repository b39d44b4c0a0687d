"""python tests/golden/make_local.py FOLDER writes what the importable pulse keeps on a worker's own disk.

Run it for a new release, into a new folder under `local/`. The files of a released version never change.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import disk

HOOK = "echo $PULSE_VERSION >> hook-runs"


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_between_edits():
    """One block is edited, and then nothing more reaches the disk."""
    edits = 0

    def perform(operation, *arguments):
        nonlocal edits
        edits += operation is disk._edit_at
        if edits > 1:
            raise Killed
        operation(*arguments)

    with mock.patch.object(disk, "perform", perform), contextlib.suppress(Killed):
        yield
    assert edits > 1


def make():
    simulation = Simulation(layers=4, width=24, lr=1e-4)
    for step in (1, 2):
        folder = simulation.step().save(Path(f"step-{step}"), shards=2)
        (folder / "config.json").write_text(f'{{"step": {step}}}')
        (folder / f"only-in-{step}.txt").write_text("comes and goes")
        pulse_cli.push(folder, "stream", step=step)
    pulse_cli.diff("step-1", "step-2", "2.pulse")

    pulse_cli.pull("stream", "pulled", version=1, on_update=HOOK)
    pulse_cli.pull("stream", "half-pulled", version=1)
    with killed_between_edits():
        pulse_cli.pull("stream", "half-pulled", in_place=True, threads=1)
    with killed_between_edits():
        pulse_cli.apply(shutil.copytree("step-1", "half-applied"), "2.pulse", in_place=True, threads=1)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    os.environ["PULSE_CACHE_DIR"] = "cache"
    make()
