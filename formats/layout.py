"""A file is a run of segments: tensors, or opaque bytes. A segment is a run of blocks."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

from pulse_cli.formats import limits
from pulse_cli.formats.fields import check_naturals, check_typed, from_columns
from pulse_cli.kernels.words import word_format

BLOCK = 2 << 20

Read = Callable[[int, int], bytes]
"""Takes an offset and a size, and gives exactly those bytes."""

# In the order of the safetensors library, which writes the later dtypes first.
DTYPE_BITS = {
    **{"BOOL": 8, "F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "U8": 8, "I8": 8},
    **dict.fromkeys(["F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8),
    **dict.fromkeys(["I16", "U16", "F16", "BF16"], 16),
    **dict.fromkeys(["I32", "U32", "F32"], 32),
    **dict.fromkeys(["C64", "F64", "I64", "U64"], 64),
}


class Spec(NamedTuple):
    """What a segment is. Opaque bytes have no name and no dtype; `size` is in bytes."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    size: int

    @property
    def is_tensor(self) -> bool:
        return bool(self.dtype)

    @property
    def elements(self) -> int:
        return math.prod(self.shape) if self.dtype else 0

    @property
    def words(self) -> int:
        return self.size // word_format(self.dtype).width


def word_counts(specs: Sequence[Spec]) -> list[int]:
    widths = {dtype: word_format(dtype).width for dtype in {spec.dtype for spec in specs}}
    return [spec.size // widths[spec.dtype] for spec in specs]


def opaque(size: int) -> Spec:
    return Spec("", "", (), size)


def tensor(name: str, dtype: str, shape: tuple[int, ...]) -> Spec:
    return Spec(name, dtype, shape, math.prod(shape) * DTYPE_BITS[dtype] // 8)


def checked_spec(name: Any, dtype: Any, shape: Any, size: Any) -> Spec:
    return checked_specs([name], [dtype], [shape], [size])[0]


def checked_specs(
    names: Sequence[Any], dtypes: Sequence[Any], shapes: Sequence[Any], sizes: Sequence[Any]
) -> list[Spec]:
    """Specs from columns of untrusted values. Raises ValueError."""
    check_typed(shapes, list)
    if max(map(len, shapes), default=0) > limits.DIMENSIONS:
        raise ValueError(f"a shape has more than {limits.DIMENSIONS} dimensions")
    check_typed([*names, *dtypes], str)
    check_naturals([*chain.from_iterable(shapes), *sizes])
    shapes = list(map(tuple, shapes))
    one_name_of = dict(zip(zip(dtypes, shapes, sizes, strict=True), names, strict=True))  # most tensors are alike
    for (dtype, shape, size), name in one_name_of.items():
        if dtype in DTYPE_BITS and math.prod(shape) * DTYPE_BITS[dtype] != 8 * size:
            raise ValueError(f"tensor {name} has {size} bytes, which does not fit {dtype} {list(shape)}")
    return from_columns(Spec, names, dtypes, shapes, sizes)


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def with_gaps(tensors: Iterable[tuple[int, Spec]], size: int) -> list[Spec]:
    """The layout of a file that holds these tensors at these offsets. Raises ValueError."""
    layout, end = [], 0
    for offset, spec in sorted(tensors, key=lambda placed: (placed[0], placed[1].size)):
        if offset < end or offset + spec.size > size:
            raise ValueError(f"tensor {spec.name} overlaps another or the end of the file")
        layout += [opaque(offset - end), spec] if offset > end else [spec]
        end = offset + spec.size
    return [*layout, opaque(size - end)] if size > end else layout
