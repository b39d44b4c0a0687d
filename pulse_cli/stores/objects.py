"""Objects of any size, in parts: parallel both ways, resumable, and with no multipart upload to leak."""

import contextlib
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from pulse_cli import disk
from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.formats.errors import DamagedError, PulseError
from pulse_cli.formats.layout import Read
from pulse_cli.formats.stream import PART_BYTES, StoredObject, part_key
from pulse_cli.stores.backend import MissingError
from pulse_cli.stores.store import Store
from pulse_cli.workers import Progress, all_of, in_order

TRANSFERS = 4


class BrokenObjectError(DamagedError):
    def __init__(self, store: Store, stored: StoredObject, problem: str) -> None:
        super().__init__(f"{store.label(stored.key)} {problem}")
        self.key = stored.key


class Uploads:
    """Puts objects in the background, a bounded number at a time. If the block raises, they are deleted."""

    def __init__(self, store: Store, at_once: int = TRANSFERS) -> None:
        self._store, self._at_once = store, at_once
        self._pool = ThreadPoolExecutor(at_once, "pulse-upload")
        self._pending: deque[Future[None]] = deque()
        self._keys: list[str] = []

    def __enter__(self) -> "Uploads":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        is_done = False
        try:
            if not failure:
                self._wait(0)
                is_done = True
        finally:
            self._pool.shutdown(cancel_futures=True)
            if not is_done:
                discard(self._store, self._keys)

    def put(self, key: str, data: bytes) -> None:
        self._wait(self._at_once - 1)
        self._keys.append(key)
        self._pending.append(self._pool.submit(self._store.put, key, data))

    def _wait(self, left: int) -> None:
        while len(self._pending) > left:
            self._pending.popleft().result()


def discard(store: Store, keys: Iterable[str]) -> None:
    """Delete what no record names. Whatever stays is found by prune."""
    with contextlib.suppress(PulseError):
        for key in keys:
            store.delete(key)


def part_keys(stored: StoredObject) -> list[str]:
    return [key for key, _ in stored.parts()]


class ObjectWriter:
    def __init__(self, uploads: Uploads, key: str) -> None:
        self._uploads, self._key = uploads, key
        self._buffer, self._size = bytearray(), 0
        self._hashes: list[bytes] = []

    def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= PART_BYTES:
            self._send_part()

    def finish(self) -> StoredObject:
        if self._buffer:
            self._send_part()
        return StoredObject(self._key, self._size, _combined(self._hashes))

    def _send_part(self) -> None:
        part = bytes(memoryview(self._buffer)[:PART_BYTES])
        self._buffer = self._buffer[PART_BYTES:]
        self._uploads.put(part_key(self._key, len(self._hashes)), part)
        self._hashes.append(hashlib.sha256(part).digest())
        self._size += len(part)


def _combined(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()


@contextlib.contextmanager
def _reading(store: Store, stored: StoredObject) -> Iterator[None]:
    try:
        yield
    except MissingError:
        raise BrokenObjectError(store, stored, "is missing") from None
    except DamagedError:
        raise BrokenObjectError(store, stored, "is damaged") from None


def read_through(store: Store, stored: StoredObject, visit: Callable[[str, bytes], object] | None = None) -> None:
    """Check an object without keeping it. `visit` sees each part, before the whole is verified."""

    def read(part: tuple[str, int]) -> bytes:
        with _reading(store, stored):
            data = b"".join(store.chunks(part[0], 0, part[1]))
        if visit:
            visit(part[0], data)
        return hashlib.sha256(data).digest()

    if _combined(all_of(read, stored.parts(), TRANSFERS)) != stored.sha256:
        raise BrokenObjectError(store, stored, "is damaged")


def is_sound(store: Store, stored: StoredObject) -> bool:
    try:
        read_through(store, stored)
    except BrokenObjectError:
        return False
    return True


class Downloads:
    """A local folder of objects. What an earlier process left there is resumed."""

    def __init__(self, store: Store, folder: Path, report: Progress) -> None:
        self._store, self._folder, self._report = store, folder, report
        self._lock, self._stop = threading.Lock(), threading.Event()
        self.bytes_fetched = 0

    def fetch(self, objects: Sequence[StoredObject]) -> list[Read]:
        """Readers of the verified objects. Raises BrokenObjectError."""
        disk.ensure_folder(self._folder)
        distinct = list({stored.sha256: stored for stored in objects}.values())  # equal objects share their files
        parts = [(stored, number) for stored in distinct for number in range(len(stored.parts()))]
        resumed = {stored for stored, number in parts if self._file(stored, number).exists()}
        left = sum(stored.size for stored in distinct) - sum(self._held(*part) for part in parts)
        disk.require_space(self._folder, left)
        first, self._stop = self.bytes_fetched, threading.Event()

        def get(part: tuple[StoredObject, int]) -> bytes:
            return self._fetch_part(*part, lambda: self._report("download", self.bytes_fetched - first, left))

        hashes: dict[StoredObject, list[bytes]] = {stored: [] for stored in distinct}
        with in_order(get, parts, 2 * TRANSFERS) as results:
            try:
                for (stored, _), part_hash in zip(parts, results, strict=True):
                    hashes[stored].append(part_hash)
            finally:
                self._stop.set()
        for stored, part_hashes in hashes.items():
            if _combined(part_hashes) != stored.sha256:
                for number in range(len(part_hashes)):
                    disk.remove(self._file(stored, number))
                if stored not in resumed:
                    raise BrokenObjectError(self._store, stored, "is damaged")
                self.fetch([stored])  # the fault may lie in what a crash left here
        return [self._reader(stored) for stored in objects]

    def keep_only(self, objects: Iterable[StoredObject]) -> None:
        wanted = {stored.sha256 for stored in objects}
        for path in self._folder.glob("*"):
            if path.stem not in wanted:
                disk.remove(path)

    def _file(self, stored: StoredObject, number: int) -> Path:
        return self._folder / f"{stored.sha256}.{number}"

    def _held(self, stored: StoredObject, number: int) -> int:
        file = self._file(stored, number)
        return file.stat().st_size if file.exists() else 0

    def _fetch_part(self, stored: StoredObject, number: int, report: Callable[[], None]) -> bytes:
        file, size = self._file(stored, number), min(PART_BYTES, stored.size - number * PART_BYTES)
        if not file.exists():
            disk.create(file)
        offset, sha256 = self._held(stored, number), hashlib.sha256(file.read_bytes())
        with _reading(self._store, stored):
            for chunk in self._store.chunks(part_key(stored.key, number), offset, size) if offset < size else ():
                disk.write_at(file, offset, chunk, flush=False)
                sha256.update(chunk)
                offset += len(chunk)
                with self._lock:
                    self.bytes_fetched += len(chunk)
                    report()
                if self._stop.is_set():
                    break
        return sha256.digest()

    def _reader(self, stored: StoredObject) -> Read:
        files = [InputFile(self._file(stored, number)) for number in range(len(stored.parts()))]

        def read(offset: int, size: int) -> bytes:
            pieces = []
            while size:
                number, start = divmod(offset, PART_BYTES)
                pieces.append(files[number].read(start, min(size, PART_BYTES - start)))
                offset, size = offset + len(pieces[-1]), size - len(pieces[-1])
            return b"".join(pieces)

        return read
