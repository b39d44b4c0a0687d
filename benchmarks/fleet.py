"""A diff of two checkpoints on MinIO, the download for a rollback, and a listing of a thousand workers."""

import os
import resource
from functools import partial
from pathlib import Path

import numpy as np

import pulse_cli
from benchmarks import report
from benchmarks.round_trips import own_home
from benchmarks.timing import PULSE, assert_same, peak_bytes, race, remove, run, scratch
from examples.simulated import Simulation, save
from pulse_cli.commands.text import size
from pulse_cli.pools import all_of
from pulse_cli.stores.opening import open_store
from tests.support.link import link_to
from tests.support.servers import s3_server

SHARDS, WORKERS, REQUEST_SECONDS = 8, 1000, 0.15


def _written_bytes() -> int:
    return 512 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock


def _diff(folder: Path, endpoint: str) -> list[str]:
    simulation, aws = Simulation(layers=16, width=2048), ["aws", "--endpoint-url", endpoint, "s3", "cp", "--recursive"]
    for side in ("base", "target"):
        tensors = simulation.step().tensors()
        for shard in range(SHARDS):  # each copy is rotated, so that no two blocks are alike
            own = {f"{shard}.{name}": (dtype, np.roll(bits, 1009 * shard)) for name, (dtype, bits) in tensors.items()}
            save(folder / "pair" / side / f"model-{shard}.safetensors", own)
    run(*aws, folder / "pair", "s3://bucket/pair")
    patch = folder / "patch"
    diff = [PULSE, "diff", "s3://bucket/pair/base", "s3://bucket/pair/target", "-o", patch]
    rivals = {"pulse": partial(run, *diff), "aws": partial(run, *aws, "s3://bucket/pair", folder / "copy")}
    seconds = race(rivals, 5, partial(remove, folder / "copy"))
    before, peak = _written_bytes(), peak_bytes(*diff)
    written = _written_bytes() - before
    applied = pulse_cli.apply(folder / "pair/base", patch, folder / "out")
    assert_same(folder / "out", folder / "pair/target")
    return [
        f"`diff` of two checkpoints of {size(applied.target_bytes)}, against `aws s3 cp` of both",
        f"{seconds['pulse']:.1f} s against {seconds['aws']:.1f} s, **{seconds['pulse'] / seconds['aws']:.2f}x**; "
        f"{size(peak)} of memory; {size(written)} written to disk for a patch of {size(patch.stat().st_size)}",
    ]


def _rollback(folder: Path, url: str) -> list[str]:
    simulation = Simulation(width=1024)
    pushes = [pulse_cli.push(simulation.step().save(folder / f"step-{step}"), url) for step in range(4)]
    pulse_cli.pull(url, folder / "dest")
    pulse_cli.rollback(url, step=1)
    downloaded = pulse_cli.pull(url, folder / "dest", report="worker").downloaded_bytes
    assert_same(folder / "dest", folder / "step-1")
    usual = np.mean([push.patch_bytes for push in pushes[2:]])
    return ["A current follower's download for a rollback of two steps", f"**{downloaded / usual:.1f}** patches' worth"]


def _workers(url: str, port: int) -> list[str]:
    with open_store(url) as store:
        record = store.get("workers/worker.json") or b""
        all_of(lambda number: store.put(f"workers/{number}.json", record), range(WORKERS - 1), 16)
    assert len(pulse_cli.workers(url).workers) == WORKERS
    with link_to(port, REQUEST_SECONDS) as link:
        command = [PULSE, "workers", url, "--storage-option", f"endpoint_url=http://127.0.0.1:{link.port}"]
        seconds = race({"": partial(run, *command)}, 5)[""]
    return [
        f"`pulse workers` with {WORKERS:,} reports, at {1000 * REQUEST_SECONDS:.0f} ms a request",
        f"**{seconds:.1f} s**",
    ]


def measure() -> str:
    with own_home() as home, s3_server(home / "minio") as port, scratch() as folder:
        endpoint = os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        rows = [_diff(folder, endpoint), _rollback(folder, "s3://bucket/policy"), _workers("s3://bucket/policy", port)]
    return report.table(["what", "measured"], rows)
