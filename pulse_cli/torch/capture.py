"""Takes the weights out of the training loop. Each rank compares its own slices, and sends on what has changed."""

import zlib
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch

from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.torch.plan import RankPlan, planned
from pulse_cli.torch.team import Team
from pulse_cli.weights.shadows import Shadows
from pulse_cli.weights.slices import assembled
from pulse_cli.weights.source import Inventory, Recipe, Saving, Source, Sources, Yielding, is_iterator
from pulse_cli.weights.wholeness import check_fits_config


class Captured(NamedTuple):
    """One rank's share of a step: the changes to its lanes, and to the inputs of what it has yet to make."""

    saved: Changes
    inputs: Changes
    plan: RankPlan
    recipe: Recipe | None
    is_whole: bool  # on all ranks

    def then(self, later: "Captured") -> "Captured":
        saved, inputs = self.saved.then(later.saved), self.inputs.then(later.inputs)
        return later._replace(saved=saved, inputs=inputs, is_whole=self.is_whole or later.is_whole)


class Capture:
    """Unless it is `in_lanes`, its team is one process, which gathers sharded tensors and makes one file."""

    def __init__(self, team: Team, saving: Saving, threads: int, mirror: str = "host", *, in_lanes: bool = False):
        if mirror not in ("host", "device"):
            raise InputError(f"{option('mirror', mirror)} is unknown", hint="choose 'host' or 'device'")
        self._team, self._saving, self._in_lanes = team, saving, in_lanes
        self._sources = Sources(saving, in_slices=in_lanes)
        self._shadows = Shadows[str](threads, on_device=mirror == "device")
        self._plan = RankPlan()
        self._planned_for: object = None
        self.assist = self._sources.assist

    def reset(self) -> None:
        """If any rank does this, the next capture of all is whole. Call it whenever one is lost."""
        self._planned_for = None

    def take(self, weights: Yielding, path: str) -> Captured:
        """The leader's `path` names the file of the weights."""
        team, planned_for, self._planned_for = self._team, self._planned_for, None  # until all has gone well
        source, deltas = team.agree(lambda: self._opened(weights, is_fresh=planned_for is None))
        structure = None

        def has_changed() -> bool:
            nonlocal structure
            structure = source.structure(), path
            return structure != planned_for

        if is_whole := team.on_any(has_changed):
            self._plan = team.together(source.inventory, lambda all_held: self._planned(weights, all_held, path))
        slices = team.exchange(lambda: self._changed_slices(source, deltas, is_whole))
        saved, inputs = team.agree(lambda: self._assembled(slices))
        self._planned_for = structure
        return Captured(saved, inputs, self._plan, source.recipe(), is_whole)

    def _opened(self, weights: Yielding, *, is_fresh: bool) -> tuple[Source, dict[str, Delta] | None]:
        """An iterator must be read before any plan can be made, so there a tensor's name chooses who compares it."""
        source = self._sources.of(weights)
        if not is_iterator(weights):
            return source, None
        if is_fresh:
            self._shadows.reset()
        rank, size = self._team.rank, self._team.size
        return source, self._shadows.catch_up(source.read(lambda name: zlib.crc32(name.encode()) % size == rank))

    def _planned(self, weights: Yielding, inventories: list[Inventory], path: str) -> list[RankPlan]:
        if not self._in_lanes:
            return planned(inventories, path, None, is_one_file=True)
        if isinstance(weights, torch.nn.Module):
            check_fits_config(weights, {name: shape for one in inventories for name, shape in one.shapes.items()})
        fp8_keep = self._saving.keep if self._saving.cast == "fp8" else None
        return planned(inventories, path, fp8_keep, is_one_file=self._saving.lora == "adapter")

    def _changed_slices(self, source: Source, deltas: dict[str, Delta] | None, is_whole: bool) -> dict[int, Changes]:
        plan, outgoing = self._plan, defaultdict[int, Changes](Changes)
        if deltas is None:
            if is_whole:
                self._shadows.reset()
            deltas = self._shadows.catch_up(source.read(plan.sends.__contains__))
        elif is_whole:
            deltas = self._shadows.wholes()
        for name, ranks in plan.sends.items():
            for rank in ranks:
                outgoing[rank][plan.specs[name]] = deltas[name]
        return outgoing

    def _assembled(self, slices: dict[int, Changes]) -> tuple[Changes, Changes]:
        """The slices of a tensor are let go as soon as it is whole."""
        plan, saved, inputs = self._plan, Changes(), Changes()
        for name, senders in plan.receives.items():
            spec = plan.specs[name]
            parts = [(part, slices[rank].pop(spec)) for rank, part in senders.items()]
            delta = assembled(parts) if parts else Delta.whole(np.empty(0, np.uint8))
            if delta.is_whole and senders.keys() == {self._team.rank} and self._shadows.is_lent(name):
                delta = Delta.whole(delta.values.copy())
            if unit := plan.direct.get(name):
                saved.update(zip(unit.outputs, delta.split([output.elements for output in unit.outputs]), strict=True))
            else:
                inputs[spec] = delta
        return saved, inputs
