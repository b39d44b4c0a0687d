"""Counts the changes between two checkpoints by the base's exponent, and by how far they move."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import read_block
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.sparse_reference import exponents, steps_between
from pulse_cli.kernels.words import word_format
from pulse_cli.patches.matching import Matcher
from pulse_cli.pools import Threads


@dataclass
class Census:
    """Float weights and their changes by unbiased exponent; and changes by the bit length of ULPs moved - 1."""

    weights: Counter[int] = field(default_factory=Counter)
    changed: Counter[int] = field(default_factory=Counter)
    step_sizes: Counter[int] = field(default_factory=Counter)

    def add(self, other: "Census") -> None:
        for name, counts in vars(other).items():
            vars(self)[name].update(counts)


def _pairs(base: Checkpoint, target: Checkpoint) -> list[tuple[Segment, Segment]]:
    old = list(base.segments())
    matcher = Matcher(old)
    sources = ((matcher.source_of(path, new), new) for path, new in target.segments() if new.spec.is_tensor)
    return [(old[at][1], new) for at, new in sources if at is not None and old[at][1].spec.size == new.spec.size]


def take_census(base: Checkpoint, target: Checkpoint, threads: Threads) -> Census:
    pairs = [pair for pair in _pairs(base, target) if word_format(pair[1].spec.dtype).mask]
    old_buffer, new_buffer = Scratch(), Scratch()

    def count(pair: int, block: int) -> Census:
        before, after = pairs[pair]
        words = word_format(after.spec.dtype)
        old, new = read_block(before.content, block, old_buffer), read_block(after.content, block, new_buffer)
        where, exponent = kernel().differences(old, new, words.width), exponents(old, words)
        was, now = (side.view(words.unsigned)[where].astype(np.int64) for side in (old, new))
        moved = abs(steps_between(was, now, words))
        bias = words.mask >> 1
        return Census(_counted(exponent, bias), _counted(exponent[where], bias), _counted(np.frexp(moved - 1)[1], 0))

    total = Census()
    with threads.blocks("count", [new.spec.size for _, new in pairs], count) as results:
        for census in results:
            total.add(census)
    return total


def _counted(values: np.ndarray, bias: int) -> Counter[int]:
    return Counter({value - bias: count for value, count in enumerate(np.bincount(values).tolist()) if count})
