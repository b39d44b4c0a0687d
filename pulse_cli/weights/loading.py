"""Brings a model to the weights of a checkpoint. All that is slow or can fail comes before the first write."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.configs import ADAPTER_CONFIG
from pulse_cli.checkpoints.contents import Memory, blocks_of, read_all
from pulse_cli.checkpoints.names import unwrapped
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import InputError, WrongBaseError
from pulse_cli.formats.layout import Spec
from pulse_cli.kernels import devices
from pulse_cli.kernels.checksums import checksums
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.updates import Updated
from pulse_cli.weights.casts import as_words, refusal, rounds
from pulse_cli.weights.conversions import Group, SavedTensor
from pulse_cli.weights.layouts import Layout, Layouts
from pulse_cli.weights.load_hooks import add_own_loading, is_extra_state
from pulse_cli.weights.lora import check_takes_adapter
from pulse_cli.weights.slices import placing_of, slice_of
from pulse_cli.weights.tensors import (
    Named,
    State,
    Weights,
    attached_part,
    is_partitioned,
    local_part,
    spec_of,
    to_tensor,
    torch_dtype,
)
from pulse_cli.weights.wants import Needs, needs_of
from pulse_cli.weights.writes import Load, planned_write

log = logging.getLogger("pulse")

_Target = tuple[torch.Tensor, Segment]


class Fit(NamedTuple):
    """A model beside a checkpoint. The layout has this rank's parts in place of the tensors that are sliced."""

    layout: Layout
    needs: Needs
    strangers: set[str]  # what the model has no place for


class _Loaded(NamedTuple):
    """A version that was loaded, and the digest that it left in each target on a device."""

    needs: Needs | None = None
    version: Fingerprint | None = None
    digests: Mapping[int, int] = {}


