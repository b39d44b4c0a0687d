"""Refuses weights that are only a part of a model, and that cannot be made whole."""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from pulse_cli.formats.errors import InputError
from pulse_cli.torch.pretrained import outline
from pulse_cli.torch.tensors import Named, Weights
from pulse_cli.torch.wrappers import inner_module, is_a, transformers_model


def check_is_whole(weights: Weights, tensors: Sequence[Named], *, by_config: bool) -> None:
    module = inner_module(weights)
    if is_a(module, "PipelineModule") and module.num_stages > 1:
        raise _only_a_part("it is one stage of a DeepSpeed pipeline", "save the whole model, and push that")
    if isinstance(weights, torch.nn.Module) and _is_inside_fsdp1(weights):
        raise _only_a_part("FSDP1 has flattened and sharded it", "use FSDP2, or give the outermost FSDP module")
    if not any(math.prod(named.shape) for named in tensors):
        raise _only_a_part("all its tensors are empty", "under ZeRO-3, give the model and not its state dict")
    if hollow := [named for named in tensors if named.shape == (0,) and named.names[0].endswith(".weight")]:
        raise _only_a_part(f"{hollow[0].names[0]} is empty", "under ZeRO-3, give the model and not its state dict")
    if not by_config or (model := transformers_model(weights)) is None:
        return
    held = {name: named.shape for named in tensors for name in named.names}
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    hint = "a pipeline stage cannot be published; to publish a part on purpose, give the state dict"
    for name, value in outline(model).items():
        shape = tuple(value.shape)
        if name not in held:
            raise _only_a_part(f"its config calls for {name}", hint)
        if is_distributed and held[name] != shape:
            raise _only_a_part(f"{name} is {list(held[name])}, and its config calls for {list(shape)}", hint)


def _is_inside_fsdp1(module: torch.nn.Module) -> bool:
    """The outermost FSDP module gathers its state dict. One inside it shows only this rank's shards."""
    is_outermost = is_a(getattr(module, "_orig_mod", module), "FullyShardedDataParallel")
    return not is_outermost and any(
        getattr(weight, "_fsdp_flattened", False) or is_a(weight, "FlatParameter") for weight in module.parameters()
    )


def _only_a_part(detail: str, hint: str) -> InputError:
    return InputError("these weights are only a part of a model", detail=detail, hint=hint)
