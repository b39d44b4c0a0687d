"""A checkpoint in memory under deltas that are not written into it yet, and the pass that finds them."""

import threading
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Content, Memory, blocks_of, copy_block
from pulse_cli.checkpoints.hashing import Block, scan
from pulse_cli.formats.layout import BLOCK, DTYPE_BITS, Spec, block_count
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta, is_worth_indices
from pulse_cli.kernels.words import Bytes
from pulse_cli.pools import Threads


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
        kernel().write(self.delta, self.memory.data)
        return self.memory


def folded(checkpoint: Checkpoint) -> Checkpoint:
    """Write the deltas into the memory beneath them. Any other view of that memory is then void."""

    def fold(segment: Segment) -> Segment:
        return segment._replace(content=segment.content.fold()) if isinstance(segment.content, Updated) else segment

    return replace(checkpoint.mapped(fold), expected=checkpoint.expected)


def element_type(spec: Spec) -> np.dtype:
    return np.dtype(f"<u{max(DTYPE_BITS.get(spec.dtype, 8) // 8, 1)}")


def _differences(old: Bytes, new: np.ndarray) -> np.ndarray:
    """The rising positions of the elements that differ within one block."""
    found = kernel().differences(old, new.view(np.uint8), min(new.itemsize, 4))
    return np.unique(found // 2) if new.itemsize == 8 else found


def sparse_between(old: Content, new: Content, dtype: np.dtype) -> Delta:
    pieces = []
    for number, (before, after) in enumerate(zip(blocks_of(old), blocks_of(new), strict=True)):
        found = _differences(before, elements := after.view(dtype))
        pieces.append(Delta(found.astype(np.int64) + number * BLOCK // dtype.itemsize, elements.take(found)))
    return Delta.joined(pieces)


class _Search:
    """Gathers one segment's delta from its blocks, which come in any order."""

    def __init__(self, spec: Spec, base: Content | None) -> None:
        self._size, self._dtype, self._base = spec.size, element_type(spec), base
        self._pieces: dict[int, Delta] = {}  # by block, and counted from its start
        self._whole: Bytes | None = None  # the other blocks go straight to their place
        self._counts: list[int] = []

    def add(self, block: Block, lock: threading.Lock) -> None:
        if block.base is not None:
            new = block.data.view(self._dtype)
            found = _differences(block.base, new)
            self._counts.append(len(found))
            if is_worth_indices(len(found), len(new), new.itemsize):
                self._pieces[block.number] = Delta(found, new.take(found))
                return
        with lock:
            if self._whole is None:
                self._whole = np.empty(self._size, np.uint8)
        self._whole[block.number * BLOCK : (block.number + 1) * BLOCK] = block.data

    def finish(self) -> Delta:
        if self._whole is None:
            return self._joined()
        if self._base is not None:
            self._fill(self._whole, self._base)
            # Only where a few blocks are dense: near the balance, both forms at once would be the peak of memory.
            if is_worth_indices(4 * sum(self._counts), self._size // self._dtype.itemsize, self._dtype.itemsize):
                return sparse_between(self._base, Memory(self._whole), self._dtype)
        return Delta.whole(self._whole.view(self._dtype))

    def _fill(self, whole: Bytes, base: Content) -> None:
        while self._pieces:
            number, piece = self._pieces.popitem()
            copy_block(base, number, block := whole[number * BLOCK : (number + 1) * BLOCK])
            kernel().write(piece, block)

    def _joined(self) -> Delta:
        count = sum(self._counts)
        indices, values, end = np.empty(count, np.int64), np.empty(count, self._dtype), 0
        for number in range(block_count(self._size)):
            piece = self._pieces.pop(number)
            place = slice(end, end := end + len(piece.values))
            indices[place], values[place] = piece.indices, piece.values
            indices[place] += number * BLOCK // values.itemsize
        return Delta(indices, values)


def find_deltas(target: Checkpoint, bases: Mapping[tuple[str, Spec], Content], threads: Threads) -> list[Delta]:
    """For each segment of the target, its delta over the base of the same file and spec.

    A delta is whole if there is no such base. Raises DecodeError if the target does not verify.
    """
    beside = [bases.get((path, segment.spec)) for path, segment in target.segments()]
    searches = [_Search(segment.spec, base) for (_, segment), base in zip(target.segments(), beside, strict=True)]
    lock = threading.Lock()
    scan(target, threads, "decode", lambda block: searches[block.place].add(block, lock), beside)
    searches.reverse()
    return [searches.pop().finish() for _ in beside]  # each lets go of its pieces before the next


def tensor_contents(checkpoint: Checkpoint) -> dict[tuple[str, Spec], Content]:
    return {(path, s.spec): s.content for path, s in checkpoint.segments() if s.spec.is_tensor and s.spec.size}


def in_memory(target: Checkpoint, base: Checkpoint, threads: Threads) -> Checkpoint:
    """The verified target, as deltas over a base in memory wherever that has the tensor. Raises DecodeError."""
    bases = {place: content for place, content in tensor_contents(base).items() if isinstance(content, Memory)}
    deltas = iter(find_deltas(target, bases, threads))

    def held(path: str, spec: Spec, delta: Delta) -> Segment:
        below = bases.get((path, spec))
        return Segment(spec, Updated(below, delta) if below else Memory(delta.values.view(np.uint8)))

    files = {path: [held(path, s.spec, next(deltas)) for s in segments] for path, segments in target.files.items()}
    return Checkpoint("the copy in memory", files, expected=target.expected, is_tensors_only=target.is_tensors_only)
