"""The one type for changes to a run of words: new values, which can be written any number of times."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_NO_INDICES = np.empty(0, np.int64)


class Delta(NamedTuple):
    """Sparse: `values` go to the rising `indices`. Whole: there are no indices, and a value for every word.

    Sparse deltas can merge into one that is smaller whole, though only the base could fill its gaps.
    Then `marks` has a bit for each word, which is set if its value counts.
    """

    indices: NDArray[Any]  # int64, or uint32 within a block or a page
    values: np.ndarray
    marks: NDArray[np.uint8] | None = None

    @classmethod
    def whole(cls, values: np.ndarray) -> "Delta":
        return cls(_NO_INDICES, values)

    @classmethod
    def joined(cls, pieces: Sequence["Delta"]) -> "Delta":
        """One or more sparse deltas, end to end."""
        if len(pieces) == 1:
            return pieces[0]
        indices = np.concatenate([piece.indices for piece in pieces])
        return cls(indices, np.concatenate([piece.values for piece in pieces]))

    @property
    def is_empty(self) -> bool:
        return not len(self.values)

    @property
    def is_whole(self) -> bool:
        return len(self.values) > len(self.indices)

    @property
    def needs_base(self) -> bool:
        return not self.is_whole or self.marks is not None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    def then(self, later: "Delta", words: int) -> "Delta":
        """One delta that does both, to a run of this many words. Neither is changed, but one may be the result."""
        if self.is_empty or not later.needs_base:
            return later
        if later.is_empty:
            return self
        later = later._replace(values=later.values.view(self.values.dtype))  # torch's words are signed, and ours not
        if not self.is_whole and not later.is_whole:
            union = _union(self, later)
            if is_worth_indices(len(union.indices), words, union.values.itemsize):
                return union
        values = self._spread(words)
        if later.is_whole:
            np.copyto(values, later.values, where=later.mask(0, words))
        else:
            values[later.indices] = later.values
        if not self.needs_base:
            return Delta.whole(values)
        return Delta(_NO_INDICES, values, self._marks(words) | later._marks(words))

    def split(self, sizes: Sequence[int]) -> list["Delta"]:
        """The deltas of runs of these sizes, which lie end to end in this one's. It must have no marks."""
        if len(sizes) == 1:
            return [self]
        starts = np.cumsum([0, *sizes])
        if self.is_whole:
            return [Delta.whole(values) for values in np.split(self.values, starts[1:-1])]
        cuts = self.indices.searchsorted(starts)
        indices = self.indices - np.repeat(starts[:-1], np.diff(cuts))
        return [Delta(indices[first:last], self.values[first:last]) for first, last in pairwise(cuts.tolist())]

    def mask(self, start: int, count: int) -> NDArray[np.bool_]:
        """The marks of some words, from a multiple of 8 on."""
        assert self.marks is not None
        return np.unpackbits(self.marks[start // 8 :], count=count).view(np.bool_)

    def _spread(self, words: int) -> np.ndarray:
        if self.is_whole:
            return self.values.copy()
        values = np.zeros(words, self.values.dtype)
        values[self.indices] = self.values
        return values

    def _marks(self, words: int) -> NDArray[np.uint8]:
        if self.marks is not None:
            return self.marks
        mask = np.zeros(words, np.bool_)
        mask[self.indices] = True
        return np.packbits(mask)


def is_worth_indices(changes: int, words: int, width: int, index_width: int = 8) -> bool:
    """Whether the sparse form is the smaller."""
    return changes * (index_width + width) < words * width


def _union(earlier: Delta, later: Delta) -> Delta:
    indices = np.concatenate([earlier.indices, later.indices])
    order = np.argsort(indices, kind="stable")  # which merges two sorted runs in one pass
    indices = indices[order]
    is_last = np.append(indices[1:] != indices[:-1], True)
    return Delta(indices[is_last], np.concatenate([earlier.values, later.values])[order[is_last]])
