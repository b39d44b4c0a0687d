"""Local copies that only save time: ROOT/purpose/name. Anything here may be deleted while pulse is not running.

Whoever uses an entry locks its folder, its `.pulse` or one of its `.pulse/versions/*`. Eviction takes all these
locks. It leaves the first two folders, since a process that waits for a deleted one would get a worthless lock.
It also leaves every file that pulse has not written, and does not count them.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import xxhash

from pulse_cli import disk
from pulse_cli.folders.links import Links
from pulse_cli.formats.errors import PulseError, SetupError
from pulse_cli.formats.records import seal, unseal
from pulse_cli.ledger.ledger import timestamp
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import Url, path_of, redacted

log = logging.getLogger("pulse")

_LABEL = ".pulse-cache.json"
_UNLABELLED = re.compile(r"(bases|runs)/[0-9a-f]{16}")  # as release 0.1.0 left them
_UNLABELLED_SIGNS = (".pulse", "downloads", "snapshots")
_OWN_FILE = re.compile(
    r"\.pulse/(?!displaced/).+|\.pulse-tmp-.+|round\.json|downloads/[0-9a-f]{64}\.\d+"
    r"|(snapshots|carry)/\d{10}-[0-9a-f]{16}-(weights|momentum|carry)-\d+\.safetensors"
)
_SHARE_OF_DISK = 0.25
_WITHOUT_DISK_SIZE = 100 * 10**9
_LASTING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENOENT)
_AN_HOUR, _A_DAY = 3600, 86400


class UnwritableCacheError(PulseError):
    pass


@dataclass(frozen=True)
class CacheEntry:
    """`url` is None for what an older release left, until it is used again."""

    url: str | None
    purpose: str
    path: str
    bytes: int
    last_used: str


@dataclass(frozen=True)
class CacheInfo:
    """`entries` is what is there now, the last used first. `cleared` is what this call deleted."""

    path: str
    limit_bytes: int
    entries: list[CacheEntry]
    cleared: list[CacheEntry]


@dataclass(frozen=True)
class _Label:
    KIND: ClassVar[str] = "CacheLabel"
    url: str


class _Found(NamedTuple):
    folder: Path
    url: str | None
    size: int
    used: float

    def described(self) -> CacheEntry:
        return CacheEntry(self.url, self.folder.parent.name, str(self.folder), self.size, timestamp(self.used))


def cache(url: Url | None = None, *, clear: bool = False) -> CacheInfo:
    """List what this machine keeps of all streams and runs, or of one. `clear` deletes what is not in use."""
    root = cache_root()
    limit, entries = _limit(root), [found for found in _entries(root) if found.size]
    if url is not None:
        label, name = _without_login(_place(url)), _name(_place(url))
        entries = [found for found in entries if found.url == label or found.folder.name == name]
    cleared = [found for found in entries if clear and _empty(found)]
    kept = [found for found in entries if found not in cleared]
    return CacheInfo(str(root), limit, [found.described() for found in kept], [found.described() for found in cleared])


def cache_root() -> Path:
    if chosen := os.environ.get("PULSE_CACHE_DIR"):
        return Path(chosen).absolute()
    import platformdirs

    return platformdirs.user_cache_path("pulse")


def cache_folder(purpose: str, store: Store, name: str | None = None) -> Path:
    """The folder for a store's copy, which counts as used now. Others are evicted while the cache is too large.

    `name` is for what has an identity of its own, wherever it is stored.
    """
    root, place = cache_root(), _place(store.url)
    folder = root / purpose / (name or _name(place))
    try:
        disk.ensure_folder(folder)
        _mark_as_used(folder, _Label(_without_login(place)))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # its user meets that too, and a service outlives it
            return folder
        if error.errno not in _LASTING:
            raise
        hint = "set PULSE_CACHE_DIR to a folder that can be written"
        raise UnwritableCacheError(f"cannot write to the cache in {root}", detail=error.strerror, hint=hint) from None
    _evict(root, spared=folder)
    return folder


def _place(url: Url) -> str:
    path = path_of(url)
    return redacted(os.fspath(url)).rstrip("/") if path is None else os.path.realpath(path)


def _name(place: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(place))


def _without_login(place: str) -> str:
    """A user's name may be an access key."""
    return re.sub(r"://[^/]*@", "://", place)


def _mark_as_used(folder: Path, label: _Label) -> None:
    if _label_of(folder) == label and os.access(folder, os.W_OK):
        os.utime(folder)
        return
    disk.remove(folder / _LABEL)
    with contextlib.suppress(FileExistsError, FileNotFoundError):  # another process is writing it too
        disk.write_new(folder / _LABEL, seal(label))


def _label_of(folder: Path) -> _Label | None:
    with contextlib.suppress(OSError, PulseError):
        return unseal((folder / _LABEL).read_bytes(), _Label, "")
    return None


