"""The numbers that a checkpoint's bits stand for: floats as they are, and FP8 weights times their scales."""

import posixpath
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.checkpoints.sensitive import scale_names
from pulse_cli.formats.layout import Spec
from pulse_cli.kernels.words import Bytes, as_bytes

Floats = NDArray[np.float32]

_SCALES_IN_MEMORY = 32  # tensors, of which the threads work on a few at a time


def _table(mantissa_bits: int, bias: int, not_finite: list[int]) -> Floats:
    """The value of each byte of an FP8 type."""
    exponent, mantissa = np.divmod(np.arange(128), 1 << mantissa_bits)
    significand = mantissa / (1 << mantissa_bits) + (exponent > 0)
    magnitudes = np.ldexp(significand, np.maximum(exponent, 1) - bias)
    table = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    table[not_finite] = np.nan
    return table


_POWERS_OF_TWO = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)

_DECODERS: dict[str, Callable[[Bytes], Floats]] = {
    "BF16": lambda data: np.left_shift(data.view("<u2"), 16, dtype=np.uint32).view(np.float32),
    "F16": lambda data: data.view("<f2").astype(np.float32),
    "F32": lambda data: data.view("<f4"),
    "F8_E4M3": _table(3, 7, [0x7F, 0xFF]).take,
    "F8_E5M2": _table(2, 15, [*range(0x7C, 0x80), *range(0xFC, 0x100)]).take,
    "F8_E4M3FNUZ": _table(3, 8, [0x80]).take,
    "F8_E5M2FNUZ": _table(2, 16, [0x80]).take,
}
_SCALE_DECODERS = _DECODERS | dict.fromkeys(["F8_E8M0", "U8"], _POWERS_OF_TWO.take)


def floats(data: Bytes, dtype: str) -> Floats:
    return _DECODERS[dtype](data)


class Scaling(NamedTuple):
    """A tensor of this `shape` has one of the `scales` for each tile of it."""

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    scales: Callable[[], Floats]

    def runs(self, start: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Where these elements enter a tile, counted from `start`, and the scale of that tile."""
        columns = self.shape[-1]
        rows = np.arange(start // columns, (start + count - 1) // columns + 1)
        edges = (rows[:, None] * columns + np.arange(0, columns, self.tile[-1])).ravel()
        entries = np.append(start, edges[(edges > start) & (edges < start + count)])
        places = np.unravel_index(entries, self.shape)
        tiles = tuple(place // length for place, length in zip(places, self.tile, strict=True))
        return entries - start, self.scales()[tiles].astype(np.float64)


class Weight(NamedTuple):
    segment: Segment
    scaling: Scaling | None = None

    @property
    def tiling(self) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
        return self.scaling[:2] if self.scaling else None


class Weights:
    """Tells a checkpoint's weights from their scales, and finds the scales of each."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        tensors = [(path, segment) for path, segment in checkpoint.segments() if segment.spec.is_tensor]
        specs = [segment.spec for _, segment in tensors]
        self.scale_names = scale_names({spec.name for spec in specs}, specs)
        self._scaled_modules = {name.rpartition(".")[0] for name in self.scale_names if "input" not in name}
        # The parts of a pipeline lie in folders of their own, and may share names.
        self._tensors = {(posixpath.dirname(path), segment.spec.name): segment for path, segment in tensors}
        self._scales = lru_cache(_SCALES_IN_MEMORY)(self._read_scales)

    def of(self, path: str, segment: Segment) -> Weight | None:
        """None if its values are not known."""
        spec = segment.spec
        if spec.dtype not in _DECODERS:
            return None
        if not spec.dtype.startswith("F8_"):
            return Weight(segment)
        module = spec.name.rpartition(".")[0]
        for name in (f"{spec.name}_scale_inv", f"{spec.name}_scale", f"{module}.scale"):
            if (key := (posixpath.dirname(path), name)) in self._tensors:
                scaling = self._scaling(spec, key)
                return Weight(segment, scaling) if scaling else None
        return None if module in self._scaled_modules else Weight(segment)

    def _scaling(self, weight: Spec, key: tuple[str, str]) -> Scaling | None:
        scales = self._tensors[key].spec
        shape, given = weight.shape or (1,), scales.shape if scales.elements != 1 else ()
        if scales.dtype not in _SCALE_DECODERS or len(given) > len(shape) or not scales.elements:
            return None
        grid = given + (1,) * (len(shape) - len(given))  # as with one scale for each row, or for each expert
        tile = tuple(map(_tile_length, shape, grid))
        return Scaling(shape, tile, partial(self._scales, key, grid)) if all(tile) else None

    def _read_scales(self, key: tuple[str, str], grid: tuple[int, ...]) -> Floats:
        spec, content, _ = self._tensors[key]
        return _SCALE_DECODERS[spec.dtype](as_bytes(read_all(content))).reshape(grid)


def _tile_length(length: int, count: int) -> int:
    """That of `count` tiles which cover a length, or 0. A last tile may be short where they are a power of two long."""
    power_of_two = 1 << (-(-length // count) - 1).bit_length()
    if -(-length // power_of_two) == count:
        return power_of_two
    return 0 if length % count else length // count
