"""A trainer's save as the Hugging Face folder that it stands for. It is a view, and nothing is merged on disk."""

import json
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pulse_cli.checkpoints.casting import with_dtypes
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal, safetensors_file
from pulse_cli.checkpoints.completeness import missing_shards, refuse_any
from pulse_cli.checkpoints.configs import CONFIG, config_text, parsed_config
from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES
from pulse_cli.checkpoints.indexes import index_text, is_index, shard_name
from pulse_cli.checkpoints.listing import Selection, matches
from pulse_cli.checkpoints.pieces import Run, Seekable
from pulse_cli.checkpoints.places import Place
from pulse_cli.checkpoints.reading import Note, open_files
from pulse_cli.checkpoints.sensitive import is_quantised
from pulse_cli.formats.errors import InputError, RefusedError, SetupError
from pulse_cli.formats.wording import option
from pulse_cli.inputs import adapters
from pulse_cli.inputs.fitting import Config, Fitting
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.words import Bytes
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE, WEIGHTS_METADATA
from pulse_cli.saves.gate import Gate
from pulse_cli.saves.models import Kind, Model, TrainerSave, is_as_transformers_saves
from pulse_cli.saves.sharded import Saved, Whole

_SHARD_BYTES = 50 * 10**9  # as transformers has it
_TOKENIZER = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "spiece.model"),
    *("chat_template*", "additional_chat_templates", "*processor_config.json", "generation_config.json"),
)
_OF_THE_TRAINER = ("zero_to_fp32.py", "latest", "fsdp_config.json", "metadata.pkl", ".metadata", *adapters.SETTINGS)
_NEEDS_A_CONFIG = re.compile(r"(^|\.)(embed_tokens|tok_embeddings|word_embeddings|wte|lm_head)\.")


class ModelView:
    """`files` is a folder with the config and tokenizer that a save may lack."""

    def __init__(self, save: TrainerSave, model: Model, files: Place | None, gate: Gate, note: Note) -> None:
        self._save, self._model, self._gate, self._note = save, model, gate, note
        self._given = None if files is None else _folder_of_files(files, gate.selection())
        self._folders = save.folders_of(model)

    @property
    def has_own_config(self) -> bool:
        """Then transformers has saved it, under the right names."""
        paths = (posixpath.join(self._model.folder, name) for name in (CONFIG, adapters.SETTINGS[0]))
        return is_as_transformers_saves(self._model) and any(path in self._save.files for path in paths)

    def with_given_files(self, checkpoint: Checkpoint) -> Checkpoint:
        """Its own files come first."""
        if not self._given:
            return checkpoint
        given = self._opened(self._given, "", lambda name: name not in checkpoint.files)
        return _together(checkpoint, given)

    def open(self, wanted: str | None, *, is_cast: bool, needs_config: bool) -> Checkpoint:
        label, side = self._save.place, self.with_given_files(self._own_files())
        text = config_text(side)
        if not (config := parsed_config(text)) and CONFIG in side.files:
            raise InputError(f"the {CONFIG} for {label} is cut off or malformed")
        self._check_shards()
        saved, inputs = self._save.open(self._model)
        fitting = Fitting(label, wanted, self._lora_settings(), self._note)
        checked = {} if self.has_own_config else _without_wrapper(config)
        tensors, mended = fitting.model_in(_as_computed(saved) if is_cast else saved.tensors, checked)
        if needs_config and not config and any(map(_NEEDS_A_CONFIG.search, tensors)):
            kind = InputError if self._model.kind is Kind.RANKS else SetupError  # verl writes it after the weights
            hint = f"give the folder of its config and tokenizer by {option('files')}"
            raise kind(f"{label} has no {CONFIG}, without which no engine loads it", hint=hint)
        segments = [tensors[name].segment(name) for name in sorted(tensors)]
        files = _weights_files(segments, "adapter_model.safetensors" if self._is_adapter else WEIGHTS_FILE)
        if config:
            files[CONFIG] = [literal(_stating(text, config, config | mended, segments, label))]
        return _together(side, Checkpoint(str(label), files, inputs))

    @property
    def _is_adapter(self) -> bool:
        return self.has_own_config and posixpath.basename(self._model.files[0]).startswith("adapter_")

    def _check_shards(self) -> None:
        """By the index and the numbers in their names. The slices of ranks are checked as they are put together."""
        if is_as_transformers_saves(self._model):
            root, files = self._save.place, self._save.files
            indexes = [path for path in files if is_index(path) and posixpath.dirname(path) == self._model.folder]
            named = {path: list[Segment]() for path in self._model.files} | open_files(root, indexes).files
            refuse_any(missing_shards(Checkpoint(str(root), named), files), None)

    def _own_files(self) -> Checkpoint:
        """All that lies beside the config, and from the model's other folders the tokenizer."""
        found = Checkpoint(str(self._save.place))
        for folder in self._folders:
            has_config = posixpath.join(folder, CONFIG) in self._save.files and CONFIG not in found.files
            if has_config or (self.has_own_config and folder == self._model.folder):
                found = _together(found, self._opened(self._save, folder, lambda _: True))
            else:
                found = _together(self._opened(self._save, folder, partial(matches, globs=_TOKENIZER)), found)
        return replace(found, label=str(self._save.place))

    def _opened(self, save: TrainerSave, folder: str, is_wanted: Callable[[str], bool]) -> Checkpoint:
        prefix, own = folder and f"{folder}/", () if self._is_adapter else _OF_THE_TRAINER
        within = [path.removeprefix(prefix) for path in save.files if path.startswith(prefix)]
        holders = {name.partition("/")[0] for name in within if name.endswith((*WEIGHT_SUFFIXES, f"/{CONFIG}"))}
        names = [name for name in within if name.partition("/")[0] not in holders and not is_index(name)]
        names = [name for name in names if prefix + name in save.selection and name not in own and is_wanted(name)]
        if isinstance(root := save.at(folder), Path):
            self._gate.check_links(root, names)
        return open_files(root, names)

    def _lora_settings(self) -> Config:
        places = [(self._save, folder) for folder in self._folders] + ([(self._given, "")] if self._given else [])
        paths = ((save, posixpath.join(folder, name)) for name in adapters.SETTINGS for save, folder in places)
        return next((parsed_config(save.small_file(path)) for save, path in paths if path in save.files), {})


