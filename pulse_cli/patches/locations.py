"""Where a patch is read from and written to: a path, a URL, or an open binary file."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pulse_cli import disk, staging
from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.checkpoints.file_types import looks_like_patch
from pulse_cli.formats.container import Write
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.wording import option
from pulse_cli.stores.urls import StorageOptions, Url, check_is_plain, path_of, redacted

Location = str | os.PathLike[str] | BinaryIO


def local_path(location: Location) -> Path | None:
    return path_of(location) if isinstance(location, str | os.PathLike) else None


def names_patch(url: Url) -> bool:
    return os.fspath(url).partition("?")[0].endswith(".pulse")


def open_patch_file(path: Path, label: str) -> Patch:
    file = InputFile(path)
    return Patch(file.read, file.size, label)


@contextlib.contextmanager
def opened_patch(location: Location, storage_options: StorageOptions | None = None) -> Iterator[Patch]:
    with patch_opener(location, storage_options) as opener:
        yield opener()


@contextlib.contextmanager
def patch_opener(location: Location, storage_options: StorageOptions | None = None) -> Iterator[Callable[[], Patch]]:
    """Gets the patch's bytes, and gives a call that opens them any number of times."""
    path = local_path(location)
    if path and (path.is_dir() or not path.exists()):
        raise InputError(f"{path} is a folder, where a patch is needed" if path.exists() else f"{path} does not exist")
    if path and path.is_file():
        yield partial(open_patch_file, path, str(path))
        return

    import tempfile  # with random, it would slow every start

    with tempfile.TemporaryFile() as spool:  # the manifest comes last, so a pipe is read whole first
        if path:
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, spool)
        elif isinstance(location, str):
            from pulse_cli.stores.single import download

            download(location, spool, storage_options)
        elif not isinstance(location, os.PathLike):
            shutil.copyfileobj(location, spool)
        spool.flush()
        label = redacted(os.fspath(location)) if isinstance(location, str | os.PathLike) else "the piped patch"
        yield partial(Patch, lambda offset, size: os.pread(spool.fileno(), size, offset), spool.tell(), label)


@contextlib.contextmanager
def patch_output(
    location: Location, inputs: Iterable[Path], force: bool, storage_options: StorageOptions | None
) -> Iterator[Write]:
    """A path or a URL gets the patch whole or not at all, and what else is there is replaced only by `force`."""
    path = local_path(location)
    if not isinstance(location, str | os.PathLike):
        yield location.write
        location.flush()
    elif path is None:
        from pulse_cli.stores.single import uploading

        with uploading(os.fspath(location), force, storage_options) as write:
            yield write
    elif path.exists() and not path.is_file() and not path.is_dir():
        with path.open("wb") as device:
            yield device.write
    else:
        if path.is_dir() or os.fspath(location).endswith("/"):
            raise InputError(f"{location} names a folder", hint="name the patch's file")
        check_is_plain(location)
        may_be_ours = path.is_file() and (looks_like_patch(path) or not path.stat().st_size)
        staging.check_output(path, inputs, force=force or may_be_ours)
        with staging.workspace(path.parent) as folder:
            file = disk.Appender(folder / "patch")
            yield file.write
            file.flush()
            if not force and path.is_file() and path.stat().st_size and not filecmp.cmp(file.path, path, shallow=False):
                raise InputError(f"{path} holds another patch", hint=f"{option('force', True)} replaces it")
            disk.sync(file.path)
            staging.publish(file.path, path)
