"""Carries out a committed update in place. Every step can be repeated after a crash.

1. Mark: each file that will change gets a start that no loader accepts.
2. Edit: the journal's values go into the files.
3. Unmark: files get their real starts, and replacements move in.

From the first byte of new weights until the last, some file is marked, so no loader sees a mix.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from pulse_cli import disk
from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.checkpoints.file_types import UPDATING
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.journal import Edit, Plan, result_digest
from pulse_cli.formats.layout import BLOCK
from pulse_cli.formats.paths import check_paths
from pulse_cli.formats.records import seal, unseal
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.words import Bytes, as_bytes
from pulse_cli.pools import Threads


class Journal:
    def __init__(self, folder: Path, root: Path) -> None:
        self.folder, self.root = folder, root
        self.edits = folder / "edits"
        self._plan = folder / "plan.json"

    def replacement(self, number: int) -> Path:
        return self.folder / f"new-{number}"

    def commit(self, plan: Plan) -> None:
        """The edits and replacements must be synced."""
        disk.write_new(self.folder / "draft", seal(plan))
        disk.sync(self.folder)
        disk.rename(self.folder / "draft", self._plan)
        disk.sync(self.folder)

    def resume(self, threads: Threads) -> None:
        """Finish what an earlier process left, if the files are still those that it was changing."""
        if plan := self._committed():
            self._check(plan, threads)
        self.finish(threads)

    def finish(self, threads: Threads) -> None:
        """Carry out the update if it is committed, and drop the journal."""
        if plan := self._committed():
            self._mark(plan)
            self._edit(plan, threads)
            self._unmark(plan)
        self.abandon()

    def _committed(self) -> Plan | None:
        return unseal(self._plan.read_bytes(), Plan, str(self._plan)) if self._plan.exists() else None

    def drop_draft(self) -> None:
        """Remove what was staged and never committed."""
        if not self._plan.exists():
            with contextlib.suppress(OSError):  # the next update tries again
                disk.remove(self.folder)

    def abandon(self) -> None:
        if self._plan.exists():  # it goes first, so that no crash leaves a plan without its edits
            disk.remove(self._plan)
            disk.sync(self.folder)
        disk.remove(self.folder)

    def _for_each(self, plan: Plan, threads: Threads, phase: str, work: Callable[[tuple[int, int]], None]) -> None:
        """`work` gets the offset and size of each edit."""
        places = list(zip(accumulate(plan.edit_sizes, initial=0), plan.edit_sizes, strict=False))
        with threads.blocks(phase, [BLOCK] * len(places), lambda number, _: work(places[number])) as results:
            list(results)

    def _check(self, plan: Plan, threads: Threads) -> None:
        def rehearse(place: tuple[int, int]) -> None:
            if not Edit.is_intact(data := edits.read(*place)):
                raise ValueError("an edit does not match its checksum")
            edit = Edit.unpack(data)
            if result_digest(self._edited_blocks(plan, edit)) != edit.result:
                raise ValueError(f"{self.root / plan.numbered[edit.file]} is no longer the file that it was changing")

        try:
            for paths in (plan.numbered + plan.replaced, list(plan.edited), plan.removed):
                check_paths(paths)
            if not all(is_editable(self.root, path) for path in plan.edited):
                raise ValueError("a file that it edits is gone, or has become a link")
            if (edits := InputFile(self.edits)).size != sum(plan.edit_sizes):
                raise ValueError("its edits are cut off")
            self._for_each(plan, threads, "check", rehearse)
        except (ValueError, InputError, FileNotFoundError) as error:
            hint = f"restore the checkpoint if you have not yet, and delete {self.folder}"
            raise DamagedError("cannot finish the interrupted update", detail=str(error), hint=hint) from None

    def _edited_blocks(self, plan: Plan, edit: Edit) -> Iterator[Bytes]:
        file = InputFile(self.root / plan.numbered[edit.file])
        for start in range(0, edit.size, BLOCK):
            block = as_bytes(file.read(edit.offset + start, min(BLOCK, edit.size - start))).copy()
            kernel().write(edit.delta, block, start)
            yield block

    def _waiting(self, plan: Plan) -> list[tuple[Path, Path]]:
        """The replacements that have not moved in yet, and where they go."""
        moves = [(self.replacement(number), self.root / path) for number, path in enumerate(plan.replaced)]
        return [(new, path) for new, path in moves if new.exists()]

    def _mark(self, plan: Plan) -> None:
        for name in plan.edited:
            disk.write_at(self.root / name, 0, UPDATING)
            disk.sync(self.root / name)
        # Links must not be written through, so these files are marked by a stand-in.
        others = [path for _, path in self._waiting(plan)] + [self.root / path for path in plan.removed]
        for path in others:
            if path.is_file() or path.is_symlink():
                disk.remove(self.folder / "mark")
                disk.write_new(self.folder / "mark", UPDATING)
                disk.rename(self.folder / "mark", path)
        self._sync_folders(others)

    def _edit(self, plan: Plan, threads: Threads) -> None:
        edits, files = InputFile(self.edits), [self.root / path for path in plan.numbered]

        def write(place: tuple[int, int]) -> None:
            edit = Edit.unpack(edits.read(*place))
            if edit.offset >= len(UPDATING):
                disk.edit_at(files[edit.file], edit.offset, edit.size, edit.delta)
            else:  # the mark must stay
                block = np.concatenate(list(self._edited_blocks(plan, edit)))
                disk.write_at(files[edit.file], len(UPDATING), block[len(UPDATING) - edit.offset :].data)

        self._for_each(plan, threads, "update", write)
        for path in plan.edited:
            disk.sync(self.root / path)

    def _unmark(self, plan: Plan) -> None:
        removed = [self.root / path for path in plan.removed]
        for path in removed:
            if not path.is_dir():
                disk.remove(path)
                disk.remove_empty_folders(path.parent, self.root)
        for new, path in self._waiting(plan):
            disk.ensure_folder(path.parent)
            disk.rename(new, path)
        self._sync_folders(removed + [self.root / path for path in plan.replaced])
        for name, start in plan.edited.items():
            disk.write_at(self.root / name, 0, bytes.fromhex(start))
            disk.sync(self.root / name)

    def _sync_folders(self, files: list[Path]) -> None:
        top = self.folder.parent
        folders = {folder for file in files for folder in file.parents if folder.is_relative_to(top)}
        for folder in sorted(filter(Path.is_dir, folders)):
            disk.sync(folder)


def is_editable(root: Path, path: str) -> bool:
    """Whether writing into the file is allowed, and is seen under no other name."""
    file = root / path
    if not file.is_file() or Path(os.path.realpath(file)) != file:
        return False
    status = file.stat()
    return status.st_nlink == 1 and bool(status.st_mode & 0o200) and os.access(file, os.W_OK)
