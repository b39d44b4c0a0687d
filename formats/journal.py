"""The journal of an update in place: absolute values, so that it can be replayed any number of times.

A half-written block has lost the exponents that a patch needs; these edits need nothing.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import xxhash

from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.words import Bytes, as_bytes

UNDIGESTED_START = 8
"""An edit's result leaves out this many bytes, where a file's mark may stand."""

_HEAD = struct.Struct("<IQIIQ")


def result_digest(pieces: Iterable[Bytes]) -> int:
    """Of bytes that lie end to end. kernels/c/batch.c has a twin."""
    digest, skipped = xxhash.xxh3_64(), UNDIGESTED_START
    for piece in pieces:
        digest.update(piece[skipped:].data)
        skipped = max(skipped - len(piece), 0)
    return digest.intdigest()


class Edit(NamedTuple):
    """A delta of a block of a file, or of many in a row. Its indices are of 32 bits."""

    file: int
    offset: int
    size: int
    delta: Delta
    result: int  # the digest of the block afterwards

    def pack(self) -> list[memoryview]:
        """The parts to write end to end. Joining them would hold the GIL."""
        head = _HEAD.pack(self.file, self.offset, self.size, len(self.delta.indices), self.result)
        columns = [column.view(np.uint8).data for column in (self.delta.indices, self.delta.values)]
        checksum = xxhash.xxh3_64(head)
        for column in columns:
            checksum.update(column)
        return [memoryview(checksum.digest() + head), *columns]

    @staticmethod
    def is_intact(data: bytes) -> bool:
        return xxhash.xxh3_64_digest(memoryview(data)[8:]) == data[:8]

    @staticmethod
    def unpack(data: bytes) -> "Edit":
        file, offset, size, count, result = _HEAD.unpack_from(data, 8)
        body = as_bytes(data)[8 + _HEAD.size :]
        indices, values = body[: 4 * count].view(np.uint32), body[4 * count :]
        delta = Delta(indices, values.view(f"<u{len(values) // count}")) if count else Delta.whole(values)
        return Edit(file, offset, size, delta, result)


@dataclass(frozen=True)
class Plan:
    """What an update does to each file. Writing it is the commit."""

    KIND: ClassVar[str] = "Plan"
    edited: dict[str, str]  # with the first bytes of each file, in hex; they are written last
    numbered: list[str]  # the files that edits refer to
    replaced: list[str]
    removed: list[str]
    edit_sizes: list[int]
