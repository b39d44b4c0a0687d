"""How the kernels see a tensor: as raw bytes, cut into words that have an exponent or none."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Positions = NDArray[np.uint32]


class DecodeError(ValueError):
    """A payload is damaged, or was made for another base."""


class WordFormat(NamedTuple):
    """A word of `width` bytes, whose exponent is `(word >> shift) & mask`."""

    width: int
    shift: int = 0
    mask: int = 0

    @property
    def unsigned(self) -> str:
        """The NumPy dtype that shows one word's bits."""
        return f"<u{self.width}"


BYTE = WordFormat(1)
BF16 = WordFormat(2, 7, 0xFF)
F32 = WordFormat(4, 23, 0xFF)

# Part of the patch format: a dtype that is missing here stays plain bytes for good.
_FORMATS = {
    "BF16": BF16,
    "F16": WordFormat(2, 10, 0x1F),
    **dict.fromkeys(["F32", "C64"], F32),
    **dict.fromkeys(["F8_E4M3", "F8_E4M3FNUZ"], WordFormat(1, 3, 0x0F)),
    **dict.fromkeys(["F8_E5M2", "F8_E5M2FNUZ"], WordFormat(1, 2, 0x1F)),
    **dict.fromkeys(["I16", "U16"], WordFormat(2)),
    **dict.fromkeys(["I32", "U32", "I64", "U64", "F64"], WordFormat(4)),
}


def word_format(dtype: str) -> WordFormat:
    return _FORMATS.get(dtype, BYTE)


def as_bytes(data: bytes | bytearray | memoryview) -> Bytes:
    return np.frombuffer(data, np.uint8)
