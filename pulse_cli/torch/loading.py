"""Brings a model to the weights of a checkpoint. All that is slow or can fail comes before the first write."""

import contextlib
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.formats.errors import InputError, WrongBaseError
from pulse_cli.kernels import devices
from pulse_cli.patches.matching import unwrapped
from pulse_cli.torch.tensors import Named, Weights, local_part, named_tensors, to_tensor
from pulse_cli.workers import call_all


class _Write(NamedTuple):
    device: torch.device
    size: int
    do: Callable[[], object]
    undo: Callable[[], object]


@torch.inference_mode()
def _replace(target: torch.Tensor, bits: torch.Tensor) -> None:
    target.copy_(bits.view(target.shape))


class Load:
    """It compares with what the model really holds, so it mends any drift, and needs no known version."""

    def __init__(self, weights: Weights, checkpoint: Checkpoint, threads: int) -> None:
        segments: dict[str, list[Segment]] = {}
        for path, segment in checkpoint.segments():
            if segment.spec.is_tensor and "/" not in path:
                segments.setdefault(unwrapped(segment.spec.name), []).append(segment)
        tensors, self._threads = _targets(weights, segments.keys()), threads
        sources = [[s for name in named.names for s in segments.pop(unwrapped(name), [])] for named in tensors]
        _check_fit(tensors, sources)
        self._sharded: list[FSDPModule] = []
        if isinstance(weights, torch.nn.Module):
            self._sharded = [module for module in weights.modules() if isinstance(module, FSDPModule)]
            _check_is_whole(weights, tensors, segments.keys())
        self._writes: list[_Write] = []
        for named, candidates in zip(tensors, sources, strict=True):
            self._plan(named.tensor, _the_same(named, candidates))

    def _plan(self, held: torch.Tensor, wanted: torch.Tensor) -> None:
        wanted = wanted.to(held.dtype)
        if isinstance(held, DTensor):
            wanted = distribute_tensor(wanted, held.device_mesh, held.placements, src_data_rank=None).to_local()
        target = devices.bits_of(local_part(held))
        old, new = target.contiguous().view(-1), devices.bits_of(wanted).contiguous().view(-1)
        indices, values = devices.compact(new.to(old.device), old)
        if 2 * indices.nbytes > old.nbytes:  # whole tensors wait on the host
            do, undo = (partial(_replace, target, bits) for bits in (new.cpu(), old.to("cpu", copy=True)))
            self._writes.append(_Write(target.device, len(indices), do, undo))
        elif len(indices):
            calls = (devices.prepared_scatter(target, indices, bits) for bits in (values, old[indices]))
            self._writes.append(_Write(target.device, len(indices), *calls))

    def commit(self) -> None:
        """All the writes, or, if one fails or is interrupted, none."""
        on_host = sorted((write for write in self._writes if write.device.type == "cpu"), key=lambda write: -write.size)
        try:
            for write in self._writes:
                if write.device.type != "cpu":
                    write.do()
            call_all([write.do for write in on_host], self._threads)
            for device in {write.device for write in self._writes if write.device.type == "cuda"}:
                torch.cuda.synchronize(device)
        except BaseException:
            with contextlib.ExitStack() as undoing:  # each is tried, whatever the others do
                for write in self._writes:
                    undoing.callback(write.undo)
            raise
        for module in self._sharded:  # a forward pass may have left gathered copies of the old weights
            module.reshard()


class _KeepingViews(torch.overrides.TorchFunctionMode):
    """Slices stay views, through which the model can be written. `_check_is_whole` refuses any that do not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (torch.Tensor.contiguous, torch.Tensor.clone) else func(*args, **(kwargs or {}))


def _targets(weights: Weights, saved: Collection[str]) -> list[Named]:
    """transformers saves some models, such as mixtures of experts, as slices of the tensors that it holds."""
    tensors = named_tensors(weights)
    if hasattr(weights, "save_pretrained") and not all(any(name in saved for name in t.names) for t in tensors):
        with contextlib.suppress(ImportError):
            from transformers.core_model_loading import revert_weight_conversion

            model: Any = weights
            with _KeepingViews():
                state = revert_weight_conversion(model, model.state_dict())
            return named_tensors(state)
    return tensors


def _check_is_whole(model: torch.nn.Module, tensors: list[Named], unused: Collection[str]) -> None:
    own = {local_part(value.detach()).untyped_storage() for value in [*model.parameters(), *model.buffers()]}
    if copies := [named.names[0] for named in tensors if local_part(named.tensor).untyped_storage() not in own]:
        raise InputError(
            f"cannot write to {copies[0]} in place: the model gives only a copy of it, as FSDP1 does",
            hint="give `Prepared.changes()` to the model's own loader",
        )
    if strangers := set(unused).difference(unwrapped(name) for name, _ in model.named_buffers()):
        raise WrongBaseError(
            "these weights are for another model",
            detail=f"it has no place for {len(strangers)} of them, first {min(strangers)}",
            hint="to load only a part on purpose, give the model's state dict",
        )


def _check_fit(tensors: list[Named], sources: list[list[Segment]]) -> None:
    pairs = zip(tensors, sources, strict=True)
    if unfit := [n.names[0] for n, found in pairs if {s.spec.shape for s in found} != {tuple(n.tensor.shape)}]:
        raise WrongBaseError(
            "these weights are for another model",
            detail=f"{len(unfit)} of its {len(tensors)} tensors are missing or of another shape, first {unfit[0]}",
        )


def _the_same(named: Named, candidates: list[Segment]) -> torch.Tensor:
    first, *others = map(to_tensor, candidates)
    if not all(torch.equal(devices.bits_of(first), devices.bits_of(other)) for other in others):
        raise WrongBaseError(f"the model has one tensor for {', '.join(named.names)}, and these weights have several")
    return first
