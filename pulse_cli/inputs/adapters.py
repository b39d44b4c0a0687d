"""The state dict of a PEFT model as that of the model which merging its LoRA gives."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from pulse_cli.formats.errors import InputError
from pulse_cli.saves.sharded import Whole, Wholes

SETTINGS = ("adapter_config.json", "lora_train_meta.json")  # PEFT's and verl's

_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?A\.([^.]+)(\.weight)?")
_OF_PEFT = re.compile(r"(^|\.)(base_layer\.|modules_to_save\.|prompt_encoder\.|lora_)")
_TRAINED_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_HINT = "publish from the trainer, where PEFT itself merges it"


def base_names(names: Collection[str]) -> dict[str, str]:
    """What each tensor is called once the adapter is gone. Without one, `base_model` is a module like any other."""
    if not any(map(_OF_PEFT.search, names)):
        return {name: name for name in names}
    return {name: _base_name(name) for name in names}


def _base_name(name: str) -> str:
    name = _TRAINED_COPY.sub("", name.replace("base_model.model.", "", 1))
    return ".".join(part for part in name.split(".") if part != "base_layer")


def merged(tensors: Wholes, settings: Mapping[str, Any], label: object) -> Wholes:
    if not any(map(_OF_PEFT.search, tensors)):
        return tensors
    plain = {name: whole for name, whole in tensors.items() if ".original_module." not in name}
    factors = list(filter(None, map(_FACTOR.fullmatch, tensors)))
    if len(names := {factor[3] for factor in factors}) > 1:
        raise InputError(f"{label} has the adapters {' and '.join(sorted(names))}", hint=_HINT)
    wrapped = defaultdict[str, list[str]](list)
    for name in (name for name in plain if ".base_layer." in name and ".lora_" not in name):
        wrapped[_layer_of(name)].append(name)
    for factor in factors:
        down, up = plain.pop(factor[0]), plain.pop(re.sub(r"A(?=\.[^.]+(\.weight)?$)", "B", factor[0]), None)
        below = wrapped[_layer_of(factor[1])]
        forms = {name: _form(plain[name], down, up, bool(factor[2]), settings) for name in below} if up else {}
        if not up or len(fits := [(name, form) for name, form in forms.items() if form]) != 1:
            detail = "it fits two weights" if any(forms.values()) else "the save lacks the weight that it adds to"
            raise InputError(f"cannot merge {factor[0]} of {label}", detail=detail, hint=_HINT)
        ((name, form),) = fits
        rank = down.shape[0] // (plain[name].shape[0] if form.endswith("experts") else 1)
        from pulse_cli.weights.reworking import with_lora

        plain[name] = with_lora(plain[name], down, up, _scaling(settings, rank, label), form)
    unmerged = wrapped.keys() - {_layer_of(factor[1]) for factor in factors}
    if unmerged := unmerged | {name for name in plain if ".lora_" in name or "prompt_encoder." in name}:
        raise InputError(f"cannot merge {min(unmerged)} of {label}", detail="it is no plain LoRA", hint=_HINT)
    return {_base_name(name): whole for name, whole in plain.items()}


def _layer_of(name: str) -> str:
    return name.partition(".base_layer")[0]


def _form(weight: Whole, down: Whole, up: Whole, is_embedding: bool, settings: Mapping[str, Any]) -> str | None:
    """How the product of the factors lies in this weight, if it does."""
    if len(down.shape) != 2 or len(up.shape) != 2 or down.shape[0] != up.shape[1]:
        return None
    product = up.shape[0], down.shape[1]
    if weight.dtype not in ("F32", "BF16", "F16"):
        return None
    if len(weight.shape) == 3:
        forms = {product: "experts", product[::-1]: "transposed experts"}
        return forms.get(weight.shape[1:]) if len(forms) == 2 else None
    if is_embedding or settings.get("fan_in_fan_out"):
        return ("embedding" if is_embedding else "transposed") if weight.shape == product[::-1] else None
    return "linear" if weight.shape == product else None


def _scaling(settings: Mapping[str, Any], rank: int, label: object) -> float:
    alpha = settings.get("lora_alpha")
    if not isinstance(alpha, int | float) or not alpha:  # verl writes 0 where it does not know it
        hint = f"put its {SETTINGS[0]} into the save, or beside the config"
        raise InputError(f"{label} has a LoRA, and does not state its lora_alpha", hint=hint)
    if settings.get("alpha_pattern") or settings.get("alora_invocation_tokens"):
        raise InputError(f"the LoRA of {label} is scaled by layer or by token", hint=_HINT)
    if settings.get("r") != rank and not settings.get("rank_pattern"):
        raise InputError(f"the LoRA of {label} has rank {rank}, and its settings say {settings.get('r')}")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
