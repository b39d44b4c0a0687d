"""The one way to a store: retries, resumed reads, settled creates, and errors without secrets."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self, TypeVar

from pulse_cli.formats import limits
from pulse_cli.formats.errors import DamagedError, InputError, OutageError, PulseError, StoreError
from pulse_cli.formats.wording import option
from pulse_cli.staging import token
from pulse_cli.stores.attempts import Attempts
from pulse_cli.stores.backend import Backend, MissingError, NotExclusiveError, Stat, TakenError, size_of
from pulse_cli.stores.rehearsal import Rehearsal
from pulse_cli.stores.urls import scrubbed
from pulse_cli.waiting import raise_if_stopped

T = TypeVar("T")

_PROBE = "probe"
_NO_PLACE = "the bucket or folder to write to is missing or full"


class Store:
    def __init__(self, backend: Backend, url: str, secrets: Iterable[str] = (), *, single_writer: bool = False):
        self.url = url  # safe to print
        self._backend, self._secrets, self._prefix = backend, list(secrets), ""
        self._attempts = Attempts(url, backend.is_remote)
        self._single_writer = single_writer
        self._is_probed = single_writer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._backend.close()

    def under(self, folder: str) -> "Store":
        child = copy.copy(self)
        child.url, child._prefix = self.label(folder), f"{self._prefix}{folder}/"
        return child

    def rehearsal(self) -> "Store":
        """For a dry run: it seems to take every write, and passes none on."""
        double = copy.copy(self)
        double._backend, double._single_writer, double._is_probed = Rehearsal(self._backend), False, True
        return double

    @property
    def is_rehearsal(self) -> bool:
        return isinstance(self._backend, Rehearsal)

    def label(self, key: str) -> str:
        return f"{self.url.rstrip('/')}/{key}"

    def get(self, key: str, most: int = limits.RECORD_BYTES) -> bytes | None:
        """The whole of a small object; None if the store says that it is not there."""
        return self._request(_none_if_missing(lambda: self._whole(key, most)))

    def chunks(self, key: str, offset: int = 0, end: int | None = None) -> Iterator[bytes]:
        """An immutable object of `end` bytes, resumed wherever the connection breaks. Raises MissingError."""
        source: Iterator[bytes] | None = None

        def next_chunk() -> bytes | None:
            nonlocal source
            # Only new bytes are progress, and earn new retries.
            source = source or filter(None, self._backend.read(self._prefix + key, offset))
            try:
                return next(source, None)
            except StoreError:
                source = None
                if offset == end:
                    return None
                raise

        while (chunk := self._request(next_chunk, transfer_bytes=0)) is not None:
            offset += len(chunk)
            if end is not None and offset > end:
                raise DamagedError(f"{self.label(key)} is longer than its record says")
            yield chunk
            if offset != end:
                raise_if_stopped(f"it was reading {self.label(key)}")

    def get_range(self, key: str, offset: int, size: int) -> bytes:
        """Raises MissingError."""
        return self._request(lambda: self._backend.read_range(self._prefix + key, offset, size), transfer_bytes=size)

    def stat(self, key: str) -> Stat | None:
        return self._request(_none_if_missing(lambda: self._backend.stat(self._prefix + key)))

    def size(self, key: str) -> int | None:
        stat = self.stat(key)
        return None if stat is None else stat.size

    def put(self, key: str, data: bytes | Path) -> None:
        self._request(lambda: self._put(key, data), transfer_bytes=size_of(data))

    def offer(self, key: str, data: bytes) -> None:
        """A put that may fail. It gets one attempt, since some stores take only one write a second to a key."""
        with contextlib.suppress(StoreError):
            self._request(lambda: self._put(key, data), retries=0)

    def create(self, key: str, data: bytes) -> bool:
        """Whether the key now holds these bytes. False is certain: other bytes were read there.

        After an error the key may hold them or not, so the caller must keep whatever they name.
        """
        self.check_exclusive()
        if self._single_writer:
            if (existing := self.get(key)) is None:
                self.put(key, data)
            return existing in (None, data)

        def settled() -> bool:
            if self._create(key, data):
                return True
            try:  # a retried request can lose to its own first attempt, so the bytes there decide
                return self._whole(key, max(len(data), limits.RECORD_BYTES)) == data
            except MissingError:
                raise OutageError(f"it says both that {key} exists and that it is missing") from None

        return self._request(settled)

    def delete(self, key: str) -> None:
        self._request(_none_if_missing(lambda: self._backend.delete(self._prefix + key)))

    def objects(self, folder: str) -> dict[str, int]:
        """The names and sizes of the objects directly under a folder."""
        return {name: stat.size for name, stat in self.listing(folder).items() if stat.size >= 0}

    def folders(self) -> list[str]:
        return [name for name, stat in self.listing("").items() if stat.size < 0]

    def listing(self, folder: str) -> dict[str, Stat]:
        return self._request(_none_if_missing(lambda: self._backend.list((self._prefix + folder).rstrip("/")))) or {}

    def check_can_list(self) -> None:
        if not self._backend.can_list:
            raise InputError(f"{self.url} cannot be listed", hint="use the folder or bucket behind it")

    def check_exclusive(self) -> None:
        """Some gateways ignore the condition of a create. On them racing writers would both win."""
        if not self._is_probed:
            if all(self._request(lambda: self._create(_PROBE, token().encode())) for _ in range(2)):
                raise self._named(_not_exclusive("it replaced a key that it was told only to create"))
            self._is_probed = True

    def attempt(self, operation: Callable[[], T]) -> T:
        """Every request passes here, with its retries. Tests replace it to fail any one of them."""
        try:
            return operation()
        except (StoreError, InputError, DamagedError) as error:
            raise self._named(error) from None

    def _request(self, request: Callable[[], T], transfer_bytes: int | None = None, retries: int | None = None) -> T:
        return self.attempt(lambda: self._attempts.run(request, transfer_bytes, retries))

    def _named(self, error: PulseError) -> PulseError:
        """As a user sees it: of a public class, with the store's URL and without its secrets."""
        cause = scrubbed(str(error), self._secrets)
        if isinstance(error, OutageError):
            return OutageError(f"cannot reach {self.url}", detail=cause, hint=error.hint)
        if isinstance(error, StoreError):
            return StoreError(f"cannot use {self.url}", detail=cause, hint=error.hint)
        return type(error)(cause, hint=error.hint)

    def _whole(self, key: str, most: int) -> bytes:
        chunks, size = [], 0
        for chunk in self._backend.read(self._prefix + key, 0):
            chunks.append(chunk)
            if (size := size + len(chunk)) > most:
                raise DamagedError(f"{self.label(key)} is larger than the limit of {most:,} bytes")
        return b"".join(chunks)

    def _put(self, key: str, data: bytes | Path) -> None:
        try:
            self._backend.put(self._prefix + key, data)
        except MissingError:
            raise StoreError(_NO_PLACE) from None

    def _create(self, key: str, data: bytes) -> bool:
        try:
            self._backend.create(self._prefix + key, data)
        except TakenError:
            return False
        except MissingError:
            raise StoreError(_NO_PLACE) from None
        except NotExclusiveError as error:
            raise _not_exclusive(str(error)) from None
        return True


def _none_if_missing(request: Callable[[], T]) -> Callable[[], T | None]:
    def tolerant() -> T | None:
        with contextlib.suppress(MissingError):
            return request()
        return None

    return tolerant


def _not_exclusive(reason: str) -> StoreError:
    hint = f"if only one process ever writes there, add {option('storage_options', {'single_writer': True})}"
    return StoreError("it cannot create a key exclusively", detail=reason, hint=hint)
