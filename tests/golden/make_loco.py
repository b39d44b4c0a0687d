"""python -m tests.golden.make_loco FOLDER writes a LoCo run that uses all of format 2, from simulated weights."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pulse_cli
from tests.support import runs


def make(out):
    """No private key is kept, so `signed` can only be read."""
    runs.start(quorum=1, deadline=0, open=True)
    straggler = runs.train("run", "b")
    runs.merge_of("run", "a")
    with contextlib.suppress(pulse_cli.ConflictError):
        straggler()
    runs.merge_of("run", "a")
    pulse_cli.loco_set("run", send=0.04, rewind_to=1)
    runs.merge_of("run", "abx")
    straggler = runs.train("run", "b")
    runs.merge_of("run", "a")
    with contextlib.suppress(pulse_cli.ConflictError):
        straggler()
    runs.train("run", "b")()
    last = runs.train("run", "a")
    for name in ("run", "state", "a6"):
        shutil.copytree(name, out / name)
    last()
    pulse_cli.loco_merge("run")
    runs.save(out / "round-6", runs.pulled("run"))

    shutil.rmtree("state")
    trainer_keys = {"a": pulse_cli.keygen("a").public_key}
    shutil.copy(pulse_cli.keygen("merge").public_key_file, out)
    runs.start(out / "signed", "a", send=0.04, snapshot_every=1, sign_key="merge", trainer_keys=trainer_keys)
    for merges in (True, False):
        runs.train(out / "signed", "a")(sign_key="a")
        if merges:
            pulse_cli.loco_merge(out / "signed", sign_key="merge")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        os.environ["PULSE_CACHE_DIR"] = "cache"
        make(destination)
