"""The one place where the tensors that a model holds are mapped to those that it saves, and back.

A transformers model holds fused experts and renamed prefixes. Its layout is that of `save_pretrained`.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from pulse_cli.checkpoints.names import unwrapped
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.weights import pretrained
from pulse_cli.weights.conversions import Conversion, Group, SavedTensor, as_they_are, reassembled, traced
from pulse_cli.weights.lora import adapter_conversion, check_base_can_be_remade, has_adapters
from pulse_cli.weights.merging import merged_tensors
from pulse_cli.weights.readable import readable
from pulse_cli.weights.tensors import Gather, Named, Weights, named_tensors
from pulse_cli.weights.wholeness import check_is_not_split, check_is_whole
from pulse_cli.weights.wrappers import inner_module, is_a, transformers_model


class Part(NamedTuple):
    """A whole tensor that pieces tile. It is `live` if it is the model's own memory, and no temporary copy."""

    tensor: torch.Tensor
    pieces: list[SavedTensor]
    held: list[Named]
    is_live: bool


@dataclass(frozen=True)
class Layout:
    tensors: list[Named]
    groups: list[Group]
    convert: Conversion = dict

    @property
    def pieces(self) -> list[SavedTensor]:
        return [piece for group in self.groups for piece in group.pieces]

    def parts(self, gather: Gather | None = None) -> Iterator[Part]:
        """One group at a time is gathered, merged or converted. With sharded weights every rank must walk them."""
        for group in self.groups:
            held = [self.tensors[place] for place in group.held.values()]
            if group.tiles:
                yield Part(held[0].whole(gather), group.pieces, held, held[0].is_plain)
                continue
            saved = self.convert({name: self.tensors[place].whole(gather) for name, place in group.held.items()})
            for piece in group.pieces:
                yield Part(saved.pop(piece.names[0]), [piece], held, is_live=False)

    def reassembled(self, group: Group, saved: list[torch.Tensor]) -> Iterator[tuple[Named, torch.Tensor]]:
        try:
            state = reassembled(group, self.convert, self.tensors, saved)
        except ValueError as error:
            hint = "give `Prepared.changes()` to the model's own loader"
            raise InputError("cannot load this model in place", detail=str(error), hint=hint) from None
        return ((self.tensors[group.held[name]], value) for name, value in state.items())

    def is_missing_from(self, names: set[str]) -> bool:
        """Whether a checkpoint of these names lacks any of its pieces."""
        return any(names.isdisjoint(map(unwrapped, piece.names)) for piece in self.pieces)

    def misfits(self, names: set[str]) -> int:
        """How many of its pieces a checkpoint lacks, and how many of the checkpoint's names it has no place for."""
        wanted = [[unwrapped(name) for name in piece.names] for piece in self.pieces]
        return sum(map(names.isdisjoint, wanted)) + len(names.difference(*wanted))


