"""What a kind of store must do. Retries and error messages are the business of `Store`."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from pulse_cli.formats.errors import InputError, OutageError, StoreError

CHUNK = 1 << 20


class MissingError(Exception):
    """The store answered, and has no such key. An outage or a refusal is never this."""


class TakenError(Exception):
    """The store answered that the key exists."""


class NotExclusiveError(Exception):
    """The store has no way to create a key only if it is absent."""


class Backend(ABC):
    """Keys are relative paths. Methods may be called from several threads, and never hang."""

    @abstractmethod
    def read(self, key: str, offset: int) -> Iterator[bytes]:
        """The bytes from `offset`, which is below the size, or 0. Raises MissingError."""

    @abstractmethod
    def size(self, key: str) -> int:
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
    def list(self, folder: str) -> dict[str, int]:
        """The names directly under a folder, with their sizes; a folder has size -1. May raise MissingError."""

    def close(self) -> None:  # noqa: B027 - most have nothing to close
        """Drop any connection."""


def setting(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"{name} must be a number, not {text!r}")
    return float(text)


def timeout(size: int = 0) -> float:
    """Seconds of silence that count as an outage; an upload gets time for 50 kB/s on top."""
    return setting("PULSE_STORE_TIMEOUT", 30) + size / 50_000


def size_of(data: bytes | Path) -> int:
    return data.stat().st_size if isinstance(data, Path) else len(data)


def chunks_of(data: bytes | Path, size: int = CHUNK) -> Iterator[bytes]:
    if isinstance(data, bytes):
        yield data
        return
    with data.open("rb") as file:
        yield from iter(lambda: file.read(size), b"")


def error_for_status(status: int, reason: str) -> Exception:
    """What an HTTP status means, from any store that speaks HTTP."""
    if status in (404, 410):
        return MissingError()
    if status == 412:
        return TakenError()
    if status == 501:
        return NotExclusiveError(reason)
    if status in (401, 403):
        return StoreError(f"access denied ({reason})")
    return OutageError(reason) if status >= 500 or status in (408, 409, 429) else StoreError(reason)
