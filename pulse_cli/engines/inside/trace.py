"""Watches an engine's own loader at work, and follows each tensor of the checkpoint through memory.

It sees every torch operation of its thread. A copy carries a tensor's landings along. Any other operation that
reads them makes its results *derived* from that tensor, and writing the tensor's changes would leave those stale.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pulse_cli.weights.placement import Copy, View

log = logging.getLogger("pulse")

NamedTensors = Iterable[tuple[str, torch.Tensor]]

_aten = torch.ops.aten
_CLONES = (_aten.clone.default, _aten._to_copy.default)
_EXPORTS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


class Landing(NamedTuple):
    """The copies that took (part of) a tensor to one storage. The first reads the tensor itself, from offset 0."""

    name: str
    copies: tuple[Copy, ...]

    @property
    def bounds(self) -> View:
        """The tensor's elements lie within this."""
        return self.copies[-1].target

    def then(self, copy: Copy) -> "Landing":
        last, (first, end) = self.copies[-1], copy.bounds
        takes_it_all = first <= last.target.offset and last.target.offset + last.target.span <= end
        if copy.is_shift and takes_it_all and copy.target.dtype == last.target.dtype:  # loaded aside, then moved in
            moved = last.target._replace(offset=last.target.offset + copy.target.offset - first)
            return self._replace(copies=(*self.copies[:-1], Copy(last.source, moved)))
        return self._replace(copies=(*self.copies, copy))


@dataclass
class Content:
    """What one storage has of the checkpoint."""

    landings: dict[View, list[Landing]] = field(default_factory=dict)  # by the view that was written
    derived_from: set[str] = field(default_factory=set)
    is_source: bool = False

    def all_landings(self) -> Iterator[Landing]:
        return (landing for landings in self.landings.values() for landing in landings)

    def landings_in(self, view: View) -> list[Landing]:
        return [landing for landing in self.all_landings() if landing.bounds.may_overlap(view)]

    def names(self, view: View | None = None) -> set[str]:
        landings = self.landings_in(view) if view else self.all_landings()
        return self.derived_from | {landing.name for landing in landings}


class Trace(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.contents: weakref.WeakKeyDictionary[torch.UntypedStorage, Content] = weakref.WeakKeyDictionary()
        self.offered: dict[str, torch.Tensor] = {}  # on the meta device
        self.read: set[str] = set()
        self.escaped: set[str] = set()  # into a Python number or a handle, where nothing can follow them
        self.repacked = Counter[str]()  # how often a kernel of the engine's own has taken each of those
        self.kernels_run = 0
        self.is_complete = True

    def offering(self, weights: NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Passes the checkpoint's tensors on to the loader, and notes where each starts."""
        for name, tensor in weights:
            view = View.of(tensor)
            self.offered[name] = flat = torch.empty(view.sizes, dtype=view.dtype, device="meta")
            if content := self.content_of(tensor, create=True):
                content.is_source = True
                content.landings.setdefault(view, []).append(Landing(name, (Copy(View.of(flat), view),)))
            else:
                self.escaped.add(name)
            yield name, tensor

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, operations such as `to` and `reshape` arrive in one piece
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        try:
            self._follow(func, args, kwargs, result)
        except Exception:  # the load itself must go on
            log.exception("cannot follow %s, so every update will be a full reload", func)
            self.is_complete = False
        return result

    def escape(self, tensor: torch.Tensor) -> None:
        self._computed([tensor], [])

    def ran_kernel(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        self.kernels_run += 1
        self.repacked.update(self._computed(inputs, outputs))

    def _follow(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        name = func.overloadpacket.__name__
        if func is _aten.copy_.default and isinstance(args[1], torch.Tensor):
            self._copied(args[1], args[0])
        elif func in _CLONES:
            self._copied(args[0], result)
        elif not (func.is_view or name == "_unsafe_view" or name.endswith("_like") or name.startswith("new_")):
            inputs, outputs = _tensors_in([args, kwargs]), _written(func, args, kwargs) + _tensors_in(result)
            (self._computed if func.namespace == "aten" else self.ran_kernel)(inputs, outputs)

    def _copied(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if target.is_meta:  # a rehearsal
            return
        if not _has_storage(source) or not _has_storage(target):
            self._computed([source], [target])
            return
        copy = Copy(View.of(source.expand(target.shape) if source.dim() <= target.dim() else source), View.of(target))
        before = self.content_of(source) or Content()
        landings = before.landings_in(copy.source)
        if copy.source.has_repeats or any(landing.bounds.dtype != source.dtype for landing in landings):
            self._computed([source], [target])
        elif after := self.content_of(target, create=bool(landings or before.derived_from)):
            self.read.update(landing.name for landing in landings)
            if copy.target.elements * target.element_size() == target.untyped_storage().nbytes():
                after.landings = {}
            after.landings[copy.target] = [landing.then(copy) for landing in landings]
            after.derived_from |= before.derived_from

    def _computed(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> set[str]:
        """Gives the names that escape."""
        names = {
            name for tensor in inputs if (known := self.content_of(tensor)) for name in known.names(View.of(tensor))
        }
        if not names or (outputs and all(output.is_meta for output in outputs)):
            return set()
        self.read |= names
        contents = [self.content_of(output, create=True) for output in outputs]
        for content in filter(None, contents):
            content.derived_from |= names
        escaped = set() if contents and all(contents) else names
        self.escaped |= escaped
        return escaped

    def content_of(self, tensor: torch.Tensor, *, create: bool = False) -> Content | None:
        if not _has_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        return self.contents.setdefault(storage, Content()) if create else self.contents.get(storage)


class Exports(TorchFunctionMode):
    """Tells a trace of what it would not see: exports, and an engine's kernels that are registered for no device."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func in _EXPORTS:
            self._trace.escape(args[0])
        seen, result = self._trace.kernels_run, func(*args, **(kwargs or {}))
        module = getattr(func, "__module__", None) or ""
        is_kernel = module.startswith("torch._ops.") and module != "torch._ops.aten"
        if is_kernel and seen == self._trace.kernels_run:
            self._trace.ran_kernel(_tensors_in([args, kwargs]), _tensors_in(result))
        return result


def _has_storage(tensor: torch.Tensor) -> bool:
    """A subclass that takes over its operations keeps its bytes elsewhere."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not tensor.is_meta and not is_wrapper


def _tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _written(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operation changes."""
    declared = func._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | dict(kwargs)
    return _tensors_in([given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write])
