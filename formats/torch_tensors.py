"""The tensors that a pickle of torch describes: plain ones, and a rank's part of a DTensor or a ShardedTensor.

Every function raises one of `fields.MALFORMED` where the pickle is not as torch writes it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pulse_cli.formats import limits
from pulse_cli.formats.fields import natural, typed
from pulse_cli.formats.layout import DTYPE_BITS
from pulse_cli.formats.pickles import Node
from pulse_cli.formats.torch_zip import Archive

Shape = tuple[int, ...]
Keys = tuple[str, ...]

_DEEPEST = 32
_DTYPES = {
    **{"bfloat16": "BF16", "float16": "F16", "half": "F16", "float32": "F32", "float": "F32", "float64": "F64"},
    **{"double": "F64", "int64": "I64", "long": "I64", "int32": "I32", "int": "I32", "int16": "I16", "short": "I16"},
    **{"int8": "I8", "char": "I8", "uint8": "U8", "byte": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64"},
    **{"bool": "BOOL", "complex64": "C64", "complexfloat": "C64", "float8_e4m3fn": "F8_E4M3"},
    **{"float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0", "float8_e4m3fnuz": "F8_E4M3FNUZ"},
}


class Stored(NamedTuple):
    """A tensor in a file. `offset` and `span` count bytes, and `strides` elements."""

    dtype: str
    shape: Shape
    strides: Shape
    offset: int
    span: int


class Split(NamedTuple):
    """How one axis of a mesh divides a tensor, after `factor` parts that later axes have made."""

    dimension: int
    factor: int = 1


class Part(NamedTuple):
    """What one rank has of a tensor. It says either where it starts, or how a mesh divides the whole."""

    stored: Stored
    whole: Shape
    start: Shape | None = None
    splits: tuple[Split | None, ...] = ()
    coordinates: Shape = ()

    def box(self, mesh: Shape) -> tuple[Shape, Shape]:
        """Its start and its shape, as `torch.chunk` divides each dimension among the axes of the mesh."""
        if self.start is not None:
            return self.start, self.stored.shape
        start, shape = [0] * len(self.whole), list(self.whole)
        for dimension in range(len(shape)):
            for axis in self._axes_of(dimension, mesh):
                length = -(-shape[dimension] // mesh[axis])
                skipped = min(length * self.coordinates[axis], shape[dimension])
                start[dimension] += skipped
                shape[dimension] = min(length, shape[dimension] - skipped)
        return tuple(start), tuple(shape)

    def _axes_of(self, dimension: int, mesh: Shape) -> list[int]:
        """In the order in which they divide it."""
        order: list[int] = []
        for axis, split in reversed(list(enumerate(self.splits))):
            if split and split.dimension % len(self.whole) == dimension:
                made = [math.prod(mesh[other] for other in order[:count]) for count in range(len(order) + 1)]
                if split.factor not in made:
                    raise ValueError("it is sharded in strides that are no axes of its mesh")
                order.insert(made.index(split.factor), axis)
        return order


def is_tensor(value: object) -> bool:
    return isinstance(value, Node) and value.name.startswith("_rebuild_")


def tensors_in(root: object) -> Iterator[tuple[Keys, Node]]:
    """With the keys and indices that lead to each. A container that occurs twice is listed once."""
    visited: set[int] = set()
    waiting: list[tuple[Keys, Any]] = [((), root)]
    while waiting:
        keys, value = waiting.pop()
        if is_tensor(value):
            yield keys, value
        elif isinstance(value, Node | list) and id(value) not in visited and len(keys) < _DEEPEST:
            visited.add(id(value))
            items = list(enumerate(value)) if isinstance(value, list) else value.items
            waiting += [((*keys, str(key)[:2048]), item) for key, item in reversed(items) if type(key) in (str, int)]


def parts_of(node: Node, archive: Archive) -> list[Part]:
    match _subclass_of(node):
        case "DTensor":
            return _of_dtensor(Node("", state=node.args[3]), archive)
        case "ShardedTensor":
            shards, whole = node.args[3][0], shape_of(node.args[2][2])
            starts = [shape_of(shard.get("metadata").get("shard_offsets")) for shard in shards]
            tensors = [stored(shard.get("tensor"), archive) for shard in shards]
            return [Part(tensor, whole, start) for tensor, start in zip(tensors, starts, strict=True)]
    tensor = stored(node, archive)
    return [Part(tensor, tensor.shape, (0,) * len(tensor.shape))]


def _of_dtensor(state: Node, archive: Archive) -> list[Part]:
    spec = state.get("_spec")
    if (coordinates := spec.get("mesh").get("_coordinate_on_dim")) is None:  # the rank is not in its mesh
        return []
    if any(list(entry.args[1]) != sorted(entry.args[1]) for entry in spec.get("shard_order") or ()):
        raise ValueError("it is sharded in an order of its own")
    splits, whole = tuple(map(_split_of, spec.get("placements"))), shape_of(spec.get("tensor_meta").args[0])
    if len(splits) != len(coordinates):
        raise ValueError("its placements do not fit its mesh")
    return [Part(stored(state.get("_local_tensor"), archive), whole, None, splits, shape_of(coordinates))]


def _split_of(placement: Node) -> Split | None:
    if placement.name == "Replicate":
        return None
    if placement.name not in ("Shard", "_StridedShard"):
        raise ValueError(f"its placement is {placement.name}")
    return Split(typed(placement.get("dim"), int), natural(placement.get("split_factor") or 1))


def _subclass_of(node: Node) -> str | None:
    return str(node.args[1].name) if node.name == "_rebuild_from_type_v2" else None


def stored(node: Node, archive: Archive) -> Stored:
    kind, arguments = node.name, node.args
    if kind.startswith("_rebuild_parameter"):
        return stored(arguments[0], archive)
    if subclass := _subclass_of(node):
        if subclass not in ("Tensor", "Parameter"):
            raise ValueError(f"it is a {subclass}, which only its own library can read")
        kind, arguments = arguments[0].name, arguments[2]
    if kind not in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        raise ValueError(f"it has no plain data ({kind})")
    storage, first, shape, strides, _, _, *rest = arguments
    dtype = dtype_of(rest.pop(0) if kind.endswith("3") else storage.args[1])
    if rest and rest[0] and rest[0].items:
        raise ValueError("it is a negated or conjugated view")
    shape, strides, width = shape_of(shape), shape_of(strides), DTYPE_BITS[dtype] // 8
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = width * (reach + 1) if math.prod(shape) else 0
    offset, size = archive.storage(typed(storage.args[2], str))
    if span and width * natural(first) + span > size:
        raise ValueError("it reaches past its storage")
    return Stored(dtype, shape, strides, offset + width * first, span)


def dtype_of(node: Node) -> str:
    """Of a dtype, or of the class of a storage."""
    if dtype := _DTYPES.get(node.name.removesuffix("Storage").lower()):
        return dtype
    raise ValueError(f"its dtype is {node.name}")


def shape_of(value: Node | Sequence[Any]) -> Shape:
    """Of a tuple or a `torch.Size`."""
    sizes = typed(value.args[0] if isinstance(value, Node) else value, list)
    if len(sizes) > limits.DIMENSIONS:
        raise ValueError(f"a shape has more than {limits.DIMENSIONS} dimensions")
    return tuple(map(natural, sizes))
