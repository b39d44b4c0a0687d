"""Signs that a loader would not get from a checkpoint the model that its trainer has. Each check gives its causes."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.configs import ADAPTER_CONFIG, config_of
from pulse_cli.checkpoints.contents import blocks_of
from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES
from pulse_cli.checkpoints.training_state import is_optimizer_tensor, is_training_state
from pulse_cli.formats.errors import InputError, RefusedError
from pulse_cli.formats.wording import option, some_of
from pulse_cli.saves.step_names import is_labelled

_WHOLE_MODEL = re.compile(r"(adapter_|pytorch_)?model(?:-\d+-of-(\d+))?\.(safetensors|bin)")
_WRAPPER = re.compile(
    r"^(pretrained_model|policy|module|base_model\.model|model\.model)\."
    r"|(^|\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
)
_SAVES = ("best", "last", "latest", "final")
_CALLS_FOR_TENSORS = re.compile(
    r"layer(s|_types)?$|depth|blocks$|experts$|mtp|bias$|^(architectures|quant_method|target_modules|modules_to_save)$"
)
# Computed, or in the hub's files only by history, so that transformers drops them.
_NEVER_NEEDED = re.compile(
    r"(inv_freq|position_ids|\.(attn|attention)\.bias|masked_bias|EncDecAttention\.relative_attention_bias\.weight)$"
    r"|(^|\.)(pooler|seq_relationship|sop_classifier)\."
)
_TIED = ("lm_head.weight", "embed_tokens.weight", "shared.weight", "wte.weight", "word_embeddings.weight")


def stale_models(checkpoint: Checkpoint) -> Iterator[InputError]:
    """Two sets of files with other values for one tensor. A save does not delete an older one of another form."""
    sets = defaultdict[object, list[str]](list)
    for path in checkpoint.files:
        folder, name = posixpath.split(path)
        if found := _WHOLE_MODEL.fullmatch(name):
            sets[folder, *found.groups()].append(path)
    for first, second in combinations(sets.values(), 2):
        ours, theirs = ({s.spec: s for path in own for s in checkpoint.files[path]} for own in (first, second))
        is_beside = posixpath.dirname(first[0]) == posixpath.dirname(second[0])
        shared = (spec for spec in ours.keys() & theirs.keys() if spec.is_tensor and is_beside)
        if any(_sum_of(ours[spec]) != _sum_of(theirs[spec]) for spec in shared):
            yield RefusedError(
                f"{checkpoint.label} holds two models, and loaders differ in which they take",
                detail=f"{first[0]} and {second[0]} have other weights",
                hint=f"delete the stale one or leave it out by {option('exclude')}",
            )


def _sum_of(tensor: Segment) -> int:
    """Unlike a digest, it is the same where a .bin file holds the tensor transposed."""
    return sum(
        int(block[: len(block) & ~1].view(np.uint16).sum(dtype=np.uint64)) for block in blocks_of(tensor.content)
    )


def several_saves(checkpoint: Checkpoint) -> Iterator[InputError]:
    """Saves are named by their steps. DeepSpeed's one folder within a save is no second model."""
    saves, models = set[str](), set[str]()
    for path in (path for path in checkpoint.files if path.endswith(WEIGHT_SUFFIXES)):
        *folders, name = path.split("/")
        steps = [depth for depth, folder in enumerate(folders, 1) if _names_a_save(folder)]
        save = "/".join(folders[: steps[0]]) if steps else path if is_labelled(name) and "-of-" not in name else ""
        if _WHOLE_MODEL.fullmatch(name) and (save or not folders):
            models.add(save or "the one at its top")
        saves.add(save)
    if len(found := max(saves - {""}, models, key=len)) > 1:
        hint = f"name one save, or take each in turn by {option('watch', True)}"
        yield RefusedError(f"{checkpoint.label} holds several saves", detail=some_of(sorted(found)), hint=hint)


def _names_a_save(folder: str) -> bool:
    return is_labelled(folder) or folder.isdecimal() or folder in _SAVES


def wrapped_model(checkpoint: Checkpoint) -> Iterator[InputError]:
    """transformers makes up the weights that it does not find."""
    loaded = (path for path in checkpoint.files if _WHOLE_MODEL.fullmatch(path) and not path.startswith("adapter"))
    names = (segment.spec.name for path in loaded for segment in checkpoint.files[path])
    wrapped = next(filter(_WRAPPER.search, names), None)
    if wrapped and config_of(checkpoint).keys() & {"model_type", "architectures"}:
        yield RefusedError(
            f"{checkpoint.label} has the names of a wrapper, which a loader of its config would not find",
            detail=f"first {wrapped}",
            hint="save or publish the model inside the wrapper",
        )


def lost_tensors(before: Checkpoint, after: Checkpoint) -> Iterator[InputError]:
    """Tensors that are only renamed or regrouped are not lost, and neither are those that the config has given up."""
    now = _tensors_by_folder(after)
    has_parts = after.files.keys() & {"model_index.json", "modules.json"}  # of diffusers and sentence-transformers
    for folder, old in _tensors_by_folder(before).items():
        if folder and folder not in now and not has_parts:
            continue
        earlier, config = _config_in(before, folder), _config_in(after, folder)
        if _architecture(earlier) and not config and not has_parts:
            lost = ["a config"]
        else:
            lost = _lost(old, now.get(folder, {}), earlier or config, config or earlier)
        if lost:
            yield RefusedError(
                f"{after.label} lacks what its model still calls for",
                detail=f"{before.label} has {some_of(sorted(lost))}",
                hint="save the whole model",
            )


def _config_in(checkpoint: Checkpoint, folder: str) -> dict[str, Any]:
    return config_of(checkpoint, folder, ADAPTER_CONFIG) or config_of(checkpoint, folder)


def _lost(old: dict[str, int], new: dict[str, int], earlier: dict[str, Any], config: dict[str, Any]) -> list[str]:
    called_for = _architecture(earlier)
    if not called_for or not called_for.items() <= _architecture(config).items():
        return []
    is_tied = config.get("tie_word_embeddings", True) and any(name.endswith(_TIED) for name in new)
    gone = [name for name in old.keys() - new.keys() if not _NEVER_NEEDED.search(name)]
    gone = [name for name in gone if not (is_tied and name.endswith(_TIED))]
    if sum(old[name] for name in gone) > sum(new[name] for name in new.keys() - old.keys()):
        return gone
    return [f"more of {name}" for name in old.keys() & new.keys() if new[name] < old[name] and earlier == config]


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
            found[prefix + key] = repr(sorted(map(repr, value)) if isinstance(value, list) else value)
    return found
