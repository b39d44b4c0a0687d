"""From `publish` to the subscribers' commit, through MinIO behind a limited link. `ranks` reports it. It needs root."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from benchmarks import network
from benchmarks.sharded import Sharded, on_ranks
from benchmarks.timing import scratch
from pulse_cli.pools import all_of
from pulse_cli.stores.objects import TRANSFERS
from pulse_cli.stores.opening import open_store
from pulse_cli.streams.stream import opened_stream
from pulse_cli.torch import Publisher, Subscriber

RATE, URL = "10mbit", "s3://bucket/flow"
RANKS_A_SIDE, STEPS = 2, 3


class Flow(NamedTuple):
    """Seconds on the clock: each phase alone, and then all of them as they flow."""

    compare: float
    encode: float
    upload: float
    download: float
    decode: float
    in_all: float


@contextlib.contextmanager
def _timed(seconds: dict[str, list[float]], phase: str) -> Iterator[None]:
    """Until the last rank of either side is done."""
    dist.barrier()
    start = time.monotonic()
    yield
    dist.barrier()
    seconds.setdefault(phase, []).append(time.monotonic() - start)


def _rank(rank: int, ranks: int, sides: tuple[Path, Path], folder: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=ranks, rank=rank)
    mesh = init_device_mesh("cpu", (2, RANKS_A_SIDE), mesh_dim_names=("side", "rank"))["rank"]
    model, is_trainer, seconds = Sharded(sides, mesh), rank < RANKS_A_SIDE, dict[str, list[float]]()
    with (Publisher if is_trainer else Subscriber)(URL, group=mesh.get_group(), threads=1) as side:

        def publish(step: int) -> None:
            if isinstance(side, Publisher):
                side.publish(model.state, step)

        def sync(step: int) -> None:
            if isinstance(side, Subscriber):
                side.sync(model.state, step=step, wait=600)

        for step in range(1 + 2 * STEPS):
            if is_trainer and step:
                model.step()
            if rank == 0 and step == 1 + STEPS:
                network.limit(RATE)
            if step > STEPS:
                with _timed(seconds, "in_all"):
                    publish(step)
                    sync(step)
                continue
            with _timed(seconds, "compare"):
                publish(step)
            with _timed(seconds, "encode"):
                side.flush() if isinstance(side, Publisher) else None
            with _timed(seconds, "decode"):
                sync(step)
    dist.destroy_process_group()
    return {phase: statistics.median(times[-STEPS:]) for phase, times in seconds.items()}


def _link_alone() -> dict[str, float]:
    """The last patch's lanes, with no work but the transfer."""
    with opened_stream(URL, None) as stream, open_store(f"{URL}-copy") as copy:
        patch, start = stream.require_head().patch, time.monotonic()
        assert patch is not None
        lanes = all_of(lambda part: (part[0], b"".join(stream.store.chunks(part[0]))), patch.parts(), TRANSFERS)
        downloaded = time.monotonic()
        all_of(lambda lane: copy.put(*lane), lanes, TRANSFERS)
        return {"download": downloaded - start, "upload": time.monotonic() - downloaded}


def measured(sides: tuple[Path, Path]) -> Flow:
    with scratch() as folder, network.far_servers(folder):
        return Flow(**on_ranks(2 * RANKS_A_SIDE, _rank, sides, folder)[0], **_link_alone())
