"""A PEFT model as the model that `merge_and_unload` would give."""

import copy
import functools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import Any

import torch

from pulse_cli.checkpoints.names import unwrapped
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.weights.lora import check_is_no_prompt
from pulse_cli.weights.tensors import Gather, Merge, Named, State, tensors_of
from pulse_cli.weights.wrappers import inner_module, is_a, within_peft

_MERGEABLE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_BY_TOKEN = ("ALoraLinearVariant", "ArrowLinearVariant")


def merged_tensors(weights: torch.nn.Module) -> list[Named]:
    """A layer is merged only when it is read, as it stands now, on a copy, and by PEFT's own code."""
    if is_a(inner_module(weights), "PeftModel"):
        check_is_no_prompt(inner_module(weights))
    model = within_peft(weights)
    state, layers = model.state_dict(keep_vars=True), dict(_adapted_layers(model, ""))
    state = {name: value for name, value in state.items() if not _is_within(name, layers)}
    merge = functools.lru_cache(1)(_merged_state)  # a layer's weight and bias follow each other
    computed: dict[str, Merge] = {}

    def merged(layer: Any, path: str, key: str, gather: Gather) -> torch.Tensor:
        return merge(layer, path, gather)[key]

    for path, live in layers.items():
        layer = _private_copy(live, None)  # its scaling may change before the merge, which a sender puts off
        for key, value in _plain_module(layer).state_dict(keep_vars=True).items():
            state[name := f"{path}.{key}"] = value
            if not is_a(layer, "ModulesToSaveWrapper"):
                sources = dict([*layer.named_parameters(path), *layer.named_buffers(path)])
                computed[name] = Merge(functools.partial(merged, layer, path, key), sources)
        _check_is_in_use(layer, path)
    uses = Counter(map(id, state.values()))
    for name in computed:
        if uses[id(state[name])] > 1:
            raise _not_mergeable(name, "its weights are tied to another layer's")
        if state[name].dtype not in _MERGEABLE or type(state[name]).__name__ in ("Params4bit", "Int8Params"):
            raise _not_mergeable(name, "it is quantised")
    return tensors_of(state, computed)


def _check_is_in_use(layer: Any, path: str) -> None:
    """PEFT merges the active adapters even where the model computes without them."""
    if not is_a(layer, "BaseTunerLayer"):
        return
    variants = [getattr(layer, "lora_variant", {}).get(name) for name in layer.active_adapters]
    if any(is_a(variant, kind) for variant in variants for kind in _BY_TOKEN):  # PEFT would say so only in the merge
        raise _not_mergeable(path, "its effect differs from token to token")
    if layer.disable_adapters:
        raise _not_mergeable(path, "the adapter is disabled, so the model computes without it")
    if layer.merged and not set(layer.active_adapters) <= set(layer.merged_adapters):
        raise _not_mergeable(path, "another adapter is merged into it, so the model computes without the active one")


def _adapted_layers(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if is_a(child, "BaseTunerLayer") or is_a(child, "AuxiliaryTrainingWrapper"):
            yield unwrapped(prefix + name), child
        else:
            yield from _adapted_layers(child, f"{prefix}{name}.")


def _is_within(name: str, layers: dict[str, Any]) -> bool:
    path = unwrapped(name)
    while path and path not in layers:
        path = path.rpartition(".")[0]
    return bool(path)


def _plain_module(layer: Any) -> Any:
    """What stands in the layer's place once the adapter is unloaded."""
    if is_a(layer, "ModulesToSaveWrapper"):
        active = [name for name in layer.active_adapters if name in layer.modules_to_save]
        plain = layer.modules_to_save[active[0]] if active else layer.original_module
    else:
        plain = (layer.token_adapter if is_a(layer, "TrainableTokensWrapper") else layer).get_base_layer()
    if any(is_a(module, "BaseTunerLayer") for module in plain.modules()):
        raise _not_mergeable(type(plain).__name__, "it has adapters within an adapter")
    return plain


def _merged_state(layer: Any, path: str, gather: Gather) -> State:
    twin = _private_copy(layer, gather)
    device = next(twin.parameters()).device.type
    try:
        with torch.no_grad(), torch.autocast(device, enabled=False):
            if hasattr(twin, "unload_and_optionally_merge_module"):
                twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                twin.merge()
    except (NotImplementedError, ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise _not_mergeable(path, str(error)) from None
    return dict(_plain_module(twin).state_dict())


def _private_copy(module: torch.nn.Module, gather: Gather | None) -> Any:
    """With whole tensors of its own, if it can `gather`. A deep copy would bring a sharded model's hooks and groups."""
    kind = next(kind for kind in type(module).__mro__ if not kind.__name__.startswith("FSDP"))
    twin: Any = object.__new__(kind)
    for name, value in vars(module).items():
        is_container = isinstance(value, list | dict | set)
        vars(twin)[name] = OrderedDict() if "_hooks" in name else copy.copy(value) if is_container else value
    vars(twin).pop("forward", None)  # it would be bound to the original

    def own(value: torch.Tensor | None) -> torch.Tensor | None:
        return (
            value if value is None or gather is None else torch.nn.Parameter(gather(value).clone(), requires_grad=False)
        )

    twin._parameters = {name: own(value) for name, value in module._parameters.items()}
    twin._buffers = {name: own(value) for name, value in module._buffers.items()}
    twin._modules = {
        name: None if child is None else _private_copy(child, gather) for name, child in module._modules.items()
    }
    return twin


def _not_mergeable(what: str, why: str) -> InputError:
    hint = f"{option('lora', 'adapter')} publishes the adapter alone"
    return InputError(f"cannot merge the adapter into {what} exactly", detail=why, hint=hint)
