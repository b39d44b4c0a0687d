"""Picks the segment of the base that a segment of the target is coded against.

A poor pick costs bytes and never correctness, so these rules can change without a new format.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import numpy as np

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import read_block
from pulse_cli.checkpoints.names import unwrapped
from pulse_cli.kernels.scratch import Scratch

_MOST_LOOKALIKES = 8
_SAMPLE = 1 << 12
_LARGE_FILE = 1 << 16
_MOST_RENAMED = 64
_MOST_PARTS = 12
_RELATED = 0.25  # of equal bytes; unrelated weights have under a tenth, and a step in FP32 leaves about half

_Key = tuple[str, str, tuple[int, ...]]


def _endings(name: str) -> list[str]:
    """The longest first."""
    parts = name.rsplit(".", _MOST_PARTS)
    return [".".join(parts[start:]) for start in range(len(parts))]


def _numbers(name: str) -> str:
    return ".".join(filter(str.isdigit, name.split(".")))


class Matcher:
    def __init__(self, base: Sequence[tuple[str, Segment]]) -> None:
        self._base, self._buffer = base, Scratch()

    def sources_of(self, target: Sequence[tuple[str, Segment]], skipped: Container[int]) -> list[int | None]:
        """`source_of` for each segment, but None for those at the `skipped` places."""
        is_aligned = self._is_filed_like(target)  # as usual, and then no index is built
        sources: list[int | None] = []
        for place, (path, segment) in enumerate(target):
            spec = segment.spec
            if place in skipped:
                sources.append(None)
            elif is_aligned and spec.size and spec == self._base[place][1].spec:
                sources.append(place)
            else:
                sources.append(self.source_of(path, segment))
        return sources

    def _is_filed_like(self, target: Sequence[tuple[str, Segment]]) -> bool:
        """Whether an equal segment at the same place is sure to be the only namesake in its file."""
        if [path for path, _ in target] != [path for path, _ in self._base]:
            return False
        files = ([segment.spec.name for _, segment in file] for _, file in groupby(self._base, itemgetter(0)))
        return all(len(set(names)) == len(names) for names in files)

    def source_of(self, path: str, segment: Segment) -> int | None:
        """The place in the base's list."""
        spec = segment.spec
        if not spec.size or not self._base:
            return None
        if same_file := self._by_file.get((path, spec.name, spec.dtype)):
            return self._best(path, segment, same_file)
        if same_name := self._by_name.get((unwrapped(spec.name), spec.dtype)):
            return self._best(path, segment, same_name)
        if (renamed := self._renamed(path, segment)) is not None:
            return renamed
        # A tied weight that only the target saves under a second name, or a file that has a new name.
        lookalikes = self._by_shape.get((spec.dtype, spec.shape), [])
        if 0 < len(lookalikes) <= _MOST_LOOKALIKES and spec.size >= _SAMPLE:
            best = self._best(path, segment, lookalikes)
            return best if self._likeness(segment, self._base[best][1]) > 0.5 else None
        return None

    def _renamed(self, path: str, segment: Segment) -> int | None:
        """Of the tensors of its dtype and shape, one whose name ends most alike, if its bytes are alike too."""
        spec = segment.spec
        if not spec.is_tensor:
            return None
        keys = ((ending, spec.dtype, spec.shape) for ending in _endings(spec.name))
        candidates = next((self._by_ending[key] for key in keys if key in self._by_ending), [])
        if len(candidates) > 1:  # a name that changed in its middle still has the number of its layer
            candidates = self._by_numbers.get((_numbers(spec.name), spec.dtype, spec.shape), candidates)
        if not 0 < len(candidates) <= _MOST_RENAMED:
            return None
        best = self._best(path, segment, candidates)
        return best if self._likeness(segment, self._base[best][1]) > _RELATED else None

    @cached_property
    def _by_file(self) -> dict[tuple[str, str, str], list[int]]:
        found = defaultdict(list)
        for number, (path, segment) in enumerate(self._base):
            found[path, segment.spec.name, segment.spec.dtype].append(number)
        return found

    @cached_property
    def _by_name(self) -> dict[tuple[str, str], list[int]]:
        found = defaultdict(list)
        for number, (_, (spec, _, _)) in enumerate(self._base):
            if spec.is_tensor:
                found[unwrapped(spec.name), spec.dtype].append(number)
        return found

    @cached_property
    def _by_shape(self) -> dict[tuple[str, tuple[int, ...]], list[int]]:
        found = defaultdict(list)
        for number, (_, (spec, _, _)) in enumerate(self._base):
            if spec.size >= (_SAMPLE if spec.is_tensor else _LARGE_FILE):
                found[spec.dtype, spec.shape].append(number)
        return found

    @cached_property
    def _by_ending(self) -> dict[_Key, list[int]]:
        return self._tensors_by(_endings)

    @cached_property
    def _by_numbers(self) -> dict[_Key, list[int]]:
        return self._tensors_by(lambda name: [_numbers(name)])

    def _tensors_by(self, keys_of: Callable[[str], Iterable[str]]) -> dict[_Key, list[int]]:
        found: dict[_Key, list[int]] = {}
        for number, (_, (spec, *_)) in enumerate(self._base):
            for key in keys_of(spec.name) if spec.is_tensor else ():
                found.setdefault((key, spec.dtype, spec.shape), []).append(number)
        return found

    def _best(self, path: str, segment: Segment, candidates: list[int]) -> int:
        if len(candidates) == 1:
            return candidates[0]
        return self._most_alike(path, segment, candidates)

    def _most_alike(self, path: str, segment: Segment, candidates: list[int]) -> int:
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