def _folder_of_files(files: Place, selection: Selection) -> TrainerSave:
    if not files.is_dir():
        raise SetupError(f"{option('files')} needs a folder, and {files} is none")
    return TrainerSave(files, selection)


def _together(first: Checkpoint, second: Checkpoint) -> Checkpoint:
    """The second's files take the place of the first's."""
    files = dict(sorted((first.files | second.files).items()))
    return replace(first, files=files, inputs=[*first.inputs, *second.inputs], expected=None)


def _without_wrapper(config: Config) -> Config:
    """FSDP2 renames the class of the model that it shards."""
    if isinstance(names := config.get("architectures"), list):
        return config | {"architectures": [str(name).removeprefix("FSDP") for name in names]}
    return config


def _as_computed(saved: Saved) -> dict[tuple[str, ...], Callable[[], Whole]]:
    """A cast gives what the trainer's model held, so it spares no master of a weight that was in half precision."""
    halves = {keys: dtype for keys, dtype in saved.computed_in.items() if dtype in ("BF16", "F16")}
    return saved.tensors | {keys: partial(_halved, saved.tensors[keys], dtype) for keys, dtype in halves.items()}


def _halved(find: Callable[[], Whole], dtype: str) -> Whole:
    whole = find()
    return Whole(dtype, whole.shape, _Halved(whole.run, dtype)) if whole.dtype == "F32" else whole


class _Halved(Seekable):
    def __init__(self, floats: Run, dtype: str) -> None:
        self._floats, self._dtype, self.size = floats, dtype, floats.size // 2

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Halved) and (self._floats, self._dtype) == (other._floats, other._dtype)

    def read_into(self, offset: int, buffer: Bytes) -> None:
        self._floats.read_into(2 * offset, floats := np.empty(2 * len(buffer), np.uint8))
        if self._dtype == "BF16":
            kernel().round_to_bf16(floats, buffer)
        else:
            buffer.view(np.float16)[:] = floats.view(np.float32)


def _weights_files(tensors: list[Segment], path: str) -> dict[str, list[Segment]]:
    shards = list(_shards(tensors))
    if len(shards) == 1:
        return {path: safetensors_file(tensors, WEIGHTS_METADATA)}
    named = {shard_name(path, number, len(shards)): shard for number, shard in enumerate(shards, 1)}
    index = index_text({name: [segment.spec for segment in shard] for name, shard in named.items()})
    files = {name: safetensors_file(shard, WEIGHTS_METADATA) for name, shard in named.items()}
    return files | {f"{path}.index.json": [literal(index)]}


def _shards(tensors: list[Segment]) -> Iterator[list[Segment]]:
    shard, size = list[Segment](), 0
    for segment in tensors:
        if shard and size + segment.spec.size > _SHARD_BYTES:
            yield shard
            shard, size = [], 0
        shard.append(segment)
        size += segment.spec.size
    yield shard


def _stating(text: bytes, config: Config, mended: Config, tensors: list[Segment], label: object) -> bytes:
    """The config's text, with the dtype of these tensors. A trainer's config often has that of its first model."""
    if config.get("quantization_config") and not any(is_quantised(segment.spec) for segment in tensors):
        hint = f"give the config of the unquantised model by {option('files')}"
        raise RefusedError(f"the config for {label} is that of a quantised model, and its weights are not", hint=hint)
    if mended != config:
        text = json.dumps(mended, indent=2, sort_keys=True).encode() + b"\n"
    sizes, floats = Counter[str](), ("F32", "BF16", "F16")
    for spec in (segment.spec for segment in tensors if segment.spec.dtype in floats):
        sizes[spec.dtype] += spec.elements
    return with_dtypes(text, {(stated, usual) for usual, _ in sizes.most_common(1) for stated in floats})
