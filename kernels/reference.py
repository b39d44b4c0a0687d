"""The NumPy kernel: the contract of every back end, and the fallback where no compiler exists."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pulse_cli.kernels import fp8_reference, loco_reference, sparse_reference
from pulse_cli.kernels.batches import Batches
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Counts, Floats, Gate, Gated, Grid, Halves, OuterStep, Steps
from pulse_cli.kernels.words import Bytes, Positions, WordFormat

_UNPACKED_MARKS = 1 << 20


class Kernel:
    """Work on one block. Every subclass gives the same bytes as this class."""

    name = "numpy"

    def batches(self) -> Batches | None:
        """For one pass over many blocks. Without them, the pass goes block by block."""
        return None

    def encode(
        self, base: Bytes, target: Bytes, words: WordFormat, *, with_steps: bool = True
    ) -> tuple[bytes | None, int]:
        """The payload and the number of changed words.

        Without steps the payload holds positions alone. It is empty when nothing changed, and
        None when it would be larger than the block.
        """
        payload, changes = sparse_reference.encode(base, target, words, with_steps)
        return (payload if len(payload) <= len(base) else None), changes

    def decode(self, base: Bytes, payload: bytes, words: WordFormat, out: Bytes) -> None:
        """Write the target to `out`, which may be `base`. Raises DecodeError."""
        sparse_reference.decode(base, payload, words, out)

    def decode_changes(self, base: Bytes, payload: bytes, words: WordFormat) -> Delta:
        """The rising uint32 positions that a payload changes, and their new words. Raises DecodeError."""
        positions, values = sparse_reference.new_words(base, payload, words)
        order = np.argsort(positions)
        return Delta(positions[order].astype(np.uint32), values[order])

    def positions(self, base: Bytes, payload: bytes, words: WordFormat) -> Positions:
        """The rising positions in a payload without steps. Raises DecodeError."""
        positions, _ = sparse_reference.read_changes(base, payload, words, with_steps=False)
        return np.sort(positions).astype(np.uint32)

    def encode_steps(self, steps: Delta, words: int) -> bytes:
        """Rising uint32 positions, under `words`, and their int32 steps, of which none is zero."""
        return sparse_reference.encode_steps(steps.indices.astype(np.int64), steps.values.astype(np.int64), words)

    def decode_steps(self, payload: bytes, words: int) -> Delta:
        """Raises DecodeError."""
        positions, steps = sparse_reference.decode_steps(payload, words)
        return Delta(positions.astype(np.uint32), steps.astype(np.int32))

    def differences(self, base: Bytes, target: Bytes, width: int) -> Positions:
        """The rising positions of the words that differ."""
        return np.flatnonzero(base.view(f"<u{width}") != target.view(f"<u{width}")).astype(np.uint32)

    def changes(
        self, base: np.ndarray, target: np.ndarray, start: int, catch_up: bool
    ) -> tuple[NDArray[np.int64], np.ndarray]:
        """Where integers differ, counted from `start`, and the target's. With `catch_up` the base gets them."""
        found = np.flatnonzero(base != target)
        if catch_up:
            base[found] = target[found]
        return found + start, target[found]

    def scatter(self, words: np.ndarray, indices: NDArray[np.int64], values: np.ndarray) -> None:
        """Words and values are integers of one width."""
        words[indices] = values

    def write(self, delta: Delta, data: Bytes, offset: int = 0) -> None:
        """Write the part of a delta that falls into `data`, which lies `offset` bytes into the delta's run."""
        words, start = data.view(delta.values.dtype), offset // delta.values.itemsize
        if not delta.is_whole:
            first, last = delta.indices.searchsorted(np.array([start, start + len(words)], delta.indices.dtype))
            indices = delta.indices[first:last].astype(np.int64, copy=False)
            self.scatter(words, indices - start if start else indices, delta.values[first:last])
        elif delta.marks is None:
            words[:] = delta.values[start : start + len(words)]
        else:
            for at in range(0, len(words), _UNPACKED_MARKS):
                part = words[at : at + _UNPACKED_MARKS]
                np.copyto(part, delta.values[start + at :][: len(part)], where=delta.mask(start + at, len(part)))

    def split_planes(self, data: Bytes, width: int, planes: Bytes) -> None:
        """Rotate each word left by one bit, and gather all first bytes, then all second bytes..."""
        words = data.view(f"<u{width}")
        rotated = (words << 1) | (words >> (8 * width - 1))
        planes.reshape(width, -1)[:] = rotated.view(np.uint8).reshape(-1, width).T

    def join_planes(self, planes: Bytes, width: int, out: Bytes) -> None:
        out.reshape(-1, width)[:] = planes.reshape(width, -1).T
        rotated = out.view(f"<u{width}")
        rotated[:] = (rotated >> 1) | (rotated << (8 * width - 1))

    def round_to_bf16(self, floats: Bytes, out: Bytes) -> None:
        out.view("<u2")[:] = loco_reference.bf16_bits(floats.view("<f4"))

    def raise_maxima(self, halves: Halves, start: int, columns: int, maxima: Halves) -> None:
        """Raise each tile's value to the largest finite magnitude that a run of a BF16 matrix has in it."""
        fp8_reference.raise_maxima(halves, start, columns, maxima)

    def quantise(self, halves: Halves, start: int, columns: int, multipliers: Floats, out: Bytes) -> None:
        """The run times its tiles' multipliers as E4M3: to nearest, ties to even. What is not finite becomes NaN."""
        fp8_reference.quantise(halves, start, columns, multipliers, out)

    def gate(self, settings: Gate, theta: Floats, trained: Floats, buffer: Floats, out: Gated) -> bool:
        """Split a trainer's update into what is sent and what stays in `buffer`. False if any is not finite."""
        return loco_reference.gate(settings, theta, trained, buffer, out)

    def count_sizes(self, start: Floats, trained: Floats, buffer: Floats, counts: Counts) -> None:
        """Add the magnitudes of a trainer's update, with its buffer, to a histogram."""
        loco_reference.count_sizes(start, trained, buffer, counts)

    def round_to_grid(self, grid: Grid, start: Floats, trained: Floats, buffer: Floats, steps: Steps) -> bool:
        """Split that update into whole steps and what stays in `buffer`. False if any is not finite."""
        return loco_reference.round_to_grid(grid, start, trained, buffer, steps)

    def outer_step(self, settings: OuterStep, shards: Sequence[Delta], theta: Floats, momentum: Floats) -> bool:
        """Nesterov's step with the mean of sparse shards, added in order. False if theta is no longer finite."""
        return loco_reference.outer_step(settings, shards, theta, momentum)
