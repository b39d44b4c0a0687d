"""A model folder that switches from one version to the next in one step.

    DEST/model.safetensors -> .pulse/current/model.safetensors
    DEST/.pulse/current    -> versions/<token>

A version's folder is removed only when it is not current and nobody has pinned it.
"""

import contextlib
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pulse_cli import disk, staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.configs import CONFIG
from pulse_cli.checkpoints.earlier_reading import as_published
from pulse_cli.checkpoints.hashing import MismatchError, fingerprint_of
from pulse_cli.checkpoints.listing import list_files
from pulse_cli.checkpoints.reading import StrPath, open_files
from pulse_cli.checkpoints.writing import write_checkpoint
from pulse_cli.folders.changes import Recorder
from pulse_cli.folders.edits import files_in, keep_edits
from pulse_cli.folders.links import Links
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.paths import SINGLE_FILE, check_paths
from pulse_cli.formats.records import seal, unseal
from pulse_cli.formats.stream import Identity, Version
from pulse_cli.patches.in_place import JOURNAL, resumed_journal
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import NOTHING, Copy, Receipt
from pulse_cli.stores.urls import local_output
from pulse_cli.waiting import NotYetError

log = logging.getLogger("pulse")

FILES_CHANGED = "files on disk have changed since they were pulled"

_RECEIPT, NEXT = ".pulse-version.json", ".pulse-next.json"


class _Staged(NamedTuple):
    folder: Path
    paths: list[str]
    fingerprint: Fingerprint


