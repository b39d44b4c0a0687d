"""Refuses a model that some framework has split over ranks in a way that cannot be gathered.

It reads no state dict, since under FSDP1 that is a collective. So every rank refuses by itself, and none waits.
"""

import torch

from pulse_cli.formats.errors import InputError
from pulse_cli.weights.wrappers import inner_module, is_a, is_fsdp1

_SAVE_IT = "save the whole model, and push that"


def check_is_not_split(weights: object) -> None:
    if not isinstance(weights, torch.nn.Module):
        return
    for module in weights.modules():
        if is_a(module, "PipelineModule") and vars(module)["num_stages"] > 1:
            raise only_a_part("it is one stage of a DeepSpeed pipeline", _SAVE_IT)
        if any(is_a(module, kind) for kind in ("MOELayer", "AutoEPMoELayer")) and _expert_ranks(module) > 1:
            raise only_a_part("DeepSpeed's expert parallelism has split it", _SAVE_IT)
        if vars(module).get("ds_autotp_parsed") or _tensor_ranks(module) > 1:
            raise only_a_part("DeepSpeed's tensor parallelism has split it", _SAVE_IT)
    if _is_traced_stage(inner_module(weights)):
        raise only_a_part("it is one stage of a torch pipeline", _SAVE_IT)
    if any(getattr(w, "_fsdp_flattened", False) or is_a(w, "FlatParameter") for w in weights.parameters()):
        if hasattr(inner_module(weights), "peft_config"):
            raise only_a_part("FSDP1 has flattened and sharded it with its adapter", "use FSDP2")
        if not is_fsdp1(weights):  # the outermost gathers its state dict; one inside shows only this rank's shards
            raise only_a_part("FSDP1 has flattened and sharded it", "use FSDP2, or give the outermost FSDP module")


def _expert_ranks(module: torch.nn.Module) -> int:
    return int(vars(module).get("ep_size", 1))


def _tensor_ranks(module: torch.nn.Module) -> int:
    return int(vars(module).get("tp_world_size", 1)) if is_a(module, "TensorParallel_Layer") else 1


def _is_traced_stage(module: torch.nn.Module) -> bool:
    """`pipeline` rebuilds each stage from a piece of a graph, under a root that is not the model's."""
    return isinstance(module, torch.fx.GraphModule) and any(is_a(c, "InterpreterModule") for c in module.children())


def only_a_part(detail: str, hint: str) -> InputError:
    return InputError("these weights are only a part of a model", detail=detail, hint=hint)
