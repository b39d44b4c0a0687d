"""Lanes on 8 ranks against 1, by CPU seconds, bytes and memory, so that it holds on a machine with few cores."""

import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import pulse_cli
from benchmarks import flow, report
from benchmarks.sharded import Sharded, on_ranks
from benchmarks.timing import scratch
from benchmarks.workloads import enlarged, pair
from pulse_cli.torch import Publisher, Subscriber

RANKS, STEPS = 8, 3
LINK = 10e9 / 8  # bytes a second
DENSITY, BITS_A_CHANGE = 0.01, 6.3  # the bits are those of the typical pair
CORES_A_RANK = 4
PHASES = ["compare", "encode", "upload", "download", "decode and load"]
FLEETS = {"7B": (7e9, 8), "70B": (70e9, 64), "1T": (1e12, 512)}  # weights, and ranks on either side


class Cost(NamedTuple):
    """Of one rank. The seconds are the CPU's, for one step."""

    capture_seconds: float
    publish_seconds: float
    subscribe_seconds: float
    sent_bytes: float
    extra_memory: int


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _rank(rank: int, ranks: int, sides: tuple[Path, Path], folder: Path) -> Cost:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting-{ranks}", world_size=ranks, rank=rank)
    state = (model := Sharded(sides, init_device_mesh("cpu", (ranks,)))).state
    url, steps = folder / f"stream-{ranks}", []
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _kilobytes("VmRSS")
    with Publisher(url, group=dist.group.WORLD, threads=1) as publisher:
        publisher.publish(state).result()
        team = publisher._sender._team.link
        for _ in range(STEPS):
            model.step()
            dist.barrier()
            start, sent = time.process_time(), team.sent_bytes
            upload = publisher.publish(state)
            captured = time.process_time() - start
            upload.result()
            steps.append((captured, time.process_time() - start, team.sent_bytes - sent))
    memory = 1024 * (_kilobytes("VmHWM") - before)
    del publisher, upload

    syncs = []
    with Subscriber(url, group=dist.group.WORLD, threads=1) as subscriber:
        for version in range(1, STEPS + 2):
            start = time.process_time()
            subscriber.sync(state, version=version)
            syncs.append(time.process_time() - start)
    dist.destroy_process_group()
    capture, publish, sent = map(statistics.median, zip(*steps, strict=True))
    return Cost(capture, publish, statistics.median(syncs[1:]), sent, memory)


def _against_one_writer(sides: tuple[Path, Path], stream: Path) -> float:
    """Of the same tensors, with no side files on either side."""
    alone = pulse_cli.diff(*sides, stream.with_name("alone.pulse"), include="*.safetensors", force=True)
    return pulse_cli.log(stream).versions[1].patch_bytes / alone.patch_bytes


def _flow(timed: flow.Flow) -> str:
    phases = timed[:-1]
    row = *(f"{seconds:.2f} s" for seconds in timed), f"**{timed.in_all / max(phases):.2f}x**"
    return report.table([*PHASES, "as they flow", "against the slowest"], [row])


def _projection(costs: list[Cost], size: int, timed: flow.Flow) -> str:
    middle = timed.encode, timed.upload, timed.download
    # Of the two shorter phases of these three, this share was not hidden behind the longest.
    unhidden = (timed.in_all - timed.compare - timed.decode - max(middle)) / (sum(middle) - max(middle))
    capture = sum(cost.capture_seconds for cost in costs) / size
    encode = sum(cost.publish_seconds for cost in costs) / size - capture
    decode = sum(cost.subscribe_seconds for cost in costs) / size
    rows = []
    for name, (weights, ranks) in FLEETS.items():
        share = 2 * weights / ranks / CORES_A_RANK
        link = weights * DENSITY * BITS_A_CHANGE / 8 / LINK
        parts = [capture * share, encode * share, link, link, decode * share]
        limit = PHASES[parts.index(max(parts))]
        total = sum(parts) - (1 - max(unhidden, 0)) * (sum(parts[1:4]) - max(parts[1:4]))
        rows.append((name, ranks, *(f"{seconds:.2f} s" for seconds in parts), f"**{total:.1f} s**", limit))
    heads = ["projected", "ranks", *PHASES, "in all", "limited by"]
    rates = f"{1e9 * capture:.2f} to compare, {1e9 * encode:.2f} to encode and {1e9 * decode:.2f} to decode and load"
    return (
        f"Measured CPU seconds for each GB of weights, over all {RANKS} ranks: {rates}, which is "
        f"**{decode / capture:.2f}x** the comparison.\n\n{report.table(heads, rows)}"
    )


def measure() -> str:
    sides = enlarged(10)
    with scratch() as folder:
        (alone,), costs = on_ranks(1, _rank, sides, folder), on_ranks(RANKS, _rank, sides, folder)
        large = _against_one_writer(sides, folder / f"stream-{RANKS}")
    with scratch() as folder:
        on_ranks(RANKS, _rank, pair("typical"), folder)
        small = _against_one_writer(pair("typical"), folder / f"stream-{RANKS}")
    tensors = pulse_cli.inspect(sides[0]).tensors
    size, largest = sum(tensor.bytes for tensor in tensors), max(tensor.bytes for tensor in tensors)
    busiest, memory = max(cost.publish_seconds for cost in costs), max(cost.extra_memory for cost in costs)
    share, sent = 2 * size / RANKS, sum(cost.sent_bytes for cost in costs)
    rows = [
        (
            "The busiest rank's CPU time for a step, against one rank's",
            f"{busiest:.2f} s against {alone.publish_seconds:.2f} s",
            f"**{busiest / alone.publish_seconds:.2f}x**",
        ),
        (
            "Its extra host memory, less one tensor, against an equal share of 4 bytes a weight",
            f"{memory / 1e6:.0f} MB, less {largest / 1e6:.0f} MB, against {share / 1e6:.0f} MB",
            f"**{(memory - largest) / share:.2f}x**",
        ),
        ("Bytes between ranks for a step, against the model", f"{sent / 1e6:.0f} MB", f"**{sent / size:.1%}**"),
        ("Patch bytes against one writer's", f"{small:.3f}x on the typical pair itself", f"**{large:.3f}x**"),
    ]
    heads = [f"{size / 1e9:.1f} GB on {RANKS} ranks", "measured", "ratio"]
    timed = flow.measured(sides)
    return f"{report.table(heads, rows)}\n\n{_flow(timed)}\n\n{_projection(costs, size, timed)}"
