"""What a pull changed in the tensors, as the decoder listed it, kept for engines that hold the version before.

The file is pieces of 32-bit positions, old words and new words; then their table; then the table's length.
"""

import contextlib
import threading
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from pulse_cli import disk, staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import Content
from pulse_cli.checkpoints.hashing import Stretch
from pulse_cli.formats.layout import Spec, tensor
from pulse_cli.kernels.deltas import Delta

Recorded = tuple[Spec, Delta, np.ndarray]
"""A tensor of unsigned words, some of its changes, and the words that they replace."""

_MOST_CHANGED = 0.05  # of the tensors' bytes; a change takes ten bytes on the engine's device until the pause ends
_ALWAYS_FEW = 64  # bytes that changed
_LENGTH_BYTES = 8


class NeedsReloadError(Exception):
    """An engine cannot take a version as changes, and its weights are untouched. The message says why."""


class _Piece(msgspec.Struct, array_like=True):
    name: str
    shape: tuple[int, ...]
    first_word: int  # of the tensor, from which the positions count
    width: int
    count: int
    offset: int


class _Table(msgspec.Struct):
    format: Literal[1]
    base: str  # digests of the weights
    target: str
    obstacle: str | None  # why there are no pieces
    pieces: list[_Piece]


class Recorder:
    """Watches the one pass that makes `target`, and writes down how it differs from `base`."""

    def __init__(self, base: Checkpoint, base_digest: str, target: Checkpoint, workspace: Path) -> None:
        self._base_digest, self._old = base_digest, base.tensors()
        self._target, specs = target, [segment.spec for _, segment in target.segments() if segment.spec.is_tensor]
        self._starts = {
            path: list(accumulate((segment.spec.size for segment in segments), initial=0))
            for path, segments in target.files.items()
        }
        self._room = max(_MOST_CHANGED * sum(spec.size for spec in specs), _ALWAYS_FEW)
        self._file, self._pieces, self._lock = disk.Appender(workspace / "changes"), list[_Piece](), threading.Lock()
        is_alike = len(specs) == len(self._old) and set(specs) == {segment.spec for segment in self._old.values()}
        self._obstacle = None if is_alike else "the tensors' names, shapes or dtypes have changed"

    def bases(self) -> list[Content | None]:
        """What the pass must compare each segment with."""
        if self._obstacle:
            return []
        return [self._old[s.spec.name].content if s.spec.is_tensor else None for _, s in self._target.segments()]

    def see(self, stretch: Stretch) -> None:
        if self._obstacle or (stretch.changes is not None and stretch.changes.is_empty):
            return
        segments, starts, width = self._target.files[stretch.path], self._starts[stretch.path], stretch.words.width
        for place in range(bisect_right(starts, stretch.offset) - 1, len(segments)):
            if starts[place] >= stretch.offset + len(stretch.data):
                break
            if (spec := segments[place].spec).is_tensor and spec.size:
                start, end = ((at - stretch.offset) // width for at in starts[place : place + 2])
                self._add(spec.name, spec.shape, start, end, stretch)

    def publish(self, target_digest: str, path: Path) -> None:
        """Once the pass has verified the target."""
        pieces = [] if self._obstacle else self._pieces
        table = msgspec.msgpack.encode(_Table(1, self._base_digest, target_digest, self._obstacle, pieces))
        self._file.write(table + len(table).to_bytes(_LENGTH_BYTES, "little"))
        self._file.flush()
        disk.sync(self._file.path)
        staging.publish(self._file.path, path)

    def _add(self, name: str, shape: tuple[int, ...], start: int, end: int, stretch: Stretch) -> None:
        """The tensor lies from word `start` to word `end`, counted from the stretch's beginning."""
        if stretch.changes is None or stretch.replaced is None:
            self._obstacle = "the files are laid out anew"
            return
        positions, width = stretch.changes.indices, stretch.words.width
        bounds = np.array([max(start, 0), min(end, len(stretch.data) // width)], positions.dtype)
        part = slice(*positions.searchsorted(bounds).tolist())
        if not (count := part.stop - part.start):
            return
        columns = b"".join(column[part].data for column in (positions, stretch.replaced, stretch.changes.values))
        with self._lock:
            self._room -= count * width
            if self._room < 0:
                self._obstacle = f"more than {_MOST_CHANGED:.0%} of the weights have changed"
                return
            self._pieces.append(_Piece(name, shape, -start, width, count, self._file.written))
            self._file.write(columns + bytes(-len(columns) % 4))


class ChangesFile:
    """Raises NeedsReloadError unless it holds the changes that lead to the weights with this digest."""

    def __init__(self, path: Path, target_digest: str) -> None:
        table = None
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            self._data = np.asarray(np.memmap(path, mode="r"))  # it is only ever replaced whole
            length = int.from_bytes(self._data[-_LENGTH_BYTES:].data, "little")
            table = msgspec.msgpack.decode(self._data[-_LENGTH_BYTES - length : -_LENGTH_BYTES].data, type=_Table)
        if table is None or table.target != target_digest:
            raise NeedsReloadError("no changes were recorded for this version")
        if table.obstacle:
            raise NeedsReloadError(table.obstacle)
        self.base_digest, self._pieces = table.base, table.pieces

    def __iter__(self) -> Iterator[Recorded]:
        """A large tensor comes in several pieces."""
        for piece in self._pieces:
            positions = np.frombuffer(self._data, "<u4", piece.count, piece.offset)
            words = np.frombuffer(self._data, f"<u{piece.width}", 2 * piece.count, piece.offset + positions.nbytes)
            indices = positions.astype(np.int64) + piece.first_word
            spec = tensor(piece.name, f"U{8 * piece.width}", piece.shape)
            yield spec, Delta(indices, words[piece.count :]), words[: piece.count]
