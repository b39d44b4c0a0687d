"""What a target would destroy of the checkpoint that it replaces, beyond the weights that it updates."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import FileRange
from pulse_cli.checkpoints.indexes import is_index
from pulse_cli.checkpoints.listing import list_files
from pulse_cli.checkpoints.reading import open_files
from pulse_cli.checkpoints.training_state import is_training_state
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import SINGLE_FILE
from pulse_cli.formats.wording import some_of

_MASTERS = ("F32", "F64")


def found_at(path: Path) -> Checkpoint:
    """Whatever lies there, be it no whole checkpoint. A file that does not open has no segments."""
    found = Checkpoint(str(path))
    with contextlib.suppress(InputError, OSError):
        for name in list_files(path) if path.is_dir() else [SINGLE_FILE]:
            found.files[name] = []
            with contextlib.suppress(InputError, OSError):
                found.files.update(open_files(path, [name]).files)
    return found


def check_keeps_masters(old: Checkpoint, target: Checkpoint, hint: str) -> None:
    masters = [segment.spec for _, segment in old.segments() if segment.spec.dtype in _MASTERS]
    new = target.tensors() if masters else {}
    narrowed = [
        spec.name
        for spec in masters
        if (other := new.get(spec.name)) and other.spec.shape == spec.shape and other.spec.size < spec.size
    ]
    if narrowed:
        detail = f"nothing could bring back the full precision of {some_of(narrowed)}"
        raise InputError(f"{old.label} holds master weights, and would get rounded ones", detail=detail, hint=hint)


def check_is_no_save(old: Checkpoint, target: Checkpoint, hint: str) -> None:
    """Training state that the target lacks marks a save, which a trainer may resume from."""
    state = [
        path
        for path, segments in old.files.items()
        if path not in target.files and is_training_state(path, (segment.spec for segment in segments))
    ]
    if state:
        message = f"{old.label} is a trainer's save, which could no longer be resumed"
        raise InputError(message, detail=f"it holds {some_of(state)}", hint=hint)


def proven_files(base: Checkpoint, target: Checkpoint) -> set[str]:
    """Those of the base's files that a right target shows to be the patch's own base, and their indexes.

    A patch has no digest of what it removes or carries whole, so any other file may hold the user's work.
    """
    used = _ranges_behind(segment.content for _, segment in target.segments())
    proven = set()
    for path, segments in base.files.items():
        parts = [segment for segment in segments if segment.spec.is_tensor] or segments
        if is_index(path) or _ranges_behind(part.content for part in parts if part.spec.size) <= used:
            proven.add(path)
    return proven


def _ranges_behind(contents: Iterable[object]) -> set[tuple[int, int]]:
    ranges = set()
    for content in contents:
        while hasattr(content, "inner"):
            content = content.inner
        if isinstance(content, FileRange):
            ranges.add((id(content.file), content.offset))
    return ranges
