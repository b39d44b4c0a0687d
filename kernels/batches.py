"""Many blocks in one native call, which holds no GIL. c/batch.h says what the calls do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.words import Bytes, WordFormat

# These are made for each block, where a NamedTuple would cost more than all the rest.

Origin = tuple[bytes | Bytes, int, int, bool]
"""A file's path or memory; an offset in it; the block's size; and whether FP32 lies there, to be rounded to BF16."""

Recipe = tuple[Origin, WordFormat, tuple[bytes, ...]]
"""How to make one block: sparse payloads, decoded in turn over its origin."""

Coding = tuple[Recipe, Recipe, WordFormat, int]
"""A base's block and a target's, their words, and the magnitude from which a word may be NaN or infinite."""

Encoding = tuple[bytes | None, int, bytes, bytes]
"""What `Kernel.encode` gives, and the digests of the base's block and of the target's."""


class Scanned(NamedTuple):
    """The arrays last until the thread's next call."""

    digests: list[bytes]
    data: Bytes  # if the blocks were kept, all of them end to end
    changes: Delta | None  # if they were listed, the words of `data` that the payloads change
    replaced: np.ndarray | None  # and what those words were


class Batches(ABC):
    """The calls of one pass, with their buffers. Any thread may make them."""

    @abstractmethod
    def scan(self, recipes: Sequence[Recipe], *, keep: bool, list_changes: bool) -> Scanned | None:
        """None if a block cannot be made. To list changes, the blocks are kept, and must have words of one width."""

    @abstractmethod
    def encode(self, codings: Sequence[Coding]) -> tuple[list[Encoding], tuple[Bytes, Bytes] | None]:
        """It stops before a block that cannot be made, and after one that may be smaller dense or may hold a NaN.

        Then it also gives that last block, of the base and of the target.
        """
