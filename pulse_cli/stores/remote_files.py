"""A store's objects as the files of a checkpoint. They are read in ranges, side by side, and never touch the disk."""

import copy
import posixpath
import threading
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from pulse_cli.checkpoints.contents import FileRange, InputFile
from pulse_cli.checkpoints.places import Entry, RemotePath
from pulse_cli.formats.errors import TimedOutError
from pulse_cli.pools import Pool
from pulse_cli.stores.backend import MissingError, Stat
from pulse_cli.stores.store import Store

_RANGE = 8 << 20  # with half as much, a diff on MinIO takes a fifth longer
_RANGES_AHEAD = 8  # for all threads together
_SPENT_RANGES = 3  # kept for a block that is read twice
_WINDOW = 1 << 16  # the least that is fetched for a header


class StoreTree:
    """With `only`, it holds just that file, whose folder need not be listed."""

    def __init__(self, store: Store, threads: int, only: Mapping[str, Stat] | None = None) -> None:
        self.url, self._store = store.url, store
        self._listings: dict[str, Mapping[str, Stat]] = {} if only is None else {"": only}
        self._entries: dict[str, dict[str, Entry]] = {}
        self._ranges = _Ranges(threads)

    def close(self) -> None:
        self._ranges.close()

    def entries(self, folder: str) -> Mapping[str, Entry]:
        if folder not in self._entries:
            listing = self._listing(folder).items()
            self._entries[folder] = {name: Entry(stat.size, int((stat.time or 0) * 1e9)) for name, stat in listing}
        return self._entries[folder]

    def open(self, path: RemotePath) -> InputFile:
        path.stat()  # raises if it is missing
        folder, name = posixpath.split(path.key)
        return _RemoteFile(self._store, path, self._listing(folder)[name], self._ranges)

    def anew(self) -> "StoreTree":
        fresh = copy.copy(self)
        fresh._listings, fresh._entries = {}, {}
        return fresh

    def _listing(self, folder: str) -> Mapping[str, Stat]:
        if folder not in self._listings:
            listing = self._store.listing(folder).items()
            self._listings[folder] = {name: stat for name, stat in listing if name not in ("", ".", "..")}
        return self._listings[folder]


class _RemoteFile(InputFile):
    """`read` serves the parsers of headers, and `read_into` a pass over the weights."""

    def __init__(self, store: Store, path: RemotePath, stat: Stat, ranges: "_Ranges") -> None:
        self.shown = self.path = path
        self.size, self.encoded_path = stat.size, None
        self._store, self._key, self._stat, self._ranges = store, path.key, stat, ranges
        self.head, self._window = self.fetch(0, _WINDOW), (0, b"")
        self.first, self.ranges_asked_for = 0, set[int]()  # the ranges count from the first byte

    def part(self, offset: int, size: int) -> FileRange:
        part = copy.copy(self)
        part.first, part.size, part.ranges_asked_for = offset, offset + size, set()
        part.head, part._window = b"", (0, b"")
        return FileRange(part, offset, size)

    def fetch(self, offset: int, size: int) -> bytes:
        """Up to the end of the file."""
        size = min(size, self.size - offset)
        try:
            data = self._store.get_range(self._key, offset, size) if size > 0 else b""
        except MissingError:
            raise self._changed() from None
        if len(data) < size:
            raise self._changed()
        return data

    def read(self, offset: int, size: int) -> bytes:
        head, (start, window) = self.head, self._window
        if offset <= len(head) < offset + size <= 4 * _RANGE:
            head = self.head = head + self.fetch(len(head), max(offset + size - len(head), len(head)))
        if offset + size <= len(head):
            return head[offset : offset + size]
        if not start <= offset <= start + len(window) - size:
            start, window = self._window = offset, self.fetch(offset, max(size, _WINDOW))
        return window[offset - start : offset - start + size]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) <= len(self.head):
            buffer[:] = self.head[offset : offset + len(buffer)]
            return
        while buffer:
            if not (piece := self._ranges.read(self, offset, len(buffer))):
                raise self._changed()
            buffer[: len(piece)] = piece
            buffer, offset = buffer[len(piece) :], offset + len(piece)

    def check_unchanged(self) -> None:
        if (now := self._store.stat(self._key)) is None or not _is_same(now, self._stat):
            raise self._changed()


def _is_same(now: Stat, listed: Stat) -> bool:
    if now.tag and listed.tag:
        return now.tag == listed.tag
    return (now.size, int(now.time or 0)) == (listed.size, int(listed.time or 0))  # a listing may have finer times


@dataclass
class _Range:
    data: Future[bytes]
    unread: int  # bytes


class _Ranges:
    """The ranges of a tree's files that are being read, and those that follow them.

    Threads pass through a file at different places, so a range stays until all its bytes have been read.
    """

    def __init__(self, threads: int) -> None:
        self._ahead = _RANGES_AHEAD // threads  # many threads keep the store busy without any
        self._most = 2 * threads * (self._ahead + 1) + _SPENT_RANGES
        self._held: OrderedDict[tuple[_RemoteFile, int], _Range] = OrderedDict()
        self._pool, self._lock = Pool(_RANGES_AHEAD), threading.Lock()

    def close(self) -> None:
        self._pool.close()

    def read(self, file: _RemoteFile, offset: int, size: int) -> memoryview:
        """Up to the end of the range that holds the offset."""
        number, start = divmod(offset - file.first, _RANGE)
        with self._lock:
            if (file, number) not in self._held:
                if number in file.ranges_asked_for:  # another pass has begun
                    file.ranges_asked_for.clear()
                self._ask_for(file, number)
            self._held.move_to_end((file, number))
            wanted = self._held[file, number]
            wanted.unread -= min(size, _RANGE - start)
            for later in range(number + 1, min(number + self._ahead, (file.size - file.first - 1) // _RANGE) + 1):
                if later not in file.ranges_asked_for and (file, later) not in self._held:
                    self._ask_for(file, later)
            self._make_room()
        try:
            data = wanted.data.result()
        except TimedOutError:  # it was asked for by a pass that has ended
            data = file.fetch(file.first + number * _RANGE, _RANGE)
        return memoryview(data)[start : start + size]

    def _ask_for(self, file: _RemoteFile, number: int) -> None:
        file.ranges_asked_for.add(number)
        start = file.first + number * _RANGE
        unread = min(start + _RANGE, file.size) - max(start, len(file.head))
        self._held[file, number] = _Range(self._pool.submit(partial(file.fetch, start, _RANGE)), unread)

    def _make_room(self) -> None:
        spent = [place for place, held in self._held.items() if held.unread <= 0]
        for place in spent[:-_SPENT_RANGES]:
            del self._held[place]
        while len(self._held) > self._most:
            self._held.popitem(last=False)
