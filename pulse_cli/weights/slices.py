"""Which elements of a tensor one rank holds. This is all the index arithmetic that there is across ranks."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from pulse_cli.formats.errors import InputError
from pulse_cli.kernels.deltas import Delta
from pulse_cli.weights.tensors import attached_part, is_partitioned, local_part

Indices = NDArray[np.int64]
Runs = tuple[tuple[int, int], ...]
"""Starts and ends along one dimension. There are several where two meshes shard the same dimension."""


@dataclass(frozen=True)
class Slice:
    shape: tuple[int, ...]  # of the whole
    runs: tuple[Runs, ...]

    @classmethod
    @functools.lru_cache(1024)
    def whole(cls, elements: int) -> "Slice":
        return cls((elements,), (((0, elements),),))

    @functools.cached_property
    def own_shape(self) -> tuple[int, ...]:
        return tuple(sum(end - start for start, end in runs) for runs in self.runs)

    @functools.cached_property
    def elements(self) -> int:
        return math.prod(self.own_shape)

    @functools.cached_property
    def is_whole(self) -> bool:
        return self.own_shape == self.shape

    def cut(self, delta: Delta) -> Delta:
        """The part of the whole tensor's delta that falls here, counted within the slice."""
        if not self.elements:
            return Delta.whole(delta.values[:0])
        if self.is_whole:
            return delta
        if delta.is_whole:
            return Delta.whole(np.ascontiguousarray(delta.values.reshape(self.shape)[self._index()]).reshape(-1))
        if (span := self._span) is not None:
            first, last = delta.indices.searchsorted((span.start, span.stop)).tolist()
            return Delta(delta.indices[first:last] - span.start, delta.values[first:last])
        own = []
        for size, axis, places in zip(
            self.shape, self._axes(), np.unravel_index(delta.indices, self.shape), strict=True
        ):
            inverse = np.full(size, -1)
            inverse[axis] = np.arange(len(axis))
            own.append(inverse[places])
        is_here = np.all(np.array(own) >= 0, axis=0)
        indices = np.ravel_multi_index([places[is_here] for places in own], self.own_shape)
        return _sorted(Delta(indices, delta.values[is_here]))

    def _in_whole(self, delta: Delta) -> Delta:
        indices = np.arange(self.elements) if delta.is_whole else delta.indices
        if (span := self._span) is not None:
            return Delta(indices + span.start, delta.values)
        own = np.unravel_index(indices, self.own_shape)
        places = [axis[along] for axis, along in zip(self._axes(), own, strict=True)]
        return Delta(np.ravel_multi_index(places, self.shape), delta.values)

    @functools.cached_property
    def _span(self) -> range | None:
        """Its flat indices, if they have no gap."""
        if len(self.runs[0]) != 1 or self.own_shape[1:] != self.shape[1:]:
            return None
        (start, end), row = self.runs[0][0], math.prod(self.shape[1:])
        return range(start * row, end * row)

    def _axes(self) -> list[Indices]:
        return [np.concatenate([np.arange(*run) for run in runs]) for runs in self.runs]

    def _index(self) -> tuple[Any, ...]:
        if all(len(runs) == 1 for runs in self.runs):
            return tuple(slice(*runs[0]) for runs in self.runs)
        return np.ix_(*self._axes())


def assembled(parts: Sequence[tuple[Slice, Delta]]) -> Delta:
    """The delta of a whole tensor, from those of slices that cover it."""
    first, delta = parts[0]
    if first.is_whole:
        return delta
    if not all(delta.is_whole for _, delta in parts):
        return _sorted(_joined(parts))
    values = np.empty(first.shape, delta.values.dtype)
    for part, delta in parts:
        values[part._index()] = delta.values.reshape(part.own_shape)
    return Delta.whole(values.reshape(-1))


