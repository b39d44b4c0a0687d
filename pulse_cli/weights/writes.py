"""The write that brings one tensor of a model to a segment's bits, and the write that undoes it.

A few changes wait as indices and values. Many are not copied at all: the write reads the segment, and
its undo reads the base beneath it, so both must stay as they are until the commit is over.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import Memory, blocks_of
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels import devices
from pulse_cli.kernels.choice import kernel
from pulse_cli.patches.updates import Updated
from pulse_cli.weights.tensors import from_bits, local_part, to_tensor, torch_dtype

_HOST = torch.device("cpu")
_WORTH_OWN_PAGES = 1 << 18  # bytes
_MOST_SPARSE = 1 / 16  # of a tensor; by then the changes touch nearly every cache line, so a copy is as fast

_Piece = tuple[int, torch.Tensor]  # a flat index, and the bits from there on


class Write(NamedTuple):
    device: torch.device
    size: int
    do: Callable[[], object]
    undo: Callable[[], object]


def planned_write(held: torch.Tensor, wanted: Segment) -> Write | None:
    """None if the tensor has those bits already."""
    content = wanted.content
    if isinstance(content, Memory) and _words_if_equal(held, wanted, content) is not None:
        return None
    if isinstance(content, Updated) and not content.delta.is_whole:
        words = _words_if_equal(held, wanted, content.memory)
        if words is not None:
            return _write_of_delta(words, content)
    return _write_of_difference(held, wanted)


def _words_if_equal(held: torch.Tensor, wanted: Segment, base: Memory) -> np.ndarray | None:
    """The memory of a plain tensor on the host, if it has the dtype and the bits of the base."""
    if isinstance(held, DTensor) or not devices.is_on_host(held) or not held.is_contiguous():
        return None
    if held.dtype != torch_dtype(wanted.spec):
        return None
    words = devices.bits_of(held).numpy().reshape(-1)
    data, width = words.view(np.uint8), min(words.itemsize, 4)
    for start in range(0, base.size, BLOCK):
        if len(kernel().differences(base.data[start : start + BLOCK], data[start : start + BLOCK], width)):
            return None
    return words


def _write_of_delta(words: np.ndarray, content: Updated) -> Write | None:
    """Without drift, the changes are known already."""
    indices, values = content.delta.indices.astype(np.int64, copy=False), content.delta.values

    def undo() -> None:
        kernel().scatter(words, indices, content.memory.data.view(words.dtype)[indices])

    return Write(_HOST, len(indices), partial(kernel().scatter, words, indices, values), undo) if len(indices) else None


def _write_of_difference(held: torch.Tensor, wanted: Segment) -> Write | None:
    target = devices.bits_of(local_part(held))
    flat = target.contiguous().view(-1)
    pieces: Callable[[], Iterable[_Piece]] = partial(_pieces, held, wanted)
    if isinstance(held, DTensor):  # cutting a shard out is too slow for the commit
        pieces = [(start, bits.cpu()) for start, bits in pieces()].copy
    if (changes := _few_changes(pieces(), flat)) is None:
        return Write(target.device, len(flat), partial(_replace, target, pieces), _undo(held, flat, wanted))
    indices, values = changes
    if not len(indices):
        return None
    do, undo = (devices.prepared_scatter(target, indices, bits) for bits in (values, flat[indices]))
    return Write(target.device, len(indices), do, undo)


def _undo(held: torch.Tensor, flat: torch.Tensor, wanted: Segment) -> Callable[[], object]:
    """The base and the tensor's drift from it; or, if it is far from any base, a copy on the host."""
    target = devices.bits_of(local_part(held))
    if isinstance(wanted.content, Updated):
        base = partial(_pieces, held, Segment(wanted.spec, wanted.content.memory))
        if (drift := _few_changes(base(), flat)) is not None:
            indices, _ = drift
            restore_drift = devices.prepared_scatter(target, indices, flat[indices])

            def undo() -> None:
                _replace(target, base)
                restore_drift()

            return undo
    return partial(_replace, target, [(0, _host_copy(flat))].copy)


def _host_copy(flat: torch.Tensor) -> torch.Tensor:
    """In pages of its own, which go back to the system. malloc would keep a whole model's worth for this thread."""
    if flat.nbytes < _WORTH_OWN_PAGES:
        return flat.to("cpu", copy=True)
    return torch.frombuffer(mmap.mmap(-1, flat.nbytes, mmap.MAP_PRIVATE), dtype=flat.dtype).copy_(flat)


def _pieces(held: torch.Tensor, segment: Segment) -> Iterator[_Piece]:
    """A segment's bits as this rank's part of a tensor would hold them. Each piece lasts until the next."""
    if isinstance(held, DTensor) or not held.is_contiguous() or not segment.spec.size:
        whole = to_tensor(segment).to(held.dtype)
        if isinstance(held, DTensor):
            whole = distribute_tensor(whole, held.device_mesh, held.placements, src_data_rank=None).to_local()
        yield 0, devices.bits_of(whole).contiguous().view(-1)
        return
    start = 0
    for block in blocks_of(segment.content):
        bits = devices.bits_of(from_bits(block, segment.spec).to(held.dtype))
        yield start, bits
        start += len(bits)


def _few_changes(pieces: Iterable[_Piece], flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Where the pieces differ from a tensor, and their values there. None as soon as those are many."""
    indices, values, count = [], [], 0
    for start, bits in pieces:
        found, new = devices.compact(bits.to(flat.device), flat[start : start + len(bits)])
        if (count := count + len(found)) > _MOST_SPARSE * len(flat):
            return None
        indices.append(found.add_(start))
        values.append(new)
    return torch.cat(indices), torch.cat(values)


@torch.inference_mode()
def _replace(target: torch.Tensor, pieces: Callable[[], Iterable[_Piece]]) -> None:
    for start, bits in pieces():
        if len(bits) == target.numel():
            target.copy_(bits.view(target.shape))
        else:
            target.view(-1)[start : start + len(bits)].copy_(bits)
