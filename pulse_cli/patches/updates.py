"""A checkpoint in memory under deltas that are not written into it yet, and the pass that finds them."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Content, Memory, blocks_of, copy_block
from pulse_cli.checkpoints.hashing import Stretch, scan
from pulse_cli.formats.layout import BLOCK, DTYPE_BITS, Spec
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta, is_worth_indices
from pulse_cli.kernels.words import Bytes
from pulse_cli.pools import Threads

_ELEMENT_TYPES = {name: np.dtype(f"<u{max(bits // 8, 1)}") for name, bits in DTYPE_BITS.items()}


class Updated:
    """Bytes in memory under one delta, which counts whole elements. Over another, the two deltas merge."""

    def __init__(self, below: "Memory | Updated", delta: Delta) -> None:
        self.size: int = below.size
        self.memory: Memory = below.memory if isinstance(below, Updated) else below
        self.delta: Delta = delta
        if isinstance(below, Updated):
            self.delta = below.delta.then(delta, self.size // delta.values.itemsize)

    def block(self, index: int, buffer: Bytes) -> Bytes:
        if self.delta.is_empty:
            return self.memory.block(index, buffer)
        if not self.delta.needs_base:
            return self.delta.values.view(np.uint8)[index * BLOCK : (index + 1) * BLOCK]
        copy_block(self.memory, index, buffer)
        kernel().write(self.delta, buffer, index * BLOCK)
        return buffer

    def sparse(self) -> Delta:
        """The changes with their int64 indices, however many they are."""
        return sparse_between(self.memory, self, self.delta.values.dtype) if self.delta.is_whole else self.delta

    def fold(self) -> Memory:
        if not self.delta.needs_base:
            return Memory(self.delta.values.view(np.uint8))
        if self.delta.is_whole:
            kernel().write(self.delta, self.memory.data)
        elif not self.delta.is_empty:  # `write` would first search for the part that falls into the memory
            indices, values, _ = self.delta
            kernel().scatter(self.memory.data.view(values.dtype), indices.astype(np.int64, copy=False), values)
        return self.memory


def folded(checkpoint: Checkpoint) -> Checkpoint:
    """Write the deltas into the memory beneath them. Any other view of that memory is then void."""

    def fold(segment: Segment) -> Segment:
        spec, content, tag = segment
        return Segment(spec, content.fold(), tag) if isinstance(content, Updated) else segment

    return replace(checkpoint.mapped(fold), expected=checkpoint.expected)


def element_type(spec: Spec) -> np.dtype:
    return _ELEMENT_TYPES.get(spec.dtype, _ELEMENT_TYPES["U8"])


def _in_elements(positions: np.ndarray, width: int, elements: np.ndarray) -> Delta:
    """The elements that hold the words at these rising positions."""
    indices = positions if width == elements.itemsize else np.unique(positions // (elements.itemsize // width))
    return Delta(indices, elements.take(indices))


def sparse_between(old: Content, new: Content, dtype: np.dtype) -> Delta:
    pieces = []
    for number, (before, after) in enumerate(zip(blocks_of(old), blocks_of(new), strict=True)):
        words = kernel().differences(before, after, width := min(dtype.itemsize, 4))
        found, values, _ = _in_elements(words, width, after.view(dtype))
        pieces.append(Delta(found.astype(np.int64) + number * BLOCK // dtype.itemsize, values))
    return Delta.joined(pieces)


class _Gatherer:
    """Makes each segment's new content from the stretches of a scan, which come in any order."""

    def __init__(self, specs: Sequence[Spec], bases: Sequence[Memory | None]) -> None:
        self._specs, self._bases, self._lock = specs, bases, threading.Lock()
        self._sparse: list[dict[tuple[int, int], Delta]] = [{} for _ in specs]  # by the range of bytes they cover
        self._wholes: dict[int, Bytes] = {}  # all other bytes go straight to their place
        self._dense_counts = [0] * len(specs)

    def add(self, stretch: Stretch) -> None:
        lasts, firsts = dict(stretch.blocks), dict(reversed(stretch.blocks))
        ranges, starts = [], [0]
        for place, last in lasts.items():
            start, end = firsts[place] * BLOCK, min((last + 1) * BLOCK, self._specs[place].size)
            ranges.append((place, start, end))
            starts.append(starts[-1] + end - start)
        if stretch.changes is None:
            for (place, start, end), at in zip(ranges, starts, strict=False):
                self._keep_whole(place, start, stretch.data[at : at + end - start], 0)
            return
        (positions, values, _), width = stretch.changes, stretch.words.width
        cuts = positions.searchsorted(np.array(starts, positions.dtype) // width).tolist()
        for (place, start, end), at, (first, last) in zip(ranges, starts, pairwise(cuts), strict=False):
            dtype = element_type(self._specs[place])
            is_sparse = is_worth_indices(last - first, (end - start) // dtype.itemsize, dtype.itemsize)
            if is_sparse and dtype.itemsize == width:  # as usual
                indices = np.add(positions[first:last], (start - at) // width, dtype=np.int64)
                self._sparse[place][start, end] = Delta(indices, values[first:last].copy())
                continue
            own = Delta(positions[first:last] - at // width, values[first:last])
            data = stretch.data[at : at + end - start] if len(stretch.data) else self._rebuilt(place, start, end, own)
            if is_sparse:
                found, new, _ = _in_elements(own.indices, width, data.view(dtype))
                self._sparse[place][start, end] = Delta(found.astype(np.int64) + start // dtype.itemsize, new)
            else:
                self._keep_whole(place, start, data, last - first)

    def _rebuilt(self, place: int, start: int, end: int, changes: Delta) -> Bytes:
        base = self._bases[place]
        assert base
        kernel().write(changes, data := base.data[start:end].copy())
        return data

    def _keep_whole(self, place: int, start: int, data: Bytes, changes: int) -> None:
        with self._lock:
            self._dense_counts[place] += changes
            if place not in self._wholes:
                self._wholes[place] = np.empty(self._specs[place].size, np.uint8)
        self._wholes[place][start : start + len(data)] = data

    def take(self, place: int) -> Memory | Updated:
        """It lets go of the segment's pieces, so that they and the results are never all held at once."""
        base, whole, pieces = self._bases[place], self._wholes.pop(place, None), self._sparse[place]
        if base is None:
            return Memory(np.empty(0, np.uint8) if whole is None else whole)
        if whole is None:
            return Updated(base, Delta.joined([pieces.pop(span) for span in sorted(pieces)]))
        dtype, changes = element_type(self._specs[place]), self._dense_counts[place]
        while pieces:
            (start, end), piece = pieces.popitem()
            whole[start:end] = base.data[start:end]
            kernel().write(piece, whole)
            changes += len(piece.values)
        # Only where little is dense: near the balance, both forms at once would be the peak of memory.
        if is_worth_indices(4 * changes, base.size // dtype.itemsize, dtype.itemsize):
            return Updated(base, sparse_between(base, Memory(whole), dtype))
        return Updated(base, Delta.whole(whole.view(dtype)))


def in_memory(target: Checkpoint, base: Checkpoint, threads: Threads) -> Checkpoint:
    """The verified target, as deltas over a base in memory wherever that has the tensor. Raises DecodeError."""
    held = {
        (path, spec): content
        for path, (spec, content, _) in base.segments()
        if spec.dtype and spec.size and isinstance(content, Memory)
    }
    bases = [held.get((path, segment.spec)) for path, segment in target.segments()]
    gatherer = _Gatherer([segment.spec for _, segment in target.segments()], bases)
    scan(target, threads, "decode", bases=bases, sink=gatherer.add, detail="changes")
    contents = map(gatherer.take, range(len(bases)))
    files = {path: [Segment(s.spec, next(contents)) for s in segments] for path, segments in target.files.items()}
    return Checkpoint("the copy in memory", files, expected=target.expected, is_tensors_only=target.is_tensors_only)
