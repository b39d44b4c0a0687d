"""Optimizers that wrap another, or that keep copies of the weights, which would undo a round at the next step."""

from collections.abc import Iterator
from typing import Any

import torch

from pulse_cli.formats.errors import InputError
from pulse_cli.weights.tensors import is_partitioned, local_part

# Modules of optimizers that compute the weights anew from their own state, whatever is loaded into the model.
_REBUILDING = ("schedulefree", "dadaptation", "madgrad", "deepspeed", "megatron", "colossalai")
_MASTER_KEYS = ("master_param", "master_weight", "master_weights", "fp32_param", "master")
_SAMPLE = 1024


def stepping_optimizer(model: torch.nn.Module, optimizer: Any) -> torch.optim.Optimizer:
    """The one inside any wrappers, such as accelerate's. It steps only when the weights move."""
    if any(is_partitioned(weight) or hasattr(weight, "_hp_mapping") for weight in model.parameters()):
        raise InputError(
            "LoCo cannot train with DeepSpeed, whose master weights would undo each round", hint="use FSDP2"
        )
    while True:
        kind = type(optimizer)
        packages = {ancestor.__module__.partition(".")[0] for ancestor in kind.__mro__}
        if packages.intersection(_REBUILDING) or getattr(optimizer, "master_weights", False):
            raise InputError(
                f"LoCo cannot train with {kind.__name__}, whose own copy of the weights would undo each round"
            )
        if not isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
            break
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Optimizer) or not hasattr(optimizer, "_optimizer_step_post_hooks"):
        raise InputError(f"LoCo cannot count the steps of {kind.__name__}", hint="give it the torch optimizer inside")
    own = set(model.parameters())
    if any(weight not in own for weight in _weights_of(optimizer)):
        raise InputError(
            "the optimizer steps tensors that are not the model's",
            detail="master weights would undo each round, and others would not be merged",
            hint="give LoCo the module that holds all that the optimizer steps",
        )
    return optimizer


class Masters:
    """The copies that an optimizer keeps of the weights. Make it before new weights are loaded."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        states = [(weight, optimizer.state.get(weight, {})) for weight in _weights_of(optimizer)]
        self._copies = [
            (weight, value)
            for weight, state in states
            for key, value in state.items()
            if _is_master(key, local_part(weight), value)
        ]

    @torch.no_grad()
    def follow(self) -> None:
        """What a master holds beyond its weight's precision stays, if it still rounds to the new weight."""
        for weight, master in self._copies:
            exact = local_part(master)
            held = local_part(weight).to(exact.device).reshape_as(exact)
            moved = held + (exact - exact.to(held.dtype))
            exact.copy_(torch.where(moved.to(held.dtype) == held, moved, held))


def _is_master(key: object, weight: torch.Tensor, value: object) -> bool:
    """By its name, or because it rounds to the weight, which no moment of the gradients does."""
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32 or key == "step":
        return False
    if local_part(value).numel() != weight.numel():
        return False
    every = weight.numel() // _SAMPLE | 1  # the first rows may be an embedding's padding, which is zero
    own, sample = weight.detach().flatten()[::every], local_part(value).flatten()[::every]
    return key in _MASTER_KEYS or (bool(own.any()) and torch.equal(sample.to(own), own))


def _weights_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])
