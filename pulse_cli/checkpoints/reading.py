"""Opens a file or a model folder as a checkpoint. Only headers are read."""

import itertools
import os
from pathlib import Path

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.completeness import check_has_weights, check_shards
from pulse_cli.checkpoints.contents import FileRange, InputFile
from pulse_cli.checkpoints.file_types import LayoutReader, looks_like_patch
from pulse_cli.checkpoints.listing import Selection, list_files
from pulse_cli.formats import limits
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import SINGLE_FILE
from pulse_cli.formats.wording import option

StrPath = str | os.PathLike[str]


def open_checkpoint(path: StrPath, selection: Selection | None = None, *, allow_missing: bool = False) -> Checkpoint:
    root = Path(path)
    try:
        if not os.fspath(path) or not root.exists():
            raise InputError(f"{os.fspath(path) or 'an empty path'} does not exist")
        if looks_like_patch(root):
            raise InputError(f"{root} is a patch, where a checkpoint is needed")
        present = list_files(root) if root.is_dir() else [SINGLE_FILE]
        chosen = [name for name in present if name == SINGLE_FILE or selection is None or name in selection]
        if not chosen:
            raise InputError(f"the globs leave no file of {root}" if present else f"{root} is an empty folder")
        checkpoint = open_files(root, chosen)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or root}: {error.strerror}") from None
    if root.is_dir():
        if not allow_missing:
            check_shards(checkpoint, set(present))
        check_has_weights(checkpoint)
    return checkpoint


def open_files(root: Path, paths: list[str]) -> Checkpoint:
    reader, files, inputs, tensors = LayoutReader(), {}, [], 0
    for path in paths:
        if not (root / path).is_file():
            kind = "a special file" if (root / path).exists() else "a broken link"
            raise InputError(f"{root / path} is {kind}", hint=f"{option('exclude')} leaves it out")
        inputs.append(file := InputFile(root / path))
        layout = reader.layout(file)
        offsets = itertools.accumulate((spec.size for spec in layout), initial=0)
        files[path] = [Segment(spec, FileRange(file, at, spec.size)) for spec, at in zip(layout, offsets, strict=False)]
        tensors += sum(spec.is_tensor for spec in layout)
        limits.require(tensors, limits.TENSORS, f"the number of tensors in {root}")
    checkpoint = Checkpoint(str(root), files, inputs)
    limits.require(checkpoint.size, limits.CHECKPOINT_BYTES, f"the size of {root}")
    return checkpoint


def input_paths(checkpoint: Checkpoint) -> list[Path]:
    return [Path(checkpoint.label), *(file.path for file in checkpoint.inputs)]
