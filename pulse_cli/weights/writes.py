"""Writes into live weights that can be undone, and the load that makes all of them or none.

A few changes wait as indices and values. Many are not copied at all: the write reads the segment, and
its undo reads the base beneath it, so both must stay as they are until the commit is over.
"""

import contextlib
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import blocks_of
from pulse_cli.kernels import devices
from pulse_cli.kernels.checksums import Pending
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.updates import Updated, element_type
from pulse_cli.pools import call_all
from pulse_cli.weights.casts import as_tensor, as_words, cast_words
from pulse_cli.weights.tensors import torch_dtype

_WORTH_OWN_PAGES = 1 << 18  # bytes
_MOST_SPARSE = 1 / 16  # of a tensor; by then the changes touch nearly every cache line, so a copy is as fast

Step = Callable[[], object]


class Write(NamedTuple):
    target: torch.Tensor
    size: int
    do: Step
    undo: Step
    pending: Pending | None = None  # if it scatters on a device


@dataclass
class Load:
    """The steps of `finish` follow the writes, and those of `restore` follow their undoing."""

    writes: list[Write]
    threads: int
    finish: list[Step] = field(default_factory=list)
    restore: list[Step] = field(default_factory=list)

    def commit(self) -> None:
        """All the writes, or, if one fails or is interrupted, none."""
        on_host = sorted((w for w in self.writes if devices.is_on_host(w.target)), key=lambda write: -write.size)
        on_devices = [write for write in self.writes if not devices.is_on_host(write.target)]
        try:
            for write in on_devices:
                write.do()
            call_all([write.do for write in on_host], self.threads)
            for step in self.finish:
                step()
            for device in {write.target.device for write in on_devices if not write.target.is_cpu}:
                torch.accelerator.synchronize(device)  # or a failure would show only later
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        with contextlib.ExitStack() as undoing:  # each is tried, whatever the others do
            for step in reversed([*(write.undo for write in self.writes), *self.restore]):
                undoing.callback(step)


def scatter(target: torch.Tensor, delta: Delta, old: Callable[[], np.ndarray]) -> Write:
    """Of a sparse delta's words, at flat indices. `old` gives those that it replaces, only when they are needed."""
    indices, pending = delta.indices.astype(np.int64, copy=False), None
    if devices.is_on_host(target) and target.is_contiguous():
        do: Step = partial(kernel().scatter, as_words(target), indices, np.ascontiguousarray(delta.values))
    else:
        bits = devices.bits_of(target)
        places = as_tensor(indices, torch.int64).to(bits.device)
        pending = Pending(indices, places, as_tensor(delta.values, bits.dtype).to(bits.device))
        do = devices.prepared_scatter(bits, places, pending.values)
    return Write(target, len(indices), do, lambda: scatter(target, Delta(indices, old()), old).do(), pending)


def planned_write(held: torch.Tensor, wanted: Segment, *, has_base: bool = False) -> Write | None:
    """None if the tensor has those bits already. Unless it is known that it `has_base`, it is compared on the host."""
    content, words, drift = wanted.content, None, None
    if not has_base:
        words = as_words(held) if devices.is_on_host(held) else _host_copy(held)
    if isinstance(content, Updated):
        base = partial(_blocks, Segment(wanted.spec, content.memory), held.dtype)
        drift = None if words is None else _few_changes(base(), words)
        if has_base or (drift is not None and drift.is_empty):
            return _write_over_base(held, wanted, content)
    assert words is not None
    if (changes := _few_changes(_blocks(wanted, held.dtype), words)) is not None:
        return None if changes.is_empty else scatter(held, changes, words[changes.indices].copy)
    if drift is None:  # it is far from any base
        copy = _host_copy(held) if devices.is_on_host(held) else words
        return _replacement(held, wanted, partial(_replace, held, [copy].copy))
    put_back = scatter(held, Delta(drift.indices, words[drift.indices]), drift.values.copy).do

    def undo() -> None:
        _replace(held, base)
        put_back()

    return _replacement(held, wanted, undo)


def _write_over_base(held: torch.Tensor, wanted: Segment, content: Updated) -> Write | None:
    """Without drift, the changes are known already."""
    indices, values, _ = delta = content.delta
    if delta.is_empty:
        return None
    if delta.is_whole or (len(indices) > _MOST_SPARSE * held.numel() and not devices.is_on_host(held)):
        base = partial(_blocks, Segment(wanted.spec, content.memory), held.dtype)
        return _replacement(held, wanted, partial(_replace, held, base))
    cast = partial(cast_words, given=torch_dtype(wanted.spec), dtype=held.dtype)
    return scatter(held, Delta(indices, cast(values)), lambda: cast(content.memory.data.view(values.dtype)[indices]))


def _replacement(held: torch.Tensor, wanted: Segment, undo: Step) -> Write:
    return Write(held, held.numel(), partial(_replace, held, partial(_blocks, wanted, held.dtype)), undo)


def _host_copy(held: torch.Tensor) -> np.ndarray:
    """In pages of its own, which go back to the system. malloc would keep a whole model's worth for this thread."""
    bits = devices.bits_of(held)
    if bits.nbytes < _WORTH_OWN_PAGES:
        return as_words(bits.to("cpu", copy=True))
    pages = torch.frombuffer(mmap.mmap(-1, bits.nbytes, mmap.MAP_PRIVATE), dtype=bits.dtype)
    return as_words(pages.view(bits.shape).copy_(bits))


def _blocks(segment: Segment, dtype: torch.dtype) -> Iterator[np.ndarray]:
    """A segment's words as a tensor of this dtype would hold them. Each block lasts until the next."""
    given, word = torch_dtype(segment.spec), element_type(segment.spec)
    return (cast_words(block.view(word), given, dtype) for block in blocks_of(segment.content))


def _few_changes(blocks: Iterable[np.ndarray], words: np.ndarray) -> Delta | None:
    """Where the blocks differ from the words, and their values there. None as soon as those are many."""
    pieces, start, count = [], 0, 0
    for block in blocks:
        own = words[start : start + len(block)]
        if words.itemsize <= 4:
            pieces.append(Delta(*kernel().changes(own, block, start, False)))
        else:
            found = np.flatnonzero(own != block)
            pieces.append(Delta(found + start, block[found]))
        start, count = start + len(block), count + len(pieces[-1].values)
        if count > _MOST_SPARSE * len(words):
            return None
    return Delta.joined(pieces) if pieces else Delta.whole(words)


@torch.inference_mode()
def _replace(held: torch.Tensor, blocks: Callable[[], Iterable[np.ndarray]]) -> None:
    bits, start = devices.bits_of(held), 0
    flat = bits.view(-1) if bits.is_contiguous() else torch.empty(bits.numel(), dtype=bits.dtype, device="cpu")
    for block in blocks():
        flat[start : start + len(block)].copy_(as_tensor(block, bits.dtype))
        start += len(block)
    if not bits.is_contiguous():
        bits.copy_(flat.view(bits.shape))
