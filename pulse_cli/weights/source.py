"""Whatever yields weights: a module, a state dict, or any iterator of names and tensors.

A source yields *inputs*. Nearly all are saved tensors already, or lie end to end as the experts of a layer do. The
others are the ingredients of a merged adapter or of a sharded conversion, which a `Recipe` finishes later.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
import xxhash

from pulse_cli.checkpoints.casting import check_cast, is_kept
from pulse_cli.checkpoints.configs import parsed_config
from pulse_cli.checkpoints.projections import is_named_as_projection
from pulse_cli.checkpoints.sensitive import spared_names
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.wording import option
from pulse_cli.kernels import devices
from pulse_cli.weights.conversions import Group
from pulse_cli.weights.layouts import Layout, Layouts
from pulse_cli.weights.lora import check_lora
from pulse_cli.weights.pretrained import declared_fp32, own_config
from pulse_cli.weights.readable import readable
from pulse_cli.weights.shadows import Watched
from pulse_cli.weights.slices import Slice, own_part, placing_of, slice_of
from pulse_cli.weights.tensors import Gather, Named, Weights, spec_of, tensors_of, torch_dtype
from pulse_cli.weights.wholeness import check_is_not_split
from pulse_cli.weights.wrappers import gathers_on_rank_0, transformers_model

log = logging.getLogger("pulse")

Yielding = Weights | Iterable[tuple[str, torch.Tensor]]

_SAMPLE = 1024  # weights


class Held(NamedTuple):
    """A rank's slice of an input. `sample` is a hash of a few of its weights, or None where ranks may differ."""

    spec: Spec
    slice: Slice
    sample: int | None
    can_send: bool = True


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


Recipe = Callable[[Iterable[str], Callable[[str], torch.Tensor]], Iterator[Watched[str]]]
"""Makes the outputs of the named units from whole inputs on the host, on any thread and at any later time."""


class Source(Protocol):
    """It is read once, and a tensor lasts only until the next."""

    def read(self, is_wanted: Callable[[str], bool]) -> Iterator[Watched[str]]: ...

    def structure(self) -> object:
        """It is equal for as long as nothing has changed but the weights. An iterator knows it only once it is read."""

    def inventory(self) -> Inventory: ...

    def recipe(self) -> Recipe | None: ...


@dataclass(frozen=True)
class Saving:
    """How weights are saved. `config` is a `config.json` that is sent along, and says what model a state dict is."""

    cast: str | None = "bf16"
    keep: tuple[str, ...] = ()
    lora: str = "merged"
    config: bytes = b""

    def __post_init__(self) -> None:
        check_cast(self.cast, self.keep)
        check_lora(self.lora, self.cast)


def is_iterator(weights: Yielding) -> bool:
    return isinstance(weights, Iterable) and not isinstance(weights, torch.nn.Module | Mapping | torch.Tensor | str)


class Sources:
    """It remembers what it has learnt of a model. Unless it is `in_slices`, sharded tensors are gathered."""

    def __init__(self, saving: Saving, *, in_slices: bool) -> None:
        self._saving, self._in_slices, self._layouts = saving, in_slices, Layouts()
        self._groups: list[Group] = []  # a new list whenever the model's tensors, or its active adapter, change
        self._specs: dict[str, Spec] = {}  # of the saved tensors, as they are sent
        self._iterated: dict[Spec, Spec] = {}  # the same for an iterator, by the spec that it yields

    def of(self, weights: Yielding) -> Source:
        if not isinstance(weights, torch.nn.Module | Mapping):
            if not is_iterator(weights) or self._saving.lora == "adapter":
                kinds = "a PeftModel" if self._saving.lora == "adapter" else "a module, a state dict or named tensors"
                raise InputError(f"weights must be {kinds}, not {type(weights).__name__}")
            return _Iterated(weights, self._saving, self._iterated, self._in_slices)
        layout = self._layouts.for_saving(weights, self._saving.lora, is_stage=self._in_slices)
        if layout.groups is not self._groups:
            self._specs, self._groups = self._planned(weights, layout), layout.groups
        return _Model(layout, self._specs, self._in_slices)

    def assist(self, weights: Yielding) -> None:
        """What a rank that keeps nothing does while another reads, since gathering takes them all."""
        if isinstance(weights, torch.nn.Module) and gathers_on_rank_0(weights):
            check_is_not_split(weights)
            weights.state_dict()
        elif not self._in_slices:
            for _ in self.of(weights).read(lambda _: False):
                pass

    def _planned(self, weights: Weights, layout: Layout) -> dict[str, Spec]:
        saving = self._saving
        names = [name for piece in layout.pieces for name in piece.names]
        if saving.cast != "fp8":  # whose view is made of the saved tensors
            names += [name for named in layout.tensors for name in named.names]
        for glob in () if self._in_slices else saving.keep:  # other stages may have what a pattern is for
            if not any(is_kept(name, [glob]) for name in names):
                log.warning("%s matches no tensor that the model saves", option("keep", glob))
        rounded = rounded_pieces(weights, layout, saving.keep, saving.lora, saving.config) if saving.cast else set()
        dtypes = {
            piece.names[0]: torch.bfloat16 if piece.names[0] in rounded else piece.dtype for piece in layout.pieces
        }
        return {piece.names[0]: spec_of(piece.names[0], dtypes[piece.names[0]], piece.shape) for piece in layout.pieces}