class Loader:
    """It checks what the model really holds, so it mends any drift, and needs no known version.

    A tensor on the host is compared with the base. One on a device stays there if it has the digest of the last load.
    """

    def __init__(self, threads: int) -> None:
        self.layouts, self._threads, self._has_warned = Layouts(), threads, False
        self._learned: tuple[object, Needs] | None = None
        self._loaded = _Loaded()

    def fit(self, weights: Weights, owners: dict[Spec, int], configs: Mapping[str, bytes]) -> Fit:
        """`owners` has the checkpoint's tensors, each with the rank that holds it."""
        check_takes_adapter(weights, configs.get(ADAPTER_CONFIG))
        layout = self.layouts.that_fits(weights, [spec.name for spec in owners], configs.get("config.json"))
        for place in {place for group in layout.groups for place in group.held.values()}:
            _check_is_writable(layout.tensors[place])
        structure = layout.groups, [placing_of(named.names[0], named.tensor) for named in layout.tensors], owners
        if not self._learned or self._learned[0] != structure:
            self._learned = structure, needs_of(layout, owners)
        needs, tensors = self._learned[1], list(layout.tensors)
        for place in needs.sliced:
            tensors[place] = Named(tensors[place].names, local_part(tensors[place].tensor))
        strangers = _strangers_to(weights, needs.unused) if isinstance(weights, torch.nn.Module) else set()
        return Fit(replace(layout, tensors=tensors, groups=needs.groups), needs, strangers)

    def plan(
        self, weights: Weights, checkpoint: Checkpoint, base: Fingerprint | None = None, fit: Fit | None = None
    ) -> Load:
        """The load refers to the checkpoint, and to the `base` beneath that: neither may be folded before the commit.

        With a `fit`, the checkpoint has just what that wants.
        """
        tensors = model_tensors(checkpoint)
        segments = {segment.spec: segment for segment in tensors}
        if fit is None:
            fit = self.fit(weights, dict.fromkeys(segments, 0), configs_of(checkpoint))
            check_no_strangers(fit.strangers)
            _check_namesakes(tensors, segments, fit.needs)
            segments = {want.spec: want.cut_from(segments) for want in fit.needs.wants}
        sharders = list(_fsdp2_modules_of(fit.layout.tensors))
        last = self._loaded if self._loaded.needs is fit.needs and self._loaded.version else None
        is_loaded = last is not None and last.version == checkpoint.expected
        is_next = last is not None and last.version == base

        targets, extra = list[_Target](), State()
        for group, specs in zip(fit.needs.groups, fit.needs.sources, strict=True):
            own = [_the_same(piece, found, segments) for piece, found in zip(group.pieces, specs, strict=True)]
            for piece, segment in zip(group.pieces, own, strict=True):
                if not is_loaded and piece.dtype != torch_dtype(segment.spec):
                    self._check_cast(_news_in(segment) if is_next else segment, piece.dtype, fit.needs)
            name = next(iter(group.held))
            if is_extra_state(name) and isinstance(weights, torch.nn.Module):
                extra[fit.layout.tensors[group.held[name]].names[0]] = to_tensor(own[0]).to(group.pieces[0].dtype)
            else:
                targets += _targets(fit.layout, group, own)

        load = self._load(targets, _Loaded(fit.needs, checkpoint.expected), is_loaded=is_loaded, is_next=is_next)
        load.finish += [module.reshard for module in sharders]  # a forward pass may leave gathered copies behind
        if isinstance(weights, torch.nn.Module):
            add_own_loading(load, weights, fit.layout.tensors, extra)
        return load

    def _load(self, targets: list[_Target], loaded: _Loaded, *, is_loaded: bool, is_next: bool) -> Load:
        """The digests that scatters will leave are taken now, so that they do not lengthen the commit."""
        on_devices = [place for place, (held, _) in enumerate(targets) if not devices.is_on_host(held)]

        def digests(places: list[int], *, as_planned: bool = False) -> dict[int, int]:
            pending = [writes[place].pending for place in places] if as_planned else []
            return dict(zip(places, checksums([targets[p][0] for p in places], self._threads, pending), strict=True))

        found, writes = digests(on_devices), {}
        for place, (held, segment) in enumerate(targets):
            is_intact = place in found and found[place] == self._loaded.digests.get(place)
            if is_intact and is_loaded:
                continue
            if write := planned_write(held, segment, has_base=is_intact and is_next):
                writes[place] = write
        written = [place for place in on_devices if place in writes]
        found |= digests([place for place in written if writes[place].pending], as_planned=True)

        def remember() -> None:
            replaced = digests([place for place in written if not writes[place].pending])
            self._loaded = loaded._replace(digests=found | replaced)

        return Load(list(writes.values()), self._threads, [remember])

    def _check_cast(self, segment: Segment, dtype: torch.dtype, needs: Needs) -> None:
        if not rounds(segment, dtype):
            return
        if segment.spec.dtype == "F32" and needs.has_halves:
            raise refusal(segment, dtype, "the publisher has spared it, and this would round it")
        if not self._has_warned:
            self._has_warned = True
            message = "loading rounds tensors, so this is not the published model; first %s, from %s to %s"
            log.warning(message, segment.spec.name, segment.spec.dtype, dtype)


def configs_of(checkpoint: Checkpoint) -> dict[str, bytes]:
    paths = checkpoint.files.keys() & {"config.json", ADAPTER_CONFIG}
    return {path: b"".join(read_all(segment.content) for segment in checkpoint.files[path]) for path in paths}


def model_tensors(checkpoint: Checkpoint) -> list[Segment]:
    """Subfolders hold other models."""
    return [segment for path, segment in checkpoint.segments() if segment.spec.is_tensor and "/" not in path]


def _check_is_writable(named: Named) -> None:
    if is_partitioned(named.tensor):
        raise InputError(f"cannot write to {named.names[0]} in place: ZeRO-3 has partitioned it")
    kind: Any = type(attached_part(named.tensor))
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InputError(
            f"cannot write to {named.names[0]} in place: it is a {kind.__name__}, which keeps its values its own way",
            hint="give `Prepared.changes()` to the model's own loader",
        )


