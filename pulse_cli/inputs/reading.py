"""A save is a folder as a trainer leaves it: a checkpoint, and often training state beside it."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Self

from pulse_cli.checkpoints.cast_notes import NotedCast
from pulse_cli.checkpoints.casting import cast
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.completeness import missing_parts, missing_shards, missing_weights, no_weights, refuse_any
from pulse_cli.checkpoints.file_types import looks_like_patch
from pulse_cli.checkpoints.listing import Selection, list_files, matches
from pulse_cli.checkpoints.places import PathOrUrl, Place, place_of
from pulse_cli.checkpoints.reading import Note, StrPath, as_folder, open_checkpoint, open_files, reading_files
from pulse_cli.checkpoints.training_state import is_training_state
from pulse_cli.formats.errors import InputError, SetupError
from pulse_cli.formats.wording import option
from pulse_cli.inputs.as_model import view_of
from pulse_cli.inputs.locating import check_is_no_stream_or_run
from pulse_cli.inputs.side_files import OF_THE_TRAINER, SideFiles
from pulse_cli.saves.gate import Gate
from pulse_cli.saves.models import Kind, Model, TrainerSave

log = logging.getLogger("pulse")

_REMEMBERED_NOTES = 256


@dataclass(frozen=True)
class AsModel:
    """Whether a save is read as the model in it. `files` gives its config, and `name` chooses among several."""

    is_asked: bool = False
    files: Place | None = None
    name: str | None = None

    @classmethod
    def of(cls, as_model: bool, files: StrPath | None, model: str | None, locate: Callable[[StrPath], Place]) -> Self:
        """From the options of these names. The last two imply the first."""
        return cls(as_model or files is not None or model is not None, None if files is None else locate(files), model)


@dataclass(frozen=True)
class SaveReader:
    """How a trainer's folder becomes the checkpoint to work on. One that `is_for_engines` should be servable."""

    cast: str | None
    keep: tuple[str, ...]
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    gate: Gate
    as_model: AsModel
    is_for_engines: bool = False

    def __post_init__(self) -> None:
        if self.as_model.is_asked and self.gate.training_state:
            raise SetupError(f"{option('training_state', True)} cannot go with reading the model in the save")

    @property
    def may_read_as_model(self) -> bool:
        return self.as_model.is_asked or bool(self.cast and not self.gate.training_state)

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

    @cached_property
    def _warn(self) -> Note:
        return lru_cache(_REMEMBERED_NOTES)(log.warning)

    def open(self, source: PathOrUrl) -> tuple[Checkpoint, list[str]]:
        """The checkpoint, and the files that the gate leaves out."""
        checkpoint, left_out = self.open_uncast(place_of(source))
        return self._cast.views(checkpoint)[0], left_out

    def open_uncast(self, path: Place) -> tuple[Checkpoint, list[str]]:
        with reading_files(path):
            check_is_no_stream_or_run(path)
            if self.reads_as_model(path) and (choice := (save := self._save_at(path)).chosen(self.as_model.name)):
                return self._model_in(save, *choice)
            checkpoint, left_out = self._as_it_lies(path, self.selection)
            if self.as_model.name is not None or self.as_model.files:
                hint = f"go without {option('model')} and {option('files')}"
                raise InputError(f"{path} is a pipeline or in a format of its own, and is only taken whole", hint=hint)
            if self.is_for_engines:
                self._warn_of_form(path, checkpoint)
            return checkpoint, left_out

    def reads_as_model(self, path: Place) -> bool:
        if not self.may_read_as_model or not path.exists() or looks_like_patch(path):
            return False
        return self.as_model.is_asked or not self._save_at(path).can_be_cast

    def step_of(self, path: Place) -> int | None:
        """The one that a trainer's save states. A plain model folder is not asked, since its name may be any."""
        save = self._save_at(path)
        if self.reads_as_model(path):
            choice = save.chosen(self.as_model.name)
            return save.stated_step(choice[0] if choice else None)
        return None if save.is_servable else save.stated_step(None)

    def _save_at(self, path: Place) -> TrainerSave:
        return TrainerSave(path, self.selection)

    def _model_in(self, save: TrainerSave, model: Model, wanted: str | None) -> tuple[Checkpoint, list[str]]:
        side = SideFiles(save, model, self.as_model.files, self.gate)
        is_all_there_is = not model.folder and not self.as_model.files and self.as_model.name is None
        if model.kind is Kind.SAFETENSORS and (save.is_pretrained(model) or is_all_there_is):
            if wanted not in (None, "model"):
                raise SetupError(f"{save.place} has no one model named {wanted}")
            checkpoint, left_out = self._alone(save, model)
            return side.completed(checkpoint), left_out
        is_served = self.is_for_engines and not self.gate.allow_missing
        checkpoint = view_of(save, model, wanted, side, self._note, is_cast=bool(self.cast), is_served=is_served)
        refuse_any(missing_weights(checkpoint), self.gate.allow_missing)
        return checkpoint, []

    def _alone(self, save: TrainerSave, model: Model) -> tuple[Checkpoint, list[str]]:
        """The folder of a model in safetensors, without its other forms, or the models that were not chosen."""
        prefix, unasked = model.folder and f"{model.folder}/", [*self.selection.unasked, *OF_THE_TRAINER]
        for other in save.models:
            if other.kind is Kind.TORCH and other.is_found_by_loaders and other.folder == model.folder:
                self.gate.check_is_one_model(open_files(save.place, model.files + other.files))  # either may be stale
                unasked.append(f"{other.stem}.bin.index.json")
            if other.kind is not Kind.SAFETENSORS or (self.as_model.name is not None and other.files != model.files):
                unasked += [path.removeprefix(prefix) for path in other.files if path.startswith(prefix)]
        return self._as_it_lies(save.at(model.folder), replace(self.selection, unasked=tuple(unasked)))

    def _as_it_lies(self, path: Place, selection: Selection) -> tuple[Checkpoint, list[str]]:
        gate, chosen, is_folder = self.gate, Selection(self.include, self.exclude), path.is_dir()
        checkpoint = as_folder(open_checkpoint(path, selection, allow_missing=gate.allow_missing, note=self._note))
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
        return checkpoint, left_out

    def _training_state_in(self, checkpoint: Checkpoint) -> list[str]:
        files = [(path, own) for path, own in checkpoint.files.items() if not matches(path, self.gate.allow_files)]
        return [path for path, segments in files if is_training_state(path, (segment.spec for segment in segments))]

    def _warn_of_form(self, path: Place, checkpoint: Checkpoint) -> None:
        if not checkpoint.tensors():
            self._warn("pulse cannot read the tensors of this save, so each step may cost a full copy")
        elif not self.gate.training_state and not self._save_at(path).is_servable:
            self._warn(f"this save is not servable as it lies; {option('as_model', True)} sends the model in it")


def seeds_at(path: Place, as_model: AsModel) -> list[Checkpoint]:
    """A user's own copy of a version, in each form in which it may have been published."""
    reader = SaveReader("bf16", (), (), (), Gate(), as_model)

    def views() -> list[Checkpoint]:
        masters = replace(reader, cast=None, as_model=replace(as_model, is_asked=True))
        return [cast(reader.open_uncast(path)[0], "bf16"), masters.open(path)[0]] if reader.reads_as_model(path) else []

    if as_model.is_asked:
        return views()
    seeds = [as_folder(open_checkpoint(path, reader.selection))]
    with contextlib.suppress(InputError):  # it may have been published as it lies
        seeds += views()
    return seeds
