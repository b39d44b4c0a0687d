"""BF16 matrices as E4M3 with a scale for each tile of 128 by 128. The specification of c/fp8.c.

A kernel takes a run of a matrix: any stretch of its elements in row order, of which `start` is the first.
"""

import numpy as np
from numpy.typing import NDArray

from pulse_cli.kernels.loco_reference import Floats, Halves
from pulse_cli.kernels.words import Bytes

TILE = 128

_LARGEST = np.float32(448)
_LEAST_MAXIMUM = np.float32(2.0**-100)  # far below it, the multiplier would overflow
_INFINITY = 0x7F80
_NAN = 0x7F
_LEAST_NORMAL = np.float32(2.0**-6)
_SUBNORMAL_SHIFT = np.float32(2.0**14)  # floats of this size lie as far apart as E4M3's subnormals


def tile_count(length: int) -> int:
    return -(-length // TILE)


def multipliers_for(maxima: Halves) -> Floats:
    """What takes each tile's largest weight to 448, rounded as transformers' quantiser does. Zeros get 1."""
    largest = np.maximum(_as_floats(maxima), _LEAST_MAXIMUM)
    return np.where(maxima == 0, np.float32(1), np.reciprocal(largest) * _LARGEST)


def raise_maxima(halves: Halves, start: int, columns: int, maxima: Halves) -> None:
    magnitudes = halves & np.uint16(0x7FFF)
    magnitudes[magnitudes >= _INFINITY] = 0
    offsets, tiles = _stretches(start, len(halves), columns)
    np.maximum.at(maxima, tiles, np.maximum.reduceat(magnitudes, offsets))


def quantise(halves: Halves, start: int, columns: int, multipliers: Floats, out: Bytes) -> None:
    offsets, tiles = _stretches(start, len(halves), columns)
    magnitudes = halves & np.uint16(0x7FFF)
    with np.errstate(all="ignore"):
        scaled = _as_floats(magnitudes) * np.repeat(multipliers[tiles], np.diff(offsets, append=len(halves)))
        scaled = np.minimum(scaled, _LARGEST)
        subnormal = (scaled + _SUBNORMAL_SHIFT).view(np.uint32)
    bits = scaled.view(np.uint32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    out[:] = np.where(scaled < _LEAST_NORMAL, subnormal, normal) & 0x7F
    out[magnitudes >= _INFINITY] = _NAN
    out |= (halves >> 8 & 0x80).astype(np.uint8)


def _as_floats(halves: Halves) -> Floats:
    return (halves.astype(np.uint32) << 16).view(np.float32)


def _stretches(start: int, count: int, columns: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where the run enters a tile, counted from its start, and the number of that tile."""
    rows = np.arange(start // columns, (start + count - 1) // columns + 1)
    edges = (rows[:, None] * columns + np.arange(0, columns, TILE)).ravel()
    entries = np.append(start, edges[(edges > start) & (edges < start + count)])
    row, column = np.divmod(entries, columns)
    return entries - start, row // TILE * tile_count(columns) + column // TILE
