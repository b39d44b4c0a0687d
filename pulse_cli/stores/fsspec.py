"""Any protocol that fsspec knows."""

import contextlib
import posixpath
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import fsspec

from pulse_cli.formats.errors import OutageError, PulseError, StoreError
from pulse_cli.stores.backend import (
    FOLDER,
    Backend,
    DeniedError,
    MissingError,
    NotExclusiveError,
    Renewable,
    Stat,
    TakenError,
    error_for_status,
    size_of,
    timeout,
)

UNCACHED = {"use_listings_cache": False, "skip_instance_cache": True}

_SHORTEST_RANGE, _LONGEST_RANGE = 128 << 10, 8 << 20
_ATOMIC_CREATE = {"gs", "gcs", "memory", "abfs", "az"}
_DEFAULTS = {"hf": {"block_size": _SHORTEST_RANGE}}  # or it reads 5 MiB past every range
_NO_CONTAINER = {"ContainerNotFound", "RepositoryNotFoundError", "RevisionNotFoundError", "BucketNotFoundError"}
PAST_THE_END = 416


class _PastTheEndError(StoreError):
    """A range starts where the object has ended."""


class FsspecBackend(Backend):
    def __init__(self, make_filesystem: Callable[[], Any], root: str) -> None:
        def make() -> Any:
            with translated():
                return make_filesystem()

        self._client, self._root = Renewable(make), root.rstrip("/")
        with self._client.use() as filesystem:
            self._is_async = filesystem.async_impl
            self._protocols = [filesystem.protocol] if isinstance(filesystem.protocol, str) else filesystem.protocol

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any]) -> "FsspecBackend":
        settings = {**UNCACHED, **_DEFAULTS.get(url.partition("://")[0], {}), **options}
        with translated():
            _, root = fsspec.url_to_fs(url, **settings)
        return cls(lambda: fsspec.url_to_fs(url, **settings)[0], root)

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        """In ranges that take about a second each, so that progress shows on any link.

        The size is not asked for: `info` may list, which readers may not, and it hides a missing container.
        """
        self._forget(key)
        length = _SHORTEST_RANGE
        while True:
            start = time.monotonic()
            try:
                data = self._call("cat_file", key, length, start=offset, end=offset + length)
            except _PastTheEndError:
                return
            is_quick = time.monotonic() - start < 1
            if len(data) > length:  # it ignores ranges
                yield data[offset:]
                return
            yield data
            if len(data) < length:
                return
            offset += length
            length = min(4 * length, _LONGEST_RANGE) if is_quick else max(length // 2, _SHORTEST_RANGE)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        data: bytes = self._call("cat_file", key, size, start=offset, end=offset + size)
        return data if len(data) <= size else data[offset : offset + size]

    def stat(self, key: str) -> Stat:
        self._forget(key)
        return stat_from(self._call("info", key))

    def put(self, key: str, data: bytes | Path) -> None:
        self._make_parent(key)
        if isinstance(data, bytes):
            self._call("pipe_file", key, len(data), data)
            return
        with self._client.use() as filesystem, translated():
            filesystem.put_file(str(data), self._path(key), **self._deadline(size_of(data)))

    def create(self, key: str, data: bytes) -> None:
        if not _ATOMIC_CREATE.intersection(self._protocols):
            raise NotExclusiveError("fsspec only looks before it writes there")
        self._call("pipe_file", key, len(data), data, mode="create")

    def delete(self, key: str) -> None:
        self._call("rm_file", key)

    def list(self, folder: str) -> dict[str, Stat]:
        self._forget(folder)
        entries = {entry["name"].strip("/"): entry for entry in self._call("ls", folder, detail=True)}
        entries.pop(self._path(folder).strip("/"), None)  # a file lists itself, and so does a folder's marker
        return {posixpath.basename(name): stat_from(entry) for name, entry in entries.items()}

    def _forget(self, key: str) -> None:
        """Some keep their listings whatever they are told, as Hugging Face's does, and would hide new versions."""
        with self._client.use() as filesystem, translated():
            filesystem.invalidate_cache(self._path(key))

    def _make_parent(self, key: str) -> None:
        if not self._is_async:  # object stores have no folders, and would make a bucket
            self._call("makedirs", posixpath.dirname(key), exist_ok=True)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _deadline(self, size: int) -> dict[str, float]:
        return {"timeout": timeout(size)} if self._is_async else {}

    def _call(self, method: str, key: str, size: int = 0, /, *arguments: Any, **keywords: Any) -> Any:
        with self._client.use() as filesystem, translated():
            return getattr(filesystem, method)(self._path(key), *arguments, **keywords, **self._deadline(size))


def stat_from(info: Mapping[str, Any]) -> Stat:
    """Each file system has its own name and type for the time."""
    if info.get("type") == "directory":
        return FOLDER
    changed = next((info[name] for name in ("mtime", "updated", "last_modified", "created") if info.get(name)), None)
    if isinstance(changed, str):
        changed = datetime.fromisoformat(changed)
    return Stat(int(info["size"]), changed.timestamp() if isinstance(changed, datetime) else changed, info.get("etag"))


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except (ImportError, PulseError, MissingError):
        raise
    except Exception as error:
        raise _meaning(error) from None


def _meaning(error: Exception) -> Exception:
    """A library may raise FileNotFoundError for any answer at all, so the answer beneath it comes first."""
    causes = list(_causes(error))
    for cause in causes:
        if type(cause).__name__ in _NO_CONTAINER or getattr(cause, "error_code", None) in _NO_CONTAINER:
            return DeniedError("the bucket, container or repository does not exist, or these credentials cannot see it")
    if isinstance(error, FileExistsError):
        return TakenError("it exists")
    for cause in causes:
        if status := _status_of(cause):
            return _PastTheEndError(str(cause)) if status == PAST_THE_END else error_for_status(status, str(cause))
    if isinstance(error, FileNotFoundError):
        return MissingError()
    if isinstance(error, PermissionError):
        return DeniedError(f"access denied ({error})")
    is_lasting = isinstance(error, ValueError | TypeError | NotImplementedError)
    return (StoreError if is_lasting else OutageError)(str(error) or "timed out")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    """Where Google's, Azure's and Hugging Face's errors keep it."""
    places = [(error, "code"), (error, "status_code"), (getattr(error, "response", None), "status_code")]
    statuses = (getattr(holder, name, None) for holder, name in places)
    return next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)
