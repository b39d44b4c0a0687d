"""Work happens out of sight, and its result gets its name in one step."""

import atexit
import contextlib
import errno
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

import xxhash

from pulse_cli import disk
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option

_PREFIX = ".pulse-tmp-"
_A_DAY = 86400
_GIT = ".git"
_NAMES_SHOWN = 8
_CANNOT_LINK = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.ENOSYS, errno.ENOTSUP)

_live_workspaces: dict[Path, int] = {}  # with the process that made each, since a fork inherits them

T_contra = TypeVar("T_contra", contravariant=True)
R_co = TypeVar("R_co", covariant=True)


class Stage(Protocol[T_contra]):
    def stage(self, candidate: T_contra, /) -> None:
        """Read and verify it, in place of whatever was staged before. Nothing shows yet, also if this raises."""


class Sink(Stage[T_contra], Protocol[T_contra, R_co]):
    """Where a result goes, in two steps, so that a caller may try several ways to it."""

    def commit(self) -> R_co:
        """Make what is staged visible."""


def token() -> str:
    return os.urandom(8).hex()


@contextlib.contextmanager
def workspace(parent: Path | None = None, *, is_shared: bool = False) -> Iterator[Path]:
    """A private folder, removed afterwards. If this process is killed, the next one removes it.

    It lies in `parent`, or else among the temporary files.
    If `parent` is shared between hosts, their locks may not be, and their folders get time instead.
    """
    if parent is None:
        import tempfile  # it would slow every start

        parent = Path(tempfile.gettempdir())
    disk.ensure_folder(parent)
    own = f"{_PREFIX}{xxhash.xxh32_hexdigest(os.fsencode(os.uname().nodename))}-"
    for other in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), disk.locked(other, wait=False) as is_free:
            is_surely_free = is_free and (other.name.startswith(own) or not is_shared)
            if is_surely_free or (is_free is not False and other.stat().st_mtime < time.time() - _A_DAY):
                disk.remove(other)
    with contextlib.ExitStack() as stack:
        while True:  # until it is locked, another process may take it for abandoned
            folder = parent / f"{own}{token()}"
            _live_workspaces[folder.absolute()] = os.getpid()
            stack.callback(_discard, folder.absolute())
            disk.make_folder(folder)
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(disk.locked(folder))
            if folder.is_dir():
                break
        yield folder


def remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError), disk.locked(folder, wait=False) as unused:
        if unused is not False:
            disk.remove(folder)


def _discard(folder: Path) -> None:
    with contextlib.suppress(OSError):  # the next workspace tries again
        disk.remove(folder)
    _live_workspaces.pop(folder, None)


@atexit.register
def _discard_the_rest() -> None:
    """Ctrl-C can land in the very code that removes a workspace."""
    for folder, process in list(_live_workspaces.items()):
        if process == os.getpid():
            _discard(folder)


def publish(staged: Path, out: Path, *, aside: Path | None = None) -> None:
    """Move a synced file or folder from a workspace to `out`, in place of whatever is there.

    Where two names cannot be exchanged, the old `out` first moves into the workspace, or `aside`.
    """
    if not os.path.lexists(out) or not (staged.is_dir() or out.is_dir()):
        disk.rename(staged, out)
    elif not disk.exchange(staged, out):
        disk.rename(out, aside or staged.with_name("replaced"))
        disk.rename(staged, out)
    disk.sync(out.parent)


def replace_output(staged: Path, out: Path) -> None:
    """`publish` for a user's own folder: each `.git` in it is kept, wherever a crash comes."""
    # Not in the workspace, which the next process would remove with the only `.git`.
    aside = out.with_name(f".pulse-replaced-{xxhash.xxh32_hexdigest(os.fsencode(out.name))}")

    def drop_aside() -> None:
        if os.path.lexists(aside):
            disk.rename(aside, staged.with_name(token()))
            disk.sync(out.parent)

    if os.path.lexists(out):
        drop_aside()
    old = out if os.path.lexists(out) else aside
    for repository in _repositories_in(old):
        folders = [staged / folder for folder in repository.parents]
        if any(folder.is_file() for folder in folders):
            hint = "move it away, or choose another output"
            raise InputError(f"{old / repository} cannot be kept, since its folder would become a file", hint=hint)
        disk.ensure_folder(folders[0])
        duplicate(old / repository, staged / repository)
        disk.sync(folders[0])
    publish(staged, out, aside=aside)
    drop_aside()


def _repositories_in(top: Path) -> list[Path]:
    found = []
    for folder, folders, files in () if top.is_symlink() else os.walk(top):
        if _GIT in folders or _GIT in files:
            found.append(Path(folder, _GIT).relative_to(top))
        folders[:] = [name for name in folders if name != _GIT]
    return found


def duplicate(source: Path, copy: Path) -> None:
    """By hard links, where the file system has them."""
    if source.is_symlink():
        disk.symlink(str(source.readlink()), copy)
    elif source.is_dir():
        disk.make_folder(copy)
        for child in source.iterdir():
            duplicate(child, copy / child.name)
        shutil.copymode(source, copy)
        disk.sync(copy)
    else:
        try:
            disk.link(source, copy)
        except OSError as error:
            if error.errno not in _CANNOT_LINK:
                raise
            disk.perform(shutil.copy2, source, copy)
            disk.sync(copy)


def replace_file(path: Path, data: bytes) -> None:
    with workspace(path.parent) as folder:
        disk.write_new(folder / "new", data)
        publish(folder / "new", path)


def check_output(out: Path, inputs: Iterable[Path], *, force: bool) -> None:
    """Refuse an output that would change an input, by whatever links the two are reached."""
    places = {Path(os.path.realpath(out)), Path(os.path.realpath(out.parent)) / out.name}
    for given in inputs:
        real = Path(os.path.realpath(given))
        if any(real.is_relative_to(place) or place.is_relative_to(real) for place in places):
            raise InputError(
                f"writing {out} would change the input {given}",
                hint=f"choose another output; `apply` also has {option('in_place', True)}",
            )
    if any(Path.cwd().is_relative_to(place) for place in places):
        raise InputError(f"{out} is or holds the working directory", hint="choose another output")
    if os.path.lexists(out) and not force:
        raise InputError(f"{out} exists", detail=_what_force_deletes(out), hint=f"{option('force', True)} replaces it")


def _what_force_deletes(out: Path) -> str | None:
    if out.is_symlink() or not out.is_dir():
        return None
    names = sorted(path.name + "/" * path.is_dir() for path in out.iterdir() if path.name != _GIT)
    if not names:
        return None
    shown, others = ", ".join(names[:_NAMES_SHOWN]), len(names) - _NAMES_SHOWN
    more = f" and {others:,} more" if others > 0 else ""
    kept = f"; {_GIT} would stay" if os.path.lexists(out / _GIT) else ""
    return f"{option('force', True)} would delete {shown}{more}{kept}"
