"""A save is a folder as a trainer leaves it: a checkpoint, and often training state beside it."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pulse_cli.checkpoints.cast_notes import NotedCast
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.completeness import check_has_weights
from pulse_cli.checkpoints.listing import TRAINING_STATE, Selection, list_files
from pulse_cli.checkpoints.reading import StrPath, open_checkpoint
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import SINGLE_FILE, is_bookkeeping


@dataclass(frozen=True)
class SaveReader:
    """How a trainer's folder becomes the checkpoint to publish."""

    cast: str | None
    keep: tuple[str, ...]
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    training_state: bool
    allow_missing: bool = False

    @property
    def selection(self) -> Selection:
        return Selection(self.include, self.exclude + (() if self.training_state else TRAINING_STATE))

    @cached_property
    def _cast(self) -> NotedCast:
        return NotedCast(self.cast, self.keep)

    def open(self, path: StrPath) -> tuple[Checkpoint, list[str]]:
        """The checkpoint, and the files of training state that are left out."""
        chosen, selection = Selection(self.include, self.exclude), self.selection
        checkpoint = open_checkpoint(path, selection, allow_missing=self.allow_missing)
        present = list_files(Path(path)) if Path(path).is_dir() else []
        left_out = [name for name in present if name in chosen and name not in selection]
        if f"versions/{1:010}.json" in present:
            raise InputError(f"{path} is a stream, where a checkpoint is needed")
        check_has_weights(checkpoint := as_folder(checkpoint))
        return self._cast.views(checkpoint)[0], left_out


def as_folder(checkpoint: Checkpoint) -> Checkpoint:
    """A stream carries folders, so a single file goes into one, under its own name."""
    if SINGLE_FILE not in checkpoint.files:
        return checkpoint
    name = checkpoint.inputs[0].shown.name
    name = "model.safetensors" if is_bookkeeping(name) else name
    return replace(checkpoint, files={name: checkpoint.files[SINGLE_FILE]})
