"""Finds the model inside DDP, FSDP, DeepSpeed, torch.compile and PEFT. It imports none of their packages."""

import functools
from typing import Any

import torch

from pulse_cli.checkpoints.names import unwrapped


def is_a(value: object, class_name: str) -> bool:
    kind: type = type(value)
    return class_name in _class_names(kind)


@functools.lru_cache(1024)  # every module of a model is asked at each publish
def _class_names(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__}


def is_fsdp1(weights: object) -> bool:
    return is_a(getattr(weights, "_orig_mod", weights), "FullyShardedDataParallel")


def gathers_on_rank_0(weights: Any) -> bool:
    """accelerate sets FSDP1 up so. The other ranks must ask for the state dict too, and get an empty one."""
    return is_fsdp1(weights) and getattr(weights.get_state_dict_type(weights).state_dict_config, "rank0_only", False)


def inner_module(weights: object) -> Any:
    """None for a state dict."""
    if not isinstance(weights, torch.nn.Module):
        return None
    children = list(weights.named_children())
    is_wrapper = len(children) == 1 and not unwrapped(children[0][0]) and not weights._parameters
    return inner_module(children[0][1]) if is_wrapper else weights


def within_peft(weights: object) -> Any:
    """The model whose layers PEFT has adapted."""
    module = inner_module(weights)
    if is_a(module, "PeftModel"):
        return module.get_base_model()
    tuner = module.base_model if is_a(module, "PeftMixedModel") else module
    return tuner.model if is_a(tuner, "BaseTuner") else module


def transformers_model(weights: object) -> Any:
    """The model whose `save_pretrained` says what a checkpoint of these weights is, if there is one."""
    module = inner_module(within_peft(weights))
    return module if is_a(module, "PreTrainedModel") else None


def policy_in(weights: Any) -> Any:
    """The model that is served, where TRL has wrapped it with a value head or a value model."""
    module = inner_module(weights)
    if transformers_model(module) is None:
        for name in ("pretrained_model", "policy"):
            if transformers_model(policy := getattr(module, name, None)) is not None:
                return policy
    return weights
