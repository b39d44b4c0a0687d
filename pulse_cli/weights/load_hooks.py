"""Runs a model's own code for loading: its hooks, its overrides and `set_extra_state`.

The writes go into the tensors of the model's state dict. Then `load_state_dict` is given that very dict. It copies
nothing that is in place already, and the model renews whatever it derives from its weights.
Code that runs before the copying may look at the old weights, so the tensors within its reach are loaded from copies.
"""

import copy
from collections.abc import Container, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from pulse_cli.checkpoints.names import saved_names
from pulse_cli.formats.errors import InputError
from pulse_cli.weights.tensors import Named, State, is_partitioned, local_part
from pulse_cli.weights.wrappers import is_fsdp1
from pulse_cli.weights.writes import Load, Step

_DERIVES_NOTHING = ("torch.nn.", "torch.distributed.", "torch._dynamo.")


def is_extra_state(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"


def add_own_loading(load: Load, model: torch.nn.Module, tensors: list[Named], extra: State) -> None:
    """`tensors` are those that the load writes to, and `extra` is the new extra state."""
    modules = list(model.modules())
    own = _storages([model])
    copies = [named for named in tensors if local_part(named.tensor).untyped_storage() not in own]
    copies = [named for named in copies if named.names[0] not in extra and not is_partitioned(named.tensor)]
    has_hooks = any(map(_has_own_loading, modules))
    if copies and (not has_hooks or any(map(is_fsdp1, modules))):
        raise InputError(
            f"cannot write to {copies[0].names[0]} in place: the model gives only a copy of it, as FSDP1 does",
            hint="give `Prepared.changes()` to the model's own loader",
        )
    if has_hooks:
        state = model.state_dict()
        written = {name: named.tensor for named in copies for name in named.names}
        before = {name: named.tensor.clone() for named in tensors for name in named.names if name in extra}
        watched = _storages(module for module in modules if _runs_before_copying(module))
        writes = [write for write in load.writes if write.target.untyped_storage() in watched]
        changed = {write.target.untyped_storage() for write in writes}

        def load_over(values: State, steps_back: list[Step]) -> None:
            given = _with_copies(_replaced(state, values), changed)
            for step in steps_back:
                step()
            _load(model, given, strict=bool(copies))

        load.finish.append(partial(load_over, written | extra, [write.undo for write in writes]))
        load.restore.append(partial(load_over, written | before, [write.do for write in writes]))
        load.restore += [write.undo for write in load.writes]  # a hook may have changed what was put back


def _storages(modules: Iterable[torch.nn.Module]) -> set[object]:
    tensors = (value for module in modules for value in [*module.parameters(), *module.buffers()])
    return {local_part(value).untyped_storage() for value in tensors}


def _is_any_own(*codes: object) -> bool:
    return not all(str(getattr(code, "__module__", "")).startswith(_DERIVES_NOTHING) for code in codes)


def _runs_before_copying(module: Any) -> bool:
    hooks = module._load_state_dict_pre_hooks.values()
    return _is_any_own(module.load_state_dict, module._load_from_state_dict, *hooks)


def _has_own_loading(module: Any) -> bool:
    hooks = module._load_state_dict_post_hooks.values()
    return _runs_before_copying(module) or _is_any_own(module.set_extra_state, *hooks)


def _with_copies(state: dict[str, Any], storages: Container[object]) -> dict[str, Any]:
    """Of the tensors in these storages. They wait on the host, unless they are sharded."""
    for key, value in state.items():
        if torch.is_tensor(value) and local_part(value).untyped_storage() in storages:
            state[key] = value.clone() if isinstance(value, DTensor) else value.to("cpu", copy=True)
    return state


def _replaced(state: dict[str, Any], values: State) -> dict[str, Any]:
    """A copy keeps the metadata, by which modules tell the version of their state."""
    state, names = copy.copy(state), saved_names([key for key, value in state.items() if torch.is_tensor(value)])
    state.update({key: values[name] for key, name in names.items() if name in values})
    return state


def _load(model: torch.nn.Module, state: Mapping[str, Any], *, strict: bool) -> None:
    try:
        with torch.inference_mode(any(weight.is_inference() for weight in model.parameters())), torch.no_grad():
            model.load_state_dict(state, strict=strict)
    except Exception as error:  # of the model's own code, which may raise anything
        detail = f"{type(error).__name__}: {error}"
        raise InputError(
            f"`load_state_dict` of {type(model).__name__} fails on these weights", detail=detail
        ) from error
