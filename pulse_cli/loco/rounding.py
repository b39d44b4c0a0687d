"""Tells FP32 masters from weights that have been through half precision, whose rounding would pass for an update."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pulse_cli.kernels.loco_reference import Floats, bf16_bits, widened

Evidence = NDArray[np.float64]

_SAMPLE = 1 << 14  # weights of each page
_BEYOND_FP16 = 0x1FFF  # the mantissa bits that neither FP16 nor BF16 has
_FEWEST, _SIGMAS = 256, 8


@np.errstate(all="ignore")
def evidence_of(start: Floats, trained: Floats) -> Evidence:
    """Sums over a sample of one page."""
    every = slice(None, None, len(start) // _SAMPLE | 1)
    start, trained = start[every].copy(), trained[every].copy()
    is_fine = (start.view(np.uint32) & _BEYOND_FP16 != 0) & (trained != 0)
    is_coarse = is_fine & (trained.view(np.uint32) & _BEYOND_FP16 == 0)
    error = (widened(bf16_bits(start)) - start).astype(np.float64)
    along = (trained - start) * error
    return np.array([is_fine.sum(), is_coarse.sum(), along.sum(), np.square(error).sum(), np.square(along).sum()])


def has_been_rounded(pages: Iterable[Evidence]) -> bool:
    """Either the fine bits are gone, or the update holds the error of rounding the start to BF16, once."""
    fine, coarse, along, error, noise = sum(pages, np.zeros(5))
    holds_the_error = 0.75 * error < along < 1.25 * error and along**2 > _SIGMAS**2 * noise
    return bool(fine >= _FEWEST and (coarse > fine / 2 or holds_the_error))
