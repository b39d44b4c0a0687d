"""Times rivals in turn within one run, so that their ratio means something on a noisy machine."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.workloads import ROOT

THREADS = 2
TREE = Path(__file__).parents[1]
PULSE = str(Path(sys.executable).with_name("pulse"))

# A child of this large process would inherit its peak, so a small parent stands between.
_PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def race(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 5, before: Callable[[], object] = tuple
) -> dict[str, float]:
    """The median seconds of each. `before` runs ahead of every attempt, and is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            before()
            start = time.perf_counter()
            rival()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def run(*command: Any) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def peak_bytes(*command: Any) -> int:
    return 1024 * int(subprocess.check_output([sys.executable, "-c", _PEAK, *map(str, command)]))


def remove(*paths: Path) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
    os.sync()


def assert_same(first: Path, second: Path) -> None:
    run("diff", "-rq", "-x", ".pulse*", first, second)


@contextlib.contextmanager
def scratch(parent: Path = ROOT) -> Iterator[Path]:
    """A folder beside the workloads, which also holds pulse's cache."""
    with (
        tempfile.TemporaryDirectory(dir=parent.absolute()) as folder,
        mock.patch.dict(os.environ, PULSE_CACHE_DIR=f"{folder}/cache"),
    ):
        yield Path(folder)
