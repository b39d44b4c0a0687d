"""The configs, code and tokenizer that make published weights the folder that `save_pretrained` would save."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from pulse_cli.checkpoints.casting import with_dtypes
from pulse_cli.checkpoints.checkpoint import Checkpoint, literal
from pulse_cli.checkpoints.configs import CONFIG
from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES
from pulse_cli.checkpoints.indexes import is_index
from pulse_cli.checkpoints.listing import list_files
from pulse_cli.checkpoints.names import unwrapped
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import check_paths
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE
from pulse_cli.saves.gate import Gate
from pulse_cli.weights.lora import ADAPTER_FILE, adapter_files, adapter_settings
from pulse_cli.weights.tensors import Weights
from pulse_cli.weights.wrappers import inner_module, is_a, transformers_model, within_peft

_DIFFUSERS_FILE = "diffusion_pytorch_model.safetensors"

SideFiles = StrPath | Mapping[str, bytes | StrPath] | Iterable[Any] | Any
"""A file, a folder, files by name, anything with `save_pretrained`, or a list of these."""


def read_side_files(given: SideFiles, gate: Gate) -> dict[str, bytes]:
    try:
        files = _read(given, gate)
        check_paths([*files, WEIGHTS_FILE])
    except (OSError, ValueError, TypeError) as error:
        raise InputError("cannot use the side files", detail=str(error)) from None
    gate.check_files(Checkpoint(".", {name: [literal(data)] for name, data in files.items()}))  # before any training
    return files


def _read(given: SideFiles, gate: Gate) -> dict[str, bytes]:
    if hasattr(given, "save_pretrained"):
        with tempfile.TemporaryDirectory() as folder:
            given.save_pretrained(folder)
            return _read(folder, gate)
    if isinstance(given, Mapping):
        return {name: data if isinstance(data, bytes) else Path(data).read_bytes() for name, data in given.items()}
    if not isinstance(given, str | os.PathLike):
        return {name: data for each in given for name, data in _read(each, gate).items()}
    if not (path := Path(given)).is_dir():
        return {path.name: path.read_bytes()}
    names = [name for name in list_files(path) if not name.endswith(WEIGHT_SUFFIXES) and not is_index(name)]
    names = gate.chosen(names)
    gate.check_links(path, names)
    return {name: (path / name).read_bytes() for name in names}


class Folder:
    """What a model saves beside its weights, under the files that are `given`. It follows changes of the configs."""

    def __init__(self, given: dict[str, bytes], cast: str | None, lora: str) -> None:
        self._given, self._cast, self._lora = given, cast, lora
        self._settings: object = None
        self._described = "", dict[str, bytes]()

    def describe(self, weights: Weights | None) -> tuple[str, dict[str, bytes]]:
        """The name of the weights' file, and the side files. They are the same objects until something changes."""
        name, settings, own_files = self._way_of_saving(weights)
        if (name, settings) != self._settings:
            try:
                files = own_files() | self._given
            except (OSError, ValueError, TypeError) as error:
                raise InputError("cannot save the model's config", detail=str(error)) from None
            if self._cast and CONFIG in files:
                files[CONFIG] = with_dtypes(files[CONFIG], {("F32", "BF16")})
            self._settings = name, settings
            if (name, files) != self._described:
                self._described = name, files
        return self._described

    def _way_of_saving(self, weights: Weights | None) -> tuple[str, object, Callable[[], dict[str, bytes]]]:
        """The weights' file, all that the model's own files depend on, and what makes them."""
        if self._lora == "adapter":
            return ADAPTER_FILE, adapter_settings(weights), partial(adapter_files, weights)
        model = inner_module(within_peft(weights))
        if is_a(model, "PreTrainedModel"):
            return WEIGHTS_FILE, _settings_of(model), partial(_transformers_files, model, CONFIG in self._given)
        if is_a(model, "ModelMixin") and is_a(model, "ConfigMixin"):  # diffusers
            config = model.to_json_string().encode()
            return _DIFFUSERS_FILE, config, lambda: {model.config_name: config}
        if is_a(model, "PyTorchModelHubMixin"):
            return WEIGHTS_FILE, repr(model._hub_mixin_config), partial(_hub_mixin_files, model)
        return WEIGHTS_FILE, type(model), partial(self._no_files, weights)

    def _no_files(self, weights: Weights | None) -> dict[str, bytes]:
        modules = weights.named_modules() if isinstance(weights, torch.nn.Module) else ()
        path = next((unwrapped(name) for name, module in modules if transformers_model(module) is not None), None)
        if path is not None and CONFIG not in self._given:
            raise InputError(
                f"{type(inner_module(weights)).__name__} wraps a transformers model, whose loaders would miss it",
                hint=f"publish its `{path}`; or its state dict, which is sent under its own names and without a config",
            )
        return {}


def _settings_of(model: Any) -> object:
    generation = getattr(model, "generation_config", None)
    configs = repr((model.config.to_dict(), generation and generation.to_dict()))
    return configs, type(model), model._auto_class, next(model.parameters()).dtype, _is_head_tied(model)


def _transformers_files(model: Any, is_config_given: bool) -> dict[str, bytes]:
    from transformers.dynamic_module_utils import custom_object_save

    kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [kind.__name__], next(model.parameters()).dtype
    if (is_tied := _is_head_tied(model)) is not None and is_tied != config.tie_word_embeddings:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = is_tied
    with tempfile.TemporaryDirectory() as folder:
        if model._auto_class is not None:  # it has code of its own
            custom_object_save(object.__new__(kind), folder, config=config)
        if not is_config_given:
            config.save_pretrained(folder)
            if generation := getattr(model, "generation_config", None):
                Path(folder, "generation_config.json").write_text(_generation_text(generation))
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def _generation_text(generation: Any) -> str:
    """Its own `save_pretrained` would stop the training over a setting that is merely unused."""
    generation = copy.copy(generation)
    generation.compile_config = None  # which is of this process, and cannot be loaded
    return str(generation.to_json_string())


def _hub_mixin_files(model: Any) -> dict[str, bytes]:
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), _save_pretrained=lambda folder: None)  # the part that saves the weights
    return _read(stand_in, Gate())


def _is_head_tied(model: Any) -> bool | None:
    """A trainer, or PEFT's `modules_to_save`, may have tied or untied the head. None where the config must stay."""
    config, ties = model.config, getattr(model, "_tied_weights_keys", None)
    # The setting may tie more than the head, or scale an encoder-decoder's output.
    if len(ties or ()) == 1 and not config.is_encoder_decoder and hasattr(config, "tie_word_embeddings"):
        with contextlib.suppress(AttributeError, NotImplementedError):  # it has no head, or no plain one
            return model.get_input_embeddings().weight is model.get_output_embeddings().weight
    return None
