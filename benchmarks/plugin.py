"""vLLM's plug-in against a sidecar's full reload, on a real vLLM on the CPU. It needs `make test-engines`."""

import contextlib
import itertools
import os
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil

import pulse_cli
from benchmarks import report
from benchmarks.timing import PULSE, scratch
from benchmarks.workloads import checkpoint
from tests.real_engines.real_vllm import FollowingVllm, RealVllm
from tests.real_engines.tiny_models import run_of

_UPDATES = 7  # of an idle server, and as many of one that streams
_PROMPT, _TOKENS = list(range(3, 11)), 48
_INTERVAL = "0.1"  # the plug-in's default


class _Replay:
    """Versions that are pushed beforehand, so that a commit takes no processor from the server."""

    def __init__(self, pushed: Path, stream: Path) -> None:
        self._pushed, self.stream, self.step = pushed, stream, 0
        shutil.copytree(pushed / "objects", stream / "objects")
        (stream / "versions").mkdir()
        self.commit()

    def commit(self) -> None:
        self.step += 1
        os.link(self._pushed / (record := f"versions/{self.step:010}.json"), self.stream / record)


def _pushed(steps: Iterator[Path], count: int, folder: Path) -> list[int]:
    results = [pulse_cli.push(next(steps), folder, step=step, anchor_every=0) for step in range(1, count + 1)]
    return [result.patch_bytes for result in results[1:]]


def _wait_for(step: int, log: Path) -> None:
    while not any(f"step {step}{mark}" in log.read_text() for mark in ",:"):
        time.sleep(0.005)


def _timed(server: RealVllm, replay: _Replay, log: Path) -> tuple[float, float]:
    """From a commit to a token, and what the longest gap between tokens has beyond the usual one."""
    delays, gaps = [], []
    for _ in range(_UPDATES):
        os.sync()
        time.sleep(0.5 + random.random() / 10)
        start = time.perf_counter()
        replay.commit()
        _wait_for(replay.step, log)
        FollowingVllm.request(server, 1, _PROMPT).read()
        delays.append(time.perf_counter() - start)
    for _ in range(_UPDATES):
        os.sync()
        with ThreadPoolExecutor(1) as pool:
            times = []
            for line in FollowingVllm.request(server, _TOKENS, _PROMPT, stream=True, return_token_ids=True):
                times += [time.perf_counter()] * line.startswith(b"data: {")
                if len(times) == 2 and line.strip():
                    replay.commit()
                    served = pool.submit(_wait_for, replay.step, log)
            assert served.done(), "the answer ended before the update"
        between = [later - earlier for earlier, later in itertools.pairwise(times)]
        gaps.append(max(between) - median(between))
    return median(delays), median(gaps)


def _written_by(server: RealVllm) -> int:
    leader = psutil.Process(server.pid)
    return sum(process.io_counters().write_bytes for process in [leader, *leader.children(recursive=True)])


@contextlib.contextmanager
def _sidecar(replay: _Replay, server: RealVllm, log: Path) -> Iterator[None]:
    options = ["--follow", "--interval", _INTERVAL, "--engine", server.spec]
    with (
        log.open("w") as out,
        subprocess.Popen([PULSE, "pull", replay.stream, log.with_name("dest"), *options], stdout=out) as pull,
    ):
        try:
            _wait_for(1, log)
            yield
        finally:
            pull.kill()


def _against_a_full_reload(folder: Path) -> list[list[str]]:
    steps = [checkpoint("lr-6e-6", step).absolute() for step in (30, 31, 32, 31)]
    patches = _pushed(itertools.cycle(steps), 2 * _UPDATES + 1, folder / "pushed")
    replay = _Replay(folder / "pushed", folder / "for-the-plug-in")
    with FollowingVllm(replay.stream, log := folder / "plug-in.log") as server:
        server.wait().logprobs()
        before = _written_by(server)
        ours = _timed(server, replay, log)
        written, logprobs = _written_by(server) - before, server.logprobs()
    replay = _Replay(folder / "pushed", folder / "for-the-sidecar")
    with RealVllm(steps[0], folder / "plain.log", worker="PlainWorker") as server:
        with _sidecar(replay, server.wait(), log := folder / "sidecar.log"):
            theirs = _timed(server, replay, log)
        assert server.logprobs() == logprobs
    titles = [
        "From the commit to the first token of the new version",
        "The longest gap between tokens, less the usual one",
    ]
    rows = [
        [title, f"{a:.2f} s against {b:.2f} s, **{a / b:.2f}x**"]
        for title, a, b in zip(titles, ours, theirs, strict=True)
    ]
    return [*rows, ["Bytes written to disk, against the patches'", f"**{written / sum(patches):.2f}x**"]]


def kills(folder: Path, count: int = 20) -> str:
    """With a tiny simulated model. Each step's logprobs come from a vLLM without pulse."""
    steps, whole = run_of("dense", folder / "run", 3), 0
    with RealVllm(steps[0], folder / "plain.log", worker="PlainWorker") as server:
        expected = [server.wait().reload(step) or server.logprobs() for step in steps]
    _pushed(itertools.cycle(steps), count + 2, folder / "tiny")
    replay = _Replay(folder / "tiny", folder / "killed")
    with FollowingVllm(replay.stream, log := folder / "killed.log", interval=0.005) as server:
        server.wait()
        start = time.perf_counter()
        replay.commit()
        _wait_for(replay.step, log)
        update = time.perf_counter() - start
        for moment in range(count):
            replay.commit()
            time.sleep(update * moment / count)
            server.restart(replay.stream)
            whole += (server.step, server.logprobs()) == (replay.step, expected[(replay.step - 1) % len(steps)])
    return f"**{whole} of {count}**"


def measure() -> str:
    with scratch() as folder:
        rows = _against_a_full_reload(folder)
        rows.append(["Killed at moments all through an update, and back with the new step's logprobs", kills(folder)])
    return report.table(["The plug-in on vLLM 0.32, on the CPU, against a sidecar's full reload", ""], rows)
