"""One file at a URL of its own, outside any stream."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from pulse_cli.formats.errors import InputError
from pulse_cli.formats.patch import PATCH
from pulse_cli.formats.wording import option
from pulse_cli.stores.backend import MissingError
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import StorageOptions, redacted, split_off_name


def _split(url: str) -> tuple[str, str]:
    if (parts := split_off_name(url)) is None:
        raise InputError(f"{redacted(url)} names no file")
    return parts


def download(url: str, file: IO[bytes], storage_options: StorageOptions | None) -> None:
    folder, name = _split(url)
    with open_store(folder, storage_options) as store:
        try:
            file.writelines(store.chunks(name))
        except MissingError:
            raise InputError(f"{redacted(url)} does not exist") from None


def _holds_no_patch(store: Store, name: str) -> bool:
    try:
        start = next(store.chunks(name), b"")
    except MissingError:
        return False
    return bool(start) and not PATCH.is_start(start[: len(PATCH.magic)])


def _holds_other_bytes(store: Store, name: str, file: IO[bytes]) -> bool:
    file.seek(0)
    try:
        if any(chunk != file.read(len(chunk)) for chunk in store.chunks(name)):
            return True
    except MissingError:
        return False
    return file.tell() > 0 and bool(file.read(1))


@contextlib.contextmanager
def uploading(url: str, force: bool, storage_options: StorageOptions | None) -> Iterator[Callable[[bytes], object]]:
    """What is written is uploaded at the end, unless the block raises. Other bytes there need `force`."""
    folder, name = _split(url)
    hint = f"{option('force', True)} replaces it"
    with open_store(folder, storage_options) as store, tempfile.NamedTemporaryFile(prefix="pulse-") as spool:
        if not force and _holds_no_patch(store, name):
            raise InputError(f"{redacted(url)} exists, and is no patch", hint=hint)
        yield spool.write
        spool.flush()
        if not force and _holds_other_bytes(store, name, spool):
            raise InputError(f"{redacted(url)} holds another patch", hint=hint)
        store.put(name, Path(spool.name))