def _joined(parts: Sequence[tuple[Slice, Delta]]) -> Delta:
    """Sparse deltas of slices without gaps, as under FSDP2, are moved to their places all at once."""
    starts = [part._span.start for part, delta in parts if part._span is not None and not delta.is_whole]
    if len(starts) < len(parts):
        return Delta.joined([part._in_whole(delta) for part, delta in parts])
    indices, values, _ = Delta.joined([delta for _, delta in parts])
    return Delta(indices + np.array(starts).repeat([len(delta.indices) for _, delta in parts]), values)


def cover(slices: Sequence[Slice]) -> bool:
    """Whether these distinct slices make up their tensor. Those of a mesh are either equal or apart."""
    return len({part.shape for part in slices}) == 1 and sum(p.elements for p in slices) == math.prod(slices[0].shape)


def _sorted(delta: Delta) -> Delta:
    if (delta.indices[1:] > delta.indices[:-1]).all():
        return delta
    order = np.argsort(delta.indices, kind="stable")
    return Delta(delta.indices[order], delta.values[order])


def own_part(value: torch.Tensor) -> torch.Tensor:
    """This rank's elements, in the order of its slice."""
    if is_partitioned(value):
        parameter: Any = value
        part: torch.Tensor = parameter.ds_tensor.detach()
        return part[: slice_of("", value).elements]  # the last ones are padded
    return local_part(value)


def placing_of(name: str, value: torch.Tensor) -> object:
    """It is equal for as long as the slice of a tensor of this shape is, and much quicker to find."""
    if isinstance(value, DTensor):
        return value.device_mesh, value.placements, attached_part(value).shape
    return slice_of(name, value)


def slice_of(name: str, value: torch.Tensor) -> Slice:
    if is_partitioned(value):
        return _partition(name, value)
    if not isinstance(value, DTensor):
        return Slice.whole(value.numel())
    if any(placement.is_partial() for placement in value.placements):
        raise InputError(f"cannot use {name}", detail="it is a partial sum, which no rank holds")
    found, held = _placed(value.device_mesh, value.placements, value.shape), attached_part(value)
    is_flat = found.is_whole or not found.elements
    if found.elements != held.numel() or not (is_flat or found.own_shape == held.shape):
        detail = f"{value.placements} gives this rank {list(found.own_shape)}, but it holds {list(held.shape)}"
        raise InputError(f"cannot tell which part of {name} this rank holds", detail=detail)
    return found


@functools.lru_cache(1024)
def _placed(mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Slice:
    if mesh.get_coordinate() is None:
        return Slice((math.prod(shape),), ((),))
    found = Slice(tuple(shape), tuple(_runs(mesh, placements, shape, dim) for dim in range(len(shape))))
    return Slice.whole(found.elements) if found.is_whole else found


def _partition(name: str, parameter: Any) -> Slice:
    size, elements = parameter.ds_tensor.ds_numel, parameter.ds_numel
    if parameter.ds_tensor.numel() != size:
        raise InputError(f"cannot use {name}", detail="ZeRO-3 keeps it on a disk", hint="publish without a group")
    start = min(size * dist.get_rank(parameter.ds_process_group), elements)
    return Slice((elements,), (((start, min(start + size, elements)),),))


def _runs(mesh: Any, placements: Sequence[Any], shape: Sequence[int], dim: int) -> Runs:
    """torch shards the numbers along one dimension as it does the tensor, so no rule of its own is repeated here."""
    along = [p if hasattr(p, "dim") and p.dim % len(shape) == dim else Replicate() for p in placements]
    numbers = torch.arange(shape[dim]).view([-1 if other == dim else 1 for other in range(len(shape))])
    own = distribute_tensor(numbers, mesh, along, src_data_rank=None).to_local().cpu().reshape(-1).numpy()
    pieces = np.split(own, np.flatnonzero(np.diff(own) != 1) + 1)
    return tuple((int(piece[0]), int(piece[-1]) + 1) for piece in pieces if len(piece))
