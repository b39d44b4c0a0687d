"""How far weights have moved: the norm of their change, against the norm that they had.

Sums are of float64, and never go through BLAS, whose order depends on its threads. NaN and infinity are left out.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pulse_cli.analysis.values import Floats, Weight, floats
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels.words import Bytes, Positions, word_format

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Movement:
    """The sums of the squares of the changes, and of the weights before them."""

    change: float = 0.0
    weights: float = 0.0

    def __add__(self, other: "Movement") -> "Movement":
        return Movement(self.change + other.change, self.weights + other.weights)

    @property
    def relative(self) -> float | None:
        """None if the weights were all zero and are no longer."""
        if not self.change:
            return 0.0
        return math.sqrt(self.change) / math.sqrt(self.weights) if self.weights else None


def of_block(
    before: Weight, after: Weight, block: int, old: Bytes, new: Bytes, where: Positions, norm: float | None = None
) -> Movement:
    """`where` are the words that differ. `norm` is the `weights` of an earlier result for the same old block."""
    dtype = before.segment.spec.dtype
    with np.errstate(invalid="ignore"):
        was, now = (_picked(side, where, dtype) for side in (old, new))
        if not before.scaling or not after.scaling:
            return Movement(
                _finite_sum((now - was) ** 2), _sum_of_squares(floats(old, dtype)) if norm is None else norm
            )

        starts, old_scales = before.scaling.runs(block * BLOCK, len(old))
        _, new_scales = after.scaling.runs(block * BLOCK, len(old))
        runs = np.searchsorted(starts, where, "right") - 1
        changed = (now * new_scales[runs] - was * old_scales[runs]) ** 2

        # A word that stays the same moves with its scale.
        squares = np.square(floats(old, dtype))  # which are exact for FP8
        squares[np.isnan(squares)] = 0
        weights = np.add.reduceat(squares, starts, dtype=np.float64)
        same = weights - np.bincount(runs, squares[where], len(starts))
        rescaled = np.maximum(same, 0) * (new_scales - old_scales) ** 2
        return Movement(_finite_sum(changed) + _finite_sum(rescaled), _finite_sum(weights * old_scales**2))


def _picked(data: Bytes, where: Positions, dtype: str) -> Doubles:
    words = data.view(word_format(dtype).unsigned)[where]
    return floats(words.view(np.uint8), dtype).astype(np.float64)


def _sum_of_squares(values: Floats) -> float:
    total = float(np.einsum("i,i->", values, values, dtype=np.float64))
    return total if math.isfinite(total) else _sum_of_squares(values[np.isfinite(values)])


def _finite_sum(values: Doubles) -> float:
    return float(values[np.isfinite(values)].sum())
