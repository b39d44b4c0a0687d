"""Objects of any size, in parts: parallel both ways, resumable, and with no multipart upload to leak."""

import contextlib
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice

from pulse_cli.formats.errors import DamagedError, PulseError
from pulse_cli.formats.stream import PART_BYTES, StoredObject, part_key
from pulse_cli.stores.backend import MissingError
from pulse_cli.stores.store import Store
from pulse_cli.workers import Pool, all_of

TRANSFERS = 4


class BrokenObjectError(DamagedError):
    def __init__(self, store: Store, stored: StoredObject, problem: str) -> None:
        super().__init__(f"{store.label(stored.key)} {problem}")
        self.key = stored.key

    def spoils(self, stored: StoredObject) -> bool:
        return any(self.key == one.key for one in (stored, *stored.lanes))


class Uploads:
    """Puts objects in the background, a bounded number at a time. If the block raises, they are deleted."""

    def __init__(self, store: Store, at_once: int = TRANSFERS) -> None:
        self._store, self._at_once = store, at_once
        self._pool = Pool(at_once, "pulse-upload")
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
            self._pool.close()
            if not is_done:
                discard(self._store, self._keys)

    def put(self, key: str, data: bytes) -> None:
        self._wait(self._at_once - 1)
        self._keys.append(key)
        self._pending.append(self._pool.submit(partial(self._store.put, key, data)))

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
        return StoredObject(self._key, self._size, combined_hash(self._hashes))

    def _send_part(self) -> None:
        part = bytes(memoryview(self._buffer)[:PART_BYTES])
        self._buffer = self._buffer[PART_BYTES:]
        self._uploads.put(part_key(self._key, len(self._hashes)), part)
        self._hashes.append(hashlib.sha256(part).digest())
        self._size += len(part)


def combined_hash(hashes: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()


@contextlib.contextmanager
def reading_object(store: Store, stored: StoredObject) -> Iterator[None]:
    try:
        yield
    except MissingError:
        raise BrokenObjectError(store, stored, "is missing") from None
    except DamagedError:
        raise BrokenObjectError(store, stored, "is damaged") from None


def read_through(store: Store, stored: StoredObject, visit: Callable[[str, bytes], object] | None = None) -> None:
    """Check an object without keeping it. `visit` sees each part, before the whole is verified."""

    def read(part: tuple[StoredObject, str, int]) -> bytes:
        member, key, size = part
        with reading_object(store, member):
            data = b"".join(store.chunks(key, 0, size))
        if visit:
            visit(key, data)
        return hashlib.sha256(data).digest()

    hashes = iter(all_of(read, [(member, *part) for member in stored.members for part in member.parts()], TRANSFERS))
    for member in stored.members:
        if combined_hash(islice(hashes, len(member.parts()))) != member.sha256:
            raise BrokenObjectError(store, member, "is damaged")


def is_sound(store: Store, stored: StoredObject) -> bool:
    try:
        read_through(store, stored)
    except BrokenObjectError:
        return False
    return True
