"""Objects on their way to a local folder."""

import bisect
import contextlib
import hashlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import accumulate
from pathlib import Path

from pulse_cli import disk
from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.formats.layout import Read
from pulse_cli.formats.stream import PART_BYTES, StoredObject, part_key
from pulse_cli.pools import Pool, Progress
from pulse_cli.stores.objects import TRANSFERS, BrokenObjectError, combined_hash, reading_object
from pulse_cli.stores.store import Store

_Part = tuple[StoredObject, int]
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.[0-9]+")


class Transfer:
    """Objects that are downloading. Their parts can be read as they arrive, but are unverified until `check`."""

    def __init__(self, store: Store, parts: dict[_Part, Future[tuple[InputFile, bytes]]]) -> None:
        self._store, self._parts = store, parts
        self._by_hash = {(stored.sha256, number): part for (stored, number), part in parts.items()}

    def reader(self, stored: StoredObject) -> Read:
        sizes = [size for _, size in stored.parts()]
        starts = list(accumulate(sizes, initial=0))
        files = [self._by_hash[one.sha256, number] for one in stored.members for number in range(len(one.parts()))]

        def read(offset: int, size: int) -> bytes:
            pieces = []
            while size:
                number = bisect.bisect(starts, offset) - 1
                start = offset - starts[number]
                pieces.append(files[number].result()[0].read(start, min(size, sizes[number] - start)))
                offset, size = offset + len(pieces[-1]), size - len(pieces[-1])
            return b"".join(pieces)

        return read

    def damaged(self) -> list[StoredObject]:
        """Waits for all parts."""
        hashes = {part: future.result()[1] for part, future in self._parts.items()}
        return [
            stored
            for stored in dict.fromkeys(stored for stored, _ in hashes)
            if combined_hash(hashes[stored, number] for number in range(len(stored.parts()))) != stored.sha256
        ]

    def check(self) -> None:
        if damaged := self.damaged():
            raise BrokenObjectError(self._store, damaged[0], "is damaged")


class Downloads:
    """A local folder of objects. What an earlier process left there is resumed."""

    def __init__(self, store: Store, folder: Path, report: Progress, at_once: int = 2 * TRANSFERS) -> None:
        self._store, self._folder, self._report, self._at_once = store, folder, report, at_once
        self._lock = threading.Lock()
        self.bytes_fetched = 0

    def fetch(self, objects: Sequence[StoredObject]) -> list[Read]:
        """Readers of the verified objects. Raises BrokenObjectError."""
        resumed = {path.stem for path in self._folder.glob("*")}
        with self.started(objects) as transfer:
            damaged = transfer.damaged()
        for stored in damaged:
            for number in range(len(stored.parts())):
                disk.remove(self._file(stored, number))
        if fresh := [stored for stored in damaged if stored.sha256 not in resumed]:
            raise BrokenObjectError(self._store, fresh[0], "is damaged")
        # The fault may lie in what a crash left here.
        return self.fetch(objects) if damaged else [transfer.reader(stored) for stored in objects]

    @contextlib.contextmanager
    def started(self, objects: Sequence[StoredObject]) -> Iterator[Transfer]:
        disk.ensure_folder(self._folder)
        parts = _parts_of(objects)
        parts.sort(key=lambda part: (part[1] + 1) * PART_BYTES < part[0].size)  # the manifests first
        left = self.bytes_missing(objects)
        disk.require_space(self._folder, left)
        first, pool = self.bytes_fetched, Pool(self._at_once, "pulse-download")

        def count(arrived: int) -> None:
            with self._lock:
                self.bytes_fetched += arrived
                self._report("download", self.bytes_fetched - first, left)

        if left:
            count(0)
        try:
            yield Transfer(self._store, {part: pool.submit(partial(self._fetch_part, *part, count)) for part in parts})
        finally:
            pool.close()

    @property
    def is_empty(self) -> bool:
        return not any(self._folder.glob("*"))

    def bytes_missing(self, objects: Sequence[StoredObject]) -> int:
        return sum(_size_of(*part) - self._held(*part) for part in _parts_of(objects))

    def adopt(self, stored: StoredObject, parts: Mapping[str, bytes]) -> None:
        """Parts that were fetched before their hashes were known. Like a crash's, bad ones are fetched again."""
        for member in stored.members:
            for number, (key, size) in enumerate(member.parts()):
                if key in parts and len(parts[key]) == size and not (file := self._file(member, number)).exists():
                    disk.ensure_folder(self._folder)
                    disk.create(file)
                    disk.write_at(file, 0, parts[key], flush=False)
                    self.bytes_fetched += size

    def keep_only(self, objects: Iterable[StoredObject]) -> None:
        wanted = {member.sha256 for stored in objects for member in stored.members}
        for path in self._folder.glob("*"):
            if _OWN_NAME.fullmatch(path.name) and path.stem not in wanted and path.is_file():
                disk.remove(path)

    def _file(self, stored: StoredObject, number: int) -> Path:
        return self._folder / f"{stored.sha256}.{number}"

    def _held(self, stored: StoredObject, number: int) -> int:
        file = self._file(stored, number)
        return file.stat().st_size if file.exists() else 0

    def _fetch_part(self, stored: StoredObject, number: int, count: Callable[[int], None]) -> tuple[InputFile, bytes]:
        file, size = self._file(stored, number), _size_of(stored, number)
        if not file.exists():
            disk.create(file)
        offset, sha256 = self._held(stored, number), hashlib.sha256(file.read_bytes())
        with reading_object(self._store, stored):
            for chunk in self._store.chunks(part_key(stored.key, number), offset, size) if offset < size else ():
                disk.write_at(file, offset, chunk, flush=False)
                sha256.update(chunk)
                offset += len(chunk)
                count(len(chunk))
        return InputFile(file), sha256.digest()


def _parts_of(objects: Sequence[StoredObject]) -> list[_Part]:
    """Equal objects share their files."""
    distinct = {member.sha256: member for stored in objects for member in stored.members}.values()
    return [(stored, number) for stored in distinct for number in range(len(stored.parts()))]


def _size_of(stored: StoredObject, number: int) -> int:
    return min(PART_BYTES, stored.size - number * PART_BYTES)
