"""Refuses weights that are only a part of a model, and that cannot be made whole."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from pulse_cli.formats.errors import InputError
from pulse_cli.weights.lora import base_name
from pulse_cli.weights.pretrained import outline
from pulse_cli.weights.tensors import Named, Weights
from pulse_cli.weights.wrappers import inner_module, is_a, is_fsdp1, transformers_model

_SAVE_IT = "save the whole model, and push that"


def check_is_not_split(weights: object) -> None:
    """It reads no state dict, which under FSDP1 is a collective. So every rank refuses by itself, and none waits."""
    if not isinstance(weights, torch.nn.Module):
        return
    for module in weights.modules():
        if is_a(module, "PipelineModule") and vars(module)["num_stages"] > 1:
            raise _only_a_part("it is one stage of a DeepSpeed pipeline", _SAVE_IT)
        if any(is_a(module, kind) for kind in ("MOELayer", "AutoEPMoELayer")) and _expert_ranks(module) > 1:
            raise _only_a_part("DeepSpeed's expert parallelism has split it", _SAVE_IT)
        if vars(module).get("ds_autotp_parsed") or _tensor_ranks(module) > 1:
            raise _only_a_part("DeepSpeed's tensor parallelism has split it", _SAVE_IT)
    if _is_traced_stage(inner_module(weights)):
        raise _only_a_part("it is one stage of a torch pipeline", _SAVE_IT)
    if any(getattr(w, "_fsdp_flattened", False) or is_a(w, "FlatParameter") for w in weights.parameters()):
        if hasattr(inner_module(weights), "peft_config"):
            raise _only_a_part("FSDP1 has flattened and sharded it with its adapter", "use FSDP2")
        if not is_fsdp1(weights):  # the outermost gathers its state dict; one inside shows only this rank's shards
            raise _only_a_part("FSDP1 has flattened and sharded it", "use FSDP2, or give the outermost FSDP module")


def _expert_ranks(module: torch.nn.Module) -> int:
    return int(vars(module).get("ep_size", 1))


def _tensor_ranks(module: torch.nn.Module) -> int:
    return int(vars(module).get("tp_world_size", 1)) if is_a(module, "TensorParallel_Layer") else 1


def _is_traced_stage(module: torch.nn.Module) -> bool:
    """`pipeline` rebuilds each stage from a piece of a graph, under a root that is not the model's."""
    return isinstance(module, torch.fx.GraphModule) and any(is_a(c, "InterpreterModule") for c in module.children())


def _only_a_part(detail: str, hint: str) -> InputError:
    return InputError("these weights are only a part of a model", detail=detail, hint=hint)


def check_is_whole(weights: Weights, tensors: Sequence[Named], *, by_config: bool) -> None:
    if not any(math.prod(named.shape) for named in tensors):
        raise _only_a_part("all its tensors are empty", "under ZeRO-3, give the model and not its state dict")
    if hollow := [named for named in tensors if named.shape == (0,) and named.names[0].endswith(".weight")]:
        raise _only_a_part(f"{hollow[0].names[0]} is empty", "under ZeRO-3, give the model and not its state dict")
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
            raise _only_a_part(f"its config calls for {name}", hint)
        if is_distributed and held[name] != shape:
            raise _only_a_part(f"{name} is {list(held[name])}, and its config calls for {list(shape)}", hint)
