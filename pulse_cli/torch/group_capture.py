"""Each rank compares its own slices, and sends what changed to the rank that owns the tensor's lane."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
import xxhash

from pulse_cli.formats.layout import Spec
from pulse_cli.kernels import devices
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.torch.plan import Held, Inventory, RankPlan, Unit, planned
from pulse_cli.torch.sender import Settings
from pulse_cli.torch.team import Team
from pulse_cli.weights.conversions import Group
from pulse_cli.weights.layouts import Layout
from pulse_cli.weights.shadows import Shadows, Watched
from pulse_cli.weights.slices import assembled, own_part, placing_of, slice_of
from pulse_cli.weights.tensors import Named, State, Weights, from_bits, shape_of, spec_of, torch_dtype
from pulse_cli.weights.wholeness import check_fits_config

_SAMPLE = 1024  # weights


class GroupCapture:
    """`duties` are those that the last capture was made under."""

    def __init__(self, channel: Team, settings: Settings) -> None:
        self._channel, self._settings, self._capture = channel, settings, settings.new_capture()
        self._mirrors = Shadows[str](settings.threads.count)
        self._wholes: dict[str, np.ndarray] = {}  # the sharded inputs of what this rank converts
        self._planned_for: object = None
        self._groups: dict[Unit, Group] = {}
        self._held: dict[str, Held] = {}
        self.duties = RankPlan()

    def reset(self) -> None:
        """If any rank does this, the next capture of all is whole."""
        self._planned_for = None

    def take(self, weights: Weights) -> Changes:
        """The changes to this rank's lanes."""
        if self._channel.on_any(lambda: self._needs_plan(weights)):
            self.reset()  # so that a refusal comes again
            self.duties = self._channel.together(self._inventory, lambda all_held: self._plan(weights, all_held))
            self._wholes = {}
            self._mirrors.reset()
            self._capture.reset()
        try:
            slices = self._channel.exchange(self._changed_slices)
            captured = self._channel.agree(lambda: self._assemble(slices))
            if self.duties.has_conversions:
                for made in self._channel.exchange(self._converted).values():
                    captured |= made
        except BaseException:
            self.reset()
            raise
        finally:
            del self._layout, self._inputs  # they would keep a state dict alive
        self._planned_for = self._seen
        return captured

    def _needs_plan(self, weights: Weights) -> bool:
        """False if nothing has changed but the weights."""
        self._layout = self._capture.layout(weights, is_stage=True)
        groups, tensors = self._layout.groups, self._layout.tensors
        self._inputs = _inputs_of(tensors[place] for group in groups for place in group.held.values())
        values = self._inputs.values()
        self._seen = (
            (groups, self._capture.specs, [named.merge is None for named in tensors]),
            (list(self._inputs), [value.dtype for value in values], list(map(shape_of, values))),
            list(map(placing_of, self._inputs, values)),
        )
        return self._seen != self._planned_for

    def _inventory(self) -> Inventory:
        """All ranks make theirs at once, or their samples would be of different steps."""
        self._groups, self._held = {}, {}
        for group in self._layout.groups:
            self._groups[self._unit(group)] = group
        shapes = {name: named.shape for named in self._layout.tensors for name in named.names}
        return Inventory(list(self._groups), self._held, shapes)

    def _unit(self, group: Group) -> Unit:
        held = [self._layout.tensors[place] for place in group.held.values()]
        outputs, inputs = self._capture.specs_of(group.pieces), _inputs_of(held)
        is_direct = group.tiles and not held[0].merge and len({spec.dtype for spec in outputs}) == 1
        for name, value in inputs.items():
            spec = spec_of(name, torch_dtype(outputs[0]) if is_direct else value.dtype, shape_of(value))
            self._held[name] = Held(spec, slice_of(name, value), _sample(value))
        return Unit(outputs, tuple(inputs), is_direct)

    def _plan(self, weights: Weights, inventories: list[Inventory]) -> list[RankPlan]:
        check_fits_config(weights, {name: shape for one in inventories for name, shape in one.shapes.items()})
        single_file = self._settings.path if self._settings.lora == "adapter" else None
        return planned(inventories, single_file, self._settings.fp8_keep)

    def _changed_slices(self) -> dict[int, Changes]:
        sources = (
            Watched(name, own_part(self._inputs[name]), torch_dtype(self._held[name].spec), True)
            for name in self.duties.sends
        )
        outgoing = defaultdict[int, Changes](Changes)
        for name, delta in self._mirrors.catch_up(sources, lends=True).items():
            for rank in self.duties.sends[name]:
                is_kept_here = rank == self._channel.rank and delta.is_whole and self._held[name].slice.is_whole
                outgoing[rank][Spec(name, "", (), 0)] = Delta.whole(delta.values.copy()) if is_kept_here else delta
        return outgoing

    def _assemble(self, slices: dict[int, Changes]) -> Changes:
        """The slices of a tensor are let go as soon as it is whole."""
        direct, captured = {unit.inputs[0]: unit for unit in self.duties.direct}, Changes()
        for name, senders in self.duties.receives.items():
            parts = [(part, slices[rank].pop(Spec(name, "", (), 0))) for rank, part in senders.items()]
            delta = assembled(parts) if parts else Delta.whole(np.empty(0, np.uint8))
            if unit := direct.get(name):
                captured |= zip(unit.outputs, delta.split([spec.elements for spec in unit.outputs]), strict=True)
            elif not delta.needs_base or not parts:
                self._wholes[name] = delta.values
            else:
                kernel().write(delta, self._wholes[name].view(np.uint8))
        return captured

    def _converted(self) -> dict[int, Changes]:
        """Merges adapters and rearranges tensors, on whole ones, and compares the results in their turn."""
        by_identity = {id(value): (name, self._held[name].spec) for name, value in self._inputs.items()}

        def whole(value: torch.Tensor) -> torch.Tensor:
            name, spec = by_identity[id(value)]
            if name not in self._wholes:
                return own_part(value).view(spec.shape)
            return from_bits(self._wholes[name], spec).view(spec.shape).to(value.device)

        units = [unit for unit in self._groups if unit.name in self.duties.makes]
        layout: Layout = replace(self._layout, groups=[self._groups[unit] for unit in units])
        made, outgoing = self._capture.changes(layout.parts(whole)), dict[int, Changes]()
        for unit in units:
            outgoing.setdefault(self.duties.makes[unit.name], Changes()).update(_picked(made, unit.outputs))
        return outgoing


def _inputs_of(tensors: Iterable[Named]) -> State:
    inputs: State = {}
    for named in tensors:
        inputs |= named.merge.sources if named.merge else {named.names[0]: named.tensor}
    return inputs


def _picked(captured: Changes, specs: Iterable[Spec]) -> Changes:
    return Changes({spec: captured[spec] for spec in specs})


def _sample(value: torch.Tensor) -> int | None:
    """Only of matrices: ranks keep running statistics of their own."""
    if len(shape_of(value)) < 2:
        return None
    own = own_part(value)
    few = devices.bits_of(own).reshape(-1)[:: max(own.numel() // _SAMPLE, 1)]
    return xxhash.xxh3_64_intdigest(few.cpu().numpy().tobytes())
