"""The way of a checkpoint's tensor into an engine's memory: copies from one strided view to another."""

import math
from typing import NamedTuple, Self

import torch


class View(NamedTuple):
    """Elements of a storage."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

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


class Copy(NamedTuple):
    """Both views have the same sizes, and the source has no repeats."""

    source: View
    target: View

    @property
    def is_shift(self) -> bool:
        """Whether it moves a run of elements without gaps, and keeps their order."""
        steps = zip(self.source.sizes, self.source.strides, self.target.strides, strict=True)
        return self.source.span == self.source.elements and all(size == 1 or a == b for size, a, b in steps)

    def carry(self, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For places in the source's storage: where each goes in the target's, and whether it goes at all."""
        rest = places - self.source.offset
        is_copied = (rest >= 0) & (rest < self.source.span)
        if self.is_shift:
            return rest + self.target.offset, is_copied
        moved = torch.full_like(places, self.target.offset)
        axes = zip(self.source.strides, self.source.sizes, self.target.strides, strict=True)
        for stride, size, target_stride in sorted((axis for axis in axes if axis[1] > 1), reverse=True):
            steps = rest // stride
            is_copied &= steps < size
            moved += steps * target_stride
            rest -= steps * stride
        return moved, is_copied & (rest == 0)


class Landing(NamedTuple):
    """The copies that took (part of) a tensor to one storage. The first reads the tensor itself, from offset 0."""

    name: str
    copies: tuple[Copy, ...]

    @property
    def bounds(self) -> View:
        """The tensor's elements lie within this."""
        return self.copies[-1].target

    def then(self, copy: Copy) -> "Landing":
        last = self.copies[-1]
        first, end = copy.source.offset, copy.source.offset + copy.source.span
        takes_it_all = first <= last.target.offset and last.target.offset + last.target.span <= end
        if copy.is_shift and takes_it_all and copy.target.dtype == last.target.dtype:  # loaded aside, then moved in
            moved = last.target._replace(offset=last.target.offset + copy.target.offset - first)
            return self._replace(copies=(*self.copies[:-1], Copy(last.source, moved)))
        return self._replace(copies=(*self.copies, copy))

    def carry(self, indices: torch.Tensor, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The places and values, in the storage, of those of the tensor's elements that arrive there."""
        arrives = torch.ones_like(indices, dtype=torch.bool)
        for copy in self.copies:
            indices, is_copied = copy.carry(indices)
            arrives &= is_copied
            values = tuple(value.to(copy.target.dtype) for value in values)
        columns = (indices, *map(as_bits, values))
        return columns if arrives.all() else tuple(column[arrives] for column in columns)


BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Integers, since NaN equals nothing, and FP8 cannot be indexed."""
    return tensor.view(BITS[tensor.dtype.itemsize])
