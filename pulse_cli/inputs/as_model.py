"""A trainer's save as the Hugging Face folder that it stands for. It is a view, and nothing is merged on disk."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from pulse_cli.checkpoints.casting import with_dtypes
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal, safetensors_file
from pulse_cli.checkpoints.completeness import missing_shards, refuse_any
from pulse_cli.checkpoints.configs import CONFIG, config_text, parsed_config
from pulse_cli.checkpoints.indexes import index_text, shard_name
from pulse_cli.checkpoints.pieces import Run, Seekable
from pulse_cli.checkpoints.reading import Note
from pulse_cli.checkpoints.sensitive import is_quantised
from pulse_cli.formats.errors import InputError, RefusedError, SetupError
from pulse_cli.formats.wording import option
from pulse_cli.inputs.fitting import Config, Fitting, other_config
from pulse_cli.inputs.side_files import SideFiles, together
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.words import Bytes
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE, WEIGHTS_METADATA
from pulse_cli.saves.models import Kind, Model, TrainerSave
from pulse_cli.saves.sharded import Saved, Whole

_SHARD_BYTES = 50 * 10**9  # as transformers has it
_NEEDS_A_CONFIG = re.compile(r"(^|\.)(embed_tokens|tok_embeddings|word_embeddings|wte|lm_head)\.")


def view_of(
    save: TrainerSave, model: Model, wanted: str | None, side: SideFiles, note: Note, *, is_cast: bool, is_served: bool
) -> Checkpoint:
    """`wanted` chooses within the model's files. A language model that `is_served` must have a config."""
    label, others = save.place, side.opened()
    text = config_text(others)
    if not (config := parsed_config(text)) and CONFIG in others.files:
        raise InputError(f"the {CONFIG} for {label} is cut off or malformed")
    if model.kind is not Kind.SLICES:  # which are checked as they are put together
        refuse_any(missing_shards(Checkpoint(str(label), {path: [] for path in model.files}), save.files), None)
    saved, inputs = save.open(model)
    if model.is_adapter and save.is_pretrained(model) and wanted is None:
        segments = [whole().segment(".".join(keys)) for keys, whole in sorted(saved.tensors.items())]
        return together(others, Checkpoint(str(label), _weights_files(segments, "adapter_model.safetensors"), inputs))

    fitting = Fitting(label, wanted, side.lora_settings(), save.is_of_lightning(model), note)
    checked = {} if save.is_pretrained(model) else _without_trainer(config)
    tensors, mended = fitting.model_in(_as_computed(saved) if is_cast else saved.tensors, checked)
    if is_served and not config and any(map(_NEEDS_A_CONFIG.search, tensors)):
        kind = InputError if model.kind is Kind.RANKS else SetupError  # verl writes it after the weights
        hint = f"give the folder of its config and tokenizer by {option('files')}"
        raise kind(f"{label} has no {CONFIG}, without which no engine loads it", hint=hint)
    segments = [tensors[name].segment(name) for name in sorted(tensors)]
    is_of_diffusers = "_diffusers_version" in config
    files = _weights_files(segments, f"diffusion_pytorch_{WEIGHTS_FILE}" if is_of_diffusers else WEIGHTS_FILE)
    if config:
        files[CONFIG] = [literal(_stating(text, config, (checked or config) | mended, segments, label))]
    return together(others, Checkpoint(str(label), files, inputs))


def _without_trainer(config: Config) -> Config:
    """FSDP2 renames the class of the model that it shards, and verl notes its kernel, which a reader may not have."""
    config = {key: value for key, value in config.items() if key != "attn_implementation"}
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
        hint = f"give the config of the unquantised model by {other_config()}"
        raise RefusedError(f"the config for {label} is that of a quantised model, and its weights are not", hint=hint)
    if mended != config:
        text = json.dumps(mended, indent=2, sort_keys=True).encode() + b"\n"
    sizes, floats = Counter[str](), ("F32", "BF16", "F16")
    for spec in (segment.spec for segment in tensors if segment.spec.dtype in floats):
        sizes[spec.dtype] += spec.elements
    return with_dtypes(text, {(stated, usual) for usual, _ in sizes.most_common(1) for stated in floats})
