import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pulse_cli import staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import Globs, Selection, as_globs
from pulse_cli.checkpoints.reading import StrPath, input_paths, open_checkpoint
from pulse_cli.checkpoints.writing import write_checkpoint
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.patches.chain import Chain
from pulse_cli.patches.in_place import OwnFilesEditor, resumed_journal
from pulse_cli.patches.locations import Location, local_path, patch_opener
from pulse_cli.patches.losses import check_is_no_save, check_keeps_masters, found_at
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.pools import Progress, Threads
from pulse_cli.stores.locating import Locator
from pulse_cli.stores.urls import StorageOptions, is_url, local_output


@dataclass(frozen=True)
class ApplyResult:
    """`already_target` says that the base had the target's weights before."""

    out: str
    target_digest: str
    files_digest: str
    target_bytes: int
    patches: int
    already_target: bool


def apply(
    base: StrPath,
    patches: Location | Sequence[Location],
    out: StrPath | None = None,
    *,
    in_place: bool = False,
    force: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    allow_missing: bool = False,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> ApplyResult:
    """Rebuild the target of one patch, or of a chain of them, at `out` or in place of `base`.

    `out` appears whole, verified and synced, or not at all. An interrupted update in place is
    finished by the same call. The globs choose the files of the base.
    """
    locations = list(patches) if isinstance(patches, Sequence) and not isinstance(patches, str) else [patches]
    if not locations:
        raise InputError("there is no patch to apply")
    if in_place == (out is not None):
        raise InputError(f"give either {option('out')} or {option('in_place', True)}")
    if is_url(base if out is None else out):
        raise InputError("the result must go to a local path", hint=f"give one with {option('out')}")
    out_path = None if out is None else local_output(out)
    pool = Threads(threads, progress)
    selection = Selection(as_globs(include), as_globs(exclude))

    with contextlib.ExitStack() as stack:
        if out is None:
            journal = stack.enter_context(resumed_journal(Path(base), pool))
        locate = stack.enter_context(Locator(storage_options, pool.count, next(filter(is_url, locations), None)))
        old = open_checkpoint(locate(base), selection, allow_missing=allow_missing)
        if out_path:
            staging.check_output(out_path, [*input_paths(old), *filter(None, map(local_path, locations))], force=force)
        chain = Chain([stack.enter_context(patch_opener(location, storage_options)) for location in locations])
        sink: staging.Sink[Checkpoint, None]
        if out_path is None:
            sink = OwnFilesEditor(journal, old, chain.removed, pool)  # which is complete before anything is staged
        else:
            sink = _Output(out_path, stack, force, pool)
        needed = rebuild(old, chain, sink, pool)
        manifest = chain.open(len(chain) - 1).manifest
        sink.commit()

    size = sum(entry.spec.size for _, entry in manifest.entries())
    return ApplyResult(os.fspath(base if out is None else out), *manifest.target, size, len(chain), not needed)


class _Output:
    def __init__(self, out: Path, stack: contextlib.ExitStack, force: bool, threads: Threads) -> None:
        self._out, self._stack, self._force, self._threads = out, stack, force, threads

    @cached_property
    def _staged(self) -> Path:
        """Made only once every patch has been opened, so that a bad one leaves no folder behind."""
        return self._stack.enter_context(staging.workspace(self._out.parent)) / "out"

    def stage(self, target: Checkpoint, /) -> None:
        if self._out.exists() and not self._out.is_symlink():
            old, hint = found_at(self._out), "choose another output, or delete this one first"
            check_keeps_masters(old, target, hint)
            check_is_no_save(old, target, hint)
        write_checkpoint(target, self._staged, self._threads)

    def commit(self) -> None:
        staging.check_output(self._out, (), force=self._force)
        staging.replace_output(self._staged, self._out)