def _limit(root: Path) -> int:
    if not (text := os.environ.get("PULSE_CACHE_SIZE")):
        existing = next(folder for folder in (root, *root.absolute().parents) if os.access(folder, os.F_OK))
        return int(_SHARE_OF_DISK * shutil.disk_usage(existing).total) or _WITHOUT_DISK_SIZE
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise SetupError(f"PULSE_CACHE_SIZE={text!r} is not a size", hint="write it as 500MB, 200GB or 1TiB")
    number, prefix, is_binary = match.groups()
    return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index(prefix or " "))


def _entries(root: Path) -> list[_Found]:
    """The last used first. The root may hold other programs' folders too."""
    entries = [_measured(folder) for folder in root.glob("*/*") if _is_ours(folder)]
    return sorted(entries, key=lambda found: found.used, reverse=True)


def _is_ours(folder: Path) -> bool:
    is_older = _UNLABELLED.fullmatch(f"{folder.parent.name}/{folder.name}")
    signs = [_LABEL, *(_UNLABELLED_SIGNS if is_older else ())]
    return any(os.path.lexists(folder / sign) for sign in signs) and not folder.is_symlink()


def _measured(folder: Path) -> _Found:
    size, used = 0, 0.0
    for path, status in _statuses(folder):
        if stat.S_ISDIR(status.st_mode):
            used = max(used, status.st_mtime)
        elif stat.S_ISREG(status.st_mode) and _is_own_file(folder, path):
            size += status.st_size
    label = _label_of(folder)
    return _Found(folder, label.url if label else None, size, used)


def _is_own_file(folder: Path, file: Path) -> bool:
    name = file.relative_to(folder).as_posix()
    return bool(_OWN_FILE.fullmatch(name)) or Links(folder).is_ours(name)


def _files(folder: Path) -> list[Path]:
    """All in an entry but its label, links included."""
    files = [path for path, status in _statuses(folder) if not stat.S_ISDIR(status.st_mode)]
    return [path for path in files if path != folder / _LABEL]


def _statuses(top: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for folder, folders, files in os.walk(top):
        links = [name for name in folders if os.path.islink(Path(folder, name))]  # noqa: PTH114 - it never raises
        for path in (Path(folder, name) for name in ("", *files, *links)):
            with contextlib.suppress(OSError):  # its user may be replacing it
                yield path, path.lstat()


def _evict(root: Path, spared: Path) -> None:
    limit, entries = _limit(root), _entries(root)
    total = sum(found.size for found in entries)
    for found in reversed([found for found in entries if found.folder != spared]):
        age = time.time() - found.used
        with contextlib.suppress(OSError):  # it may be another user's
            if not found.size and age > _A_DAY:
                _remove_husk(found)
            elif found.size and total > limit and _empty(found):
                total -= found.size
                if age < _AN_HOUR:
                    log.warning("the cache dropped its copy of %s; raise PULSE_CACHE_SIZE", found.url or found.folder)


@contextlib.contextmanager
def _locks_of(found: _Found) -> Iterator[list[Path]]:
    """Gives the folders that it locked: all that the entry has, or none if it is in use."""
    own = found.folder / ".pulse"
    with contextlib.ExitStack() as stack:
        locked: list[Path] = []
        for path in _lockable(found.folder, own):
            with contextlib.suppress(FileNotFoundError):
                is_free = stack.enter_context(disk.locked(path, wait=False))
                if is_free is None:  # a mount without locks, where time must tell
                    is_free = found.used < time.time() - _A_DAY
                if not is_free:
                    locked = []
                    break
                locked.append(path)
        yield locked


def _lockable(folder: Path, own: Path) -> Iterator[Path]:
    yield from (folder, own)
    yield from own.glob("versions/*")  # listed only once no writer can add any


def _empty(found: _Found) -> bool:
    """False if it is in use. What names the content goes first, so that a kill leaves a plain miss."""
    own = found.folder / ".pulse"
    with _locks_of(found) as locked:
        if not locked:
            return False
        files = [path for path in _files(found.folder) if own not in path.parents and _is_own_file(found.folder, path)]
        for path in sorted(files, key=lambda path: len(path.parts)):
            disk.remove(path)
            disk.remove_empty_folders(path.parent, found.folder)
        if own in locked:
            doomed = [path for path in own.iterdir() if path.name not in ("versions", "displaced")]
            doomed += own.glob("versions/*")
            for path in sorted(doomed, key=lambda path: path.is_dir() and not path.is_symlink()):
                disk.remove(path)
    return True


def _remove_husk(found: _Found) -> None:
    with _locks_of(found) as locked:
        is_all_ours = found.url and all(_is_own_file(found.folder, path) for path in _files(found.folder))
        if locked and is_all_ours and _measured(found.folder) == found:
            disk.remove(found.folder)
