"""The envelope of patches and shards: magic, version, payloads, a table of contents, a checksum.

The table comes last, so a container is written in one pass and can go down a pipe.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

import xxhash
import zstandard

from pulse_cli.formats import limits
from pulse_cli.formats.errors import DamagedError, InputError, NewerFormatError
from pulse_cli.formats.layout import Read

Write = Callable[[bytes], object]

_HEAD = struct.Struct("<8sI")
_TABLE_SIZE = struct.Struct("<Q")
_CHECKSUM = 16
_CHUNK = 1 << 20
FIRST_PAYLOAD = _HEAD.size


class Kind(NamedTuple):
    noun: str
    magic: bytes
    newest: int  # every format up to this one is read

    def is_start(self, start: bytes) -> bool:
        """Whether a file that starts so is of this kind, though perhaps cut off or with a bad byte."""
        wrong = sum(found != expected for found, expected in zip(start, self.magic, strict=False))
        return wrong <= (len(start) >= len(self.magic))


class Table(NamedTuple):
    data: bytes
    payloads_end: int
    format: int


class ContainerWriter:
    def __init__(self, kind: Kind, write: Write, format: int = 1) -> None:
        self._write = write
        self._checksum = xxhash.xxh3_128()
        self.size = 0
        self.add(_HEAD.pack(kind.magic, format))

    def add(self, payload: bytes) -> None:
        self._checksum.update(payload)
        self._write(payload)
        self.size += len(payload)

    def finish(self, table: bytes) -> None:
        limits.require(len(table), limits.MANIFEST_BYTES, "the manifest's size")
        frame = zstandard.ZstdCompressor(level=6).compress(table)
        self.add(frame + _TABLE_SIZE.pack(len(frame)))
        self.add(self._checksum.digest())


def read_table(kind: Kind, read: Read, size: int, label: str, *, checksum: bool = True) -> Table:
    """Check a container, with `checksum` every byte."""
    start = read(0, min(size, _HEAD.size))
    if not kind.is_start(start):
        raise InputError(f"{label} is not a pulse {kind.noun}")
    end = size - _CHECKSUM - _TABLE_SIZE.size
    if end < _HEAD.size:
        raise DamagedError(f"{label} is cut off", detail=f"it has only {size} bytes")
    magic, format = _HEAD.unpack(start)
    if magic != kind.magic or not format:
        raise DamagedError(f"{label} is damaged", detail="its first bytes are wrong", hint="fetch or make it again")
    if checksum or format > kind.newest:
        require_intact(read, size, label)
    if format > kind.newest:
        raise NewerFormatError.numbered(label, format, kind.newest)

    (stored,) = _TABLE_SIZE.unpack(read(end, _TABLE_SIZE.size))
    try:
        if stored > min(end - _HEAD.size, limits.MANIFEST_BYTES):
            raise zstandard.ZstdError("it is larger than the file or the limit")
        frame = read(end - stored, stored)
        limits.require(zstandard.frame_content_size(frame), limits.MANIFEST_BYTES, f"the manifest of {label}")
        return Table(zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False), end - stored, format)
    except zstandard.ZstdError as error:
        raise DamagedError(f"{label} has a malformed manifest", detail=str(error)) from None


def require_intact(read: Read, size: int, label: str) -> None:
    checksum, end = xxhash.xxh3_128(), size - _CHECKSUM
    for start in range(0, end, _CHUNK):
        checksum.update(read(start, min(_CHUNK, end - start)))
    if checksum.digest() != read(end, _CHECKSUM):
        hint = "fetch or make it again"
        raise DamagedError(f"{label} is damaged or cut off", detail="its checksum does not match", hint=hint)
