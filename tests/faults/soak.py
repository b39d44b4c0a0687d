"""A long life of one stream, with followers, pruning and faults: python -m tests.faults.soak [VERSIONS]."""

import gc
import json
import logging
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import pulse_cli
from examples.simulated import Simulation
from tests.support.faults import run_with_fault
from tests.support.files import contents


def soak(versions):
    """What the process holds, and what a version takes, in the second and the last tenth of the run."""
    simulation, draws, samples, faults = Simulation(), random.Random(0), [], 0
    followers = {dest: pulse_cli.follow("stream", dest, in_place=dest == "b", interval=0.01) for dest in "ab"}
    for step in range(versions):
        folder, started = simulation.step().save(Path("model"), shards=2), time.perf_counter()
        jobs = [
            lambda step=step: pulse_cli.push("model", "stream", step=step, anchor_every=10),
            lambda: pulse_cli.pull("stream", "c"),
            lambda: pulse_cli.prune("stream", keep_last=5, grace=0),
        ]
        for job in jobs:
            if draws.random() < 0.15:
                faults += run_with_fault(job, draws.randint(1, 60), draws.choice(["error", "kill"]), ".")
            job()
        assert [next(follower).step for follower in followers.values()] == [step, step]
        seconds = time.perf_counter() - started
        assert all(contents(dest) == contents(folder) for dest in "abc")
        if step % max(versions // 100, 1) == 0:
            gc.collect()
            samples.append(
                {
                    "seconds": seconds,
                    "resident_mb": int(Path("/proc/self/statm").read_text().split()[1])
                    * os.sysconf("SC_PAGESIZE")
                    / 1e6,
                    "open_files": len(list(Path("/proc/self/fd").iterdir())),
                    "threads": threading.active_count(),
                    "objects": len(contents("stream/objects")),
                }
            )
    tenth = len(samples) // 10
    medians = [
        {name: statistics.median(s[name] for s in part) for name in part[0]}
        for part in (samples[tenth : 2 * tenth], samples[-tenth:])
    ]
    return {"versions": versions, "faults": faults, "early": medians[0], "late": medians[1]}


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        os.environ["PULSE_CACHE_DIR"] = "cache"
        print(json.dumps(soak(int(sys.argv[1]) if sys.argv[1:] else 1000), indent=1))