class _Model:
    """A module or a state dict. Each of its layout's groups is *tiled*, *converted* as it is read, or *put off*."""

    def __init__(self, layout: Layout, specs: dict[str, Spec], in_slices: bool) -> None:
        self._layout, self._specs, self._in_slices = layout, specs, in_slices
        self._inputs: dict[str, tuple[Named, torch.dtype]] = {}
        self._tiled, self._converted = dict[str, Group](), list[Group]()
        self._put_off: dict[str, tuple[Group, dict[str, Named]]] = {}
        for group in layout.groups:
            held = [layout.tensors[place] for place in group.held.values()]
            is_merged = any(named.merge for named in held)
            if group.tiles and not is_merged and len({spec.dtype for spec in self._outputs(group)}) == 1:
                self._tiled[name := held[0].names[0]] = group
                self._inputs[name] = held[0], torch_dtype(specs[group.pieces[0].names[0]])
            elif is_merged or (in_slices and any(named.is_sharded for named in held)):
                ingredients = {one.names[0]: one for named in held for one in _ingredients(named)}
                self._put_off[group.pieces[0].names[0]] = group, ingredients
                self._inputs |= {name: (one, one.tensor.dtype) for name, one in ingredients.items()}
            else:
                self._converted.append(group)

    def read(self, is_wanted: Callable[[str], bool]) -> Iterator[Watched[str]]:
        for name, (named, dtype) in self._inputs.items():
            if named.is_sharded and self._in_slices:
                if is_wanted(name):
                    yield Watched(name, own_part(named.tensor), dtype, True, named.is_frozen)
            elif is_wanted(name):
                yield Watched(name, named.whole(), dtype, named.is_plain, named.is_frozen)
            elif named.is_sharded:
                named.whole()  # the rank that wants it gathers it now
        for group in self._converted:
            must_gather = any(self._layout.tensors[place].is_sharded for place in group.held.values())
            if must_gather or any(is_wanted(piece.names[0]) for piece in group.pieces):
                yield from (saved for saved in self._saved([group], None) if is_wanted(saved.key))

    def structure(self) -> object:
        inputs = [(name, named.shape, dtype) for name, (named, dtype) in self._inputs.items()]
        placings = [placing_of(name, named.tensor) for name, (named, _) in self._inputs.items() if self._in_slices]
        return self._layout.groups, self._specs, inputs, placings

    def inventory(self) -> Inventory:
        units = [Unit(self._outputs(group), (name,), True) for name, group in self._tiled.items()]
        units += [Unit(self._outputs(group), tuple(own), False) for group, own in self._put_off.values()]
        held = {name: _held(named, dtype, self._in_slices) for name, (named, dtype) in self._inputs.items()}
        for spec in (spec for group in self._converted for spec in self._outputs(group)):
            units.append(Unit((spec,), (spec.name,), True))
            held[spec.name] = Held(spec, Slice.whole(spec.elements), None)
        return Inventory(units, held, {name: named.shape for named in self._layout.tensors for name in named.names})

    def recipe(self) -> Recipe | None:
        return self._make if self._put_off else None

    def _make(self, units: Iterable[str], whole: Callable[[str], torch.Tensor]) -> Iterator[Watched[str]]:
        names = {id(one.tensor): name for _, own in self._put_off.values() for name, one in own.items()}

        def gather(value: torch.Tensor) -> torch.Tensor:
            return whole(names[id(value)]).to(value.device)  # a merge has other bits on another kind of device

        return self._saved([self._put_off[unit][0] for unit in units], gather)

    def _saved(self, groups: list[Group], gather: Gather | None) -> Iterator[Watched[str]]:
        for part in replace(self._layout, groups=groups).parts(gather):
            for piece in part.pieces:
                spec = self._specs[piece.names[0]]
                yield Watched(spec.name, piece.cut_from(part.tensor), torch_dtype(spec), is_live=False)

    def _outputs(self, group: Group) -> tuple[Spec, ...]:
        return tuple(self._specs[piece.names[0]] for piece in group.pieces)


def _ingredients(named: Named) -> list[Named]:
    if not named.merge:
        return [named]
    return [
        Named([name], value, is_frozen=isinstance(value, torch.nn.Parameter) and not value.requires_grad)
        for name, value in named.merge.sources.items()
    ]


