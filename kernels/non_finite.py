"""Finds NaN and infinity by their bits."""

from typing import NamedTuple

import numpy as np

from pulse_cli.kernels.words import Bytes


class _Floats(NamedTuple):
    """Words of `width` bytes, which are not finite from the magnitude `least` on."""

    width: int
    least: int


_SIGNED = {
    "BF16": _Floats(2, 0x7F80),
    "F16": _Floats(2, 0x7C00),
    **dict.fromkeys(["F32", "C64"], _Floats(4, 0x7F80_0000)),
    "F64": _Floats(8, 0x7FF0 << 48),
    "F8_E4M3": _Floats(1, 0x7F),
    "F8_E5M2": _Floats(1, 0x7C),
}
_ONE_NAN = {"F8_E4M3FNUZ": 0x80, "F8_E5M2FNUZ": 0x80, "F8_E8M0": 0xFF}  # F4 and F6 have none


NO_SUSPECT = 0xFFFF_FFFF


def least_suspect(dtype: str) -> int:
    """A block has no NaN or infinity if all its words, of up to 4 bytes, are of a smaller magnitude than this."""
    if dtype in _SIGNED:
        width, least = _SIGNED[dtype]
        return least >> 32 if width == 8 else least
    return 0 if dtype in _ONE_NAN else NO_SUSPECT


def count_new(base: Bytes | None, target: Bytes, dtype: str) -> int:
    """How many of the target's values are NaN or infinite, and not the same in the base."""
    if dtype in _ONE_NAN:
        words, found = target, target == _ONE_NAN[dtype]
    elif dtype in _SIGNED:
        width, least = _SIGNED[dtype]
        words, sign = target.view(f"<u{width}"), 1 << (8 * width - 1)
        # The signed maximum is the largest positive value, and the unsigned one the largest negative.
        # Neither allocates, and both release the GIL.
        if target.view(f"<i{width}").max(initial=0) < least and words.max(initial=0) < sign | least:
            return 0
        found = words & (sign - 1) >= least
    else:
        return 0
    return int(np.count_nonzero(found if base is None else found & (words != base.view(words.dtype))))


def has_nan(target: Bytes, dtype: str) -> bool:
    """For a block that is known to hold NaN or infinity."""
    if dtype not in _SIGNED or dtype == "F8_E4M3":  # these have no infinity
        return True
    width, infinity = _SIGNED[dtype]
    return bool((target.view(f"<u{width}") & ((1 << (8 * width - 1)) - 1) > infinity).any())
