"""Where each tensor of a checkpoint lies in one rank's model, as a trace of its loader has shown."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from pulse_cli.engines.inside.trace import Content, Landing, Trace


class Place(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]  # the engine may let go of it, and must then get its memory back
    landing: Landing


class Places:
    """Each tensor is in one of three groups.

    `plain` ones were only copied, to their places; one that is for other ranks has none. `transformed` ones
    went through arithmetic, so only the loader can update them. The use of `lost` ones is unknown.
    """

    def __init__(self, trace: Trace, model: torch.nn.Module) -> None:
        gc.collect()  # what is left after this is what the engine keeps
        self.tensors = trace.offered
        places: dict[str, list[Place]] = defaultdict(list)
        derived: set[str] = set()
        self.lost = set(trace.escaped if trace.is_complete else trace.offered)
        for storage, content in trace.contents.items():
            derived |= content.derived_from
            if content.is_source:  # the engine has kept the checkpoint's own memory, perhaps a mapped file
                self.lost |= content.names()
            for landing in content.all_landings():
                places[landing.name].append(Place(weakref.ref(storage), landing))
        self.lost |= trace.read - derived - places.keys()
        if _has_unexplained_weights(model, trace):  # so a tensor that seems unused may have gone there unseen
            self.lost |= trace.offered.keys() - trace.read
        self.transformed = derived - self.lost
        self.plain = {name: places[name] for name in trace.offered.keys() - self.transformed - self.lost}

    def give_up_transformed(self) -> None:
        self.lost, self.transformed = self.lost | self.transformed, set()

    def is_intact(self) -> bool:
        return all(place.storage() is not None for places in self.plain.values() for place in places)


class FirstLoad:
    """What an engine made of the checkpoint when it started. A reload that does less leaves some of that stale."""

    def __init__(self, trace: Trace) -> None:
        gc.collect()
        kept = [(storage, content) for storage, content in trace.contents.items() if _is_state(storage, content)]
        self._kept = weakref.WeakKeyDictionary({storage: content.names() for storage, content in kept})
        self._derived = set[str]().union(*(content.derived_from for _, content in kept))
        self._repacked = trace.repacked  # a tied head is a second repacking of the embedding

    def stale_after(self, reload: Trace) -> set[str]:
        """The tensors of which the engine keeps something that this reload has not renewed."""
        gc.collect()
        written = {storage for storage, content in reload.contents.items() if content.names()}
        unwritten = set[str]().union(*(names for storage, names in self._kept.items() if storage not in written))
        reworked = reload.escaped.union(*(content.derived_from for content in reload.contents.values()))
        stale = unwritten | (self._derived - reworked) | set(self._repacked - reload.repacked)
        return stale & reload.offered.keys() if reload.is_complete else set()


def _is_state(storage: torch.UntypedStorage, content: Content) -> bool:
    """A single number goes through Python, where no trace follows it."""
    return not content.is_source and storage.nbytes() > 8


def dependents(
    model: torch.nn.Module, trace: Trace, names: Collection[str]
) -> dict[str, tuple[torch.Tensor, set[str]]]:
    """The model's tensors that the trace has made from any of these, each with those that went into it."""
    found = {}
    for attribute, tensor in _tensors_of(model):
        content = trace.content_of(tensor)
        if content and (sources := content.names().intersection(names)):
            found[attribute] = tensor, sources
    return found


def _tensors_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, torch.Tensor):
                yield f"{prefix}.{name}", value


def _has_unexplained_weights(model: torch.nn.Module, trace: Trace) -> bool:
    """Single numbers do not count: engines keep default scales, and reading one is always seen."""
    contents = (trace.content_of(parameter) for parameter in model.parameters() if parameter.numel() > 1)
    return not all(content and content.names() for content in contents)
