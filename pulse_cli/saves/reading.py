"""A save is a folder as a trainer leaves it: a checkpoint, and often training state beside it."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain

from pulse_cli.checkpoints.cast_notes import NotedCast
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.completeness import missing_parts, missing_shards, missing_weights, no_weights, refuse_any
from pulse_cli.checkpoints.listing import Selection, list_files, matches
from pulse_cli.checkpoints.places import PathOrUrl, place_of
from pulse_cli.checkpoints.reading import Note, open_checkpoint
from pulse_cli.checkpoints.training_state import is_training_state
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import SINGLE_FILE, is_bookkeeping
from pulse_cli.saves.gate import Gate

log = logging.getLogger("pulse")

_REMEMBERED_NOTES = 256


@dataclass(frozen=True)
class SaveReader:
    """How a trainer's folder becomes the checkpoint to publish."""

    cast: str | None
    keep: tuple[str, ...]
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    gate: Gate

    @cached_property
    def selection(self) -> Selection:
        return self.gate.selection(self.include, self.exclude)

    @cached_property
    def _cast(self) -> NotedCast:
        return NotedCast(self.cast, self.keep)

    @cached_property
    def _note(self) -> Note:
        """A watcher opens an unfinished save again and again, and gives each note once."""
        return lru_cache(_REMEMBERED_NOTES)(log.info)

    def open(self, source: PathOrUrl) -> tuple[Checkpoint, list[str]]:
        """The checkpoint, and the files that the gate leaves out."""
        path, gate = place_of(source), self.gate
        chosen, selection, is_folder = Selection(self.include, self.exclude), self.selection, path.is_dir()
        if is_folder and (path / f"versions/{1:010}.json").is_file():
            raise InputError(f"{path} is a stream, where a checkpoint is needed")
        checkpoint = as_folder(open_checkpoint(source, selection, allow_missing=gate.allow_missing, note=self._note))
        present = list_files(path) if is_folder else list(checkpoint.files)
        left_out = [name for name in present if is_folder and name in chosen and name not in selection]
        if is_folder and not gate.training_state:
            left_out = sorted(left_out + self._training_state_in(checkpoint))
            if not (checkpoint := checkpoint.without(set(left_out))).files:
                raise no_weights(path, left_out)
        if not is_folder:
            refuse_any(missing_shards(checkpoint, present), gate.allow_missing)
        refuse_any(chain(missing_parts(checkpoint, set(present)), missing_weights(checkpoint)), gate.allow_missing)
        gate.check_is_one_model(checkpoint)
        if left_out:
            self._note("%s", gate.note_on(left_out))
        return self._cast.views(checkpoint)[0], left_out

    def _training_state_in(self, checkpoint: Checkpoint) -> list[str]:
        files = [(path, own) for path, own in checkpoint.files.items() if not matches(path, self.gate.allow_files)]
        return [path for path, segments in files if is_training_state(path, (segment.spec for segment in segments))]


def as_folder(checkpoint: Checkpoint) -> Checkpoint:
    """A stream carries folders, so a single file goes into one, under its own name."""
    if SINGLE_FILE not in checkpoint.files:
        return checkpoint
    name = checkpoint.inputs[0].shown.name
    name = "model.safetensors" if is_bookkeeping(name) else name
    return replace(checkpoint, files={name: checkpoint.files[SINGLE_FILE]})


def open_seed(source: PathOrUrl) -> Checkpoint:
    """A user's own copy of a version, as it would have been published."""
    return as_folder(open_checkpoint(source, Gate().selection()))
