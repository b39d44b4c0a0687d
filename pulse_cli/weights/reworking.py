"""What only torch can do to the tensors of a save: transformers' conversions, torchtitan's, and the merge of LoRA.

The results are as lazy as their inputs. A conversion that only cuts and turns a tensor gives views of the save's files.
"""

import contextlib
import functools
import importlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from pulse_cli.checkpoints.pieces import Piece, Seekable, assembled, cut
from pulse_cli.formats.errors import InputError
from pulse_cli.kernels.words import Bytes
from pulse_cli.saves.outlines import Outline
from pulse_cli.saves.sharded import Whole, Wholes
from pulse_cli.weights import pretrained
from pulse_cli.weights.casts import as_words
from pulse_cli.weights.conversions import Conversion, Group, traced
from pulse_cli.weights.layouts import pretrained_groups
from pulse_cli.weights.placement import View
from pulse_cli.weights.tensors import DTYPES, Named, State, named_tensors, spec_of, to_tensor

_TITAN_FAMILIES = {"llama": "llama3"}  # the others are named as transformers' model types are


@functools.lru_cache(1)
def transformers_outlines(config: bytes) -> list[Outline]:
    """By the names that the model holds, and by those that it saves. Empty unless transformers has the model."""
    if (model := pretrained.model_of(config)) is None:
        return []
    tensors, architecture = named_tensors(model, may_be_offloaded=True), type(model).__name__
    with _as_input_error(f"cannot tell how {architecture} is saved"):
        convert = next(pretrained.conversions(model, tensors))
        first_names = {place: name for name, place in pretrained.saved_places(model, tensors).items()}
        pieces = [piece for group in pretrained_groups(model, tensors, convert) for piece in group.pieces]
    unsaved = set(model._keys_to_ignore_on_save or ())
    held = Outline(
        architecture,
        {name: named.shape for named in tensors for name in named.names},
        {name: first for place, first in first_names.items() for name in tensors[place].names if name != first},
        partial(converted, convert=convert),
        unsaved,
    )
    shapes = {name: piece.shape for piece in pieces for name in piece.names}
    ties = {name: piece.names[0] for piece in pieces for name in piece.names[1:]}
    return [Outline(architecture, shapes, ties, unsaved=unsaved), held]