class Layouts:
    """It remembers what it has learned, for as long as a model keeps its names, shapes and dtypes."""

    def __init__(self) -> None:
        self._structure: object = None
        self._configured: tuple[bytes, Any] = b"", None
        self._groups: dict[object, list[Group]] = {}

    def for_saving(self, weights: Weights, lora: str = "merged", *, is_stage: bool = False) -> Layout:
        """The config is not held against what `is_stage`, since other ranks may have the rest."""
        check_is_not_split(weights)
        if lora == "adapter":
            check_base_can_be_remade(weights)
            layout = self._of_adapter(weights, named_tensors(weights, may_be_offloaded=True), is_stage=is_stage)
            sent = {place for group in layout.groups for place in group.held.values()}  # the base may be quantised
            return replace(layout, tensors=readable(weights, layout.tensors, sent))
        tensors = merged_tensors(weights) if isinstance(weights, torch.nn.Module) and has_adapters(weights) else None
        tensors = readable(weights, tensors or named_tensors(weights, may_be_offloaded=True))
        self._remember(weights, tensors)
        if not self._groups:
            check_is_whole(weights, tensors, by_config=not is_stage)
        if model := transformers_model(weights):
            return self._pretrained(model, tensors, 0, next(pretrained.conversions(model, tensors)))
        return self._as_held(weights, tensors)

    def that_fits(self, weights: Weights, names: Collection[str], config: bytes | None = None) -> Layout:
        """Of the ways in which these weights may have been saved, the one that is nearest to these names.

        A state dict does not know how its model is saved, so for one the checkpoint's `config` says which that is.
        """
        given, nearest = set(map(unwrapped, names)), []
        for layout in self._candidates(weights):
            if not (misfits := layout.misfits(given)):
                return layout
            nearest.append((misfits, layout))
        layout = min(nearest, key=lambda entry: entry[0])[1]
        if config and inner_module(weights) is None and layout.is_missing_from(given):
            return self._by_config(layout.tensors, config) or layout
        return layout

    def _by_config(self, tensors: list[Named], config: bytes) -> Layout | None:
        if self._configured[0] != config:
            self._configured = config, pretrained.model_of(config)
        if model := self._configured[1]:
            with contextlib.suppress(PulseError):
                return self._pretrained(model, tensors, config, next(pretrained.conversions(model, tensors)))
        return None

    def _candidates(self, weights: Weights) -> Iterator[Layout]:
        tensors = named_tensors(weights)
        self._remember(weights, tensors)
        if is_a(inner_module(weights), "PeftModel"):
            with contextlib.suppress(PulseError):
                yield self._of_adapter(weights, tensors)
        elif model := transformers_model(weights):
            for number, convert in enumerate(pretrained.conversions(model, tensors)):
                with contextlib.suppress(PulseError):
                    yield self._pretrained(model, tensors, number, convert)
        yield self._as_held(weights, tensors)

    def _as_held(self, weights: Weights, tensors: list[Named]) -> Layout:
        return Layout(tensors, self._learned("as held", weights, lambda: as_they_are(tensors)))

    def _of_adapter(self, weights: Weights, tensors: list[Named], *, is_stage: bool = False) -> Layout:
        convert = adapter_conversion(weights)
        self._remember(weights, tensors)
        check_is_whole(weights, tensors, by_config=not is_stage and not self._groups)
        places = {name: place for place, named in enumerate(tensors) for name in named.names}
        key = tuple(inner_module(weights).active_adapters)
        return Layout(tensors, self._learned(key, weights, lambda: traced(convert, places, tensors)), convert)

    def _pretrained(self, model: Any, tensors: list[Named], key: object, convert: Conversion) -> Layout:
        return Layout(tensors, self._learned(key, model, lambda: pretrained_groups(model, tensors, convert)), convert)

    def _remember(self, weights: Weights, tensors: list[Named]) -> None:
        mapping = getattr(transformers_model(weights), "_weight_conversions", None)
        structure = type(inner_module(weights)), mapping, [(n.names, n.shape, n.tensor.dtype) for n in tensors]
        if structure != self._structure:
            self._structure, self._groups = structure, {}

    def _learned(self, key: object, model: object, learn: Callable[[], list[Group]]) -> list[Group]:
        if key not in self._groups:
            try:
                self._groups[key] = learn()
            except Exception as error:  # of another package's code, which may raise anything
                raise InputError(
                    f"cannot tell how {type(inner_module(model)).__name__} is saved",
                    detail=f"{type(error).__name__}: {error}",
                    hint="save it with `save_pretrained`, and push that",
                ) from error
        return self._groups[key]


def pretrained_groups(model: Any, tensors: list[Named], convert: Conversion) -> list[Group]:
    """A tied tensor has all its names, since another writer may have saved it under any."""
    groups = traced(convert, pretrained.saved_places(model, tensors), tensors)
    single = {min(group.held.values()): group for group in groups if group.tiles and len(group.pieces) == 1}
    others = {name: place for place, group in single.items() for name in tensors[place].names if name not in group.held}
    for other in traced(convert, others, tensors) if others else ():
        if other.tiles and len(other.pieces) == 1:
            single[min(other.held.values())].pieces[0].names.append(other.pieces[0].names[0])
    return groups
