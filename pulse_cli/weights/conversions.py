"""Learns which saved tensors a conversion makes of which held ones, by running it on tensors without data."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from pulse_cli.weights.placement import View
from pulse_cli.weights.tensors import Named, State

Conversion = Callable[[State], State]


class SavedTensor(NamedTuple):
    """A tensor of the checkpoint. It is saved under its first name; tied ones have more."""

    names: list[str]
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int = 0  # within the flat tensor that it tiles

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape)

    def cut_from(self, whole: torch.Tensor) -> torch.Tensor:
        return whole if whole.shape == self.shape else whole.reshape(-1)[self.start : self.end].view(self.shape)


class Group(NamedTuple):
    """Held tensors, by name and by their place in the model, and the pieces that come of them alone.

    Nearly always the pieces *tile* one tensor: they lie end to end in it, as the experts of a layer do.
    """

    held: dict[str, int]
    pieces: list[SavedTensor]
    tiles: bool
    views: tuple[View, ...] = ()  # of the pieces, if a conversion only cuts one tensor up and turns the parts


def as_they_are(tensors: Sequence[Named]) -> list[Group]:
    return [
        Group({named.names[0]: place}, [SavedTensor(named.names, named.shape, named.tensor.dtype)], tiles=True)
        for place, named in enumerate(tensors)
    ]


def without_data(named: Named) -> torch.Tensor:
    return torch.empty(named.shape, dtype=named.tensor.dtype, device="meta")


class _Tracer(torch.overrides.TorchFunctionMode):
    """Notes what each new tensor is made from. Slices stay views, so that their place can be read off."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.origins = {value.untyped_storage(): {name} for name, value in state.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        if made := _storages(result):
            sources = set().union(*(self.origins.get(storage, ()) for storage in _storages((args, kwargs))))
            for storage in made:
                self.origins.setdefault(storage, set()).update(sources)
        return result


def _storages(values: object) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


def traced(convert: Conversion, places: Mapping[str, int], tensors: Sequence[Named]) -> list[Group]:
    """`places` are the names that go in. Raises whatever the conversion does."""
    state = {name: without_data(tensors[place]) for name, place in places.items()}
    with _Tracer(state) as tracer:
        saved = convert(dict(state))

    together = {name: {name} for name in state}  # held tensors that share a piece
    first_source = {}
    for name, value in saved.items():
        if not (sources := tracer.origins.get(value.untyped_storage())):
            raise ValueError(f"{name} comes from none of its tensors")
        first_source[name] = min(sources)
        if len(sources) > 1:
            joined = set().union(*(together[source] for source in sources))
            together |= dict.fromkeys(joined, joined)
    outputs: dict[str, State] = {}
    for name, value in saved.items():
        outputs.setdefault(min(together[first_source[name]]), {})[name] = value

    groups = []
    for leader, values in outputs.items():
        pieces = [SavedTensor([name], tuple(v.shape), v.dtype, int(v.storage_offset())) for name, v in values.items()]
        pieces.sort(key=lambda piece: piece.start)
        views = _views(state[leader], [values[piece.names[0]] for piece in pieces])
        tiles = bool(views) and _tile(pieces, values)
        held = {name: places[name] for name in sorted(together[leader])}
        groups.append(Group(held, pieces if tiles else [piece._replace(start=0) for piece in pieces], tiles, views))
    return sorted(groups, key=lambda group: min(group.held.values()))


def _views(whole: torch.Tensor, parts: list[torch.Tensor]) -> tuple[View, ...]:
    """Empty unless the parts lie in the tensor, and add up to it."""
    views = tuple(map(View.of, parts))
    lie_in_it = all(part.untyped_storage() is whole.untyped_storage() and part.dtype == whole.dtype for part in parts)
    are_apart = len(set(views)) == len(views) and not any(view.has_repeats for view in views)
    return views if lie_in_it and are_apart and sum(view.elements for view in views) == whole.numel() else ()


def _tile(pieces: list[SavedTensor], values: State) -> bool:
    are_in_a_row = [0, *(piece.end for piece in pieces[:-1])] == [piece.start for piece in pieces]
    return are_in_a_row and all(value.is_contiguous() for value in values.values())


def reassembled(group: Group, convert: Conversion, tensors: Sequence[Named], saved: list[torch.Tensor]) -> State:
    """The held tensors from their pieces. Raises ValueError unless the conversion only moves elements about."""
    held = {name: tensors[place] for name, place in group.held.items()}
    flat = [value.reshape(-1) for value in saved]
    if group.tiles:
        return {name: torch.cat(flat).view(named.shape) for name, named in held.items()}
    sizes = [math.prod(named.shape) for named in held.values()]
    # Converting the elements' numbers shows where each goes. They count from 1, since padding is 0.
    numbers = torch.split(torch.arange(1, sum(sizes) + 1), sizes)
    moved = convert({name: part.view(named.shape) for (name, named), part in zip(held.items(), numbers, strict=True)})
    origins = torch.cat([moved[piece.names[0]].reshape(-1) for piece in group.pieces])
    is_in_range = origins.dtype == torch.int64 and origins.min() >= 0 and origins.max() == sum(sizes)
    if not is_in_range or origins.bincount()[1:].ne(1).any():
        raise ValueError(f"{group.pieces[0].names[0]} is computed from its weights")
    words = torch.cat(flat).view(torch.uint8).view(len(origins), -1)
    back = words.new_empty(sum(sizes) + 1, words.shape[1]).index_copy_(0, origins, words)
    parts = torch.split(back[1:].view(-1).view(flat[0].dtype), sizes)
    return {name: part.view(named.shape) for (name, named), part in zip(held.items(), parts, strict=True)}