@contextlib.contextmanager
def _as_input_error(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of another package's code, which may raise anything
        raise InputError(message, detail=f"{type(error).__name__}: {error}") from error


def converted(tensors: Wholes, convert: Conversion) -> Wholes:
    return {name: made for group in _groups(tensors, convert) for name, made in _outputs(group, tensors, convert)}


def _groups(tensors: Wholes, convert: Conversion) -> list[Group]:
    named = [Named([n], torch.empty(w.shape, dtype=DTYPES[w.dtype], device="meta")) for n, w in tensors.items()]
    with _as_input_error("cannot convert the tensors of this save"):
        return traced(convert, {name: place for place, name in enumerate(tensors)}, named)


def _outputs(group: Group, tensors: Wholes, convert: Conversion) -> Iterator[tuple[str, Whole]]:
    if group.views:
        for piece, view in zip(group.pieces, group.views, strict=True):
            yield piece.names[0], _viewed(tensors[min(group.held)], view)
        return
    computation = _Computation(convert, {name: tensors[name] for name in group.held})
    for (name, *_), shape, dtype, _ in group.pieces:
        yield name, computation.output(name, spec_of(name, dtype, shape).dtype, shape)


def _viewed(whole: Whole, view: View) -> Whole:
    width = view.dtype.itemsize
    piece = Piece(
        (0,) * len(view.sizes), view.sizes, view.strides, cut(whole.run, width * view.offset, width * view.span)
    )
    return Whole(whole.dtype, view.sizes, assembled(view.sizes, width, [piece]))


class _Results(dict[str, Bytes]):
    """Unlike a dict, it can be held weakly."""


class _Computation:
    """It runs when an output is read, and its results last while they are among some thread's last two."""

    _of_this_thread = threading.local()

    def __init__(self, compute: Conversion, inputs: Wholes) -> None:
        self._compute, self._inputs, self._lock = compute, inputs, threading.Lock()
        self._results: Callable[[], _Results | None] = lambda: None

    def output(self, name: str, dtype: str, shape: tuple[int, ...]) -> Whole:
        return Whole(dtype, shape, _Output(self, name, spec_of(name, DTYPES[dtype], shape).size))

    def results(self) -> _Results:
        with self._lock:
            if (results := self._results()) is None:
                made = self._compute({name: to_tensor(whole.segment(name)) for name, whole in self._inputs.items()})
                results = _Results({name: as_words(value).view(np.uint8) for name, value in made.items()})
                self._results = weakref.ref(results)
        recent = vars(self._of_this_thread).setdefault("recent", deque(maxlen=2))  # a layer's experts alternate
        if not any(results is other for other in recent):
            recent.append(results)
        return results


class _Output(Seekable):
    def __init__(self, computation: _Computation, name: str, size: int) -> None:
        self._computation, self._name, self.size = computation, name, size

    def read_into(self, offset: int, buffer: Bytes) -> None:
        buffer[:] = self._computation.results()[self._name][offset : offset + len(buffer)]


def with_lora(weight: Whole, down: Whole, up: Whole, scaling: float, form: str) -> Whole:
    """With the bits of PEFT's merge on the CPU.

    `form` is `linear`, `transposed`, `embedding`, `experts` or `transposed experts`.
    """

    def merge(state: State) -> State:
        weight, down, up = state["weight"], state["down"], state["up"]
        if form.endswith("experts"):
            down, up = down.reshape(len(weight), -1, down.shape[-1]), up.reshape(len(up), -1, len(weight))
            change = torch.einsum("ore,eri->eoi" if form == "experts" else "ore,eri->eio", up, down).mul_(scaling)
        else:
            product = up.float() @ down.float()
            change = (product if form == "linear" else product.T).mul_(scaling).to(up.dtype)
        return {"weight": weight.add_(change if form in ("linear", "transposed") else change.to(weight.dtype))}

    return _Computation(merge, {"weight": weight, "down": down, "up": up}).output("weight", *weight[:2])


def from_torchtitan(tensors: Wholes, config: Mapping[str, Any]) -> Wholes:
    """By the adapter of the first of torchtitan's own flavours that has the config's width, depth and heads."""
    kind = str(config.get("model_type")).removesuffix("_text").removesuffix("_moe")
    with _as_input_error(f"cannot use torchtitan's own mapping for {kind}"):
        family = importlib.import_module(f"torchtitan.models.{_TITAN_FAMILIES.get(kind, kind)}")
        adapters = list(_titan_adapters(family, config))
    for adapter in adapters:
        with contextlib.suppress(InputError):
            groups = _groups(tensors, adapter.to_hf)
            dropped = tensors.keys() - {name for group in groups for name in group.held}
            if all(_is_harmless_to_drop(name, tensors) for name in dropped):
                return dict(output for group in groups for output in _outputs(group, tensors, adapter.to_hf))
    raise InputError(f"no flavour of torchtitan's {kind} has these tensors and this config")


def _titan_adapters(family: Any, config: Mapping[str, Any]) -> Iterator[Any]:
    from torchtitan.config.parallelism import ParallelismConfig

    model = next(kind for kind in vars(family).values() if getattr(kind, "state_dict_adapter_cls", None))
    wanted = [config.get(key) for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")]
    for flavour in family.MODEL_FLAVORS:
        own = family.build_model_config(flavour, parallelism=ParallelismConfig())
        if [own.dim, len(own.layers), own.layers[0].attention.n_heads] == wanted:
            yield model.state_dict_adapter_cls(own, None)


def _is_harmless_to_drop(name: str, tensors: Wholes) -> bool:
    """The adapters pass over what they do not know, be it a LoRA or a bias that routes."""
    dropped = to_tensor(tensors[name].segment(name))
    if name == "lm_head.weight":
        return torch.equal(dropped, to_tensor(tensors["tok_embeddings.weight"].segment(name)))
    return "tokens_per_expert" in name or not dropped.any()
