"""Objects of any size, in parts: parallel both ways, resumable, and with no multipart upload to leak."""

import contextlib
import hashlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import NamedTuple

from pulse_cli.formats.errors import DamagedError, PulseError
from pulse_cli.formats.stream import PART_BYTES, StoredObject, part_key
from pulse_cli.pools import Pool, all_of, usable_cpus
from pulse_cli.stores.backend import MissingError
from pulse_cli.stores.store import Store

TRANSFERS = 4

# Patterns for the ends of pulse's own keys. A key with any other end is somebody else's, and is never deleted.
PART_SUFFIX = r"(?:\.[1-9]\d{0,6})?"
DRAFT_SUFFIX = r"(?:\.tmp-[0-9a-f]{16})?"  # of an upload over SSH that was cut off

_MOST_UPLOADS = 32  # each holds a part, so this is 512 MiB
_QUICK_SECONDS = 2.0


class _Sent(NamedTuple):
    sha256: bytes
    seconds: float


class BrokenObjectError(DamagedError):
    def __init__(self, store: Store, stored: StoredObject, problem: str) -> None:
        super().__init__(f"{store.label(stored.key)} {problem}")
        self.key = stored.key

    def spoils(self, stored: StoredObject) -> bool:
        return any(self.key == one.key for one in (stored, *stored.lanes))


class Uploads:
    """Puts objects in the background, a bounded number at a time. If the block raises, they are deleted.

    Each quick upload allows one more at a time, up to one for each CPU. On a slow link, more would only time out.
    """

    def __init__(self, store: Store, at_once: int = TRANSFERS) -> None:
        self._store, self._at_once = store, at_once
        self._most = max(at_once, min(usable_cpus(), _MOST_UPLOADS))
        self._pool = Pool(self._most, "pulse-upload")
        self._pending: deque[Future[_Sent]] = deque()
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

    def put(self, key: str, data: bytes) -> Future[_Sent]:
        self._wait(self._at_once - 1)
        self._keys.append(key)
        self._pending.append(sent := self._pool.submit(partial(self._send, key, data)))
        return sent

    def _send(self, key: str, data: bytes) -> _Sent:
        sha256, start = hashlib.sha256(data).digest(), time.monotonic()
        self._store.put(key, data)
        return _Sent(sha256, time.monotonic() - start)

    def _wait(self, left: int) -> None:
        while len(self._pending) > left:
            if self._pending.popleft().result().seconds < _QUICK_SECONDS:
                self._at_once = min(self._at_once + 1, self._most)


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
        self._parts: list[Future[_Sent]] = []

    def write(self, data: bytes) -> None:
        self._buffer += data
        while len(self._buffer) >= PART_BYTES:
            self._send_part()

    def finish(self) -> StoredObject:
        """Waits for the object's uploads, which also hash its parts."""
        if self._buffer:
            self._send_part()
        return StoredObject(self._key, self._size, combined_hash(part.result().sha256 for part in self._parts))

    def _send_part(self) -> None:
        part = bytes(memoryview(self._buffer)[:PART_BYTES])
        self._buffer = self._buffer[PART_BYTES:]
        self._parts.append(self._uploads.put(part_key(self._key, len(self._parts)), part))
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


def is_present(store: Store, stored: StoredObject) -> bool:
    """Whether all its parts have their sizes. None is read."""
    return all(store.size(key) == size for key, size in stored.parts())


def is_sound(store: Store, stored: StoredObject) -> bool:
    try:
        read_through(store, stored)
    except BrokenObjectError:
        return False
    return True
