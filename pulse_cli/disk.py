"""Every change to a local disk. Tests replace `perform` to fail any one of them, or to cut the power."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pulse_cli.formats.errors import NoSpaceError
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.words import as_bytes
from pulse_cli.waiting import wait_until

Data = bytes | bytearray | memoryview

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_WORTH_FLUSHING_EARLY = 1 << 16
_WORTH_RESERVING = 1 << 22
_WORTH_OWN_WRITE = 1 << 18  # a copy would hold the GIL
_EDITED_AT_ONCE = 8 << 20


def perform(operation: Callable[..., object], *arguments: Any) -> None:
    operation(*arguments)


def create(path: Path) -> None:
    """An empty file. The name must be free, so nothing is ever written through a link."""
    perform(_create, path)


def reserve(path: Path, size: int) -> None:
    """Ask for a file's room in one piece, which makes writing it faster. Its size and bytes stay as they are."""
    # Not posix_fallocate, which writes every block where a mount cannot reserve. A refusal costs only speed.
    if size >= _WORTH_RESERVING and (fallocate := getattr(ctypes.CDLL(None), "fallocate64", None)):
        descriptor, keep_size = os.open(path, os.O_WRONLY | os.O_NOFOLLOW), 1
        fallocate(descriptor, keep_size, ctypes.c_int64(0), ctypes.c_int64(size))
        os.close(descriptor)


def write_at(path: Path, offset: int, data: Data, *, flush: bool = True) -> None:
    """With `flush` the disk starts on the data at once, so that a later `sync` has little left to do."""
    perform(_write_at, path, offset, data, flush)


def write_with(path: Path, write: Callable[[int], object]) -> None:
    """Let `write` use a descriptor of a file."""
    perform(_write_with, path, write)


def edit_at(path: Path, offset: int, size: int, delta: Delta) -> None:
    """Write a delta into a range of a file. Its indices are of 32 bits."""
    perform(_edit_at, path, offset, size, delta)


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, outlast a power cut."""
    perform(_sync, path)


def rename(source: Path, destination: Path) -> None:
    perform(os.replace, source, destination)


def exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. False where the file system cannot."""
    try:
        perform(_exchange, first, second)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            return False
        raise
    return True


def link(source: Path, destination: Path) -> None:
    perform(os.link, source, destination)


def symlink(target: str, path: Path) -> None:
    perform(os.symlink, target, path)


def copy_times(source: Path, destination: Path) -> None:
    status = source.stat()
    perform(_set_times, destination, status.st_atime_ns, status.st_mtime_ns)


def make_folder(path: Path) -> None:
    perform(os.mkdir, path)


def remove(path: Path) -> None:
    """A file, a link or a whole folder. What is already gone is no error."""
    if os.path.lexists(path):
        perform(_remove, path)


def remove_empty_folders(folder: Path, top: Path) -> None:
    """Remove `folder`, and its parents below `top`, as far as they are empty."""
    while folder != top and folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
        perform(os.rmdir, folder)
        folder = folder.parent


def ensure_folder(path: Path) -> None:
    if not path.is_dir():
        ensure_folder(path.parent)
        try:
            make_folder(path)
        except FileExistsError:
            if not path.is_dir():
                raise
        sync(path.parent)


def write_new(path: Path, data: Data) -> None:
    create(path)
    write_at(path, 0, data)
    sync(path)


class Appender:
    """A new file that is written from start to end."""

    def __init__(self, path: Path) -> None:
        create(path)
        self.path, self.size = path, 0
        self._pending = bytearray()

    @property
    def written(self) -> int:
        """With what is not flushed yet."""
        return self.size + len(self._pending)

    def write(self, data: Data) -> None:
        if len(data) < _WORTH_OWN_WRITE:
            self._pending += data
            if len(self._pending) >= 1 << 20:
                self.flush()
            return
        if self._pending:
            self.flush()
        write_at(self.path, self.size, data)
        self.size += len(data)

    def flush(self) -> None:
        write_at(self.path, self.size, self._pending)
        self.size += len(self._pending)
        self._pending = bytearray()


def has_space(folder: Path, size: int) -> bool:
    usage = shutil.disk_usage(folder)
    return usage.free >= size or not usage.total  # some network mounts report no sizes


