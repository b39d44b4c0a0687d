"""Turns a checkpoint on disk into another with extra space for the changes alone."""

import contextlib
import os
import shutil
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

import xxhash

from pulse_cli import disk
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.file_types import UPDATING
from pulse_cli.checkpoints.hashing import Detail, Sink, Stretch, scan
from pulse_cli.checkpoints.indexes import is_index, shards_named_by
from pulse_cli.checkpoints.writing import create_files, sync_files
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import MALFORMED
from pulse_cli.formats.journal import Edit, Plan, result_digest
from pulse_cli.formats.paths import SINGLE_FILE
from pulse_cli.formats.wording import option
from pulse_cli.kernels.deltas import Delta, is_worth_indices
from pulse_cli.patches.displacing import keep_aside
from pulse_cli.patches.journal import Journal, is_editable
from pulse_cli.patches.losses import check_keeps_masters, proven_files
from pulse_cli.pools import Threads

JOURNAL = ".pulse-journal"


@contextlib.contextmanager
def resumed_journal(path: Path, threads: Threads) -> Iterator[Journal]:
    """Wait for other updates of a checkpoint, and finish one that was interrupted."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    root = Path(os.path.realpath(path)) if path.is_dir() else Path(os.path.realpath(path.parent), path.name)
    name = xxhash.xxh3_64_hexdigest(os.fsencode(root.name))
    journal = Journal(root / JOURNAL if root.is_dir() else root.with_name(f"{JOURNAL}-{name}"), root)
    with disk.locked(root if root.is_dir() else root.parent):
        journal.resume(threads)
        try:
            yield journal
        finally:
            journal.drop_draft()


class Editor:
    """The sink that changes `base`, which is on disk. Of its files, those in `removed` and superseded shards go."""

    def __init__(
        self,
        journal: Journal,
        base: Checkpoint,
        removed: Collection[str],
        threads: Threads,
        watcher: Sink | None = None,
    ) -> None:
        self._journal, self._root, self._threads = journal, journal.root, threads
        self._base, self._removed, self._watcher = base, removed, watcher

    def stage(self, target: Checkpoint, /) -> None:
        if (SINGLE_FILE in self._base.files) != (SINGLE_FILE in target.files):
            raise InputError("a file cannot become a folder in place, nor a folder a file", hint=f"use {option('out')}")
        self._journal.drop_draft()
        disk.make_folder(self._journal.folder)
        disk.sync(self._journal.folder.parent)
        self._plan = self._prepare(self._base, target, sorted(_superseded(self._base, target, self._removed)))

    def commit(self) -> None:
        try:
            if self._plan.edited or self._plan.replaced or self._plan.removed:
                self._journal.commit(self._plan)
        except BaseException:
            with contextlib.suppress(OSError):
                self._journal.abandon()
            raise
        try:
            self._journal.finish(self._threads)
        except KeyboardInterrupt:  # stopping here would leave a model that does not load
            self._journal.finish(self._threads)
            raise

    def _prepare(self, base: Checkpoint, target: Checkpoint, gone: list[str]) -> Plan:
        alike = {path for path, segments in target.files.items() if _is_laid_out_alike(base.files.get(path), segments)}
        editable = [path for path in sorted(alike) if self._can_edit(path)]
        numbers = {path: number for number, path in enumerate(editable)}
        fresh = [path for path in target.files if path not in numbers]
        drafts = {path: self._journal.folder / f"draft-{number}" for number, path in enumerate(fresh)}
        disk.require_space(self._journal.folder, sum(s.spec.size for path in fresh for s in target.files[path]))
        create_files(drafts.values())

        bases = [
            base.files[path][number].content if path in alike else None
            for path, segments in target.files.items()
            for number in range(len(segments))
        ]
        edits, sizes, lock = disk.Appender(self._journal.edits), list[int](), threading.Lock()
        starts, differing = {path: bytearray(len(UPDATING)) for path in editable}, set(fresh) - alike

        def sink(stretch: Stretch) -> None:
            path, offset = stretch.path, stretch.offset
            if self._watcher:
                self._watcher(stretch)
            if path in numbers and offset < len(UPDATING):
                head = stretch.data[: len(UPDATING) - offset]
                starts[path][offset : offset + len(head)] = head.tobytes()
            if stretch.changes is not None and not stretch.changes.is_empty:
                differing.add(path)
                if path in numbers:
                    parts = _edit_for(numbers[path], stretch, stretch.changes).pack()
                    with lock:
                        for part in parts:
                            edits.write(part)
                        sizes.append(sum(map(len, parts)))

        detail: Detail = "bytes" if self._watcher else "edits"
        scan(target, self._threads, "verify", bases=bases, sink=sink, detail=detail, files=drafts)
        edits.flush()
        replaced = [path for path in fresh if path in differing]
        for number, path in enumerate(replaced):
            self._check_can_replace(path, gone)
            if (self._root / path).is_file():
                shutil.copymode(self._root / path, drafts[path])
            disk.rename(drafts[path], self._journal.replacement(number))
        for path in gone:
            self._check_can_replace(path, gone)
        sync_files([edits.path, *map(self._journal.replacement, range(len(replaced)))])
        edited = {path: starts[path].hex() for path in editable if path in differing}
        return Plan(edited, editable, replaced, gone, sizes)

    def _can_edit(self, path: str) -> bool:
        return is_editable(self._root, path) and (self._root / path).stat().st_size >= len(UPDATING)

    def _check_can_replace(self, path: str, gone: list[str]) -> None:
        """Whatever would stop the update half-way must stop it before the commit."""
        file = self._root / path
        for folder in (folder for folder in file.parents if folder.is_relative_to(self._root)):
            name = folder.relative_to(self._root).as_posix()
            if name not in gone and (folder.is_symlink() or folder.is_file()):
                raise InputError(
                    f"cannot update {file} in place: {folder} is a link or a file", hint=f"use {option('out')}"
                )
        if file.is_dir() and not all(p.relative_to(self._root).as_posix() in gone for p in file.iterdir()):
            raise InputError(f"cannot update in place: the folder {file} is in the way", hint=f"use {option('out')}")


class OwnFilesEditor(Editor):
    """For the user's own files, which no stream can bring back."""

    def stage(self, target: Checkpoint, /) -> None:
        check_keeps_masters(self._base, target, f"write the result to a new folder with {option('out')}")
        self._proven = proven_files(self._base, target)
        super().stage(target)

    def commit(self) -> None:
        doomed = [self._root / path for path in self._plan.replaced + self._plan.removed if path not in self._proven]
        top = self._journal.folder.parent
        files = {file.relative_to(top).as_posix(): file for file in doomed if file.is_file() and not file.is_symlink()}
        keep_aside(files, top, "may not be what the patch was made from")
        super().commit()

    def _can_edit(self, path: str) -> bool:
        return path in self._proven and super()._can_edit(path)


