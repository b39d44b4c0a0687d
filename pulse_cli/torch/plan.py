"""Divides a model into lanes, and decides which rank sends what to which. The leader does it once for a model."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xxhash

from pulse_cli.checkpoints.casting import fp8_choice, fp8_view
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal, safetensors_file
from pulse_cli.checkpoints.contents import Zeros, read_all
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import compact_json
from pulse_cli.formats.layout import Spec
from pulse_cli.weights.slices import Slice, cover

_INDEX = "model.safetensors.index.json"
_LANE_BYTES = 256 << 20
_FEWEST_LANES, _MOST_LANES = 32, 1024


class Held(NamedTuple):
    """A rank's slice of a tensor. `sample` is a hash of a few of its weights, or None where ranks may differ."""

    spec: Spec
    slice: Slice
    sample: int | None


class Unit(NamedTuple):
    """Saved tensors that are made together. If it is `direct`, they tile its one input."""

    outputs: tuple[Spec, ...]
    inputs: tuple[str, ...]
    is_direct: bool

    @property
    def name(self) -> str:
        return self.outputs[0].name


class Inventory(NamedTuple):
    """What one rank has of the model."""

    units: list[Unit]
    held: dict[str, Held]
    shapes: dict[str, tuple[int, ...]]  # by the names that the model gives them


class LanePlan(NamedTuple):
    path: str
    specs: list[Spec]
    quantised: list[str] | None  # under the FP8 view

    @property
    def name(self) -> str:
        """The same for as long as the lane has the same tensors."""
        return xxhash.xxh3_64_hexdigest(compact_json([self.path, sorted(self.specs), self.quantised]))


@dataclass
class RankPlan:
    """What one rank does for each version."""

    sends: dict[str, list[int]] = field(default_factory=dict)  # its slice of an input, to these ranks
    receives: dict[str, dict[int, Slice]] = field(default_factory=dict)  # an input's slices, by their senders
    direct: list[Unit] = field(default_factory=list)  # whose input it gets as their owner
    makes: dict[str, int] = field(default_factory=dict)  # units that it converts, and their owners
    lanes: list[LanePlan] = field(default_factory=list)  # which it owns
    all_lanes: list[LanePlan] = field(default_factory=list)  # for the leader alone
    has_conversions: bool = False  # on any rank


def planned(
    inventories: Sequence[Inventory], single_file: str | None, fp8_keep: Sequence[str] | None
) -> list[RankPlan]:
    units, holders = _all_units(inventories)
    duties = [RankPlan(has_conversions=not all(unit.is_direct for unit in units)) for _ in inventories]
    lanes = _divided(units, 1 if single_file else None)
    plans = _lane_plans([[spec for unit in lane for spec in unit.outputs] for lane in lanes], single_file, fp8_keep)
    owners, turns = _owners([_size(lane) for lane in lanes], len(duties)), Counter[int]()
    for lane, plan, owner in zip(lanes, plans, owners, strict=True):
        duties[owner].lanes.append(plan)
        for unit in lane:
            # Converting takes the model's own code, so only a rank that has the layer can do it.
            taker = owner if unit.is_direct or owner in holders[unit] else min(holders[unit], key=turns.__getitem__)
            turns[taker] += 1
            if unit.is_direct:
                duties[owner].direct.append(unit)
            else:
                duties[taker].makes[unit.name] = owner
            for name in unit.inputs:
                _route(name, {rank: inventories[rank].held[name] for rank in holders[unit]}, taker, unit, duties)
    duties[0].all_lanes = plans
    return duties


def _lane_plans(lanes: list[list[Spec]], single_file: str | None, fp8_keep: Sequence[str] | None) -> list[LanePlan]:
    chosen = None if fp8_keep is None else fp8_choice([spec for lane in lanes for spec in lane], fp8_keep, "the model")
    plans = []
    for number, specs in enumerate(lanes, 1):
        quantised = None if chosen is None else sorted(spec.name for spec in specs if spec.name in chosen)
        plans.append(LanePlan(single_file or f"model-{number:05}-of-{len(lanes):05}.safetensors", specs, quantised))
    return plans


