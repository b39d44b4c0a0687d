"""Brings a model to the weights of a checkpoint. All that is slow or can fail comes before the first write."""

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import blocks_of
from pulse_cli.checkpoints.names import pairing_key, saved_names, unwrapped
from pulse_cli.formats.errors import InputError, WrongBaseError
from pulse_cli.torch.tensors import Named, Weights, local_part, named_tensors
from pulse_cli.torch.writes import planned_write
from pulse_cli.workers import call_all


class Load:
    """It compares with what the model really holds, so it mends any drift, and needs no known version.

    It refers to the checkpoint, and to the base beneath that: neither may be folded before the commit.
    """

    def __init__(self, weights: Weights, checkpoint: Checkpoint, threads: int) -> None:
        tensors, sources, unused = _paired(weights, checkpoint)
        self._threads = threads
        _check_fit(tensors, sources)
        self._sharded: list[FSDPModule] = []
        if isinstance(weights, torch.nn.Module):
            self._sharded = [module for module in weights.modules() if isinstance(module, FSDPModule)]
            _check_is_whole(weights, tensors, unused)
        pairs = zip(tensors, sources, strict=True)
        writes = (planned_write(named.tensor, _the_same(named, candidates)) for named, candidates in pairs)
        self._writes = [write for write in writes if write]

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


def _paired(weights: Weights, checkpoint: Checkpoint) -> tuple[list[Named], list[list[Segment]], set[str]]:
    """The model's tensors, the segments that are for each, and the names of those that are for none."""
    segments = [segment for path, segment in checkpoint.segments() if segment.spec.is_tensor and "/" not in path]
    saved = saved_names({segment.spec.name for segment in segments})
    tensors = _targets(weights, set(map(unwrapped, saved)))
    key = pairing_key(saved.values(), [name for named in tensors for name in named.names])
    by_key: dict[str, list[Segment]] = {}
    for segment in segments:
        by_key.setdefault(key(saved[segment.spec.name]), []).append(segment)
    sources = [[segment for name in named.names for segment in by_key.pop(key(name), [])] for named in tensors]
    return tensors, sources, set(by_key)


def _targets(weights: Weights, saved: Collection[str]) -> list[Named]:
    """transformers saves some models, such as mixtures of experts, as slices of the tensors that it holds."""
    tensors = named_tensors(weights)
    if hasattr(weights, "save_pretrained") and not all(
        any(unwrapped(name) in saved for name in t.names) for t in tensors
    ):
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
    buffers = {unwrapped(name) for name, _ in model.named_buffers()}
    if strangers := [name for name in unused if unwrapped(name) not in buffers]:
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


def _have_the_same_bits(first: Segment, second: Segment) -> bool:
    blocks = blocks_of(first.content), blocks_of(second.content)
    return first.spec.size == second.spec.size and all(map(np.array_equal, *blocks))


def _the_same(named: Named, candidates: list[Segment]) -> Segment:
    first, *others = candidates
    if not all(_have_the_same_bits(first, other) for other in others):
        raise WrongBaseError(f"the model has one tensor for {', '.join(named.names)}, and these weights have several")
    return first
