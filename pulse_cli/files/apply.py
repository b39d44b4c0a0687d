import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_cli.checkpoints.listing import Globs, Selection, as_globs
from pulse_cli.checkpoints.reading import StrPath, input_paths, open_checkpoint
from pulse_cli.files.outputs import Output, check_is_local
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.inputs.locating import Locator, check_is_no_stream_or_run
from pulse_cli.patches.chain import Chain
from pulse_cli.patches.in_place import OwnFilesEditor, resumed_journal
from pulse_cli.patches.locations import Location, local_path, patch_opener
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.pools import Progress, Threads
from pulse_cli.stores.urls import StorageOptions, is_url

if TYPE_CHECKING:
    from pulse_cli.streams.stream import Keys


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
    trust: "Keys" = (),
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
    pool = Threads(threads, progress)
    selection = Selection(as_globs(include), as_globs(exclude))

    with contextlib.ExitStack() as stack:
        output = None if out is None else stack.enter_context(Output(out, force, pool))
        beside, room = next(filter(is_url, locations), None), output.room if output else None
        locate = Locator(storage_options, pool.count, beside, trust=trust, progress=progress, room=room)
        stack.enter_context(locate)
        if output is None:
            _check_can_change(base, locate)
            journal = stack.enter_context(resumed_journal(Path(base), pool))
        elif locate.version_named(base):
            output.check(locate.inputs)  # before the download
        old = open_checkpoint(locate(base), selection, allow_missing=allow_missing)
        if output:
            output.check([*input_paths(old), *filter(None, map(local_path, locations))])
        chain = Chain([stack.enter_context(patch_opener(location, storage_options)) for location in locations])
        sink = output or OwnFilesEditor(journal, old, chain.removed, pool)  # complete before anything is staged
        needed = rebuild(old, chain, sink, pool)
        manifest = chain.open(len(chain) - 1).manifest
        sink.commit()

    size = sum(entry.spec.size for _, entry in manifest.entries())
    return ApplyResult(os.fspath(base if out is None else out), *manifest.target, size, len(chain), not needed)


def _check_can_change(base: StrPath, locate: Locator) -> None:
    check_is_local(base)
    if named := locate.version_named(base):
        raise InputError(f"{named.label} is a version, which never changes", hint=f"give a path with {option('out')}")
    check_is_no_stream_or_run(Path(base))
