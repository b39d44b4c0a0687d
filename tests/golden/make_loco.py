"""python -m tests.golden.make_loco FOLDER writes a LoCo run with all that format 3 adds, from simulated weights."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pulse_cli
from tests.support import runs


def make(out):
    """No private key is kept, so `signed` can only be read."""
    model = runs.initial(shapes={"w": (3000,), "bn.running_mean": (4,)})
    runs.start(model=model, send=None, snapshot_every=2)
    for number in range(1, 6):
        for name in "ab":
            runs.train("run", name)()
        if number == 3:
            pulse_cli.loco_merge("run")
    runs.train("run", "b")()
    last = runs.train("run", "a")
    for name in ("run", "state", "a6"):
        shutil.copytree(name, out / name)
    last()
    pulse_cli.loco_merge("run")
    runs.save(out / "round-6", runs.pulled("run"))

    shutil.rmtree("state")
    trainer_keys = {name: pulse_cli.keygen(name).public_key for name in "ab"}
    shutil.copy(pulse_cli.keygen("merge").public_key_file, out)
    runs.start(out / "signed", model=model, send=None, snapshot_every=1, sign_key="merge", trainer_keys=trainer_keys)
    for name in "ab":
        runs.train(out / "signed", name)(sign_key=name)
    pulse_cli.loco_merge(out / "signed", sign_key="merge")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        os.environ["PULSE_CACHE_DIR"] = "cache"
        make(destination)
