"""A store's objects as the files of a checkpoint. They are read in ranges, side by side, and never touch the disk."""

import copy
import posixpath
import threading
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial

from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.checkpoints.places import Entry, RemotePath
from pulse_cli.formats.errors import TimedOutError
from pulse_cli.pools import Pool
from pulse_cli.stores.backend import MissingError, Stat
from pulse_cli.stores.store import Store

_RANGE = 4 << 20
_RANGES_AHEAD = 16  # for all threads together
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
        self._head, self._window = self.fetch(0, _WINDOW), (0, b"")
        self.ranges_asked_for: set[int] = set()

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
        head, (start, window) = self._head, self._window
        if offset <= len(head) < offset + size <= 8 * _RANGE:
            head = self._head = head + self.fetch(len(head), max(offset + size - len(head), len(head)))
        if offset + size <= len(head):
            return head[offset : offset + size]
        if not start <= offset <= start + len(window) - size:
            start, window = self._window = offset, self.fetch(offset, max(size, _WINDOW))
        return window[offset - start : offset - start + size]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + len(buffer) <= len(self._head):
            buffer[:] = self._head[offset : offset + len(buffer)]
            return
        while buffer:
            number, start = divmod(offset, _RANGE)
            if not (piece := memoryview(self._ranges.get(self, number))[start : start + len(buffer)]):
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


class _Ranges:
    """The ranges that were last read of a tree's files, and those that follow them."""

    def __init__(self, threads: int) -> None:
        self._ahead = max(_RANGES_AHEAD // threads, 2)
        self._most = threads * (self._ahead + 2)
        self._held: OrderedDict[tuple[_RemoteFile, int], Future[bytes]] = OrderedDict()
        self._pool, self._lock = Pool(_RANGES_AHEAD), threading.Lock()

    def close(self) -> None:
        self._pool.close()

    def get(self, file: _RemoteFile, number: int) -> bytes:
        with self._lock:
            if (file, number) not in self._held:
                if number in file.ranges_asked_for:  # another pass has begun
                    file.ranges_asked_for.clear()
                self._ask_for(file, number)
            self._held.move_to_end((file, number))
            wanted = self._held[file, number]
            for later in range(number + 1, min(number + self._ahead, (file.size - 1) // _RANGE) + 1):
                if later not in file.ranges_asked_for and (file, later) not in self._held:
                    self._ask_for(file, later)
            while len(self._held) > self._most:
                self._held.popitem(last=False)
        try:
            return wanted.result()
        except TimedOutError:  # it was asked for by a pass that has ended
            return file.fetch(number * _RANGE, _RANGE)

    def _ask_for(self, file: _RemoteFile, number: int) -> None:
        file.ranges_asked_for.add(number)
        self._held[file, number] = self._pool.submit(partial(file.fetch, number * _RANGE, _RANGE))
