"""Counts the changes between checkpoints by the base's exponent and by ULPs, and measures how far each tensor moves."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pulse_cli.analysis import movement
from pulse_cli.analysis.movement import Movement
from pulse_cli.analysis.values import Weight, Weights
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import read_block
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.sparse_reference import exponents, steps_between
from pulse_cli.kernels.words import Bytes, Positions, WordFormat, word_format
from pulse_cli.patches.matching import Matcher
from pulse_cli.pools import Threads

_NEVER_WEIGHTS = ("BOOL", "I64", "U64")  # masks, indices and counters


@dataclass
class Census:
    """Float weights and their changes by unbiased exponent; and changes by the bit length of ULPs moved - 1."""

    weights: Counter[int] = field(default_factory=Counter)
    changed: Counter[int] = field(default_factory=Counter)
    step_sizes: Counter[int] = field(default_factory=Counter)

    def add(self, other: "Census") -> None:
        for name, counts in vars(other).items():
            vars(self)[name].update(counts)


class Step(NamedTuple):
    """Movements are by the target's names. The `unmeasured` tensors may be weights, and lack one or both."""

    census: Census
    moved: dict[str, Movement]
    moved_since_first: dict[str, Movement]
    unmeasured: list[str]


class _Pair(NamedTuple):
    """An earlier tensor, with its place in its checkpoint; and it and the later one as weights, if they compare."""

    place: int
    segment: Segment
    weights: tuple[Weight, Weight] | None


class Surveyor:
    """Compares each target with its base and with the first checkpoint, in one pass."""

    def __init__(self, first: Checkpoint, threads: Threads) -> None:
        self._first, self._threads = first, threads
        self._first_norms: dict[tuple[int, int], float] = {}  # by segment and block
        self._old, self._new = Scratch(), Scratch()

    def step(self, base: Checkpoint, target: Checkpoint) -> Step:
        tensors = [(path, new) for path, new in target.segments() if new.spec.is_tensor and new.spec.size]
        weights, is_first = Weights(target), base is self._first
        in_base = _pairs(base, tensors, weights)
        in_first = in_base if is_first else _pairs(self._first, tensors, weights)
        sizes = [new.spec.size if word_format(new.spec.dtype).mask else 0 for _, new in tensors]

        def survey(at: int, block: int) -> tuple[str, Census, Movement | None, Movement | None]:
            after, before, first = tensors[at][1], in_base[at], in_first[at]
            new = read_block(after.content, block, self._new)
            census, moved = self._compare(before, block, new, is_first=is_first, is_counted=True)
            if is_first:
                return after.spec.name, census, moved, moved
            return after.spec.name, census, moved, self._compare(first, block, new, is_first=True, is_counted=False)[1]

        total = Census()
        by_step, since_first = defaultdict[str, Movement](Movement), defaultdict[str, Movement](Movement)
        with self._threads.blocks("count", sizes, survey) as results:
            for name, census, *movements in results:  # in order, so the sums do not depend on the threads
                total.add(census)
                for sums, moved in zip((by_step, since_first), movements, strict=True):
                    if moved:
                        sums[name] += moved
        names = (new.spec.name for _, new in tensors if new.spec.dtype not in _NEVER_WEIGHTS)
        measured = weights.scale_names | (by_step.keys() & since_first.keys())
        return Step(total, dict(by_step), dict(since_first), [name for name in names if name not in measured])

    def _compare(
        self, pair: _Pair | None, block: int, new: Bytes, *, is_first: bool, is_counted: bool
    ) -> tuple[Census, Movement | None]:
        if pair is None:
            return Census(), None
        words, old = word_format(pair.segment.spec.dtype), read_block(pair.segment.content, block, self._old)
        where, moved = kernel().differences(old, new, words.width), None
        if pair.weights:
            norms = self._first_norms if is_first else {}
            moved = movement.of_block(*pair.weights, block, old, new, where, norms.get((pair.place, block)))
            norms[pair.place, block] = moved.weights
        return _count(old, new, where, words) if is_counted else Census(), moved


def _pairs(base: Checkpoint, tensors: list[tuple[str, Segment]], weights: Weights) -> list[_Pair | None]:
    """For each of the target's tensors."""
    old = list(base.segments())
    matcher, old_weights = Matcher(old), Weights(base)

    def pair(path: str, new: Segment) -> _Pair | None:
        place = matcher.source_of(path, new)
        if place is None or (segment := old[place][1]).spec.size != new.spec.size:
            return None
        before, after = old_weights.of(*old[place]), weights.of(path, new)
        if before and after and before.tiling == after.tiling and new.spec.name not in weights.scale_names:
            return _Pair(place, segment, (before, after))
        return _Pair(place, segment, None)

    return [pair(path, new) for path, new in tensors]


def _count(old: Bytes, new: Bytes, where: Positions, words: WordFormat) -> Census:
    exponent, bias = exponents(old, words), words.mask >> 1
    was, now = (side.view(words.unsigned)[where].astype(np.int64) for side in (old, new))
    ulps = abs(steps_between(was, now, words))
    return Census(_counted(exponent, bias), _counted(exponent[where], bias), _counted(np.frexp(ulps - 1)[1], 0))


def _counted(values: np.ndarray, bias: int) -> Counter[int]:
    return Counter({value - bias: count for value, count in enumerate(np.bincount(values).tolist()) if count})
