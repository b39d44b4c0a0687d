"""What each rank of a group of subscribers wants of which other. It is planned again only when that changes."""

from typing import NamedTuple

from pulse_cli.formats.layout import Spec, tensor
from pulse_cli.weights.conversions import Group, SavedTensor
from pulse_cli.weights.loading import matched
from pulse_cli.weights.slices import Slice


class Want(NamedTuple):
    """A slice of some saved tensors, end to end. The rank that asks for it keeps it as `spec`."""

    spec: Spec
    pieces: tuple[Spec, ...]
    slice: Slice


class Shard(NamedTuple):
    """What a rank holds of a DTensor."""

    slice: Slice
    shape: tuple[int, ...]


class Needs(NamedTuple):
    """`groups` are the model's, with a slice in place of each DTensor in `sliced`, which has them by their places."""

    wants: list[Want]
    groups: list[Group]
    sliced: dict[int, str]
    unused: set[str]


def needs_of(groups: list[Group] | None, shards: dict[int, Shard], owners: dict[Spec, int]) -> Needs:
    """Without a model, and so without groups, a rank wants everything."""
    if groups is None:
        return Needs(list(map(_whole, owners)), [], {}, set())
    catalog = list(owners)
    found, unused = matched([piece for group in groups for piece in group.pieces], catalog)
    candidates, needs = iter(found), Needs([], [], {}, unused)
    for group in groups:
        specs = [catalog[place] for _ in group.pieces for place in next(candidates)]
        name, place = next(iter(group.held.items()))
        is_alike = len({(owners[spec], spec.dtype) for spec in specs}) == 1 and len(specs) == len(group.pieces)
        if not (group.tiles and is_alike and place in shards):
            needs.groups.append(group)
            needs.wants.extend(map(_whole, specs))
            continue
        shard, name = shards[place], specs[0].name if len(specs) == 1 else name
        needs.sliced[place] = name
        needs.groups.append(Group({name: place}, [SavedTensor([name], shard.shape, group.pieces[0].dtype)], tiles=True))
        needs.wants.append(Want(tensor(name, specs[0].dtype, shard.shape), tuple(specs), shard.slice))
    return needs


def _whole(spec: Spec) -> Want:
    return Want(spec, (spec,), Slice.whole(spec.elements))
