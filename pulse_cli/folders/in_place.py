"""A pulled folder that has room for one version only, and changes its files where they are."""

import contextlib
import os
from dataclasses import replace

from pulse_cli import disk, staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.checkpoints.reading import as_folder, open_checkpoint
from pulse_cli.folders.pulled_folder import NEXT, PulledFolder
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.records import seal
from pulse_cli.formats.wording import option
from pulse_cli.patches.in_place import Editor, resumed_journal
from pulse_cli.patches.losses import check_is_no_save, found_at
from pulse_cli.replicas.replica import Copy, Receipt
from pulse_cli.saves.gate import Gate


class InPlaceFolder(PulledFolder):
    _users_copy: Checkpoint | None = None
    _editor: Editor | None = None

    def copies(self) -> list[Copy]:
        """The user's own files in the folder are a start too."""
        copies, self._users_copy = super().copies(), None
        if self._version_folder() is None:
            with contextlib.suppress(InputError):
                copies.append(Copy.of(as_folder(open_checkpoint(self.path, Gate().selection())), self._threads))
                self._users_copy = copies[-1].checkpoint
        return copies

    def stage(self, checkpoint: Checkpoint, /) -> None:
        """It waits until nobody has the current version pinned."""
        self._unstage()
        if self._users_copy and checkpoint.inputs == self._users_copy.inputs and self._version_folder() is None:
            self.links.check_no_other_model(checkpoint.files)
            hint = f"pull into a new folder, with this one as {option('seed')}"
            check_is_no_save(found_at(self.path), checkpoint, hint)
            self._adopt(_adoptable(self._users_copy, checkpoint))
        folder, base = self._version_folder(), self.checkpoint()
        if not folder or not base:
            super().stage(checkpoint)
            return
        self._make_room(checkpoint)
        self._keep_edits(folder)
        journal = self._staging.enter_context(resumed_journal(folder, self._threads))
        recorder = self._start_recording(base, checkpoint)
        editor = Editor(journal, base, base.files, self._threads, recorder.see if recorder else None)
        editor.stage(checkpoint)
        self._editor, self._old_paths, self._new_paths = editor, list(base.files), list(checkpoint.files)

    def commit(self, receipt: Receipt) -> None:
        if not self._editor or not (folder := self._version_folder()):
            super().commit(receipt)
            return
        coming = replace(receipt, stamps=dict.fromkeys(self._old_paths + self._new_paths, ""))
        self._publish_changes(receipt)
        try:
            staging.replace_file(folder / NEXT, seal(coming))
            self.links.add_free(self._new_paths)
            self._editor.commit()
            self._conclude_edit(folder, coming, has_landed=True)
        except (PulseError, KeyboardInterrupt):
            self._unstage()
            self._recover()
            raise
        self._unstage()

    def _unstage(self) -> None:
        self._editor = None
        super()._unstage()

    def _adopt(self, paths: list[str]) -> None:
        """Make the user's own copies of these files the current version, without copying them."""
        with staging.workspace(self.own) as workspace:
            staged = workspace / "version"
            disk.make_folder(staged)
            for path in paths:
                disk.ensure_folder((staged / path).parent)
                if (self.path / path).is_symlink():
                    disk.symlink(os.path.realpath(self.path / path), staged / path)
                else:
                    disk.link(self.path / path, staged / path)
                disk.sync((staged / path).parent)
            self._switch(staged, [])
        self._recover()


def _adoptable(own: Checkpoint, target: Checkpoint) -> list[str]:
    """Of the files that the target will overwrite, those that hold nothing but a version's bytes."""
    sources = own.files_that_feed(target)

    def is_equal(path: str) -> bool:
        old, new = own.files[path], target.files[path]
        return len(old) == len(new) == 1 and read_all(old[0].content) == read_all(new[0].content)

    return [path for path in target.files if path in sources or (path in own.files and is_equal(path))]