class PulledFolder:
    """The replica on disk.

    With `records_changes`, each commit leaves what it has changed in the file `changes`.
    Without `keeps_edits`, the folder is pulse's own, and any change to its files is damage.
    """

    keeps_downloads = False

    def __init__(
        self,
        path: StrPath,
        threads: Threads,
        *,
        keep_previous: bool = True,
        records_changes: bool = False,
        keeps_edits: bool = True,
    ) -> None:
        self.path, self.label = local_output(path), str(Path(path))
        if not os.fspath(path) or (self.path.exists() and not self.path.is_dir()):
            raise InputError(f"{os.fspath(path)!r} is not a folder")
        self.own = self.path / ".pulse"
        self._versions, self._current = self.own / "versions", self.own / "current"
        self.links, self._threads, self._keep_previous = Links(self.path), threads, keep_previous
        self.changes, self._records_changes = self.own / "changes", records_changes
        self._keeps_edits = keeps_edits
        self._recorder: Recorder | None = None
        self._staging = contextlib.ExitStack()
        self._staged: _Staged | None = None
        self._found: Fingerprint | None = None  # what the current files are, by their receipt or by hashing
        self._is_suspect = self._was_hashed = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for other writers, and finish what a killed one left. Every change needs this."""
        disk.ensure_folder(self._versions)
        with disk.locked(self.own):
            self._recover()
            try:
                yield
            finally:
                self._unstage()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[tuple[Path, Receipt]]:
        """The current version's own folder, which stays as it is until the block ends."""
        while True:
            with contextlib.ExitStack() as stack:
                if (folder := self._version_folder()) is None:
                    raise NotYetError(f"{self.path} holds no version yet")
                with contextlib.suppress(FileNotFoundError):
                    stack.enter_context(disk.locked(folder, shared=True))
                if folder != self._version_folder():
                    continue
                if (receipt := self.receipt()) is None:
                    raise NotYetError(f"{self.path} is damaged or half updated", hint="pull again")
                yield folder.absolute(), receipt
                return

    @contextlib.contextmanager
    def frozen(self) -> Iterator[Checkpoint]:
        with self.pinned():
            yield self.checkpoint() or NOTHING

    def receipt(self) -> Receipt | None:
        return None if (self._current / NEXT).exists() else _read(self._current / _RECEIPT)

    def kept(self) -> list[tuple[Path, Receipt]]:
        """The current version's folder, and those of earlier ones that are still there."""
        return [(folder, held) for folder in self._versions.iterdir() if (held := _read(folder / _RECEIPT))]

    def pulled_at(self, version_folder: Path) -> float:
        return (version_folder / _RECEIPT).stat().st_mtime

    def looks_intact(self, receipt: Receipt) -> bool:
        stamps = stamps_of(self._current, list(receipt.stamps))
        return stamps == receipt.stamps and all(map(self.links.is_ours, stamps))

    def has_changed(self, receipt: Receipt) -> bool:
        return not self.looks_intact(receipt) and self.receipt() == receipt  # or a pull has come between

    def checkpoint(self) -> Checkpoint | None:
        """The current version's files, as far as they open."""
        with contextlib.suppress(InputError, OSError):
            if folder := self._version_folder():
                opened = replace(open_files(folder, list_files(folder)), label=self.label)
                return as_published(opened, held.elements) if (held := self.receipt()) else opened
        return None

    def holds(self, version: Version) -> bool:
        self._unstage()
        receipt = self.receipt()
        is_there = receipt is not None and receipt.identity.id == version.id and not self._is_suspect
        # A copy that is only a base needs no hashing: a right result will prove it.
        if receipt and (is_there or receipt.files != version.files) and self.looks_intact(receipt):
            self._found = receipt.fingerprint
        else:
            current = self.checkpoint()
            self._found, self._was_hashed = fingerprint_of(current, self._threads) if current else None, True
        if receipt and self._found != receipt.fingerprint:
            log.warning("%s is damaged, and will be mended", self.path)
        return self._found == version.fingerprint

    def copies(self) -> list[Copy]:
        current = self.checkpoint()
        return [Copy(self._found, current)] if current and self._found else []

    def distrust(self) -> None:
        """Until then, files that have kept their size and time of change count as intact."""
        self._is_suspect = True

    def downloads(self) -> AbstractContextManager[Path]:
        return contextlib.nullcontext(self.own / "downloads")  # it stays, so that the next process resumes

    def stage(self, checkpoint: Checkpoint, /) -> None:
        self.stage_published(checkpoint, self._threads)

    def stage_published(self, checkpoint: Checkpoint, threads: Threads) -> None:
        """Write it beside the current version."""
        self._unstage()
        if not self._current.is_symlink():
            self.links.check_free(checkpoint.files)
        self._make_room(checkpoint)
        folder = self._staging.enter_context(staging.workspace(self.own)) / "version"
        if recorder := self._start_recording(self.checkpoint() if self._records_changes else None, checkpoint):
            fingerprint = write_checkpoint(checkpoint, folder, threads, recorder.bases(), recorder.see)
        else:
            fingerprint = write_checkpoint(checkpoint, folder, threads)
        self._staged = _Staged(folder, list(checkpoint.files), fingerprint)

    def staged_folder(self) -> Path | None:
        return self._staged.folder if self._staged else None

    def commit(self, receipt: Receipt) -> None:
        if staged := self._staged:
            if staged.fingerprint != receipt.fingerprint:
                raise MismatchError("the files changed between two passes")
            self._keep_edits(self._version_folder())
            self._publish_changes(receipt)
            _keep_time_if_equal(self._current / CONFIG, staged.folder / CONFIG)
            stamped = replace(receipt, stamps=stamps_of(staged.folder, staged.paths))
            disk.write_new(staged.folder / _RECEIPT, seal(stamped))
            self._switch(staged.folder, staged.paths)
            self._settle()
            if not self._keep_previous:
                self._sweep()
        elif self._was_hashed and (folder := self._version_folder()):
            stamped = replace(receipt, stamps=stamps_of(folder, list_files(folder)))
            if stamped != self.receipt():
                staging.replace_file(folder / _RECEIPT, seal(stamped))
            self.links.settle(stamped.stamps, ())
        self._unstage()
        self._is_suspect = False

    def commit_as(self, identity: Identity) -> None:
        """For what has no record of its digests, as a round of a run."""
        if self._staged:
            self.commit(Receipt(identity, *self._staged.fingerprint, stamps={}))

    def _unstage(self) -> None:
        self._staged, self._recorder, self._was_hashed = None, None, False
        self._staging.close()

    def _start_recording(self, base: Checkpoint | None, target: Checkpoint) -> Recorder | None:
        if self._records_changes and base and self._found:
            workspace = self._staging.enter_context(staging.workspace(self.own))
            self._recorder = Recorder(base, self._found.weights, target, workspace)
        return self._recorder

    def _publish_changes(self, receipt: Receipt) -> None:
        if self._recorder:
            self._recorder.publish(receipt.weights, self.changes)

    def _make_room(self, checkpoint: Checkpoint) -> None:
        if SINGLE_FILE in checkpoint.files:
            raise InputError(f"{checkpoint.label} is not a folder")
        self._sweep()

    def _switch(self, staged: Path, paths: list[str]) -> None:
        name = staging.token()
        disk.sync(staged)
        staging.publish(staged, self._versions / name)
        self.links.add_free(paths)
        disk.symlink(f"versions/{name}", staged)
        disk.rename(staged, self._current)
        disk.sync(self.own)

    def _version_folder(self) -> Path | None:
        folder = self._versions / self._current.readlink().name if self._current.is_symlink() else None
        return folder if folder and folder.is_dir() else None

    def _recover(self) -> None:
        if not self._current.is_symlink():  # in a copy that followed the links, it is a stale folder
            disk.remove(self._current)
        if (folder := self._version_folder()) is None:
            return
        if (folder / NEXT).exists():
            try:
                with resumed_journal(folder, self._threads):
                    pass
            except DamagedError:  # the files are mended from the stream instead
                disk.remove(folder / JOURNAL)
            coming, files = _read(folder / NEXT), self.checkpoint()
            has_landed = bool(coming and files and fingerprint_of(files, self._threads) == coming.fingerprint)
            self._conclude_edit(folder, coming, has_landed=has_landed)
        elif not (folder / _RECEIPT).exists():  # adopted: its files still have their first names too
            for path in list_files(folder):
                visible = self.path / path
                if not self.links.is_ours(path) and visible.exists() and visible.samefile(folder / path):
                    self.links.replace(path)
        self._settle()

    def _conclude_edit(self, folder: Path, coming: Receipt | None, *, has_landed: bool) -> None:
        paths = list_files(folder)
        if coming and has_landed:
            staging.replace_file(folder / _RECEIPT, seal(replace(coming, stamps=stamps_of(folder, paths))))
        self.links.settle(paths, coming.stamps if coming else ())
        disk.remove(folder / NEXT)
        disk.sync(folder)

    def _settle(self) -> None:
        if receipt := self.receipt():
            self.links.settle(receipt.stamps, {path for _, other in self.kept() for path in other.stamps})

    def _sweep(self) -> None:
        for folder in self._versions.iterdir():
            if folder != self._version_folder():
                self._keep_edits(folder)
                staging.remove_if_unused(folder)

    def _keep_edits(self, folder: Path | None) -> None:
        if self._keeps_edits and folder and (receipt := _read(folder / _RECEIPT)):
            keep_edits(folder, stamps_of(folder, list(files_in(folder))), receipt, self.path, self._threads)


def is_as_pulled(version_folder: Path) -> bool:
    """Whether its files have kept their sizes and times of change."""
    receipt = _read(version_folder / _RECEIPT)
    return receipt is not None and stamps_of(version_folder, list(receipt.stamps)) == receipt.stamps


def _read(path: Path) -> Receipt | None:
    with contextlib.suppress(OSError, DamagedError, ValueError):
        receipt = unseal(path.read_bytes(), Receipt, str(path))
        for name in receipt.stamps:
            check_paths([name])
        # An older receipt lacks the time of the push, which came before the pull.
        return receipt if receipt.time else replace(receipt, time=path.stat().st_mtime)
    return None


def _keep_time_if_equal(old: Path, new: Path) -> None:
    """The time of the config tells whether a server that was started on this folder has read today's."""
    if old.is_file() and new.is_file() and old.read_bytes() == new.read_bytes():
        disk.copy_times(old, new)


def stamps_of(folder: Path, paths: list[str]) -> dict[str, str]:
    stamps = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = (folder / path).stat()
            stamps[path] = f"{status.st_size}@{status.st_mtime_ns}"
    return stamps
