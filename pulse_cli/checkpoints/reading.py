"""Opens a file or a model folder as a checkpoint. Only headers are read."""

import contextlib
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.completeness import missing_shards, no_weights, refuse_any
from pulse_cli.checkpoints.contents import FileRange, InputFile, open_input
from pulse_cli.checkpoints.file_types import LayoutReader, looks_like_patch, may_hold_weights
from pulse_cli.checkpoints.indexes import stale_files
from pulse_cli.checkpoints.leftovers import is_leftover
from pulse_cli.checkpoints.listing import Selection, list_files
from pulse_cli.checkpoints.places import PathOrUrl, Place, place_of
from pulse_cli.formats import limits
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import from_columns
from pulse_cli.formats.paths import SINGLE_FILE, is_bookkeeping
from pulse_cli.formats.wording import some_of
from pulse_cli.pools import all_of

StrPath = str | os.PathLike[str]
Note = Callable[..., None]  # takes what `logging.info` does

log = logging.getLogger("pulse")

_OPENED_AT_ONCE = 8


def open_checkpoint(
    path: PathOrUrl, selection: Selection | None = None, *, allow_missing: bool | None = None, note: Note = log.info
) -> Checkpoint:
    """A caller that has no option for `allow_missing` leaves it None."""
    root, selection = place_of(path), selection or Selection()
    with reading_files(root):
        if path == "" or not root.exists():
            raise InputError(f"{root if path else 'an empty path'} does not exist")
        if looks_like_patch(root):
            raise InputError(f"{root} is a patch, where a checkpoint is needed")
        if root.is_dir():
            return _open_folder(root, selection, allow_missing, note)
        for glob in selection.idle_globs([]):
            log.warning("%s has no effect on %s, which is one file", glob, root)
        return open_files(root, [SINGLE_FILE])


@contextlib.contextmanager
def reading_files(root: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or root}: {error.strerror}") from None


def _open_folder(root: Place, selection: Selection, allow_missing: bool | None, note: Note) -> Checkpoint:
    if not (present := list_files(root)):
        raise InputError(f"{root} is an empty folder")
    chosen = [name for name in present if name in selection]
    leftovers = list(filter(is_leftover, chosen))
    if len(chosen) == len(leftovers):
        if leftovers or any(name in replace(selection, unasked=()) for name in present):
            raise no_weights(root, present)
        raise InputError(f"the globs leave no file of {root}")
    for glob in selection.idle_globs(present):
        note("%s matches no file of %s", glob, root)
    if leftovers:
        note("left out what systems and downloads have left in %s: %s", root, some_of(leftovers))

    checkpoint = open_files(root, [name for name in chosen if not is_leftover(name)])
    if stale := stale_files(checkpoint.files, set(present)):
        note("left out what an earlier save has left beside the model in %s: %s", root, some_of(sorted(stale)))
        checkpoint = checkpoint.without(stale)
    refuse_any(missing_shards(checkpoint, set(present)), allow_missing)
    if not any(s.spec.is_tensor or may_hold_weights(name, s.spec.size) for name, s in checkpoint.segments()):
        refuse_any([no_weights(root, checkpoint.files)], allow_missing)
    return checkpoint


def open_files(root: Place, paths: list[str]) -> Checkpoint:
    for path in paths:
        if not (root / path).is_file():
            kind = "a special file" if (root / path).exists() else "a broken link"
            raise InputError(f"{root / path} is {kind}", hint="move it away, or leave it out by a glob")
    places = [root / path for path in paths]
    inputs = list(map(open_input, places)) if isinstance(root, Path) else all_of(open_input, places, _OPENED_AT_ONCE)
    reader, files, tensors = LayoutReader(), {}, 0
    for path, file in zip(paths, inputs, strict=True):
        files[path] = segments_of(file, reader)
        tensors += sum(1 for segment in files[path] if segment.spec.dtype)
        limits.require(tensors, limits.TENSORS, f"the number of tensors in {root}")
    checkpoint = Checkpoint(str(root), files, inputs)
    limits.require(checkpoint.size, limits.CHECKPOINT_BYTES, f"the size of {root}")
    return checkpoint


def segments_of(file: InputFile, reader: LayoutReader) -> list[Segment]:
    layout = reader.layout(file)
    sizes = [spec.size for spec in layout]
    contents = map(FileRange, itertools.repeat(file), itertools.accumulate(sizes, initial=0), sizes)
    return from_columns(Segment, layout, contents, [None] * len(layout))


def as_folder(checkpoint: Checkpoint) -> Checkpoint:
    """A stream carries folders, so a single file goes into one, under its own name."""
    if SINGLE_FILE not in checkpoint.files:
        return checkpoint
    name = checkpoint.inputs[0].shown.name
    name = "model.safetensors" if is_bookkeeping(name) else name
    return replace(checkpoint, files={name: checkpoint.files[SINGLE_FILE]})


def input_paths(checkpoint: Checkpoint) -> list[Path]:
    """Those on this machine."""
    return [Path(checkpoint.label), *(file.path for file in checkpoint.inputs if isinstance(file.path, Path))]
