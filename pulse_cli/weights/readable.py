"""How a publisher reads each tensor: which are frozen, which accelerate has offloaded, and which it cannot read."""

from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any

import torch

from pulse_cli.formats.errors import InputError
from pulse_cli.weights.tensors import Named, Weights, attached_part, gathered, identity, unusable


def readable(weights: Weights, tensors: list[Named], sent: Container[int] | None = None) -> list[Named]:
    """`sent` are the places of the tensors that will be read, if not all are."""
    parameters = weights.parameters() if isinstance(weights, torch.nn.Module) else ()
    frozen = {identity(weight) for weight in parameters if not weight.requires_grad}
    if sent is None and isinstance(weights, torch.nn.Module):
        _check_extra_state(weights)
    offload, found = _Offload(weights), []
    for place, named in enumerate(tensors):
        if sent is None or place in sent:
            _check_holds_its_values(named)
        is_frozen = bool(frozen) and named.merge is None and identity(named.tensor) in frozen
        if named.merge and any(source.is_meta for source in named.merge.sources.values()):
            named = Named(named.names, named.tensor.to("meta"), fetch=partial(named.merge.compute, offload.on_host))
        elif named.tensor.is_meta:
            named = named._replace(fetch=offload.fetcher(named.names[0], named.tensor))
        found.append(named._replace(is_frozen=True) if is_frozen else named)
    return found


def _check_extra_state(model: torch.nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            state = module.get_extra_state()
            if not torch.is_tensor(state) and state is not None and not (isinstance(state, dict) and not state):
                raise InputError(
                    f"cannot publish the extra state of {name or type(model).__name__}",
                    detail=f"it is a {type(state).__name__}, which has no place in a safetensors file",
                    hint="have `get_extra_state` give a tensor; to leave it out on purpose, publish the state dict",
                )


def _check_holds_its_values(named: Named) -> None:
    """The memory of a subclass that takes over torch's operations is no guide to its values."""
    kind: Any = type(attached_part(named.tensor))
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InputError(
            f"cannot publish {named.names[0]}",
            detail=f"it is a {kind.__name__}, which has no place in a safetensors file",
            hint="publish the model before it is quantised, or a state dict of what `dequantize()` gives",
        )


class _Offload:
    """accelerate leaves tensors without data in a module, and gives it a hook that knows where the data is."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._fetchers: dict[object, Callable[[], torch.Tensor]] = {}

    def fetcher(self, name: str, value: torch.Tensor) -> Callable[[], torch.Tensor]:
        self._fetchers = self._fetchers or dict(self._offloaded())
        if identity(value) not in self._fetchers:
            raise unusable(name, value)
        return self._fetchers[identity(value)]

    def on_host(self, value: torch.Tensor) -> torch.Tensor:
        return (self.fetcher("an adapted layer", value)() if value.is_meta else gathered(value)).cpu()

    def _offloaded(self) -> Iterator[tuple[object, Callable[[], torch.Tensor]]]:
        for module in self._weights.modules() if isinstance(self._weights, torch.nn.Module) else ():
            for hook in _offloading_hooks(vars(module).get("_hf_hook")):
                is_deep = hook.place_submodules
                for name, value in [*module.named_parameters(recurse=is_deep), *module.named_buffers(recurse=is_deep)]:
                    yield identity(value), partial(_fetched, hook.weights_map, name, value.dtype)


def _offloading_hooks(hook: Any) -> Iterator[Any]:
    if getattr(hook, "offload", False) is True:
        yield hook
    for inner in getattr(hook, "hooks", ()):
        yield from _offloading_hooks(inner)


def _fetched(offloaded: Any, name: str, dtype: torch.dtype) -> torch.Tensor:
    """The file on disk may hold another dtype than the model computes in."""
    value: torch.Tensor = offloaded[name]
    return value.detach().to(dtype)
