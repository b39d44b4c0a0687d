"""What more trainers and a slow cron cost: bytes, the merge's time and memory, and a trainer's waits."""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, load_model, save_file, save_model

import pulse_cli
from benchmarks import report
from benchmarks.loco_arms import curve, through_pulse
from benchmarks.loco_tasks import Classifier
from benchmarks.round_trips import own_home
from benchmarks.timing import PULSE, peak_bytes, race, run, scratch
from pulse_cli.commands.text import size
from pulse_cli.torch import LoCo
from tests.support import runs
from tests.support.link import link_to
from tests.support.servers import s3_server

_REQUEST_SECONDS, _ROUND_SECONDS, _ROUNDS, _MERGE_EVERY = 0.15, 30.0, 6, 3
_WEIGHTS = 1 << 24


class Crowd(Classifier):
    trainers, rounds = 16, 8


def bytes_by_trainers() -> list[list[str]]:
    rows = []
    for kind in (Classifier, Crowd):
        _, up, down, dense = curve(kind, "no flags", through_pulse(), 0).sum(0)
        title = f"The classifier with {kind.trainers} trainers: upload and download against dense FP32"
        rows.append([title, f"**{dense / up:.0f}x** and **{dense / down:.0f}x**"])
    return rows


def merges(folder: Path) -> list[list[str]]:
    """Of a first round of simulated updates, on an empty disk."""
    model, peaks, calls = runs.initial(shapes={"w": (_WEIGHTS,)}), {}, {}
    start = runs.save(folder / "start", model)
    for count in (8, 64):
        pulse_cli.loco_init(start, folder / str(count), trainers=[f"t{place}" for place in range(count)])
    for place in range(64):
        trained = runs.save(folder / "trained", runs.trained(model, place))
        for count in (count for count in (8, 64) if place < count):
            pulse_cli.loco_push(trained, folder / str(count), trainer=f"t{place}", state=folder / "state")
            shutil.rmtree(folder / "state")

    def afresh() -> None:
        for count in (8, 64):
            shutil.rmtree(folder / f"copy-{count}", ignore_errors=True)
            shutil.copytree(folder / str(count), folder / f"copy-{count}", copy_function=os.link)
        runs.forget_cache()

    for count in (8, 64):
        afresh()
        command = PULSE, "loco-merge", folder / f"copy-{count}"
        peaks[count], calls[str(count)] = peak_bytes(*command), partial(run, *command)
    few, many = race(calls, 3, afresh).values()
    return [
        ["A merge of 64 trainers against one of 8: time", f"{many:.1f} s against {few:.1f} s, **{many / few:.1f}x**"],
        ["The same: peak memory", f"{size(peaks[64])} against {size(peaks[8])}, **{peaks[64] / peaks[8]:.2f}x**"],
    ]


def _share_spent_waiting(end_round: Callable[[], object], merge: Callable[[], object]) -> str:
    waited = 0.0
    for number in range(_ROUNDS):
        ends = time.monotonic() + _ROUND_SECONDS
        time.sleep(_ROUND_SECONDS / 2)
        if number and not number % _MERGE_EVERY:
            merge()
        time.sleep(max(ends - time.monotonic(), 0))
        end_round()
        waited += time.monotonic() - ends
    return f"{waited / _ROUNDS:.1f} s a round, **{waited / (waited + _ROUNDS * _ROUND_SECONDS):.1%}**"


def waits(home: Path, port: int) -> list[list[str]]:
    """A round's training is a sleep and one step of a small layer, so that all else is waiting."""
    model = torch.nn.Linear(1024, 1024)
    optimizer, saved = torch.optim.Adam(model.parameters(), 1e-5), home / "model.safetensors"

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(8, 1024)).square().mean().backward()
        optimizer.step()

    def near(verb: str, url: str, *arguments: object) -> None:
        """On a machine of its own, beside the store."""
        run(
            "env",
            f"PULSE_CACHE_DIR={home}/merge",
            PULSE,
            verb,
            *arguments,
            url,
            "--storage-option",
            f"endpoint_url={direct}",
        )

    direct = f"http://127.0.0.1:{port}"
    save_model(model, saved)
    with link_to(port, _REQUEST_SECONDS) as link:
        far: dict[str, Any] = {"trainer": "a", "storage_options": {"endpoint_url": f"http://127.0.0.1:{link.port}"}}
        for url in ("s3://bucket/loop", "s3://bucket/commands"):
            near("loco-init", url, "--trainers", "a", saved)
        with LoCo(model, optimizer, "s3://bucket/loop", every=1, state=home / "loop", **far):
            in_a_loop = _share_spent_waiting(step, partial(near, "loco-merge", "s3://bucket/loop"))

        def pull() -> None:
            pulse_cli.loco_pull(url, home / "start", state=home / "state", **far)
            load_model(model, home / "start/model.safetensors")

        def push_and_pull() -> None:
            step()
            save_model(model, saved)
            pulse_cli.loco_push(saved, url, state=home / "state", **far)
            pull()

        pull()
        by_commands = _share_spent_waiting(push_and_pull, partial(near, "loco-merge", url))
    return [
        ["The share of its time that a trainer waits, with `LoCo`", in_a_loop],
        ["The same, with a push and a pull between its rounds", by_commands],
    ]


def late_shards(folder: Path) -> list[list[str]]:
    """What the paper's gate would pay, were every shard coded so that a later round can take it."""
    sizes, saved = [], folder / "model.safetensors"
    for is_portable in (False, True):
        task, url = Classifier(0), folder / f"portable-{is_portable}"
        save_file(task.initial(), saved)
        pulse_cli.loco_init(saved, url, trainers="a", send=0)
        with mock.patch("pulse_cli.loco.next_buffer.stays_until", lambda number, *_: number if is_portable else None):  # noqa: B023
            for _ in range(4):
                pulse_cli.loco_pull(url, url / "start", trainer="a", state=url / "state")
                save_file(task.train(0, load_file(url / "start/model.safetensors")), saved)
                pulse_cli.loco_push(saved, url, trainer="a", state=url / "state")
                pulse_cli.loco_merge(url)
        sizes.append(sum(one.shard_bytes for one in pulse_cli.log(url).rounds))
    title = "Shards of the paper's gate that any round can take, against those coded for one"
    return [[title, f"**{sizes[1] / sizes[0]:.2f}x** the bytes"]]


def measure() -> str:
    with scratch() as folder:
        rows = [*bytes_by_trainers(), *merges(folder), *late_shards(folder)]
    with own_home() as home, s3_server(home / "minio") as port:
        rows += waits(home, port)
    return report.table(["With no flags", ""], rows)
