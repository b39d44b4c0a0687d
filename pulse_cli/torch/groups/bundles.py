"""The deltas of many tensors on their way to another rank."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from pulse_cli.kernels.deltas import Delta

_WORTH_OWN_PACK = 1 << 16  # changes


class Bundle(dict[str, Delta]):
    """Small sparse deltas travel end to end, since pickling an array takes longer than copying one of them."""

    def __reduce__(self) -> tuple[Any, ...]:
        whole, alike = {}, dict[object, dict[str, Delta]]()
        for name, delta in self.items():
            if delta.is_whole:
                whole[name] = delta
            else:
                kind = delta.values.dtype, name if len(delta.values) >= _WORTH_OWN_PACK else None
                alike.setdefault(kind, {})[name] = delta
        return _unpacked, (whole, [_Pack.of(deltas) for deltas in alike.values()])


class _Pack(NamedTuple):
    counts: dict[str, int]
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, deltas: dict[str, Delta]) -> "_Pack":
        indices, values, _ = Delta.joined(list(deltas.values()))
        if indices.max(initial=0) < 1 << 32:
            indices = indices.astype(np.uint32)
        return cls({name: len(delta.values) for name, delta in deltas.items()}, indices, values)


def _unpacked(whole: dict[str, Delta], packs: list[_Pack]) -> Bundle:
    bundle = Bundle(whole)
    for counts, narrow, values in packs:
        indices, bounds = narrow.astype(np.int64), pairwise(accumulate(counts.values(), initial=0))
        for name, (first, last) in zip(counts, bounds, strict=True):
            bundle[name] = Delta(indices[first:last], values[first:last])
    return bundle
