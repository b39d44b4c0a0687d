"""The config and tokenizer that make published weights a folder that transformers loads."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from pulse_cli.checkpoints.casting import with_dtypes
from pulse_cli.checkpoints.checkpoint import Checkpoint, literal
from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES
from pulse_cli.checkpoints.indexes import is_index
from pulse_cli.checkpoints.listing import list_files
from pulse_cli.checkpoints.names import unwrapped
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import check_paths
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE
from pulse_cli.saves.gate import Gate
from pulse_cli.weights.tensors import Weights
from pulse_cli.weights.wrappers import inner_module, transformers_model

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


def with_own_config(weights: Weights, files: dict[str, bytes], cast: str | None) -> dict[str, bytes]:
    """A transformers model brings its config, unless one is given. Either way it states the published dtype."""
    modules = weights.modules() if isinstance(weights, torch.nn.Module) else ()
    model = transformers_model(weights) or next(filter(None, map(transformers_model, modules)), None)
    if model is not None and "config.json" not in files:
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__.removeprefix("FSDP")]
        config.dtype = next(model.parameters()).dtype
        _state_the_tie(model, config)
        _check_is_not_nested(weights, model)
        files = _read(config, Gate()) | files
        if generation := getattr(model, "generation_config", None):
            files.setdefault("generation_config.json", generation.to_json_string().encode())
    if cast and "config.json" in files:
        return files | {"config.json": with_dtypes(files["config.json"], {("F32", "BF16")})}
    return files


def _state_the_tie(model: Any, config: Any) -> None:
    """A trainer, or PEFT's `modules_to_save`, may have tied or untied the head. Loaders go by the config."""
    ties = getattr(model, "_tied_weights_keys", None)
    # Where the setting ties more than the head, or scales an encoder-decoder's output, it must stay.
    if len(ties or ()) != 1 or config.is_encoder_decoder or not hasattr(config, "tie_word_embeddings"):
        return
    with contextlib.suppress(AttributeError, NotImplementedError):  # it has no head, or no plain one
        is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
        if is_tied != config.tie_word_embeddings:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = is_tied


def _check_is_not_nested(weights: Weights, model: Any) -> None:
    if isinstance(weights, torch.nn.Module) and transformers_model(weights) is None:
        path = next(unwrapped(name) for name, module in weights.named_modules() if transformers_model(module) is model)
        raise InputError(
            f"{type(inner_module(weights)).__name__} wraps a transformers model, whose loaders would miss it",
            hint=f"publish its `{path}`; or its state dict, which is sent under its own names and without a config",
        )
