"""Picks the segment of the base that a segment of the target is coded against.

A poor pick costs bytes and never correctness, so these rules can change without a new format.
"""

import posixpath
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import read_block
from pulse_cli.checkpoints.names import unwrapped
from pulse_cli.kernels.scratch import Scratch

_MOST_LOOKALIKES = 8
_SAMPLE = 1 << 12
_LARGE_FILE = 1 << 16


class Matcher:
    def __init__(self, base: Sequence[tuple[str, Segment]]) -> None:
        self._base, self._buffer = base, Scratch()
        self._by_file: dict[tuple[str, str, str], list[int]] = defaultdict(list)
        self._by_name: dict[tuple[str, str], list[int]] = defaultdict(list)
        self._by_shape: dict[tuple[str, tuple[int, ...]], list[int]] = defaultdict(list)
        for number, (path, (spec, *_)) in enumerate(base):
            self._by_file[path, spec.name, spec.dtype].append(number)
            if spec.is_tensor:
                self._by_name[unwrapped(spec.name), spec.dtype].append(number)
            if spec.size >= (_SAMPLE if spec.is_tensor else _LARGE_FILE):
                self._by_shape[spec.dtype, spec.shape].append(number)

    def source_of(self, path: str, segment: Segment) -> int | None:
        """The place in the base's list."""
        spec = segment.spec
        if not spec.size:
            return None
        if same_file := self._by_file.get((path, spec.name, spec.dtype)):
            return self._best(path, segment, same_file)
        if same_name := self._by_name.get((unwrapped(spec.name), spec.dtype)):
            return self._best(path, segment, same_name)
        # A tied weight that only the target saves under a second name, or a file that has a new name.
        lookalikes = self._by_shape.get((spec.dtype, spec.shape), [])
        if 0 < len(lookalikes) <= _MOST_LOOKALIKES and spec.size >= _SAMPLE:
            best = self._best(path, segment, lookalikes)
            return best if self._likeness(segment, self._base[best][1]) > 0.5 else None
        return None

    def _best(self, path: str, segment: Segment, candidates: list[int]) -> int:
        if len(candidates) == 1:
            return candidates[0]

        def distance(number: int) -> tuple[int, bool]:
            other_path, other = self._base[number]
            return abs(other.spec.size - segment.spec.size), posixpath.basename(other_path) != posixpath.basename(path)

        nearest = sorted(candidates, key=distance)
        return max(nearest[:_MOST_LOOKALIKES], key=lambda number: self._likeness(segment, self._base[number][1]))

    def _likeness(self, first: Segment, second: Segment) -> float:
        """The share of equal bytes at the start."""
        if not (size := min(first.spec.size, second.spec.size, _SAMPLE)):
            return 0.0
        samples = [read_block(segment.content, 0, self._buffer)[:size].copy() for segment in (first, second)]
        return float(np.mean(samples[0] == samples[1]))
