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
from benchmarks.released import RELEASE, TREE, released_tree
from benchmarks.timing import run, scratch
from benchmarks.workloads import RUNS, checkpoint
from tests.real_engines.real_vllm import ENVIRONMENT, RealVllm

_RUN = "lr-6e-6"
_RACED = 5  # the last updates, which the release makes too
_INTERVAL = 0.02
_TARGETS = {
    "Logprobs after a sparse update, against a full reload": "all",
    "The sparse pause, against the full one": "0.25x",
    f"From a committed version to a serving engine, against {RELEASE}'s `vllm-sparse`": "0.5x",
    f"The same, against {RELEASE}'s `vllm`": "0.5x",
}
_PULSE = [sys.executable, "-m", "pulse_cli"]


class _Follower:
    """A publisher and a follower, both from one source tree."""

    def __init__(self, tree: Path, folder: Path, server: RealVllm, kind: str) -> None:
        folder.mkdir()
        self.stream, self._server, self._version = folder / "stream", server, 0
        self._pulse = ["env", "-C", folder, f"PYTHONPATH={tree}", *_PULSE]
        self._options = ["--follow", "--json", "--interval", str(_INTERVAL), "--engine", f"{kind}={server.url}"]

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


def _of_the_release(folder: Path, steps: list[Path]) -> dict[str, float]:
    tree, seconds = released_tree(folder), {}
    with RealVllm(steps[0], folder / "released.log", tree=tree) as server:
        for kind in ("vllm-sparse", "vllm"):
            with _Follower(tree, folder / f"released-{kind}", server.wait(), kind).following(steps[0]) as follower:
                seconds[kind] = median(follower.update(step)[0] for step in steps[1:])
    return seconds


def _compare(folder: Path, steps: list[Path]) -> list[str]:
    seconds, sparse, full, logprobs, identical = [], [], [], [], 0
    with RealVllm(steps[0], folder / "log") as server:
        with _Follower(TREE, folder / "today", server.wait(), "vllm-sparse").following(steps[0]) as follower:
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
    today, released = median(seconds[-_RACED:]), _of_the_release(folder, steps[-_RACED - 1 :])
    pauses = f"{median(sparse):.3f} s against {median(full):.3f} s, **{median(sparse) / median(full):.2f}x**"
    times = [f"{today:.2f} s against {before:.2f} s, **{today / before:.2f}x**" for before in released.values()]
    return [f"**{identical} of {len(full)}** identical", pauses, *times]


def measure() -> str | None:
    if not (ENVIRONMENT / "bin/vllm").exists():
        print("engines: skipped, since `make test-engines` has not installed vLLM")
        return None
    steps = [checkpoint(_RUN, step) for step in RUNS[_RUN].saved]
    with scratch() as on_disk, scratch(Path("/dev/shm")) as in_ram:
        columns = [_compare(folder, steps) for folder in (on_disk, in_ram)]
    heads = ["`vllm-sparse` on vLLM 0.32, on the CPU", "DEST on a disk", "DEST on a RAM disk", "target"]
    return report.table(heads, zip(_TARGETS, *columns, _TARGETS.values(), strict=True))