def require_space(folder: Path, size: int) -> None:
    if not has_space(folder, size):
        free = shutil.disk_usage(folder).free
        raise NoSpaceError(f"no space left under {folder}", detail=f"{size:,} bytes are needed, {free:,} are free")


@contextlib.contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool | None]:
    """Hold the advisory lock of an existing file or folder; a killed process loses it.

    Gives False if `wait` is off and another holds it, and None on a mount without locks.
    """
    descriptor, process = os.open(path, os.O_RDONLY), os.getpid()
    try:
        held = _try_lock(descriptor, shared)
        if held is False and wait:
            # A blocking call could neither say what it waits for, nor give up.
            wait_until(lambda: bool(_try_lock(descriptor, shared)), f"{path}, which another process is using")
            held = True
        yield held
    finally:
        if os.getpid() == process:  # closing is not enough: a child that was forked meanwhile shares the lock
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_lock(descriptor: int, shared: bool) -> bool | None:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.ENOLCK, errno.EBADF):
            raise
        return None
    return True


def _create(path: Path) -> None:
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))


def _set_times(path: Path, accessed: int, changed: int) -> None:
    os.utime(path, ns=(accessed, changed))


def _write_with(path: Path, write: Callable[[int], object], access: int = os.O_WRONLY) -> None:
    descriptor = os.open(path, access | os.O_NOFOLLOW)
    try:
        write(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)


def _write_at(path: Path, offset: int, data: Data, flush: bool) -> None:
    _write_with(path, lambda descriptor: _write(descriptor, offset, data, flush))


def _write(descriptor: int, offset: int, data: Data, flush: bool) -> None:
    rest, at = memoryview(data), offset
    while rest:
        written = os.pwrite(descriptor, rest, at)
        rest, at = rest[written:], at + written
    if sys.platform == "linux" and flush and len(data) >= _WORTH_FLUSHING_EARLY:
        # On dirty pages this starts the write-back, and drops nothing.
        os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


def _edit_at(path: Path, offset: int, size: int, delta: Delta) -> None:
    _write_with(path, lambda descriptor: _edit(descriptor, offset, size, delta), os.O_RDWR)


def _edit(descriptor: int, offset: int, size: int, delta: Delta) -> None:
    # A mapping spares two copies. But where a write may need new room, a full disk would be a SIGBUS.
    status = os.fstat(descriptor)
    is_mapped = sys.platform == "linux" and _is_ram_disk(status.st_dev) and 512 * status.st_blocks >= status.st_size
    batches = None if is_mapped or delta.is_whole else kernel().batches()
    if batches and batches.edit((descriptor, offset), size, delta):
        return
    for start in range(0, size, _EDITED_AT_ONCE):
        at, length = offset + start, min(_EDITED_AT_ONCE, size - start)
        if sys.platform == "linux" and is_mapped:
            flags, skipped = mmap.MAP_SHARED | mmap.MAP_POPULATE, at % mmap.ALLOCATIONGRANULARITY
            mapping = mmap.mmap(descriptor, skipped + length, flags, offset=at - skipped)
            kernel().write(delta, as_bytes(memoryview(mapping))[skipped:], start)
            continue
        if os.preadv(descriptor, [(data := np.empty(length, np.uint8)).data], at) != length:
            raise OSError(errno.EIO, "the file was cut off")
        kernel().write(delta, data, start)
        _write(descriptor, at, data.data, flush=True)


@functools.cache
def _is_ram_disk(device: int) -> bool:
    with contextlib.suppress(OSError):
        mounts = Path("/proc/self/mountinfo").read_bytes().splitlines()
        return any(
            m.split()[2] == b"%d:%d" % (os.major(device), os.minor(device)) and b" - tmpfs " in m for m in mounts
        )
    return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _exchange(first: Path, second: Path) -> None:
    libc, here, swap = ctypes.CDLL(None, use_errno=True), -100, 2
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(here, bytes(first), here, bytes(second), swap)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(bytes(first), bytes(second), swap)
    else:
        raise OSError(errno.ENOSYS, "no atomic exchange")
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(second))