def _fsdp2_modules_of(tensors: list[Named]) -> Iterator[FSDPModule]:
    """A state dict or an inner module does not lead to them, so this asks torch's own register."""
    modules = [module for module in list(_module_state_mapping) if isinstance(module, FSDPModule)]
    storages = {attached_part(named.tensor).untyped_storage() for named in tensors} if modules else set()
    for module in modules:
        state: Any = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        weights = [weight for group in groups if group for weight in group.fsdp_params]
        gathered = [weight._unsharded_param for weight in weights if hasattr(weight, "_unsharded_param")]
        if any(attached_part(copy).untyped_storage() in storages for copy in gathered):
            raise InputError(
                "cannot write to these weights: they are copies that FSDP2 has gathered, and will drop",
                hint="give the model, or its state dict",
            )
        if any(attached_part(weight.sharded_param).untyped_storage() in storages for weight in weights):
            yield module


def _news_in(segment: Segment) -> Segment:
    """The values that its base has not."""
    content = segment.content
    if isinstance(content, Updated) and not content.delta.is_whole:
        return Segment(segment.spec, Memory(content.delta.values.view(np.uint8)))
    return segment


def _targets(layout: Layout, group: Group, segments: list[Segment]) -> Iterator[_Target]:
    """Pieces are written where they lie in the model. Only if that cannot be are they put together first."""
    held = layout.tensors[min(group.held.values())]
    if any(piece.shape != segment.spec.shape for piece, segment in zip(group.pieces, segments, strict=True)):
        raise WrongBaseError(f"{held.names[0]} has another shape now", hint="give the model, and not its state dict")
    if group.tiles and held.is_plain and [piece.shape for piece in group.pieces] == [held.shape]:
        yield held.tensor, segments[0]
    elif group.views and held.is_plain and held.tensor.is_contiguous():
        for view, segment in zip(group.views, segments, strict=True):
            yield held.tensor.as_strided(view.sizes, view.strides, held.tensor.storage_offset() + view.offset), segment
    else:
        saved = [to_tensor(segment).to(piece.dtype) for piece, segment in zip(group.pieces, segments, strict=True)]
        for named, value in layout.reassembled(group, saved):
            own, words = local_part(named.tensor), as_words(value)
            if named.is_sharded:
                words = slice_of(named.names[0], named.tensor).cut(Delta.whole(words)).values.copy()
            yield own, Segment(spec_of(named.names[0], value.dtype, tuple(own.shape)), Memory(words.view(np.uint8)))


def _strangers_to(model: torch.nn.Module, unused: Collection[str]) -> set[str]:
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


def _have_the_same_bits(first: Segment, second: Segment) -> bool:
    blocks = blocks_of(first.content), blocks_of(second.content)
    return first.spec.size == second.spec.size and all(map(np.array_equal, *blocks))


def _check_namesakes(tensors: list[Segment], segments: dict[Spec, Segment], needs: Needs) -> None:
    """Two files may hold a tensor of one name."""
    wanted = {spec for want in needs.wants for spec in want.pieces} if len(tensors) > len(segments) else set()
    for segment in (segment for segment in tensors if segment.spec in wanted):
        if segment is not segments[segment.spec] and not _have_the_same_bits(segment, segments[segment.spec]):
            raise WrongBaseError(f"the model has one tensor for {segment.spec.name}, and these weights have several")


def _the_same(piece: SavedTensor, candidates: list[Spec], segments: Mapping[Spec, Segment]) -> Segment:
    first = segments[candidates[0]]
    if not all(_have_the_same_bits(first, segments[other]) for other in candidates[1:]):
        raise WrongBaseError(f"the model has one tensor for {', '.join(piece.names)}, and these weights have several")
    return first
