"""A checkpoint that is written out of sight, and then takes the place of a user's path."""

import contextlib
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from pulse_cli import disk, staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.checkpoints.writing import sync_files, write_checkpoint
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.patches.losses import check_is_no_save, check_keeps_masters, found_at
from pulse_cli.pools import Threads
from pulse_cli.stores.urls import is_url, local_output


def check_is_local(path: StrPath) -> None:
    if is_url(path):
        raise InputError("the result must go to a local path", hint=f"give one with {option('out')}")


class Output(contextlib.ExitStack):
    fingerprint: Fingerprint

    def __init__(self, out: StrPath, force: bool, threads: Threads) -> None:
        super().__init__()
        check_is_local(out)
        self._out, self._force, self._threads = local_output(out), force, threads
        self.room = self._out.parent  # for temporary copies, on the disk that the user has chosen for one

    @cached_property
    def _staged(self) -> Path:
        """Made only once every input has been opened, so that a bad one leaves no folder behind."""
        return self.enter_context(staging.workspace(self.room)) / "out"

    def check(self, inputs: Iterable[Path]) -> None:
        staging.check_output(self._out, inputs, force=self._force)

    def stage(self, target: Checkpoint, /) -> None:
        self._check_losses(target)
        self.fingerprint = write_checkpoint(target, self._staged, self._threads)

    def adopt(self, verified: Checkpoint, folder: Path) -> None:
        """Stage the files of a temporary copy, which are not written again where they can be linked."""
        self._check_losses(verified)
        for path in verified.files:
            disk.ensure_folder((self._staged / path).parent)
            staging.duplicate((folder / path).resolve(), self._staged / path)
        sync_files(self._staged / path for path in verified.files)

    def _check_losses(self, target: Checkpoint) -> None:
        if self._out.exists() and not self._out.is_symlink():
            old, hint = found_at(self._out), "choose another output, or delete this one first"
            check_keeps_masters(old, target, hint)
            check_is_no_save(old, target, hint)

    def commit(self) -> None:
        self.check(())
        staging.replace_output(self._staged, self._out)
