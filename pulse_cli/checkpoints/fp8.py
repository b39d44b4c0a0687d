"""A BF16 matrix as two tensors: its E4M3 values, and a scale for each tile. Both are computed when they are read."""

import threading
from collections.abc import Iterator

import numpy as np

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import read_block
from pulse_cli.formats.layout import BLOCK, block_count, tensor
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.fp8_reference import multipliers_for, tile_count
from pulse_cli.kernels.loco_reference import Floats, Halves
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Bytes

FP8 = "F8_E4M3"
SCALE_SUFFIX = "_scale_inv"


def quantised(matrix: Segment) -> tuple[Segment, Segment]:
    name, _, shape, _ = matrix.spec
    values = _Values(matrix)
    scales = tensor(name + SCALE_SUFFIX, "F32", values.grid)
    return Segment(tensor(name, FP8, shape), values), Segment(scales, _Scales(values, scales.size))


class _Values:
    _halves = Scratch()

    def __init__(self, matrix: Segment) -> None:
        self.inner, self.size = matrix.content, matrix.spec.elements
        rows, self._columns = matrix.spec.shape
        self.grid = tile_count(rows), tile_count(self._columns)
        self._multipliers: Floats | None = None
        self._lock = threading.Lock()

    def block(self, index: int, buffer: Bytes) -> Bytes:
        multipliers = self.multipliers()
        for start, halves in self._runs(range(block_count(self.inner.size))[2 * index : 2 * index + 2]):
            out = buffer[start - index * BLOCK :][: len(halves)]
            kernel().quantise(halves, start, self._columns, multipliers, out)
        return buffer

    def multipliers(self) -> Floats:
        """They take a pass over the matrix, and 4 bytes for 16384 weights, so they are kept."""
        with self._lock:
            if self._multipliers is None:
                maxima = np.zeros(self.grid, np.uint16).ravel()
                for start, halves in self._runs(range(block_count(self.inner.size))):
                    kernel().raise_maxima(halves, start, self._columns, maxima)
                self._multipliers = multipliers_for(maxima)
            return self._multipliers

    def _runs(self, blocks: range) -> Iterator[tuple[int, Halves]]:
        for number in blocks:
            yield number * BLOCK // 2, read_block(self.inner, number, self._halves).view(np.uint16)


class _Scales:
    def __init__(self, values: _Values, size: int) -> None:
        self.inner, self.size = values, size

    def block(self, index: int, buffer: Bytes) -> Bytes:
        multipliers = self.inner.multipliers()[index * BLOCK // 4 : (index + 1) * BLOCK // 4]
        return np.reciprocal(multipliers).view(np.uint8)
