"""What one rank's model wants of a checkpoint's tensors. It is planned again only when either of them changes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch.distributed.tensor import DTensor

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import Memory, read_into
from pulse_cli.checkpoints.names import pairing_key, saved_names
from pulse_cli.formats.errors import WrongBaseError
from pulse_cli.formats.layout import Spec, tensor
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.updates import Updated, element_type
from pulse_cli.weights.conversions import Group, SavedTensor
from pulse_cli.weights.layouts import Layout
from pulse_cli.weights.load_hooks import is_extra_state
from pulse_cli.weights.slices import Slice, assembled, end_to_end, slice_of
from pulse_cli.weights.tensors import attached_part


class Want(NamedTuple):
    """A slice of some saved tensors, end to end. The rank that asks for it keeps it as `spec`."""

    spec: Spec
    pieces: tuple[Spec, ...]
    slice: Slice

    @classmethod
    def whole(cls, spec: Spec) -> "Want":
        return cls(spec, (spec,), Slice.whole(spec.elements))

    def cut_from(self, segments: Mapping[Spec, Segment]) -> Segment:
        """Where the pieces are changes over a base, so is the slice."""
        if self.pieces == (self.spec,):
            return segments[self.spec]

        def cut(pieces: list[Segment]) -> Memory:
            whole = tiled(self.pieces, list(map(whole_delta, pieces)))
            return Memory(self.slice.cut(whole).values.view(np.uint8).copy())

        own = [segments[spec] for spec in self.pieces]
        updates = [s.content for s in own if isinstance(s.content, Updated) and not s.content.delta.is_whole]
        if len(updates) < len(own):
            return Segment(self.spec, cut(own))
        base = cut([Segment(spec, update.memory) for spec, update in zip(self.pieces, updates, strict=True)])
        delta = tiled(self.pieces, [update.delta for update in updates])
        return Segment(self.spec, Updated(base, self.slice.cut(delta)))


class Needs(NamedTuple):
    """`groups` are the model's, with a slice in place of each DTensor whose place is in `sliced`."""

    wants: list[Want]
    groups: list[Group]
    sources: list[list[list[Spec]]]  # for each piece of each group the wants that hold it; several if it is tied
    sliced: set[int]
    unused: set[str]
    has_halves: bool  # then what the checkpoint has in FP32 was spared on purpose


def needs_of(layout: Layout, owners: Mapping[Spec, int]) -> Needs:
    """`owners` has the rank that holds each tensor of the checkpoint."""
    found, unused = _matched(layout.pieces, list(owners))
    has_halves = any(spec.dtype in ("BF16", "F16") for spec in owners)
    candidates, needs = iter(found), Needs([], [], [], set(), unused, has_halves)
    for group in layout.groups:
        sources = [next(candidates) for _ in group.pieces]
        specs = [spec for own in sources for spec in own]
        name, place = next(iter(group.held.items()))
        held = layout.tensors[place].tensor
        is_alike = len({(owners[spec], spec.dtype) for spec in specs}) == 1 and len(specs) == len(group.pieces)
        if not (group.tiles and is_alike and isinstance(held, DTensor)):
            needs.groups.append(group)
            needs.sources.append(sources)
            needs.wants.extend(map(Want.whole, specs))
            continue
        shape, name = tuple(attached_part(held).shape), specs[0].name if len(specs) == 1 else name
        want = Want(tensor(name, specs[0].dtype, shape), tuple(specs), slice_of(name, held))
        needs.sliced.add(place)
        needs.groups.append(Group({name: place}, [SavedTensor([name], shape, held.dtype)], tiles=True))
        needs.sources.append([[want.spec]])
        needs.wants.append(want)
    return needs


def _matched(pieces: list[SavedTensor], specs: list[Spec]) -> tuple[list[list[Spec]], set[str]]:
    """The specs that are for each piece, and the names of those that are for none."""
    saved = saved_names({spec.name for spec in specs})
    key = pairing_key(saved.values(), [name for piece in pieces for name in piece.names])
    by_key: dict[str, list[Spec]] = {}
    for spec in specs:
        by_key.setdefault(key(saved[spec.name]), []).append(spec)
    found = [[spec for name in piece.names for spec in by_key.pop(key(name), [])] for piece in pieces]
    if unfit := [piece.names[0] for piece, own in zip(pieces, found, strict=True) if not _fits(piece, own)]:
        raise WrongBaseError(
            "these weights are for another model",
            detail=f"{len(unfit)} of its {len(pieces)} tensors are missing or of another shape, first {unfit[0]}",
        )
    return found, set(by_key)


def _fits(piece: SavedTensor, specs: list[Spec]) -> bool:
    return bool(specs) and (is_extra_state(piece.names[0]) or all(spec.shape == piece.shape for spec in specs))


def whole_delta(segment: Segment) -> Delta:
    """It lends the segment's memory, if that has any."""
    if isinstance(segment.content, Memory):
        return Delta.whole(segment.content.data.view(element_type(segment.spec)))
    read_into(segment.content, data := np.empty(segment.spec.size, np.uint8))
    return Delta.whole(data.view(element_type(segment.spec)))


def tiled(pieces: Sequence[Spec], deltas: Sequence[Delta]) -> Delta:
    """The delta of the tensor in which these pieces lie end to end."""
    if len(pieces) == 1:
        return deltas[0]
    runs = end_to_end(spec.elements for spec in pieces)
    return assembled([(Slice((runs[-1][1],), ((run,),)), delta) for run, delta in zip(runs, deltas, strict=True)])
