"""A folder, local or mounted, as a store."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from pulse_cli import disk, staging
from pulse_cli.formats.errors import StoreError
from pulse_cli.stores.backend import FOLDER, Backend, MissingError, NotExclusiveError, Stat, TakenError, chunks_of

_LARGEST_READ = 16 << 20


class FolderBackend(Backend):
    is_remote = False

    def __init__(self, root: Path, *, durable: bool = True) -> None:
        self._root, self._durable = root, durable

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        with _translated(), (self._root / key).open("rb", buffering=0) as file:
            size = min(file.seek(0, os.SEEK_END) + 1, _LARGEST_READ)
            file.seek(offset)
            yield from iter(lambda: file.read(size), b"")

    def stat(self, key: str) -> Stat:
        with _translated():
            status = (self._root / key).stat()
        return Stat(status.st_size, status.st_mtime)

    def put(self, key: str, data: bytes | Path) -> None:
        with self._staged(key, data) as staged:
            disk.rename(staged, self._root / key)

    def create(self, key: str, data: bytes) -> None:
        with self._staged(key, data) as staged:
            try:
                disk.link(staged, self._root / key)  # unlike a rename, it never replaces
            except FileExistsError:
                raise TakenError("it exists") from None
            except OSError as error:
                if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise NotExclusiveError("its file system has no hard links") from None
                raise

    def delete(self, key: str) -> None:
        with _translated():
            disk.remove(self._root / key)

    def list(self, folder: str) -> dict[str, Stat]:
        found = {}
        with _translated():
            for path in (self._root / folder).iterdir():
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    found[path.name] = FOLDER if path.is_dir() else Stat(status.st_size, status.st_mtime)
        return found

    @contextlib.contextmanager
    def _staged(self, key: str, data: bytes | Path) -> Iterator[Path]:
        with _translated(), staging.workspace(self._root, is_shared=True) as folder:
            disk.create(staged := folder / "object")
            offset = 0
            for chunk in chunks_of(data, _LARGEST_READ):
                disk.write_at(staged, offset, chunk, flush=self._durable)
                offset += len(chunk)
            if self._durable:
                disk.sync(staged)
            disk.ensure_folder((self._root / key).parent)
            yield staged
            if self._durable:
                disk.sync((self._root / key).parent)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingError from None
    except OSError as error:
        raise StoreError(error.strerror or str(error)) from None
