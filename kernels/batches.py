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

FilePlace = tuple[int, int]
"""The descriptor of a file that is open for writing, and an offset in it."""


class Scanned(NamedTuple):
    """The blocks that one call has made. The arrays last until the thread's next call."""

    digests: list[bytes]
    size: int
    data: Bytes  # all of them end to end, or empty if they were not kept
    changes: Delta | None  # if they were listed, the words that the payloads change
    replaced: np.ndarray | None  # if they were kept too, what those words were
    result: int | None  # for an edit, the journal's digest of all the blocks


class Batches(ABC):
    """The calls of one pass, with their buffers. Any thread may make them.

    A call stops before a block that cannot be made, and may stop when its buffers are full.
    """

    @abstractmethod
    def scan(
        self, recipes: Sequence[Recipe], *, keep: bool, list_changes: bool, is_edit: bool = False
    ) -> Scanned | None:
        """None if the first block cannot be made. To list changes, the blocks must have words of one width.

        An edit lists changes and does not keep. But a block that is smaller whole comes alone, and is kept.
        """

    @abstractmethod
    def write(self, recipes: Sequence[Recipe], place: FilePlace) -> list[bytes]:
        """The digests of the blocks that it has written, end to end."""

    @abstractmethod
    def edit(self, place: FilePlace, size: int, changes: Delta) -> bool:
        """Write sparse changes with uint32 indices into a range of a file. False if it could not write all."""

    @abstractmethod
    def encode(self, codings: Sequence[Coding]) -> tuple[list[Encoding], tuple[Bytes, Bytes] | None]:
        """It also stops after a block that may be smaller dense or may hold a NaN.

        Then it also gives that last block, of the base and of the target.
        """