def _is_laid_out_alike(old: list[Segment] | None, new: list[Segment]) -> bool:
    def outline(segments: list[Segment]) -> list[tuple[str, int]]:
        return [(segment.spec.name, segment.spec.size) for segment in segments]

    return old is not None and outline(old) == outline(new)


def _edit_for(file: int, stretch: Stretch, changes: Delta) -> Edit:
    new = stretch.data.view(stretch.words.unsigned)
    if len(new) and not is_worth_indices(len(changes.indices), len(new), new.itemsize, changes.indices.itemsize):
        changes = Delta.whole(new)
    result = result_digest([stretch.data]) if stretch.result is None else stretch.result
    return Edit(file, stretch.offset, stretch.size, changes, result)


def _superseded(base: Checkpoint, target: Checkpoint, removed: Collection[str]) -> set[str]:
    """What the patches remove; and, of a base that is sharded otherwise, its shards and their index."""
    if not (strangers := set(base.files) - set(target.files)):
        return set()
    gone = strangers.intersection(removed)

    def tensors(path: str, checkpoint: Checkpoint) -> set[tuple[Path, str, str]]:
        kind = Path(path).parent, Path(path).suffix
        return {(*kind, segment.spec.name) for segment in checkpoint.files[path] if segment.spec.is_tensor}

    arriving = {tensor for path in set(target.files) - set(base.files) for tensor in tensors(path, target)}
    gone |= {path for path in strangers & base.files_that_feed(target) if tensors(path, base) & arriving}
    for path in filter(is_index, strangers):
        with contextlib.suppress(*MALFORMED):
            if shards_named_by(path, base.files[path]) & gone:
                gone.add(path)
    return gone
