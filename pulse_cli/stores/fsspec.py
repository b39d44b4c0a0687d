"""Google Cloud Storage, and any other protocol that fsspec knows."""

import contextlib
import logging
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import fsspec

from pulse_cli.formats.errors import OutageError, StoreError
from pulse_cli.stores.backend import (
    Backend,
    MissingError,
    NotExclusiveError,
    TakenError,
    error_for_status,
    size_of,
    timeout,
)

_RANGE = 4 << 20
_ATOMIC_CREATE = {"gs", "gcs", "memory", "abfs", "az"}


class FsspecBackend(Backend):
    def __init__(self, filesystem: Any, root: str) -> None:
        self._fs, self._root = filesystem, root.rstrip("/")

    @classmethod
    def of(cls, url: str, options: Mapping[str, Any]) -> "FsspecBackend":
        with _translated():
            return cls(*fsspec.url_to_fs(url, **{"use_listings_cache": False, **options}))

    @classmethod
    def of_gcs(cls, url: str, options: Mapping[str, Any]) -> "FsspecBackend":
        # The registered subclass first asks Google what kind of bucket it is, whatever the endpoint.
        from gcsfs.core import GCSFileSystem

        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
        with _translated():
            filesystem = GCSFileSystem(**{"use_listings_cache": False, "skip_instance_cache": True, **options})
        return cls(filesystem, url.partition("://")[2])

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        size = self.size(key)
        for start in range(offset, size, _RANGE):
            end = min(start + _RANGE, size)
            # A small record may be replaced between the two calls, so it is read without a range.
            span = {} if (start, end) == (0, size) else {"start": start, "end": end}
            yield self._call("cat_file", key, end - start, **span)

    def size(self, key: str) -> int:
        return int(self._call("info", key)["size"])

    def put(self, key: str, data: bytes | Path) -> None:
        self._make_parent(key)
        if isinstance(data, bytes):
            self._call("pipe_file", key, len(data), data)
            return
        with _translated():
            self._fs.put_file(str(data), self._path(key), **self._deadline(size_of(data)))

    def create(self, key: str, data: bytes) -> None:
        protocols = self._fs.protocol
        if not _ATOMIC_CREATE.intersection([protocols] if isinstance(protocols, str) else protocols):
            raise NotExclusiveError("fsspec only looks before it writes there")
        self._call("pipe_file", key, len(data), data, mode="create")

    def delete(self, key: str) -> None:
        self._call("rm_file", key)

    def list(self, folder: str) -> dict[str, int]:
        entries = self._call("ls", folder, detail=True)
        sizes = {entry["name"]: -1 if entry["type"] == "directory" else int(entry["size"]) for entry in entries}
        return {posixpath.basename(name.rstrip("/")): size for name, size in sizes.items()}

    def _make_parent(self, key: str) -> None:
        if not self._fs.async_impl:  # object stores have no folders, and would make a bucket
            self._call("makedirs", posixpath.dirname(key), exist_ok=True)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}".rstrip("/")

    def _deadline(self, size: int) -> dict[str, float]:
        return {"timeout": timeout(size)} if self._fs.async_impl else {}

    def _call(self, method: str, key: str, size: int = 0, /, *arguments: Any, **keywords: Any) -> Any:
        with _translated():
            return getattr(self._fs, method)(self._path(key), *arguments, **keywords, **self._deadline(size))


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except FileNotFoundError:
        raise MissingError from None
    except FileExistsError:
        raise TakenError from None
    except Exception as error:
        if isinstance(status := getattr(error, "code", None), int):
            raise error_for_status(status, str(error)) from None
        if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
            raise StoreError(f"access denied ({error})") from None
        is_lasting = isinstance(error, ValueError | TypeError | NotImplementedError)
        raise (StoreError if is_lasting else OutageError)(str(error) or "timed out") from None
