"""Writes into live weights that can be undone, and the load that makes all of them or none.

A few changes wait as indices and values. Many are not copied at all: the write reads the segment, and
its undo reads the base beneath it, so both must stay as they are until the commit is over.
"""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import Memory, blocks_of
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels import devices
from pulse_cli.kernels.checksums import Pending
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.updates import Updated, element_type
from pulse_cli.pools import call_all
from pulse_cli.weights.casts import as_tensor, as_words, cast_words
from pulse_cli.weights.tensors import spec_of, torch_dtype

_WORTH_OWN_PAGES = 1 << 18  # bytes
_MOST_SPARSE = 1 / 16  # of a tensor; by then the changes touch nearly every cache line, so a copy is as fast

Step = Callable[[], object]


class Scatter:
    """Of a sparse delta's words, at flat indices. `old` are those that it replaces, or the base that has them.

    It is one object and no closures, since a step has thousands, and the garbage collector walks them all.
    """

    __slots__ = ("_indices", "_old", "_values", "_words", "pending", "size", "target")

    def __init__(self, target: torch.Tensor, delta: Delta, old: np.ndarray | Segment) -> None:
        self.target, self.size, self._old = target, len(delta.indices), old
        self._indices, self._values = delta.indices.astype(np.int64, copy=False), np.ascontiguousarray(delta.values)
        self.pending: Pending | None = None
        if devices.is_on_host(target) and target.is_contiguous():
            self._words = as_words(target)
        else:
            places = as_tensor(self._indices, torch.int64).to(target.device)
            values = as_tensor(self._values, devices.bits_of(target).dtype).to(target.device)
            self.pending = Pending(self._indices, places, values)

    def do(self) -> None:
        if self.pending:
            devices.prepared_scatter(devices.bits_of(self.target), self.pending.indices, self.pending.values)()
        else:
            kernel().scatter(self._words, self._indices, self._values)

    def undo(self) -> None:
        old = self._old
        if isinstance(old, Segment):
            assert isinstance(old.content, Memory)
            words = old.content.data.view(element_type(old.spec))[self._indices]
            old = cast_words(words, torch_dtype(old.spec), self.target.dtype)
        Scatter(self.target, Delta(self._indices, old), self._values).do()


class Replacement(NamedTuple):
    """Of a whole tensor. It is undone to the `old` words, and then by a scatter of how it had drifted from them."""

    target: torch.Tensor
    new: Segment
    old: Segment
    drift: Scatter | None = None
    pending: None = None

    @property
    def size(self) -> int:
        return self.target.numel()

    def do(self) -> None:
        _replace(self.target, self.new)

    def undo(self) -> None:
        _replace(self.target, self.old)
        if self.drift:
            self.drift.do()


Write = Scatter | Replacement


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


def planned_write(held: torch.Tensor, wanted: Segment, *, has_base: bool = False) -> Write | None:
    """None if the tensor has those bits already. Unless it is known that it `has_base`, it is compared on the host."""
    spec, content, _ = wanted
    if has_base and isinstance(content, Updated):
        return _write_over_base(held, wanted, Segment(spec, content.memory), content.delta)
    words, drift = as_words(held) if devices.is_on_host(held) else _host_copy(held), None
    if isinstance(content, Updated):
        drift = _few_changes(base := Segment(spec, content.memory), held.dtype, words)
        if drift is not None and drift.is_empty:
            return _write_over_base(held, wanted, base, content.delta)
    if (changes := _few_changes(wanted, held.dtype, words)) is not None:
        return None if changes.is_empty else Scatter(held, changes, words[changes.indices])
    if drift is not None:
        return Replacement(held, wanted, base, Scatter(held, Delta(drift.indices, words[drift.indices]), base))
    copy = _host_copy(held) if devices.is_on_host(held) else words  # it is far from any base
    return Replacement(held, wanted, Segment(spec_of(spec.name, held.dtype, spec.shape), Memory(copy.view(np.uint8))))


def _write_over_base(held: torch.Tensor, wanted: Segment, base: Segment, delta: Delta) -> Write | None:
    """Without drift, the changes are known already."""
    if delta.is_empty:
        return None
    if delta.is_whole or (not devices.is_on_host(held) and len(delta.indices) > _MOST_SPARSE * held.numel()):
        return Replacement(held, wanted, base)
    if (given := torch_dtype(wanted.spec)) != held.dtype:
        delta = Delta(delta.indices, cast_words(delta.values, given, held.dtype))
    return Scatter(held, delta, base)


def _host_copy(held: torch.Tensor) -> np.ndarray:
    """In pages of its own, which go back to the system. malloc would keep a whole model's worth for this thread."""
    bits = devices.bits_of(held)
    if bits.nbytes < _WORTH_OWN_PAGES:
        return as_words(bits.to("cpu", copy=True))
    pages = torch.frombuffer(mmap.mmap(-1, bits.nbytes, mmap.MAP_PRIVATE), dtype=bits.dtype)
    return as_words(pages.view(bits.shape).copy_(bits))


def _blocks(segment: Segment, dtype: torch.dtype) -> Iterator[np.ndarray]:
    """A segment's words as a tensor of this dtype would hold them. Each block lasts until the next."""
    content, given, word = segment.content, torch_dtype(segment.spec), element_type(segment.spec)
    for block in [content.data] if isinstance(content, Memory) and 0 < content.size <= BLOCK else blocks_of(content):
        yield cast_words(block.view(word), given, dtype)


def _few_changes(segment: Segment, dtype: torch.dtype, words: np.ndarray) -> Delta | None:
    """Where a segment differs from the words of a tensor, and its values there. None as soon as those are many."""
    pieces, start, count = [], 0, 0
    for block in _blocks(segment, dtype):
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
def _replace(held: torch.Tensor, segment: Segment) -> None:
    bits, start = devices.bits_of(held), 0
    flat = bits.view(-1) if bits.is_contiguous() else torch.empty(bits.numel(), dtype=bits.dtype, device="cpu")
    for block in _blocks(segment, held.dtype):
        flat[start : start + len(block)].copy_(as_tensor(block, bits.dtype))
        start += len(block)
    if not bits.is_contiguous():
        bits.copy_(flat.view(bits.shape))
