"""The Triton kernels against the device's copy bandwidth, and against torch. The weights are simulated."""

from collections.abc import Callable

import torch

from benchmarks import report
from benchmarks.timing import race
from pulse_cli.kernels import devices
from pulse_cli.kernels.loco_reference import Gate

WEIGHTS = 1 << 28


def _finished(work: Callable[[], object]) -> Callable[[], object]:
    return lambda: (work(), torch.cuda.synchronize())


def measure() -> str | None:
    if not torch.cuda.is_available():
        print("gpu: there is no CUDA device")
        return None
    from pulse_cli.kernels import triton_kernels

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
        "gate": lambda: triton_kernels.gate(Gate(1.0, 0, True, False), theta, moved, spare),
    }
    assert all(map(torch.equal, rivals["compact"](), with_torch()))
    seconds = race({name: _finished(work) for name, work in rivals.items()}, 21)
    shares = {name: traffic / seconds[name] / (8 / seconds["copy"]) for name, traffic in (("compact", 6), ("gate", 20))}
    rows = [
        ["cast, compare and compact", f"{shares['compact']:.0%}", f"{seconds['torch'] / seconds['compact']:.1f}x"],
        ["gate", f"{shares['gate']:.0%}", "-"],
    ]
    return report.table([torch.cuda.get_device_name(), "of the copy bandwidth", "against `nonzero` and gather"], rows)