def _all_units(inventories: Sequence[Inventory]) -> tuple[list[Unit], dict[Unit, list[int]]]:
    holders: dict[Unit, list[int]] = {}
    for rank, inventory in enumerate(inventories):
        for unit in inventory.units:
            holders.setdefault(unit, []).append(rank)
    names = Counter(spec.name for unit in holders for spec in unit.outputs)
    if twice := [name for name, count in names.items() if count > 1]:
        raise _disagreement(twice[0], "they differ in its shape, its dtype, or how it is made")
    return sorted(holders, key=lambda unit: unit.name), holders


def _route(name: str, held: dict[int, Held], taker: int, unit: Unit, duties: list[RankPlan]) -> None:
    copies: dict[Slice, list[int]] = {}
    for rank, (_, part, _) in held.items():
        if part.elements:
            copies.setdefault(part, []).append(rank)
    if copies and not cover(list(copies)):
        raise InputError(
            f"the ranks of the group hold only a part of {name}", hint="give the group of all that share it"
        )
    if any(len({held[rank].sample for rank in ranks}) > 1 for ranks in copies.values()):
        raise _disagreement(name, "each has a copy, and their weights differ")
    has_it_whole = taker in held and held[taker].slice.is_whole
    if name in duties[taker].receives or (has_it_whole and not unit.is_direct):
        return
    senders = duties[taker].receives[name] = {}
    for part, ranks in copies.items():
        sender = taker if taker in ranks else min(ranks, key=lambda rank: len(duties[rank].sends))
        senders[sender] = part
        duties[sender].sends.setdefault(name, []).append(taker)


def _disagreement(name: str, why: str) -> InputError:
    hint = "a tensor that is split among ranks must be a DTensor, and each stage's layers need names of their own"
    return InputError(f"the ranks do not agree on {name}", detail=why, hint=hint)


def _size(units: Sequence[Unit]) -> int:
    return sum(spec.size for unit in units for spec in unit.outputs)


def _divided(units: list[Unit], count: int | None) -> list[list[Unit]]:
    """Lanes of even size. They depend on the model alone, so a restart on other ranks finds the same."""
    total = max(_size(units), 1)
    count = count or min(max(total // _LANE_BYTES, _FEWEST_LANES), _MOST_LANES)
    lanes: dict[int, list[Unit]] = {}
    start = 0
    for unit in units:
        size = _size([unit])
        lanes.setdefault(min((start + size // 2) * count // total, count - 1), []).append(unit)
        start += size
    return list(lanes.values())


def _owners(sizes: list[int], ranks: int) -> list[int]:
    """The largest lane first, to the rank that has least. In a tie the leader comes last, since it also commits."""
    loads, owners = [0] * ranks, [0] * len(sizes)
    for lane in sorted(range(len(sizes)), key=lambda lane: -sizes[lane]):
        owners[lane] = min(reversed(range(ranks)), key=loads.__getitem__)
        loads[owners[lane]] += sizes[lane]
    return owners


def with_index(
    side_files: dict[str, bytes], lanes: Sequence[LanePlan], fp8_keep: Sequence[str] | None
) -> dict[str, bytes]:
    """The side files of the lanes as a sharded folder, with an index as transformers writes it."""
    if "-of-" not in lanes[0].path:
        return side_files
    places = {spec.name: lane.path for lane in lanes for spec in lane.specs}
    index = {"metadata": {"total_size": sum(spec.size for lane in lanes for spec in lane.specs)}, "weight_map": places}
    side_files = side_files | {_INDEX: (json.dumps(index, indent=2, sort_keys=True) + "\n").encode()}
    if fp8_keep is None:
        return side_files
    # The view mends the config and the index, for which it needs the tensors' names but not their bytes.
    files = {lane.path: safetensors_file([Segment(spec, Zeros(spec.size)) for spec in lane.specs]) for lane in lanes}
    files |= {path: [literal(data)] for path, data in side_files.items()}
    view = fp8_view(Checkpoint("the model", dict(sorted(files.items()))), fp8_keep)
    return {path: read_all(view.files[path][0].content) for path in side_files}
