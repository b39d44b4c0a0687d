"""Changes as absolute values at flat indices, and a checkpoint in memory that takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Content, Memory, copy_block, read_block
from pulse_cli.checkpoints.hashing import Block, scan
from pulse_cli.formats.layout import BLOCK, DTYPE_BITS, Spec
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Bytes
from pulse_cli.workers import Workers

_old = Scratch()


class Update(NamedTuple):
    """`values` are the bits of whole elements, and `indices` rise."""

    indices: NDArray[np.int64]
    values: np.ndarray


class Updated:
    """Bytes in memory, under updates that are not written into them yet."""

    def __init__(self, below: "Memory | Updated", update: Update) -> None:
        self.size: int = below.size
        self.memory: Memory = below.memory if isinstance(below, Updated) else below
        self.updates: Sequence[Update] = [*(below.updates if isinstance(below, Updated) else ()), update]

    def block(self, index: int, buffer: Bytes) -> Bytes:
        copy_block(self.memory, index, buffer)
        for indices, values in self.updates:
            start = index * BLOCK // values.itemsize
            first, last = indices.searchsorted([start, start + BLOCK // values.itemsize])
            kernel().scatter(buffer.view(values.dtype), indices[first:last] - start, values[first:last])
        return buffer


def folded(checkpoint: Checkpoint) -> Checkpoint:
    """Write the updates into the memory beneath them. Any other view of that memory is then void."""

    def fold(segment: Segment) -> Segment:
        if not isinstance(content := segment.content, Updated):
            return segment
        for indices, values in content.updates:
            kernel().scatter(content.memory.data.view(values.dtype), indices, values)
        return segment._replace(content=content.memory)

    return replace(checkpoint.mapped(fold), expected=checkpoint.expected)


def element_type(spec: Spec) -> str:
    return f"<u{max(DTYPE_BITS.get(spec.dtype, 8) // 8, 1)}"


def find_updates(
    bases: Mapping[tuple[str, Spec], Content], target: Checkpoint, workers: Workers
) -> dict[int, Update | Bytes]:
    """By the `id` of each target segment: its update over the base of the same file and spec, or else its bytes.

    Raises DecodeError if the target does not verify.
    """
    whole = {id(s): np.empty(s.spec.size, np.uint8) for path, s in target.segments() if (path, s.spec) not in bases}
    pieces: dict[int, dict[int, Update]] = {id(s): {} for _, s in target.segments() if id(s) not in whole}

    def visit(block: Block) -> None:
        key, spec, start = id(block.segment), block.segment.spec, block.number * BLOCK
        if key in whole:
            whole[key][start : start + BLOCK] = block.data
            return
        old, new = (read_block(bases[block.path, spec], block.number, _old), block.data.view(element_type(spec)))
        found = kernel().differences(old, block.data, min(new.itemsize, 4)).astype(np.int64)
        found = np.unique(found // 2) if new.itemsize == 8 else found
        pieces[key][block.number] = Update(found + start // new.itemsize, new.take(found))

    scan(target, workers, "decode", visit)
    return whole | {key: _joined([update for _, update in sorted(blocks.items())]) for key, blocks in pieces.items()}


def _joined(updates: list[Update]) -> Update:
    return Update(np.concatenate([u.indices for u in updates]), np.concatenate([u.values for u in updates]))


def tensor_contents(checkpoint: Checkpoint) -> dict[tuple[str, Spec], Content]:
    return {(path, s.spec): s.content for path, s in checkpoint.segments() if s.spec.is_tensor and s.spec.size}


def in_memory(target: Checkpoint, base: Checkpoint, workers: Workers) -> Checkpoint:
    """The verified target, as updates over a base in memory wherever that has the tensor. Raises DecodeError."""
    bases = {place: content for place, content in tensor_contents(base).items() if isinstance(content, Memory)}
    found = find_updates(bases, target, workers)

    def held(path: str, segment: Segment) -> Segment:
        update = found[id(segment)]
        content = Updated(bases[path, segment.spec], update) if isinstance(update, Update) else Memory(update)
        return Segment(segment.spec, content)

    files = {path: [held(path, segment) for segment in segments] for path, segments in target.files.items()}
    return Checkpoint("the copy in memory", files, expected=target.expected)
