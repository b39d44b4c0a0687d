"""python -m tests.golden.make_fleet FOLDER writes a stream with tags, a rollback and a report, from simulated weights.

Its second stream starts from the hub. Its third was held and resumed, and then changed its key.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pulse_cli
from examples.simulated import Simulation

PUBLIC = "hf://sentence-transformers/all-MiniLM-L6-v2"


def make(out):
    simulation, key = Simulation(layers=1, width=32, lr=1e-4), {"sign_key": pulse_cli.keygen("key").private_key_file}
    for step in range(1, 6):
        pulse_cli.push(simulation.step().save(Path(f"step-{step}")), "stream", step=step, anchor_every=3, **key)
    pulse_cli.tag("stream", "old", step=2, **key)
    pulse_cli.prune("stream", keep_last=1, grace=0)
    pulse_cli.rollback("stream", step=4, **key)
    pulse_cli.tag("stream", "stable", **key)
    pulse_cli.pull("stream", "dest", tag="old", report="worker", on_update="true")
    pulse_cli.push(PUBLIC, "from-the-hub", base=PUBLIC, include=["*.safetensors"], allow_missing=True)
    for step in (2, 3):
        pulse_cli.push(f"step-{step}", "resumed", step=step, **key)
    pulse_cli.rollback("resumed", step=2, **key)
    pulse_cli.resume("resumed", **key)
    pulse_cli.rekey("resumed", new_key := pulse_cli.keygen("second").private_key_file, **key)
    pulse_cli.push("step-4", "resumed", step=4, sign_key=new_key)
    kept = ["stream", "from-the-hub", "resumed", "step-2", "step-4", "key.pub"]
    shutil.copytree(".", out, ignore=lambda folder, names: set(names) - set(kept) if folder == "." else [])


if __name__ == "__main__":
    destination = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        os.environ["PULSE_CACHE_DIR"] = "cache"
        make(destination)
