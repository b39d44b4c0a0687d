"""The C kernels behind the reference's interface. They release the GIL."""

import platform
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from pulse_cli.kernels import _native
from pulse_cli.kernels.batches import Batches
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Counts, Floats, Gate, Gated, Grid, Halves, OuterStep, Steps
from pulse_cli.kernels.native_batches import NativeBatches, hash_library
from pulse_cli.kernels.reference import Kernel
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Bytes, DecodeError, Positions, WordFormat

_INSTRUCTION_SETS = (
    ("portable", "neon") if platform.machine() in ("aarch64", "arm64") else ("portable", "avx2", "avx512")
)
_WRITE_SLACK = 8
_MOST_BYTES_A_STEP = 24


class NativeKernel(Kernel):
    def __init__(self, isa: int) -> None:
        self._isa = isa
        self.name = _INSTRUCTION_SETS[isa]
        self._output, self._values = Scratch(), Scratch()  # no call leaves anything in them

    def batches(self) -> Batches | None:
        library = hash_library()
        return NativeBatches(self._isa, library) if library else None

    def encode(
        self, base: Bytes, target: Bytes, words: WordFormat, *, with_steps: bool = True
    ) -> tuple[bytes | None, int]:
        payload = self._output.take(len(base) + _WRITE_SLACK)
        size, changes = _native.encode(self._isa, words, base, target, with_steps, payload)
        return (payload[:size].tobytes() if size >= 0 else None), changes

    def decode(self, base: Bytes, payload: bytes, words: WordFormat, out: Bytes) -> None:
        _checked(_native.decode(self._isa, words, base, payload, out))

    def decode_changes(self, base: Bytes, payload: bytes, words: WordFormat) -> Delta:
        positions, values = self._output.take(4 * (len(base) // words.width)), self._values.take(len(base))
        count = _checked(_native.decode_changes(self._isa, words, base, payload, True, positions, values))
        return Delta(positions.view(np.uint32)[:count].copy(), values.view(words.unsigned)[:count].copy())

    def positions(self, base: Bytes, payload: bytes, words: WordFormat) -> Positions:
        out = self._output.take(4 * (len(base) // words.width))
        count = _checked(_native.decode_changes(self._isa, words, base, payload, False, out, out[:0]))
        return out.view(np.uint32)[:count].copy()

    def encode_steps(self, steps: Delta, words: int) -> bytes:
        payload = self._output.take(_MOST_BYTES_A_STEP * len(steps.values) + 1024)
        return payload[: _native.encode_steps(self._isa, words, steps.indices, steps.values, payload)].tobytes()

    def decode_steps(self, payload: bytes, words: int) -> Delta:
        positions, steps = self._output.take(4 * words), self._values.take(4 * words)
        count = _checked(_native.decode_steps(self._isa, payload, positions, steps))
        return Delta(positions.view(np.uint32)[:count].copy(), steps.view(np.int32)[:count].copy())

    def differences(self, base: Bytes, target: Bytes, width: int) -> Positions:
        out = self._output.take(4 * (len(base) // width))
        count = _native.differences(self._isa, width, base, target, out)
        return out.view(np.uint32)[:count].copy()

    def changes(
        self, base: np.ndarray, target: np.ndarray, start: int, catch_up: bool
    ) -> tuple[NDArray[np.int64], np.ndarray]:
        indices, values = self._output.take(8 * len(base)), self._values.take(base.nbytes)
        count = _native.changes(self._isa, base.itemsize, base, target, start, catch_up, indices, values)
        return indices[: 8 * count].view(np.int64).copy(), values[: count * base.itemsize].view(base.dtype).copy()

    def scatter(self, words: np.ndarray, indices: NDArray[np.int64], values: np.ndarray) -> None:
        _native.scatter(words, words.itemsize, indices, values)

    def split_planes(self, data: Bytes, width: int, planes: Bytes) -> None:
        _native.split_planes(data, width, planes)

    def join_planes(self, planes: Bytes, width: int, out: Bytes) -> None:
        _native.join_planes(planes, width, out)

    def round_to_bf16(self, floats: Bytes, out: Bytes) -> None:
        _native.round_to_bf16(self._isa, floats, out)

    def raise_maxima(self, halves: Halves, start: int, columns: int, maxima: Halves) -> None:
        _native.raise_maxima(self._isa, halves, start, columns, maxima)

    def quantise(self, halves: Halves, start: int, columns: int, multipliers: Floats, out: Bytes) -> None:
        _native.quantise(self._isa, halves, start, columns, multipliers, out)

    def gate(self, settings: Gate, theta: Floats, trained: Floats, buffer: Floats, out: Gated) -> bool:
        return _native.gate(self._isa, settings, theta, trained, buffer, *out)

    def count_sizes(self, start: Floats, trained: Floats, buffer: Floats, counts: Counts) -> None:
        _native.count_sizes(self._isa, start, trained, buffer, counts)

    def round_to_grid(self, grid: Grid, start: Floats, trained: Floats, buffer: Floats, steps: Steps) -> bool:
        return _native.round_to_grid(self._isa, grid, start, trained, buffer, steps)

    def outer_step(self, settings: OuterStep, shards: Sequence[Delta], theta: Floats, momentum: Floats) -> bool:
        positions, values, _ = Delta.joined(shards)
        spans = np.array(list(pairwise(accumulate((len(shard.values) for shard in shards), initial=0))), np.uint64)
        return _native.outer_step(self._isa, settings, positions, values, spans, theta, momentum)


def _checked(count: int) -> int:
    if count < 0:
        raise DecodeError("a sparse block does not fit its base")
    return count


def supported() -> list[Kernel]:
    """The kernels that this processor can run, the fastest last."""
    return [NativeKernel(isa) for isa in range(_native.best_isa() + 1)]
