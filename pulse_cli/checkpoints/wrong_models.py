"""Signs that a loader would not get from a checkpoint the model that its trainer has. Each check gives its causes."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.configs import config_of
from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.indexes import rival_models, shards_named_by
from pulse_cli.checkpoints.step_names import is_labelled
from pulse_cli.checkpoints.training_state import is_optimizer_tensor, is_training_state
from pulse_cli.formats.errors import InputError, RefusedError
from pulse_cli.formats.wording import option, some_of
from pulse_cli.pools import Workers

_WHOLE_MODEL = re.compile(r"(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_WRAPPERS = ("pretrained_model.", "policy.", "module.", "_orig_mod.", "base_model.model.")
_CALLS_FOR_TENSORS = re.compile(r"layer(s|_types)?$|depth|blocks$|experts$|mtp|bias$|^architectures$|^quant_method$")
_COMPUTED = ("inv_freq", "position_ids", ".attn.bias", ".attention.bias", "masked_bias")
_TIED = ("lm_head.weight", "embed_tokens.weight", "shared.weight", "wte.weight", "embeddings.weight")


def stale_models(checkpoint: Checkpoint) -> Iterator[InputError]:
    """A whole file beside shards of other weights."""
    for index, whole in rival_models(checkpoint.files):
        shards = shards_named_by(index, checkpoint.files[index]) & checkpoint.files.keys()
        sides = [replace(checkpoint, files={p: checkpoint.files[p] for p in own}) for own in ([whole], sorted(shards))]
        if len({fingerprint_of(replace(side, expected=None), Workers()).weights for side in sides}) > 1:
            yield RefusedError(
                f"{checkpoint.label} holds two models",
                detail=f"transformers loads {whole}, and other loaders the shards of {index}",
                hint=f"delete the stale one or leave it out by {option('exclude')}",
            )


def several_saves(checkpoint: Checkpoint) -> Iterator[InputError]:
    """Saves are named by their steps. DeepSpeed's one folder within a save is no second model."""
    saves, models = set[str](), set[str]()
    for path in (path for path in checkpoint.files if path.endswith(WEIGHT_SUFFIXES)):
        *folders, name = path.split("/")
        steps = [depth for depth, folder in enumerate(folders, 1) if is_labelled(folder) or folder.isdecimal()]
        save = "/".join(folders[: steps[0]]) if steps else path if is_labelled(name) and "-of-" not in name else ""
        if _WHOLE_MODEL.fullmatch(name) and (save or not folders):
            models.add(save or "the one at its top")
        saves.add(save)
    if len(found := max(saves - {""}, models, key=len)) > 1:
        hint = f"name one save, or take each in turn by {option('watch', True)}"
        yield RefusedError(f"{checkpoint.label} holds several saves", detail=some_of(sorted(found)), hint=hint)


def wrapped_model(checkpoint: Checkpoint) -> Iterator[InputError]:
    """transformers makes up the weights that it does not find."""
    loaded = (path for path in checkpoint.files if _WHOLE_MODEL.fullmatch(path) and not path.startswith("adapter"))
    names = (segment.spec.name for path in loaded for segment in checkpoint.files[path])
    wrapped = next((name for name in names if name.startswith(_WRAPPERS)), None)
    if wrapped and config_of(checkpoint).keys() & {"model_type", "architectures"}:
        yield RefusedError(
            f"{checkpoint.label} has the names of a wrapper, which a loader of its config would not find",
            detail=f"first {wrapped}",
            hint="save or publish the model inside the wrapper",
        )


def lost_tensors(before: Checkpoint, after: Checkpoint) -> Iterator[InputError]:
    """Tensors that are only renamed or regrouped are not lost, and neither are those that the config has given up."""
    now = _tensors_by_folder(after)
    for folder, old in _tensors_by_folder(before).items():
        if folder and folder not in now:
            continue
        new, config = now.get(folder, {}), config_of(after, folder)
        called_before, called_now = _architecture(config_of(before, folder)), _architecture(config)
        if not (called_before or called_now) or (called_now and not called_before.items() <= called_now.items()):
            continue
        is_tied = config.get("tie_word_embeddings", True) and any(name.endswith(_TIED) for name in new)
        spared = _COMPUTED + (_TIED if is_tied else ())
        lost = [name for name in old.keys() - new.keys() if not name.endswith(spared)]
        if sum(map(old.__getitem__, lost)) > sum(new[name] for name in new.keys() - old.keys()):
            yield RefusedError(
                f"{after.label} lacks tensors that its config still calls for",
                detail=f"{before.label} has {some_of(sorted(lost))}",
                hint="save the whole model",
            )


def _tensors_by_folder(checkpoint: Checkpoint) -> dict[str, dict[str, int]]:
    """The number of values in each tensor that the folder's config may describe."""
    folders = defaultdict[str, dict[str, int]](dict)
    for path, segments in checkpoint.files.items():
        folder, name = posixpath.split(path)
        specs = [segment.spec for segment in segments if segment.spec.is_tensor]
        if specs and not name.startswith("consolidated") and not is_training_state(path, specs):
            folders[folder] |= {spec.name: spec.elements for spec in specs if not is_optimizer_tensor(spec.name)}
    return folders


def _architecture(config: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """The settings that say which tensors there are."""
    found: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            found |= _architecture(value, f"{prefix}{key}.")
        elif _CALLS_FOR_TENSORS.search(key):
            found[prefix + key] = repr(value)
    return found
