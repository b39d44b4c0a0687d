"""PULSELoCo's arithmetic in NumPy: the executable specification of `c/loco.c` and of the Triton gates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulse_cli.kernels.deltas import Delta

Floats = NDArray[np.float32]
Halves = NDArray[np.uint16]
Steps = NDArray[np.int32]
Counts = NDArray[np.uint32]

SIZE_BINS = 1 << 15  # the upper half of an FP32 magnitude, so that neighbouring bins are under 1% apart
MOST_STEPS = 1 << 30


class Gate(NamedTuple):
    gain: float
    value_bits: int
    is_gated: bool
    from_bf16: bool  # the trainer started from bf16(theta)


class Grid(NamedTuple):
    """Of the rounding gate. A GPU's division is not exact, so all kernels multiply by `inverse`."""

    step: float
    inverse: float


class OuterStep(NamedTuple):
    lr: float
    momentum: float
    trainers: int  # may be fewer than the shards, since a slow trainer can have several


class Gated(NamedTuple):
    """What the gate writes. `after` differs from `before`, which is bf16(theta), where something is sent."""

    sent: Floats
    before: Halves
    after: Halves


def bf16_bits(values: Floats) -> Halves:
    """To nearest, ties to even; every NaN becomes 0xFFFF, as in torch on x86-64."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where((bits & 0x7FFFFFFF) > 0x7F800000, 0xFFFF, rounded).astype(np.uint16)


def widened(bits: Halves) -> Floats:
    return (bits.astype(np.uint32) << 16).view(np.float32)


@np.errstate(all="ignore")
def gate(settings: Gate, theta: Floats, trained: Floats, buffer: Floats, out: Gated) -> bool:
    visible = bf16_bits(theta)
    update = ((widened(visible) if settings.from_bf16 else theta) - trained) + buffer
    bits: np.ndarray = update.view(np.uint32)
    dropped = 23 - settings.value_bits
    if dropped:
        bits = (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped << dropped
    shows = bf16_bits((theta - np.float32(settings.gain) * update).view(np.float32)) != visible
    is_sent = (shows | (not settings.is_gated)) & (bits << 1 != 0)
    out.sent[:] = np.where(is_sent, bits.view(np.float32), np.float32(0))
    buffer[:] = update - out.sent
    out.before[:], out.after[:] = visible, visible ^ is_sent
    return bool(np.isfinite(update).all() and np.isfinite(bits.view(np.float32)).all())


@np.errstate(all="ignore")
def count_sizes(start: Floats, trained: Floats, buffer: Floats, counts: Counts) -> None:
    update = (start - trained) + buffer
    counts += np.bincount((update.view(np.uint32) >> 16) % SIZE_BINS, minlength=SIZE_BINS).astype(np.uint32)


@np.errstate(all="ignore")
def round_to_grid(grid: Grid, start: Floats, trained: Floats, buffer: Floats, steps: Steps) -> bool:
    update = (start - trained) + buffer
    size = np.fmin(abs(update) * np.float32(grid.inverse) + np.float32(0.5), np.float32(MOST_STEPS))
    steps[:] = np.copysign(size, update).astype(np.int32)
    buffer[:] = update - on_grid(steps, grid.step)
    return bool(np.isfinite(buffer).all())


@np.errstate(all="ignore")
def on_grid(steps: Steps, step: float) -> Floats:
    return steps.astype(np.float32) * np.float32(step)


@np.errstate(all="ignore")
def outer_step(settings: OuterStep, shards: Sequence[Delta], theta: Floats, momentum: Floats) -> bool:
    (lr, mu, trainers), total = map(np.float32, settings), np.zeros_like(theta)
    for shard in shards:
        total[shard.indices] += shard.values
    gradient = total / trainers
    momentum[:] = mu * momentum + gradient
    theta[:] = theta - lr * (gradient + mu * momentum)
    return bool(np.isfinite(theta).all())
