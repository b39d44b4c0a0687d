import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pulse_cli import staging
from pulse_cli.checkpoints.listing import Globs, Selection, as_globs
from pulse_cli.checkpoints.reading import StrPath, input_paths, open_checkpoint
from pulse_cli.checkpoints.writing import write_checkpoint
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.patches import in_place as editing
from pulse_cli.patches.locations import Location, local_path, opened_patch
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.stores.urls import StorageOptions
from pulse_cli.workers import Progress, Workers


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
    workers = Workers(threads, progress)
    selection = Selection(as_globs(include), as_globs(exclude))

    with contextlib.ExitStack() as stack:
        if out is None:
            editor = stack.enter_context(editing.Editor.of(Path(base), workers))
        old = open_checkpoint(base, selection, allow_missing=allow_missing)
        if out is not None:
            staging.check_output(Path(out), [*input_paths(old), *filter(None, map(local_path, locations))], force=force)
        chain = [stack.enter_context(opened_patch(location, storage_options)) for location in locations]
        if out is None:
            removed = {path for patch in chain for path in patch.manifest.removed}
            needed = rebuild(old, chain, lambda target: editor.update(old, target, removed), workers)
        else:
            staged = stack.enter_context(staging.workspace(Path(out).parent)) / "out"
            needed = rebuild(old, chain, lambda target: write_checkpoint(target, staged, workers), workers)
            staging.check_output(Path(out), (), force=force)
            staging.publish(staged, Path(out))

    manifest = chain[-1].manifest
    size = sum(entry.spec.size for _, entry in manifest.entries())
    return ApplyResult(os.fspath(base if out is None else out), *manifest.target, size, len(chain), not needed)
