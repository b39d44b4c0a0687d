"""python -m tests.golden.make FOLDER writes the golden files of today's formats, from simulated weights.

Run it for a new format version, into a new folder. The files of a released version never change.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import pulse_cli
from examples.simulated import Simulation, save
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.pools import Threads
from tests.support import runs


def checkpoints():
    """Between them they use every kind of segment and every mode of block."""
    simulation, draws = Simulation(layers=2, width=64, lr=1e-4), np.random.default_rng(0)
    base = simulation.tensors() | {
        name: (name, draws.integers(0, 100, 600).astype(kind))
        for name, kind in {"F32": "u4", "F16": "u2", "F8_E4M3": "u1", "I64": "u8", "BOOL": "u1"}.items()
    }
    base["long"] = "BF16", np.zeros(8, np.uint16)
    target = {
        name: (dtype, bits + (draws.random(bits.shape) < 0.03).astype(bits.dtype))
        for name, (dtype, bits) in base.items()
    }
    target |= simulation.step().tensors() | {"BOOL": base["BOOL"], "new": ("BF16", base["layers.0.weight"][1][:9] + 77)}
    target["tied"], target["long"] = target["layers.0.weight"], ("BF16", np.zeros(40, np.uint16))
    target["module.F32"] = target.pop("F32")
    for name, tensors in (("base", base), ("target", target)):
        save(Path(name, "model.safetensors"), tensors)
        Path(name, "config.json").write_text(f'{{"name": "{name}"}}')


def make(out):
    checkpoints()
    for codec in ("context", "plain"):
        pulse_cli.diff("base", "target", f"{codec}.pulse", codec=codec)
    with Path("anchor.pulse").open("wb") as file:
        encode_patch(None, open_checkpoint("target"), file.write, Threads())

    pulse_cli.keygen("key")
    for step, name in enumerate(["base", "target", "base", "target"]):
        pulse_cli.push(name, "stream", step=step, anchor_every=2, sign_key="key")
    pulse_cli.prune("stream", keep_last=1, grace=0)

    pulse_cli.loco_init(runs.save("model", runs.initial()), "run", trainers="a,b", snapshot_every=2)
    for number in (1, 2, 3):
        runs.play("run", number)
        pulse_cli.loco_merge("run")
        pulse_cli.loco_set("run", value_bits=[23, 2, 2][number - 1])
    runs.play("run", 4, "a")
    runs.save("next", runs.trained(runs.pulled("run"), 0))
    kept = ["base", "target", "stream", "run", "state", "next", "key.pub", *map(str, Path().glob("*.pulse"))]
    shutil.copytree(".", out, ignore=lambda folder, names: set(names) - set(kept) if folder == "." else [])

    pulse_cli.loco_push("next", "run", trainer="b", round=4, state="state")
    pulse_cli.loco_merge("run")
    runs.save(out / "round-4", runs.pulled("run"))


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        os.environ["PULSE_CACHE_DIR"] = "cache"
        make(destination)
