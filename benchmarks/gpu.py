"""The Triton kernels against the device's copy bandwidth, and against torch. The weights are simulated."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks import report
from benchmarks.timing import race
from pulse_cli.kernels import devices
from pulse_cli.torch import Publisher

WEIGHTS = 1 << 28


def _finished(work: Callable[[], object]) -> Callable[[], object]:
    return lambda: (work(), torch.cuda.synchronize())


def _publish_next(publisher: Publisher, turns: Iterator[dict[str, torch.Tensor]]) -> None:
    publisher.publish(next(turns))


def publishing(*sides: torch.Tensor) -> str:
    """Each side is the model's weights, end to end."""
    states, rows = [{f"w{place}": part for place, part in enumerate(side.chunk(16))} for side in sides], []
    for mirror in ("host", "device"):
        before, turns = torch.cuda.memory_allocated(), itertools.cycle(states)
        torch.cuda.reset_peak_memory_stats()
        with tempfile.TemporaryDirectory() as folder, Publisher(f"{folder}/stream", mirror=mirror) as publisher:
            publisher.publish(next(turns))
            seconds = race({mirror: partial(_publish_next, publisher, turns)}, 5, publisher.flush)
            used = torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before
        rows.append([mirror, f"{1000 * seconds[mirror]:.0f} ms", *(f"{size / 1e6:.0f} MB" for size in used)])
        del publisher
    return report.table(["mirror", "`publish` blocks", "lasting device memory", "at the peak"], rows)


def measure() -> str | None:
    if not torch.cuda.is_available():
        print("gpu: there is no CUDA device")
        return None
    theta = 0.02 * torch.randn(WEIGHTS, device="cuda")
    moved, spare, mirror = (
        theta + 3e-7 * torch.randn_like(theta),
        torch.zeros_like(theta),
        devices.bits_of(theta.bfloat16()),
    )

    def with_torch() -> tuple[torch.Tensor, torch.Tensor]:
        new = moved.bfloat16().view(torch.int16)
        return (indices := (new != mirror).nonzero().flatten()), new[indices]

    rivals = {
        "copy": lambda: spare.copy_(theta),
        "torch": with_torch,
        "compact": lambda: devices.compact(devices.bits_of(moved), mirror),
    }
    assert all(map(torch.equal, rivals["compact"](), with_torch()))
    seconds = race({name: _finished(work) for name, work in rivals.items()}, 21)
    share = 6 / seconds["compact"] / (8 / seconds["copy"])  # bytes a weight that each reads and writes
    row = ["cast, compare and compact", f"{share:.0%}", f"{seconds['torch'] / seconds['compact']:.1f}x"]
    heads = [torch.cuda.get_device_name(), "of the copy bandwidth", "against `nonzero` and gather"]
    return f"{report.table(heads, [row])}\n\n{publishing(theta, moved)}"
