"""Whole tensors whose bytes lie in pieces: runs of several files, boxes of a mesh, or strided views."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from pulse_cli.checkpoints.contents import FileRange
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels.words import Bytes

Shape = tuple[int, ...]
Box = list[range]

_LONGEST_READ = 4 * BLOCK


class Seekable:
    """A content that can be read from any byte."""

    size: int

    @abstractmethod
    def read_into(self, offset: int, buffer: Bytes) -> None: ...

    def block(self, index: int, buffer: Bytes) -> Bytes:
        self.read_into(index * BLOCK, buffer)
        return buffer


Run = Seekable | FileRange


class Piece(NamedTuple):
    """A box of a tensor. `strides` count elements of the run."""

    start: Shape
    shape: Shape
    strides: Shape
    run: Run


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def cut(run: Run, offset: int, size: int) -> Run:
    if not 0 <= offset <= run.size - size:
        raise ValueError("it reaches past the data that holds it")
    if isinstance(run, FileRange):
        return run.file.part(run.offset + offset, size)
    if isinstance(run, _Joined):
        return joined([cut(part, start, length) for part, start, length in run.parts_of(offset, size)])
    return _Window(run, offset, size)


def joined(runs: Sequence[Run]) -> Run:
    runs = [run for run in runs if run.size]
    return runs[0] if len(runs) == 1 else _Joined(runs)


def assembled(shape: Shape, width: int, pieces: Sequence[Piece]) -> Run:
    """Of pieces in the same place, the first counts. Raises ValueError unless they cover the tensor once."""
    distinct = {(piece.start, piece.shape): piece for piece in reversed(pieces) if math.prod(piece.shape)}
    pieces = [distinct[place] for place in sorted(distinct)]
    for start, sizes, _, _ in pieces:
        if any(first + size > whole for first, size, whole in zip(start, sizes, shape, strict=True)):
            raise ValueError("a slice lies outside it")
    held, elements = sum(math.prod(piece.shape) for piece in pieces), math.prod(shape)
    if held != elements:
        raise ValueError(f"its slices hold {held:,} of its {elements:,} values")
    if _lie_end_to_end(pieces, dense_strides(shape)):
        return joined([piece.run for piece in pieces])
    starts = np.array([piece.start for piece in pieces])
    ends = starts + [piece.shape for piece in pieces]
    if any(((starts < end) & (start < ends)).all(axis=1).sum() > 1 for start, end in zip(starts, ends, strict=True)):
        raise ValueError("its slices overlap")
    return _Boxes(shape, width, pieces)


def _lie_end_to_end(pieces: Sequence[Piece], strides: Shape) -> bool:
    end = 0
    for piece in pieces:
        axes = zip(piece.shape, piece.strides, dense_strides(piece.shape), strides, strict=True)
        if _offset(piece.start, strides) != end or any(size > 1 and len(set(steps)) > 1 for size, *steps in axes):
            return False
        end += math.prod(piece.shape)
    return True


def _offset(index: Sequence[int], strides: Shape) -> int:
    return sum(position * stride for position, stride in zip(index, strides, strict=True))


class Deferred(Seekable):
    """A run that is found only when it is first read."""

    def __init__(self, size: int, find: Callable[[], Run]) -> None:
        self.size, self._find = size, find
        self._run: Run | None = None

    def read_into(self, offset: int, buffer: Bytes) -> None:
        self._run = self._run or self._find()
        self._run.read_into(offset, buffer)


class _Window(Seekable):
    def __init__(self, run: Run, offset: int, size: int) -> None:
        self._run, self._offset, self.size = run, offset, size

    def read_into(self, offset: int, buffer: Bytes) -> None:
        self._run.read_into(self._offset + offset, buffer)


class _Joined(Seekable):
    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs, self._starts = runs, list(accumulate((run.size for run in runs), initial=0))
        self.size = self._starts[-1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Joined) and self._runs == other._runs

    def parts_of(self, offset: int, size: int) -> Iterator[tuple[Run, int, int]]:
        number, end = bisect_right(self._starts, offset) - 1, offset + size
        while offset < end:
            length = min(end, self._starts[number + 1]) - offset
            yield self._runs[number], offset - self._starts[number], length
            number, offset = number + 1, offset + length

    def read_into(self, offset: int, buffer: Bytes) -> None:
        for run, start, length in self.parts_of(offset, len(buffer)):
            run.read_into(start, buffer[:length])
            buffer = buffer[length:]


class _Boxes(Seekable):
    def __init__(self, shape: Shape, width: int, pieces: Sequence[Piece]) -> None:
        self._shape, self._width, self._pieces, self.size = shape, width, pieces, width * math.prod(shape)

    def read_into(self, offset: int, buffer: Bytes) -> None:
        words, first = buffer.view(f"<u{self._width}"), offset // self._width
        for box in _boxes_of(self._shape, first, first + len(words)):
            shape = tuple(map(len, box))
            out, words = words[: math.prod(shape)].reshape(shape), words[math.prod(shape) :]
            for piece in self._pieces:
                sides = zip(box, piece.start, piece.shape, strict=True)
                shared = [range(max(side.start, start), min(side.stop, start + size)) for side, start, size in sides]
                if all(shared):
                    within = (slice(a.start - b.start, a.stop - b.start) for a, b in zip(shared, box, strict=True))
                    index = [side.start - start for side, start in zip(shared, piece.start, strict=True)]
                    self._copy(piece, _offset(index, piece.strides), out[tuple(within)])

    def _copy(self, piece: Piece, first: int, out: np.ndarray) -> None:
        reaches = [(size - 1) * stride for size, stride in zip(out.shape, piece.strides, strict=True)]
        if self._width * sum(reaches) > _LONGEST_READ:  # as where the piece is transposed
            axis = reaches.index(max(reaches))
            front, back = np.split(out, [out.shape[axis] // 2], axis)
            self._copy(piece, first, front)
            self._copy(piece, first + front.shape[axis] * piece.strides[axis], back)
            return
        span = np.empty(1 + sum(reaches), out.dtype)
        piece.run.read_into(self._width * first, span.view(np.uint8))
        out[...] = np.lib.stride_tricks.as_strided(span, out.shape, [self._width * step for step in piece.strides])


def _boxes_of(shape: Shape, first: int, end: int) -> Iterator[Box]:
    """The boxes that make up a range of flat indices, in order."""
    strides = dense_strides(shape)
    while first < end:
        index = [first // stride % size for stride, size in zip(strides, shape, strict=True)]
        axis = next(axis for axis, stride in enumerate(strides) if first % stride == 0 and stride <= end - first)
        count = min(shape[axis] - index[axis], (end - first) // strides[axis])
        before = [range(position, position + 1) for position in index[:axis]]
        yield [*before, range(index[axis], index[axis] + count), *map(range, shape[axis + 1 :])]
        first += count * strides[axis]
