"""Reads the tensors of a trainer's files as whole ones: `torch.save`, by one rank or many, and distributed saves."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import FileRange, InputFile, read_all
from pulse_cli.checkpoints.file_types import LayoutReader
from pulse_cli.checkpoints.pieces import Deferred, Piece, Run, Shape, assembled, dense_strides
from pulse_cli.checkpoints.reading import segments_of
from pulse_cli.formats import limits, pickles, safetensors, torch_tensors, torch_zip
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import MALFORMED, natural, typed
from pulse_cli.formats.layout import DTYPE_BITS, Spec, tensor
from pulse_cli.formats.pickles import Node
from pulse_cli.formats.torch_tensors import Keys, Part, Stored, shape_of
from pulse_cli.pools import all_of

_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num")
_OPENED_AT_ONCE = 8
_COMPARED = 4096  # bytes


class Whole(NamedTuple):
    """A tensor that can be read from any byte."""

    dtype: str
    shape: Shape
    run: Run

    def segment(self, name: str) -> Segment:
        return Segment(tensor(name, self.dtype, self.shape), self.run)


Wholes = dict[str, Whole]


@dataclass
class Saved:
    """Tensors by the keys that lead to them. Each is put together only if it is wanted, and may raise then."""

    tensors: dict[Keys, Callable[[], Whole]]
    computed_in: dict[Keys, str] = field(default_factory=dict)  # the model's dtype, where these are masters of it


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        detail = str(error) if type(error) is ValueError else "it is not as torch writes it"
        raise InputError(f"cannot read {what}", detail=detail) from None


class TorchFile:
    """A `torch.save`, with its pickle as inert data."""

    def __init__(self, file: InputFile, item: torch_zip.Item | None = None) -> None:
        self.file, item = file, item or torch_zip.Item("", 0, file.size)
        with reading(file.shown):
            if file.read(item.offset, min(item.size, len(torch_zip.MAGIC))) != torch_zip.MAGIC:
                raise ValueError("it is no zip, as `torch.save` has written them since torch 1.6")
            self._archive = torch_zip.Archive(file.read, item)
            if (pickle := self._archive.record("data.pkl")) is None or self._archive.record("byteorder") == b"big":
                raise ValueError("it is compressed or big-endian, or its pickle is missing or past the limit")
            self.root: Any = pickles.outline(pickle)

    @property
    def step(self) -> int | None:
        steps = map(self.root.get, _STEP_KEYS) if isinstance(self.root, Node) else ()
        return next((step for step in steps if type(step) is int and step >= 0), None)

    @property
    def is_of_lightning(self) -> bool:
        return isinstance(self.root, Node) and self.root.get("pytorch-lightning_version") is not None

    def parts(self, node: Node, name: str) -> list[tuple[InputFile, Part]]:
        with reading(f"{name} of {self.file.shown}"):
            return [(self.file, part) for part in torch_tensors.parts_of(node, self._archive)]

    def whole(self, node: Node, name: str) -> Whole:
        return _of_parts(name, self.parts(node, name))


def of_torch_files(files: Sequence[InputFile]) -> Saved:
    """One file, the shards of a model, or the files of ranks. Of a tensor that several have whole, the first counts."""
    if len(files) == 1:  # most of it may be training state, which is never looked at
        only = TorchFile(files[0])
        nodes = torch_tensors.tensors_in(only.root)
        return Saved({keys: partial(only.whole, node, ".".join(keys)) for keys, node in nodes})

    def parts_in(file: InputFile) -> dict[Keys, list[tuple[InputFile, Part]]]:
        opened = TorchFile(file)
        return {keys: opened.parts(node, ".".join(keys)) for keys, node in torch_tensors.tensors_in(opened.root)}

    parts = defaultdict[Keys, list[tuple[InputFile, Part]]](list)
    for own in all_of(parts_in, files, 1 if files[0].encoded_path else _OPENED_AT_ONCE):
        for keys, found in own.items():
            parts[keys] += found
    return Saved({keys: partial(_of_parts, ".".join(keys), found) for keys, found in parts.items()})


def _of_parts(name: str, parts: list[tuple[InputFile, Part]]) -> Whole:
    with reading(name):
        if len(kinds := {(part.stored.dtype, part.whole, part.splits) for _, part in parts}) != 1:
            raise ValueError("the ranks' files differ in its shape, dtype or sharding" if kinds else "no rank has it")
        ((dtype, shape, _),) = kinds
        mesh = tuple(max(axis) + 1 for axis in zip(*(part.coordinates for _, part in parts), strict=True))
        pieces = []
        for file, part in parts:
            start, sizes = part.box(mesh)
            if sizes != part.stored.shape and (0 not in sizes or part.stored.span):
                raise ValueError(f"a rank is missing, since {file.shown} has only a slice of it")
            pieces.append(_piece(file, start, part.stored))
        if name.endswith("weight"):  # a buffer may differ by rank
            plain = [(file, part.stored) for file, part in parts if part.start and part.stored.shape == shape]
            _check_are_copies(plain)
        return _whole(dtype, shape, pieces)


def _check_are_copies(wholes: list[tuple[InputFile, Stored]]) -> None:
    """A rank's slice that is saved as a plain tensor looks whole, but starts with other values than the next."""
    if len(wholes) > 1:
        first, last = (file.read(own.offset, min(own.span, _COMPARED)) for file, own in (wholes[0], wholes[-1]))
        if first != last:
            names = f"{wholes[0][0].shown.name} and {wholes[-1][0].shown.name}"
            raise ValueError(f"{names} have other values for it, and do not say how they fit together")


