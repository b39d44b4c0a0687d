"""What a kind of store must do. Retries and error messages are the business of `Store`."""

import contextlib
import email.utils
import io
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from pulse_cli.formats.errors import InputError, OutageError, StoreError

C = TypeVar("C")

CHUNK = 1 << 20
REQUESTS_AT_ONCE = 64  # for many small objects, where only the round trips take time
SLOWEST_LINK = 50_000  # bytes a second


class MissingError(Exception):
    """The store answered, and has no such key. An outage or a refusal is never this."""


class TakenError(StoreError):
    """The store answered that the key exists."""


class NotExclusiveError(StoreError):
    """The store has no way to create a key only if it is absent."""


class DeniedError(StoreError):
    """The store does not accept these credentials, which may have been replaced since they were read."""


class BusyError(OutageError):
    """The store has said how many `seconds` to wait."""

    seconds = 0.0


class Stat(NamedTuple):
    size: int  # -1 for a folder
    time: float | None = None  # of the last write, by the store's clock
    tag: str | None = None  # changes with the bytes


FOLDER = Stat(-1)


class Backend(ABC):
    """Keys are relative paths. Methods may be called from several threads, and never hang."""

    is_remote = can_list = True

    @abstractmethod
    def read(self, key: str, offset: int) -> Iterator[bytes]:
        """The bytes from `offset`, which is below the size, or 0. Raises MissingError."""

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        """Fewer bytes mean that the object has ended. Raises MissingError."""
        data = bytearray()
        for chunk in self.read(key, offset):
            data += chunk[: size - len(data)]
            if len(data) == size:
                break
        return bytes(data)

    @abstractmethod
    def stat(self, key: str) -> Stat:
        """Raises MissingError."""

    @abstractmethod
    def put(self, key: str, data: bytes | Path) -> None:
        """Readers see the old bytes or all of the new ones. They are durable on return."""

    @abstractmethod
    def create(self, key: str, data: bytes) -> None:
        """Like `put`, but of racing callers one wins, and the others get TakenError."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """May raise MissingError."""

    @abstractmethod
    def list(self, folder: str) -> dict[str, Stat]:
        """The objects and folders directly under a folder. May raise MissingError."""

    def close(self) -> None:  # noqa: B027 - most have nothing to close
        """Drop any connection."""


class Renewable(Generic[C]):
    """A client that is made anew, and so reads its credentials anew, after the store has denied it access."""

    def __init__(self, make: Callable[[], C]) -> None:
        self._make, self._lock = make, threading.Lock()
        self._client: C | None = make()

    @contextlib.contextmanager
    def use(self) -> Iterator[C]:
        with self._lock:
            if self._client is None:
                self._client = self._make()
            client = self._client
        try:
            yield client
        except DeniedError:
            with self._lock:
                if self._client is client:
                    self._client = None
            raise


def setting(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"{name} must be a number, not {text!r}")
    return float(text)


def timeout(size: int = 0) -> float:
    """Seconds of silence that count as an outage; an upload gets time for 50 kB/s on top."""
    return setting("PULSE_STORE_TIMEOUT", 30) + size / SLOWEST_LINK


def size_of(data: bytes | Path) -> int:
    return data.stat().st_size if isinstance(data, Path) else len(data)


def chunks_of(data: bytes | Path, size: int = CHUNK) -> Iterator[bytes]:
    with io.BytesIO(data) if isinstance(data, bytes) else data.open("rb") as file:
        yield from iter(lambda: file.read(size), b"")


def error_for_status(status: int, reason: str, retry_after: str | None = None) -> Exception:
    """What an HTTP status means, from any store that speaks HTTP."""
    if status in (404, 410):
        return MissingError()
    if status == 412:
        return TakenError(reason)
    if status == 501:
        return NotExclusiveError(reason)
    if status in (401, 403, 407):
        return DeniedError(f"access denied ({reason})")
    if status < 500 and status not in (408, 409, 429):
        return StoreError(reason)
    outage = BusyError(reason)
    outage.seconds = _seconds_until(retry_after or "")
    return outage


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date."""
    if retry_after.strip().isdecimal():
        return float(retry_after)
    return max((time_in_header(retry_after) or 0) - time.time(), 0)


def time_in_header(date: str | None) -> float | None:
    try:
        return email.utils.parsedate_to_datetime(date or "").timestamp()
    except (ValueError, OverflowError):
        return None