class _Iterated:
    """Its tensors are sent under their own names. `known` has the specs that earlier passes were sent as."""

    def __init__(
        self, pairs: Iterable[tuple[str, torch.Tensor]], saving: Saving, known: dict[Spec, Spec], in_slices: bool
    ) -> None:
        self._pairs, self._saving, self._known, self._in_slices = pairs, saving, known, in_slices
        self._config = parsed_config(saving.config)
        self._held: dict[str, Held] = {}

    def read(self, is_wanted: Callable[[str], bool]) -> Iterator[Watched[str]]:
        undecided: dict[str, torch.Tensor] = {}
        earlier = len(self._known)
        for named in map(_checked, self._pairs):
            name = named.names[0]
            if name in self._held:
                raise InputError(f"{name} comes twice among these tensors")
            is_slice = named.is_sharded and self._in_slices
            held = _held(named, named.tensor.dtype, self._in_slices)
            self._held[name] = held = held._replace(can_send=is_slice or is_wanted(name))
            tensor = own_part(named.tensor) if is_slice else named.whole()
            if held.spec not in self._known and (held.spec.dtype != "F32" or is_named_as_projection(name)):
                self._known |= self._as_sent([held.spec])
            if held.can_send and held.spec in self._known:
                yield Watched(name, tensor, torch_dtype(self._known[held.spec]), is_live=False)
            elif held.can_send:  # whether a cast spares it depends on tensors that are yet to come
                undecided[name] = tensor.to("cpu", copy=True)
        if not self._held:
            raise InputError("there are no tensors here", hint="an iterator can be read only once, so make a new one")
        specs = [held.spec for held in self._held.values()]
        if len(self._known) > earlier or not all(spec in self._known for spec in specs):
            self._decide_anew(specs)
        for name in list(undecided):
            yield Watched(name, undecided.pop(name), torch_dtype(self._known[self._held[name].spec]), is_live=False)

    def structure(self) -> object:
        return {name: (held.spec, held.slice) for name, held in self._held.items()}

    def inventory(self) -> Inventory:
        held = {name: one._replace(spec=self._known[one.spec]) for name, one in self._held.items()}
        return Inventory([Unit((one.spec,), (name,), True) for name, one in held.items()], held, {})

    def recipe(self) -> None:
        return None

    def _decide_anew(self, specs: list[Spec]) -> None:
        """Whether a cast spares a tensor may depend on the others, and some of those are new."""
        decided = self._as_sent(specs)
        wrong = [spec.name for spec, sent in decided.items() if self._known.get(spec, sent) != sent]
        self._known |= decided
        if wrong:
            raise InputError(
                f"the cast of {wrong[0]} depends on tensors that came after it",
                hint="publish this step again, with a new iterator",
            )

    def _as_sent(self, specs: list[Spec]) -> dict[Spec, Spec]:
        may_round = [spec for spec in specs if spec.dtype == "F32" and not is_kept(spec.name, self._saving.keep)]
        spared = spared_names(specs, self._config) if may_round else set()
        rounded = {spec for spec in may_round if self._saving.cast and spec.name not in spared}
        return {spec: spec_of(spec.name, torch.bfloat16, spec.shape) if spec in rounded else spec for spec in specs}


def _checked(pair: object) -> Named:
    match pair:
        case (str(name), torch.Tensor() as value):
            return readable({}, tensors_of({name: value}, {}))[0]
    raise InputError(f"an iterator of weights must yield a name and a tensor, not {type(pair).__name__}")


def _held(named: Named, dtype: torch.dtype, in_slices: bool) -> Held:
    """Only matrices are sampled, since ranks keep running statistics of their own."""
    spec = spec_of(named.names[0], dtype, named.shape)
    if not in_slices:
        return Held(spec, Slice.whole(spec.elements), None)
    sample = None
    if len(spec.shape) >= 2 and not named.tensor.is_meta:
        own = devices.bits_of(own_part(named.tensor)).reshape(-1)
        sample = xxhash.xxh3_64_intdigest(own[:: max(len(own) // _SAMPLE, 1)].cpu().numpy().tobytes())
    return Held(spec, slice_of(spec.name, named.tensor), sample)


def rounded_pieces(
    weights: Weights, layout: Layout, keep: Sequence[str] = (), lora: str = "merged", config: bytes = b""
) -> set[str]:
    """The first names of the pieces that a cast rounds. It spares what a cast of files does, and asks the model too."""
    model = transformers_model(weights) if lora == "merged" else None
    declared = declared_fp32(model, layout.tensors) if model else set()
    specs = [spec_of(name, piece.dtype, piece.shape) for piece in layout.pieces for name in piece.names]
    spared = spared_names(specs, parsed_config(config) or (own_config(weights) if lora == "merged" else {}))
    rounded = set()
    for group in layout.groups:
        held = [name for place in group.held.values() for name in layout.tensors[place].names]
        if any(name in declared or is_kept(name, keep) for name in held):
            continue
        for piece in group.pieces:
            if piece.dtype == torch.float32 and not any(name in spared or is_kept(name, keep) for name in piece.names):
                rounded.add(piece.names[0])
    return rounded
