"""The one way to a store: retries, resumed reads, settled creates, and errors without secrets."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self, TypeVar

import tenacity

from pulse_cli.formats import limits
from pulse_cli.formats.errors import DamagedError, OutageError, PulseError, StoreError
from pulse_cli.formats.wording import option
from pulse_cli.staging import token
from pulse_cli.stores.backend import Backend, MissingError, NotExclusiveError, TakenError, setting, timeout
from pulse_cli.stores.urls import scrubbed

T = TypeVar("T")

_PROBE = "probe"


class Store:
    def __init__(self, backend: Backend, url: str, secrets: Iterable[str] = (), *, single_writer: bool = False):
        self.url = url  # safe to print
        self._backend, self._secrets, self._prefix = backend, list(secrets), ""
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

    def label(self, key: str) -> str:
        return f"{self.url.rstrip('/')}/{key}"

    def get(self, key: str, most: int = limits.RECORD_BYTES) -> bytes | None:
        """The whole of a small object; None if the store says that it is not there."""

        def whole() -> bytes:
            chunks, size = [], 0
            for chunk in self._backend.read(self._prefix + key, 0):
                chunks.append(chunk)
                if (size := size + len(chunk)) > most:
                    raise DamagedError(f"{self.label(key)} is larger than the limit of {most:,} bytes")
            return b"".join(chunks)

        with contextlib.suppress(MissingError):
            return self.attempt(whole)
        return None

    def chunks(self, key: str, offset: int = 0, end: int | None = None) -> Iterator[bytes]:
        """An immutable object of `end` bytes, resumed wherever the connection breaks. Raises MissingError."""
        source: Iterator[bytes] | None = None

        def next_chunk() -> bytes | None:
            nonlocal source
            source = source or self._backend.read(self._prefix + key, offset)
            try:
                return next(source, None)
            except OutageError:
                source = None
                if offset == end:
                    return None
                raise

        while (chunk := self.attempt(next_chunk)) is not None:
            offset += len(chunk)
            if end is not None and offset > end:
                raise DamagedError(f"{self.label(key)} is longer than its record says")
            yield chunk

    def size(self, key: str) -> int | None:
        with contextlib.suppress(MissingError):
            return self.attempt(lambda: self._backend.size(self._prefix + key))
        return None

    def put(self, key: str, data: bytes | Path) -> None:
        with self._writing():
            self.attempt(lambda: self._backend.put(self._prefix + key, data))

    def create(self, key: str, data: bytes) -> bool:
        """Whether the key now holds these bytes; if not, another writer came first."""
        self.check_exclusive()
        if self._single_writer:
            if (existing := self.get(key)) is None:
                self.put(key, data)
            return existing in (None, data)
        # A retried request can lose to its own first attempt, so the bytes there decide.
        return self._try_create(key, data) or self.get(key) == data

    def delete(self, key: str) -> None:
        with contextlib.suppress(MissingError):
            self.attempt(lambda: self._backend.delete(self._prefix + key))

    def objects(self, folder: str) -> dict[str, int]:
        """The names and sizes of the objects directly under a folder."""
        return {name: size for name, size in self._listing(folder).items() if size >= 0}

    def folders(self) -> list[str]:
        return [name for name, size in self._listing("").items() if size < 0]

    def _listing(self, folder: str) -> dict[str, int]:
        with contextlib.suppress(MissingError):
            return self.attempt(lambda: self._backend.list((self._prefix + folder).rstrip("/")))
        return {}

    def check_exclusive(self) -> None:
        """Some gateways ignore the condition of a create. On them racing writers would both win."""
        if not self._is_probed:
            if all(self._try_create(_PROBE, token().encode()) for _ in range(2)):
                raise self._not_exclusive("it replaced a key that it was told only to create")
            self._is_probed = True

    def attempt(self, operation: Callable[[], T]) -> T:
        """Every request passes here. Tests replace it to fail any one of them."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OutageError),
            wait=tenacity.wait_random_exponential(0.1, max=4),
            stop=tenacity.stop_after_attempt(1 + int(setting("PULSE_STORE_RETRIES", 7)))
            | tenacity.stop_after_delay(2 * timeout()),
            reraise=True,
        )
        try:
            return retrying(operation)
        except PulseError as error:
            cause = scrubbed(str(error), self._secrets)
            if isinstance(error, StoreError):
                verb = "reach" if isinstance(error, OutageError) else "use"
                raise type(error)(f"cannot {verb} {self.url}", detail=cause, hint=error.hint) from None
            raise type(error)(cause, hint=error.hint) from None

    def _try_create(self, key: str, data: bytes) -> bool:
        with self._writing(), contextlib.suppress(TakenError):
            self.attempt(lambda: self._backend.create(self._prefix + key, data))
            return True
        return False

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except MissingError:
            raise StoreError(f"cannot write to {self.url}", detail="the bucket or folder is missing or full") from None
        except NotExclusiveError as error:
            raise self._not_exclusive(scrubbed(str(error), self._secrets)) from None

    def _not_exclusive(self, reason: str) -> StoreError:
        hint = f"if only one process ever writes there, add {option('storage_options', {'single_writer': True})}"
        return StoreError(f"{self.url} cannot create a key exclusively", detail=reason, hint=hint)
