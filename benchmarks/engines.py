"""Updates of a real vLLM on the CPU, from the environment that `make test-engines` makes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import pulse_cli
from benchmarks import report
from benchmarks.timing import TREE, run, scratch
from benchmarks.workloads import RUNS, checkpoint
from tests.real_engines.real_vllm import ENVIRONMENT, RealVllm

_RUN = "lr-6e-6"
_TIMED = 5  # the last updates
_INTERVAL = 0.02
_ROWS = [
    "Logprobs after a sparse update, against a full reload",
    "The sparse pause, against the full one",
    "From a committed version to a serving engine",
]
_PULSE = [sys.executable, "-m", "pulse_cli"]


class _Follower:
    """A publisher and a follower, each a process of its own."""

    def __init__(self, folder: Path, server: RealVllm) -> None:
        folder.mkdir()
        self.stream, self._server, self._version = folder / "stream", server, 0
        self._pulse = ["env", "-C", folder, f"PYTHONPATH={TREE}", *_PULSE]
        self._options = ["--follow", "--json", "--interval", str(_INTERVAL), "--engine", server.spec]

    @contextlib.contextmanager
    def following(self, first: Path) -> Iterator["_Follower"]:
        self._push(first)
        command = [*self._pulse, "pull", self.stream, "dest", *self._options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as self._process:
            try:
                self._result()
                yield self
            finally:
                self._process.kill()

    def update(self, step: Path) -> tuple[float, dict]:
        """The seconds until the server serves it. The follower stands still until the version is committed."""
        self._process.send_signal(signal.SIGSTOP)
        self._push(step)
        os.sync()
        start = time.perf_counter()
        self._process.send_signal(signal.SIGCONT)
        result = self._result()
        return time.perf_counter() - start, result

    def _push(self, step: Path) -> None:
        run(*self._pulse, "push", step.absolute(), self.stream)
        self._version += 1

    def _result(self) -> dict:
        result = json.loads(self._process.stdout.readline())
        assert (result["version"], result["hook_errors"]) == (self._version, []), result
        return result


def _compare(folder: Path, steps: list[Path]) -> list[str]:
    seconds, sparse, full, logprobs, identical = [], [], [], [], 0
    with RealVllm(steps[0], folder / "log") as server:
        with _Follower(folder / "follower", server.wait()).following(steps[0]) as follower:
            for step in steps[1:]:
                taken, result = follower.update(step)
                (update,) = result["engines"]
                assert update["how"] == "sparse", update
                seconds.append(taken)
                sparse.append(update["pause_seconds"])
                logprobs.append(server.logprobs())
        for version, after_sparse in enumerate(logprobs, 2):
            result = pulse_cli.pull(follower.stream, folder / "full", version=version, engines=f"vllm={server.url}")
            full.append(result.engines[0].pause_seconds)
            identical += server.logprobs() == after_sparse
    assert len(set(map(str, logprobs))) == len(logprobs), "the logprobs do not tell the versions apart"
    pauses = f"{median(sparse):.3f} s against {median(full):.3f} s, **{median(sparse) / median(full):.2f}x**"
    return [f"**{identical} of {len(full)}** identical", pauses, f"{median(seconds[-_TIMED:]):.2f} s"]


def measure() -> str | None:
    if not (ENVIRONMENT / "bin/vllm").exists():
        print("engines: skipped, since `make test-engines` has not installed vLLM")
        return None
    steps = [checkpoint(_RUN, step) for step in RUNS[_RUN].saved]
    with scratch() as on_disk, scratch(Path("/dev/shm")) as in_ram:
        columns = [_compare(folder, steps) for folder in (on_disk, in_ram)]
    heads = ["`vllm-sparse` on vLLM 0.32, on the CPU", "DEST on a disk", "DEST on a RAM disk"]
    return report.table(heads, zip(_ROWS, *columns, strict=True))
