"""Which elements of a tensor one rank holds."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from pulse_cli.formats.errors import InputError
from pulse_cli.kernels.deltas import Delta
from pulse_cli.weights.placement import Copy, Placement, View, from_parts
from pulse_cli.weights.tensors import attached_part, is_partitioned, local_part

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

    @functools.cached_property
    def placement(self) -> Placement:
        return _placement(self)

    def cut(self, delta: Delta) -> Delta:
        """The part of the whole tensor's delta that falls here, counted within the slice."""
        return delta if self.is_whole else self.placement.to_held(delta)


@functools.lru_cache(1024)
def _placement(part: Slice) -> Placement:
    """One copy for each choice of a run along every dimension."""

    def view(shape: tuple[int, ...], runs: Runs) -> View:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        offset = sum(start * stride for (start, _), stride in zip(runs, strides, strict=True))
        return View(offset, tuple(end - start for start, end in runs), strides)

    own_runs = [end_to_end(end - start for start, end in runs) for runs in part.runs]
    boxes = zip(itertools.product(*part.runs), itertools.product(*own_runs), strict=True)
    copies = [Copy(view(part.shape, box), view(part.own_shape, own)) for box, own in boxes]
    return Placement(tuple(copy for copy in copies if copy.source.elements), part.elements)


def end_to_end(sizes: Iterable[int]) -> Runs:
    return tuple(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def assembled(parts: Sequence[tuple[Slice, Delta]]) -> Delta:
    """The delta of a whole tensor, from those of slices that cover it."""
    first, delta = parts[0]
    if first.is_whole:
        return delta
    return from_parts([(part.placement, delta) for part, delta in parts], math.prod(first.shape))


def cover(slices: Sequence[Slice]) -> bool:
    """Whether these distinct slices make up their tensor. Those of a mesh are either equal or apart."""
    return len({part.shape for part in slices}) == 1 and sum(p.elements for p in slices) == math.prod(slices[0].shape)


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
