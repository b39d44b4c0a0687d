"""The index arithmetic between a saved tensor and the memory that holds it: copies from one strided view to another.

Tiles, the slices of ranks and the moves of an engine's loader are all such copies.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from pulse_cli.kernels.deltas import Delta
from pulse_cli.weights.casts import cast_words


class View(NamedTuple):
    """Elements of a storage."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype = torch.uint8  # it matters only where a copy casts

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def elements(self) -> int:
        return math.prod(self.sizes)

    @property
    def span(self) -> int:
        """From its first element to its last, with the gaps."""
        return 1 + sum((size - 1) * stride for stride, size in self.axes) if self.elements else 0

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The stride and size of each axis that has more than one step, the widest first."""
        axes = [(stride, size) for stride, size in zip(self.strides, self.sizes, strict=True) if size > 1]
        return sorted(axes, reverse=True)

    @property
    def has_repeats(self) -> bool:
        """Whether two indices may name one element, as after `expand`."""
        reach = 0
        for stride, size in reversed(self.axes):
            if stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def may_overlap(self, other: "View") -> bool:
        start, other_start = self.offset * self.dtype.itemsize, other.offset * other.dtype.itemsize
        end, other_end = start + self.span * self.dtype.itemsize, other_start + other.span * other.dtype.itemsize
        return max(start, other_start) < min(end, other_end)

    def within(self, words: np.ndarray) -> np.ndarray:
        strides = [stride * words.itemsize for stride in self.strides]
        return np.ndarray(self.sizes, words.dtype, words, self.offset * words.itemsize, strides)


@dataclass(frozen=True)
class Copy:
    """Both views have the same sizes, and the source has no repeats."""

    source: View
    target: View

    @functools.cached_property
    def is_shift(self) -> bool:
        """Whether it moves a run of elements without gaps, and keeps their order."""
        steps = zip(self.source.sizes, self.source.strides, self.target.strides, strict=True)
        return self.source.span == self.source.elements and all(size == 1 or a == b for size, a, b in steps)

    @functools.cached_property
    def bounds(self) -> tuple[int, int]:
        """Of the source."""
        return self.source.offset, self.source.offset + self.source.span

    def carry(self, delta: Delta) -> Delta:
        """Those of the source's sparse changes that are copied, as the target's. The values may have several rows."""
        first, last = delta.indices.searchsorted(self.bounds).tolist()
        indices, values = delta.indices[first:last], delta.values[..., first:last]
        if self.source.dtype != self.target.dtype:
            values = cast_words(values, self.source.dtype, self.target.dtype)
        if self.is_shift:
            return Delta(indices + (self.target.offset - self.source.offset), values)
        rest, moved = indices - self.source.offset, np.full_like(indices, self.target.offset)
        is_copied = np.ones(len(indices), np.bool_)
        axes = zip(self.source.strides, self.source.sizes, self.target.strides, strict=True)
        for stride, size, target_stride in sorted((axis for axis in axes if axis[1] > 1), reverse=True):
            steps = rest // stride
            is_copied &= steps < size
            moved += steps * target_stride
            rest -= steps * stride
        is_copied &= rest == 0
        return Delta(moved[is_copied], values[..., is_copied])


@dataclass(frozen=True)
class Placement:
    """Copies side by side, which fill a flat tensor of this many `elements` from a saved one."""

    copies: tuple[Copy, ...]
    elements: int

    @functools.cached_property
    def start(self) -> int | None:
        """Within the saved tensor, if it is one run of that."""
        return self.copies[0].source.offset if len(self.copies) == 1 and self.copies[0].is_shift else None

    @functools.cached_property
    def _back(self) -> list[Copy]:
        return [Copy(copy.target, copy.source) for copy in self.copies]

    def to_held(self, delta: Delta) -> Delta:
        """The part of the saved tensor's delta that falls here. It may share its memory."""
        if not delta.is_whole:
            return self.copies[0].carry(delta) if self.start is not None else _carried(self.copies, delta)
        if self.start is not None:
            return Delta.whole(delta.values[self.start : self.start + self.elements])
        return Delta.whole(_filled(np.empty(self.elements, delta.values.dtype), self.copies, delta.values))

    def to_saved(self, delta: Delta) -> Delta:
        """Always sparse."""
        return _carried(self._back, Delta(np.arange(self.elements), delta.values) if delta.is_whole else delta)


def from_parts(parts: Sequence[tuple[Placement, Delta]], elements: int) -> Delta:
    """The delta of a saved tensor, from those of placements that cover it."""
    if all(delta.is_whole or not part.elements for part, delta in parts):
        values = np.empty(elements, parts[0][1].values.dtype)
        for part, delta in parts:
            _filled(values, part._back, delta.values)
        return Delta.whole(values)
    starts = [part.start for part, delta in parts if part.start is not None and not delta.is_whole]
    if len(starts) < len(parts):
        return _sorted(Delta.joined([part.to_saved(delta) for part, delta in parts]))
    indices, values, _ = Delta.joined([delta for _, delta in parts])  # runs, as under FSDP2, move all at once
    return _sorted(Delta(indices + np.array(starts).repeat([len(delta.indices) for _, delta in parts]), values))


def through(copies: Sequence[Copy], delta: Delta) -> Delta:
    """By copies of which each reads what the one before has written. The result is in no order."""
    for copy in copies:
        delta = copy.carry(_sorted(delta))
    return delta


def _carried(copies: Sequence[Copy], delta: Delta) -> Delta:
    if not copies:
        return Delta.whole(delta.values[:0])
    return _sorted(Delta.joined([copy.carry(delta) for copy in copies]))


def _filled(target: np.ndarray, copies: Iterable[Copy], source: np.ndarray) -> np.ndarray:
    for copy in copies:
        copy.target.within(target)[...] = copy.source.within(source)
    return target


def _sorted(delta: Delta) -> Delta:
    if (delta.indices[1:] > delta.indices[:-1]).all():
        return delta
    order = np.argsort(delta.indices, kind="stable")
    return Delta(delta.indices[order], delta.values[..., order])
