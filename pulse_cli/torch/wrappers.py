"""Finds the model inside DDP, FSDP, DeepSpeed, torch.compile and PEFT. It imports none of their packages."""

from typing import Any

import torch

from pulse_cli.checkpoints.names import unwrapped


def is_a(value: object, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def inner_module(weights: object) -> Any:
    """None for a state dict."""
    if not isinstance(weights, torch.nn.Module):
        return None
    children = list(weights.named_children())
    is_wrapper = len(children) == 1 and not unwrapped(children[0][0]) and not weights._parameters
    return inner_module(children[0][1]) if is_wrapper else weights


def transformers_model(weights: object) -> Any:
    """The model whose `save_pretrained` says what a checkpoint of these weights is, if there is one."""
    module = inner_module(weights)
    if is_a(module, "PeftModel"):
        module = inner_module(module.get_base_model())
    return module if is_a(module, "PreTrainedModel") else None