def _piece(file: InputFile, start: Shape, stored: Stored) -> Piece:
    return Piece(start, stored.shape, stored.strides, file.part(stored.offset, stored.span))


def _whole(dtype: str, shape: Shape, pieces: Sequence[Piece]) -> Whole:
    limits.require(math.prod(shape), limits.CHECKPOINT_BYTES, "the size of a tensor")
    return Whole(dtype, shape, assembled(shape, DTYPE_BITS[dtype] // 8, pieces))


def of_distributed(files: Sequence[InputFile]) -> Saved:
    """The `.metadata` comes first. Each chunk is a `torch.save` of its own, which is opened when it is read."""
    metadata, by_name = files[0], {file.shown.name: file for file in files}
    limits.require(metadata.size, limits.PICKLE_BYTES, f"the size of {metadata.shown}")

    def chunk(name: str, dtype: str, start: Shape, shape: Shape) -> Piece:
        place = places[name, start]
        if place.get("transform_descriptors"):
            raise ValueError("it is compressed")
        if not (file := by_name.get(path := typed(place.get("relative_path"), str))):
            raise ValueError(f"a rank is missing, since there is no {path}")
        item = torch_zip.Item(name, natural(place.get("offset")), natural(place.get("length")))
        if item.offset + item.size > file.size:
            raise ValueError(f"{path} is truncated")

        def find() -> Run:
            opened = TorchFile(file, item)
            if (found := opened.whole(opened.root, name))[:2] != (dtype, shape):
                raise InputError(f"{file.shown} has another slice of {name} than {metadata.shown} says")
            return found.run

        return Piece(start, shape, dense_strides(shape), Deferred(tensor(name, dtype, shape).size, find))

    def whole(name: str, entry: Node) -> Whole:
        with reading(f"{name} of {metadata.shown}"):
            properties = entry.get("properties")
            dtype = torch_tensors.dtype_of(properties.get("dtype") or properties.state[0])
            boxes = [(shape_of(box.get("offsets")), shape_of(box.get("sizes"))) for box in entry.get("chunks")]
            chunks = [chunk(name, dtype, start, shape) for start, shape in boxes if math.prod(shape)]
            return _whole(dtype, shape_of(entry.get("size")), chunks)

    with reading(metadata.shown):
        root = pickles.outline(metadata.read(0, metadata.size))
        indexed = [(index, place) for index, place in root.get("storage_data").items if index.get("offset")]
        places = {(typed(index.get("fqn"), str), shape_of(index.get("offset"))): place for index, place in indexed}
        planned = root.get("planner_data") or Node("dict")
        paths = {typed(name, str): tuple(map(str, keys)) for name, keys in planned.items}
        entries = [(typed(name, str), entry) for name, entry in root.get("state_dict_metadata").items]
        return Saved({paths.get(n, (n,)): partial(whole, n, entry) for n, entry in entries if entry.get("chunks")})


def of_safetensors(files: Sequence[InputFile]) -> Saved:
    """They may hold slices, by `DCP_SHARDING_INFO`. Those do not state the whole shape, which is where they end."""
    slices = defaultdict[str, list[tuple[Spec, Shape, FileRange]]](list)
    for file in files:
        header, *tensors = segments_of(file, LayoutReader())
        starts = safetensors.slice_offsets(read_all(header.content))
        for spec, content, _ in tensors:
            assert isinstance(content, FileRange)
            start = starts.get(spec.name, (0,) * len(spec.shape))
            slices[spec.name].append((spec, start, file.part(content.offset, content.size)))

    def whole(name: str) -> Whole:
        with reading(name):
            (dtype,) = {spec.dtype for spec, _, _ in slices[name]}
            if DTYPE_BITS.get(dtype, 0) < 8:
                raise ValueError(f"its dtype is {dtype}")
            pieces = [Piece(start, spec.shape, dense_strides(spec.shape), run) for spec, start, run in slices[name]]
            ends = [map(sum, zip(piece.start, piece.shape, strict=True)) for piece in pieces]
            return _whole(dtype, tuple(max(side) for side in zip(*ends, strict=True)), pieces)

    return Saved({(name,): partial(whole, name) for name in slices})
