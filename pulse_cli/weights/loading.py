"""Brings a model to the weights of a checkpoint. All that is slow or can fail comes before the first write."""

import contextlib
import logging
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Memory, blocks_of, read_all
from pulse_cli.checkpoints.names import pairing_key, saved_names, unwrapped
from pulse_cli.formats.errors import InputError, WrongBaseError
from pulse_cli.formats.layout import Spec
from pulse_cli.pools import call_all
from pulse_cli.weights.casts import rounds
from pulse_cli.weights.conversions import Group, SavedTensor
from pulse_cli.weights.last import Last
from pulse_cli.weights.layouts import Layout, Layouts
from pulse_cli.weights.lora import ADAPTER_CONFIG, check_takes_adapter
from pulse_cli.weights.tensors import Named, Weights, is_partitioned, local_part, spec_of, to_tensor
from pulse_cli.weights.writes import Write, planned_write

log = logging.getLogger("pulse")


class Loader:
    """It compares with what the model really holds, so it mends any drift, and needs no known version."""

    def __init__(self, threads: int) -> None:
        self.layouts, self._threads, self._has_warned = Layouts(), threads, False
        self._matches = Last(lambda groups, specs: matched([p for group in groups for p in group.pieces], specs))

    def plan(self, weights: Weights, checkpoint: Checkpoint, layout: Layout | None = None) -> "Load":
        """The load refers to the checkpoint, and to the base beneath that: neither may be folded before the commit."""
        segments = model_tensors(checkpoint)
        configs, names = configs_of(checkpoint), [segment.spec.name for segment in segments]
        check_takes_adapter(weights, configs.get(ADAPTER_CONFIG))
        layout = layout or self.layouts.that_fits(weights, names, configs.get("config.json"))
        found, unused = self._matches(layout.groups, [segment.spec for segment in segments])
        sources = list(map(_the_same, layout.pieces, ([segments[place] for place in places] for places in found)))
        sharded: list[FSDPModule] = []
        if isinstance(weights, torch.nn.Module):
            sharded = [module for module in weights.modules() if isinstance(module, FSDPModule)]
            _check_is_writable(weights, layout.tensors)
            check_no_strangers(strangers_to(weights, unused))
        self._check_casts(layout.pieces, sources)
        in_order = iter(sources)
        writes = [
            planned_write(target, segment)
            for group in layout.groups
            for target, segment in _targets(layout, group, [next(in_order) for _ in group.pieces])
        ]
        return Load([write for write in writes if write], sharded, self._threads)

    def _check_casts(self, pieces: list[SavedTensor], sources: list[Segment]) -> None:
        rounded = [
            (source.spec, piece.dtype)
            for piece, source in zip(pieces, sources, strict=True)
            if rounds(source, piece.dtype)
        ]
        if rounded and not self._has_warned:
            self._has_warned, (spec, dtype) = True, rounded[0]
            message = "loading rounds %d tensors, so this is not the published model; first %s, from %s to %s"
            log.warning(message, len(rounded), spec.name, spec.dtype, dtype)


class Load:
    def __init__(self, writes: list[Write], sharded: list[FSDPModule], threads: int) -> None:
        self._writes, self._sharded, self._threads = writes, sharded, threads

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
            self.undo()
            raise
        for module in self._sharded:  # a forward pass may have left gathered copies of the old weights
            module.reshard()

    def undo(self) -> None:
        with contextlib.ExitStack() as undoing:  # each is tried, whatever the others do
            for write in self._writes:
                undoing.callback(write.undo)


def configs_of(checkpoint: Checkpoint) -> dict[str, bytes]:
    paths = checkpoint.files.keys() & {"config.json", ADAPTER_CONFIG}
    return {path: b"".join(read_all(segment.content) for segment in checkpoint.files[path]) for path in paths}


def model_tensors(checkpoint: Checkpoint) -> list[Segment]:
    """Subfolders hold other models."""
    return [segment for path, segment in checkpoint.segments() if segment.spec.is_tensor and "/" not in path]


def matched(pieces: list[SavedTensor], specs: list[Spec]) -> tuple[list[list[int]], set[str]]:
    """The places of the specs that are for each piece, and the names of those that are for none."""
    saved = saved_names({spec.name for spec in specs})
    key = pairing_key(saved.values(), [name for piece in pieces for name in piece.names])
    by_key: dict[str, list[int]] = {}
    for place, spec in enumerate(specs):
        by_key.setdefault(key(saved[spec.name]), []).append(place)
    found = [[place for name in piece.names for place in by_key.pop(key(name), [])] for piece in pieces]
    _check_fit(pieces, [[specs[place] for place in places] for places in found])
    return found, set(by_key)


def _targets(layout: Layout, group: Group, segments: list[Segment]) -> Iterator[tuple[torch.Tensor, Segment]]:
    """Pieces are written where they lie in the model. Only if that cannot be are they put together first."""
    held = layout.tensors[min(group.held.values())]
    if is_partitioned(held.tensor):
        raise InputError(f"cannot write to {held.names[0]} in place: ZeRO-3 has partitioned it")
    is_same = [piece.shape for piece in group.pieces] == [held.shape]
    if group.tiles and (is_same or (held.is_plain and held.tensor.is_contiguous())):
        yield from zip((piece.cut_from(held.tensor) for piece in group.pieces), segments, strict=True)
        return
    saved = [to_tensor(segment).to(piece.dtype) for piece, segment in zip(group.pieces, segments, strict=True)]
    for named, value in layout.reassembled(group, saved):
        content = Memory(value.reshape(-1).view(torch.uint8).numpy())
        yield named.tensor, Segment(spec_of(named.names[0], value.dtype, named.shape), content)


def _check_is_writable(model: torch.nn.Module, tensors: list[Named]) -> None:
    own = {local_part(value).untyped_storage() for value in [*model.parameters(), *model.buffers()]}
    if copies := [named.names[0] for named in tensors if local_part(named.tensor).untyped_storage() not in own]:
        raise InputError(
            f"cannot write to {copies[0]} in place: the model gives only a copy of it, as FSDP1 does",
            hint="give `Prepared.changes()` to the model's own loader",
        )


def strangers_to(model: torch.nn.Module, unused: Collection[str]) -> set[str]:
    """A buffer that the model does not save is no stranger."""
    buffers = {unwrapped(name) for name, _ in model.named_buffers()}
    return {name for name in unused if unwrapped(name) not in buffers}


def check_no_strangers(strangers: Collection[str]) -> None:
    if strangers:
        raise WrongBaseError(
            "these weights are for another model",
            detail=f"it has no place for {len(strangers)} of them, first {min(strangers)}",
            hint="to load only a part on purpose, give the model's state dict",
        )


def _check_fit(pieces: list[SavedTensor], sources: list[list[Spec]]) -> None:
    pairs = zip(pieces, sources, strict=True)
    if unfit := [n.names[0] for n, found in pairs if {spec.shape for spec in found} != {n.shape}]:
        raise WrongBaseError(
            "these weights are for another model",
            detail=f"{len(unfit)} of its {len(pieces)} tensors are missing or of another shape, first {unfit[0]}",
        )


def _have_the_same_bits(first: Segment, second: Segment) -> bool:
    blocks = blocks_of(first.content), blocks_of(second.content)
    return first.spec.size == second.spec.size and all(map(np.array_equal, *blocks))


def _the_same(piece: SavedTensor, candidates: list[Segment]) -> Segment:
    first, *others = candidates
    if not all(_have_the_same_bits(first, other) for other in others):
        raise WrongBaseError(f"the model has one tensor for {', '.join(piece.names)}, and these weights have several")
    return first
