"""Divides a model into lanes, and decides which rank sends what to which. The leader does it once for a model."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import xxhash

from pulse_cli.checkpoints.casting import fp8_choice, fp8_view
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal, safetensors_file
from pulse_cli.checkpoints.contents import Zeros, read_all
from pulse_cli.checkpoints.indexes import index_text, shard_name
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import compact_json
from pulse_cli.formats.layout import Spec
from pulse_cli.weights.slices import Slice, cover
from pulse_cli.weights.source import Held, Inventory, Unit

_LANE_BYTES = 256 << 20
_FEWEST_LANES, _MOST_LANES = 32, 1024


@dataclass(frozen=True)
class LanePlan:
    path: str
    specs: list[Spec]
    quantised: list[str] | None  # under the FP8 view

    @functools.cached_property
    def name(self) -> str:
        """The same for as long as the lane has the same tensors."""
        return xxhash.xxh3_64_hexdigest(compact_json([self.path, sorted(self.specs), self.quantised]))


@dataclass
class RankPlan:
    """What one rank does for each version."""

    sends: dict[str, list[int]] = field(default_factory=dict)  # its slice of an input, to these ranks
    receives: dict[str, dict[int, Slice]] = field(default_factory=dict)  # an input's slices, by their senders
    specs: dict[str, Spec] = field(default_factory=dict)  # of the inputs that it sends or receives
    direct: dict[str, Unit] = field(default_factory=dict)  # by their inputs, which it gets as their owner
    makes: dict[Unit, int] = field(default_factory=dict)  # units that it converts, and their owners
    lanes: list[LanePlan] = field(default_factory=list)  # which it owns
    all_lanes: list[LanePlan] = field(default_factory=list)  # for the leader alone
    has_conversions: bool = False  # on any rank


def planned(
    inventories: Sequence[Inventory], path: str, fp8_keep: Sequence[str] | None, *, is_one_file: bool
) -> list[RankPlan]:
    """`path` is the name that the weights would have as one file."""
    units, holders = _all_units(inventories)
    by_rank = [RankPlan(has_conversions=not all(unit.is_direct for unit in units)) for _ in inventories]
    lanes = _divided(units, 1 if is_one_file else None)
    plans = _lane_plans(
        [[spec for unit in lane for spec in unit.outputs] for lane in lanes], path, fp8_keep, is_one_file
    )
    owners, turns = _owners([_size(lane) for lane in lanes], len(by_rank)), Counter[int]()
    for lane, plan, owner in zip(lanes, plans, owners, strict=True):
        by_rank[owner].lanes.append(plan)
        for unit in lane:
            # Converting takes the model's own code, so only a rank that has the layer can do it.
            taker = owner if unit.is_direct or owner in holders[unit] else min(holders[unit], key=turns.__getitem__)
            turns[taker] += 1
            if unit.is_direct:
                by_rank[owner].direct[unit.inputs[0]] = unit
            else:
                by_rank[taker].makes[unit] = owner
            for name in unit.inputs:
                _route(name, {rank: inventories[rank].held[name] for rank in holders[unit]}, taker, by_rank)
    by_rank[0].all_lanes = plans
    return by_rank


def _lane_plans(
    lanes: list[list[Spec]], path: str, fp8_keep: Sequence[str] | None, is_one_file: bool
) -> list[LanePlan]:
    chosen = None if fp8_keep is None else fp8_choice([spec for lane in lanes for spec in lane], fp8_keep, "the model")
    plans = []
    for number, specs in enumerate(lanes, 1):
        quantised = None if chosen is None else sorted(spec.name for spec in specs if spec.name in chosen)
        shard = shard_name(path, number, len(lanes))
        plans.append(LanePlan(path if is_one_file else shard, specs, quantised))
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


def _route(name: str, held: dict[int, Held], taker: int, by_rank: list[RankPlan]) -> None:
    copies: dict[Slice, list[int]] = {}
    for rank, one in held.items():
        if one.slice.elements:
            copies.setdefault(one.slice, []).append(rank)
    if copies and not cover(list(copies)):
        raise InputError(
            f"the ranks of the group hold only a part of {name}", hint="give the group of all that share it"
        )
    if any(len({held[rank].sample for rank in ranks}) > 1 for ranks in copies.values()):
        raise _disagreement(name, "each has a copy, and their weights differ")
    if name in by_rank[taker].receives:
        return
    senders = by_rank[taker].receives[name] = {}
    by_rank[taker].specs[name] = spec = next(iter(held.values())).spec
    for part, holders in copies.items():
        if not (ranks := [rank for rank in holders if held[rank].can_send]):
            hint = "every rank's iterator must yield every whole tensor; give a pipeline's stages as state dicts"
            raise InputError(f"only some ranks have {name}", hint=hint)
        sender = taker if taker in ranks else min(ranks, key=lambda rank: len(by_rank[rank].sends))
        senders[sender] = part
        by_rank[sender].sends.setdefault(name, []).append(taker)
        by_rank[sender].specs[name] = spec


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
    side_files: dict[str, bytes], path: str, lanes: Sequence[LanePlan], fp8_keep: Sequence[str] | None
) -> dict[str, bytes]:
    """The side files of the lanes as a sharded folder, with an index as transformers writes it."""
    if lanes[0].path == path:
        return side_files
    side_files = side_files | {f"{path}.index.json": index_text({lane.path: lane.specs for lane in lanes})}
    if fp8_keep is None:
        return side_files
    # The view mends the config and the index, for which it needs the tensors' names but not their bytes.
    files = {lane.path: safetensors_file([Segment(spec, Zeros(spec.size)) for spec in lane.specs]) for lane in lanes}
    files |= {path: [literal(data)] for path, data in side_files.items()}
    view = fp8_view(Checkpoint("the model", dict(sorted(files.items()))), fp8_keep)
    return {path: read_all(view.files[path][0].content) for path in side_files}
