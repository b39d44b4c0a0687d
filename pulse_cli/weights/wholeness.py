"""Refuses weights that are only a part of a model, and that cannot be made whole."""

import math
from collections.abc import Mapping, Sequence

import torch.distributed as dist

from pulse_cli.weights.lora import base_name
from pulse_cli.weights.pretrained import outline
from pulse_cli.weights.splits import only_a_part
from pulse_cli.weights.tensors import Named, Weights
from pulse_cli.weights.wrappers import transformers_model


def check_is_whole(weights: Weights, tensors: Sequence[Named], *, by_config: bool) -> None:
    if not any(math.prod(named.shape) for named in tensors):
        raise only_a_part("all its tensors are empty", "under ZeRO-3, give the model and not its state dict")
    if hollow := [named for named in tensors if named.shape == (0,) and named.names[0].endswith(".weight")]:
        raise only_a_part(f"{hollow[0].names[0]} is empty", "under ZeRO-3, give the model and not its state dict")
    if by_config:
        check_fits_config(weights, {name: named.shape for named in tensors for name in named.names})


def check_fits_config(weights: Weights, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if (model := transformers_model(weights)) is None:
        return
    held = {base_name(name): shape for name, shape in shapes.items()}
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    hint = "a pipeline's stages need a `group` with them all; to publish a part on purpose, give the state dict"
    for name, value in outline(model).items():
        shape = tuple(value.shape)
        if name not in held:
            raise only_a_part(f"its config calls for {name}", hint)
        if is_distributed and held[name] != shape:
            raise only_a_part(f"{name} is {list(held[name])}, and its config calls for {list(shape)}", hint)
