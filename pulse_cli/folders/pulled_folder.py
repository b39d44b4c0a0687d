"""A model folder that switches from one version to the next in one step.

    DEST/model.safetensors -> .pulse/current/model.safetensors
    DEST/.pulse/current    -> versions/<token>

A version's folder is removed only when it is not current and nobody has pinned it.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from pulse_cli import disk, staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.listing import list_files
from pulse_cli.checkpoints.reading import StrPath, open_files
from pulse_cli.checkpoints.writing import write_checkpoint
from pulse_cli.folders.links import Links
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError, InputError, PulseError
from pulse_cli.formats.paths import check_paths
from pulse_cli.formats.records import seal, unseal
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches.in_place import JOURNAL, Editor
from pulse_cli.workers import Workers

_HOLDING, _NEXT = ".pulse-version.json", ".pulse-next.json"


@dataclass(frozen=True)
class Identity:
    """Which version of which stream, or which round of which run."""

    origin: str
    number: int
    id: str
    step: int


@dataclass(frozen=True)
class Holding:
    KIND: ClassVar[str] = "Holding"
    identity: Identity
    weights: str
    files: str
    stamps: dict[str, str]  # size and time of change of each file, to notice damage without reading

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.weights, self.files)


class PulledFolder:
    def __init__(self, path: StrPath, workers: Workers, *, keep_previous: bool = True) -> None:
        self.path = Path(path)
        if not os.fspath(path) or (self.path.exists() and not self.path.is_dir()):
            raise InputError(f"{os.fspath(path)!r} is not a folder")
        self.own = self.path / ".pulse"
        self.downloads = self.own / "downloads"
        self._versions, self._current = self.own / "versions", self.own / "current"
        self.links, self._workers, self._keep_previous = Links(self.path), workers, keep_previous

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for other writers, and finish what a killed one left. Every change needs this."""
        disk.ensure_folder(self._versions)
        with disk.locked(self.own):
            self._recover()
            yield

    @contextlib.contextmanager
    def pinned(self) -> Iterator[tuple[Path, Holding]]:
        """The current version's own folder, which stays as it is until the block ends."""
        while True:
            with contextlib.ExitStack() as stack:
                if (folder := self._folder()) is None:
                    raise InputError(f"{self.path} holds no version yet")
                with contextlib.suppress(FileNotFoundError):
                    stack.enter_context(disk.locked(folder, shared=True))
                if folder != self._folder():
                    continue
                if (holding := self.holding()) is None:
                    raise InputError(f"{self.path} is damaged or half updated", hint="pull again")
                yield folder.absolute(), holding
                return

    def holding(self) -> Holding | None:
        return None if (self._current / _NEXT).exists() else _read(self._current / _HOLDING)

    def kept(self) -> list[tuple[Path, Holding]]:
        """The current version's folder, and those of earlier ones that are still there."""
        return [(folder, held) for folder in self._versions.iterdir() if (held := _read(folder / _HOLDING))]

    def looks_intact(self, holding: Holding) -> bool:
        return _stamps(self._current, list(holding.stamps)) == holding.stamps and all(
            map(self.links.is_ours, holding.stamps)
        )

    def checkpoint(self) -> Checkpoint | None:
        """The current version's files, as far as they open."""
        with contextlib.suppress(InputError, OSError):
            if folder := self._folder():
                return replace(open_files(folder, list_files(folder)), label=str(self.path))
        return None

    def confirm(self, identity: Identity, fingerprint: Fingerprint) -> None:
        """Record that the current files, which were just verified, are this version."""
        folder = self._versions / self._current.readlink().name
        paths = list_files(folder)
        holding = Holding(identity, *fingerprint, _stamps(folder, paths))
        if holding != self.holding():
            staging.replace_file(folder / _HOLDING, seal(holding))
        self.links.settle(paths, ())

    def install(self, checkpoint: Checkpoint, identity: Identity) -> None:
        """Write a version beside the current one, and switch. Raises DecodeError."""
        paths = list(checkpoint.files)
        if not self._current.is_symlink():
            self.links.check_free(paths)
        self._sweep()
        with staging.workspace(self.own) as workspace:
            staged = workspace / "version"
            fingerprint = write_checkpoint(checkpoint, staged, self._workers)
            disk.write_new(staged / _HOLDING, seal(Holding(identity, *fingerprint, _stamps(staged, paths))))
            self._switch(staged, paths)
        self._settle()
        if not self._keep_previous:
            self._sweep()

    def edit(self, checkpoint: Checkpoint, identity: Identity) -> None:
        """Change the current version's files into those of another, once nobody has them pinned."""
        folder, base = self._folder(), self.checkpoint()
        if not folder or not base or not checkpoint.expected:
            self.install(checkpoint, identity)
            self._sweep()
            return
        self._sweep()
        coming = Holding(identity, *checkpoint.expected, dict.fromkeys([*base.files, *checkpoint.files], ""))
        try:
            with Editor.of(folder, self._workers) as editor:
                staging.replace_file(folder / _NEXT, seal(coming))
                self.links.add_free(list(checkpoint.files))
                editor.update(base, checkpoint, base.files)
                self._conclude_edit(folder, coming, has_landed=True)
        except (DecodeError, PulseError, KeyboardInterrupt):
            self._recover()
            raise

    def adopt(self, paths: list[str]) -> None:
        """Make the user's own copies of these files the current version, without copying them."""
        with staging.workspace(self.own) as workspace:
            staged = workspace / "version"
            for path in paths:
                disk.ensure_folder((staged / path).parent)
                if (self.path / path).is_symlink():
                    disk.symlink(os.path.realpath(self.path / path), staged / path)
                else:
                    disk.link(self.path / path, staged / path)
                disk.sync((staged / path).parent)
            self._switch(staged, [])
        self._recover()

    def _switch(self, staged: Path, paths: list[str]) -> None:
        name = staging.token()
        disk.sync(staged)
        staging.publish(staged, self._versions / name)
        self.links.add_free(paths)
        disk.symlink(f"versions/{name}", staged)
        disk.rename(staged, self._current)
        disk.sync(self.own)

    def _folder(self) -> Path | None:
        folder = self._versions / self._current.readlink().name if self._current.is_symlink() else None
        return folder if folder and folder.is_dir() else None

    def _recover(self) -> None:
        if not self._current.is_symlink():  # in a copy that followed the links, it is a stale folder
            disk.remove(self._current)
        if (folder := self._folder()) is None:
            return
        if (folder / _NEXT).exists():
            try:
                with Editor.of(folder, self._workers):
                    pass
            except DamagedError:  # the files are mended from the stream instead
                disk.remove(folder / JOURNAL)
            coming, files = _read(folder / _NEXT), self.checkpoint()
            has_landed = bool(coming and files and fingerprint_of(files, self._workers) == coming.fingerprint)
            self._conclude_edit(folder, coming, has_landed=has_landed)
        elif not (folder / _HOLDING).exists():  # adopted: its files still have their first names too
            for path in list_files(folder):
                visible = self.path / path
                if not self.links.is_ours(path) and visible.exists() and visible.samefile(folder / path):
                    self.links.replace(path)
        self._settle()

    def _conclude_edit(self, folder: Path, coming: Holding | None, *, has_landed: bool) -> None:
        paths = list_files(folder)
        if coming and has_landed:
            staging.replace_file(folder / _HOLDING, seal(replace(coming, stamps=_stamps(folder, paths))))
        self.links.settle(paths, coming.stamps if coming else ())
        disk.remove(folder / _NEXT)
        disk.sync(folder)

    def _settle(self) -> None:
        if holding := self.holding():
            self.links.settle(holding.stamps, {path for _, other in self.kept() for path in other.stamps})

    def _sweep(self) -> None:
        for folder in self._versions.iterdir():
            if folder != self._folder():
                staging.remove_if_unused(folder)


def _read(path: Path) -> Holding | None:
    with contextlib.suppress(OSError, DamagedError, ValueError):
        holding = unseal(path.read_bytes(), Holding, str(path))
        for name in holding.stamps:
            check_paths([name])
        return holding
    return None


def _stamps(folder: Path, paths: list[str]) -> dict[str, str]:
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = (folder / path).stat()
            stamps[path] = f"{status.st_size}@{status.st_mtime_ns}"
    return stamps
