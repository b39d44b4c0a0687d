"""Where a segment's bytes come from. All are read block by block, from any thread."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from pulse_cli.checkpoints.places import Place
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import BLOCK, Read, block_count
from pulse_cli.kernels.batches import Origin
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Bytes, WordFormat

PayloadRange = tuple[Read, int, int]
"""A sparse payload that is not read yet: its patch, offset and size."""

Route = tuple[Origin, WordFormat, tuple[PayloadRange, ...]]
"""A recipe whose payloads are not read yet."""


class Content(Protocol):
    size: int

    def block(self, index: int, buffer: Bytes) -> Bytes:
        """One block: in `buffer`, which has its size, or in memory that must not be changed."""
        ...


class Overlay:
    """A content that is decoded from another, block by block. It is no ABC, whose `isinstance` is slow."""

    size: int
    inner: Content

    @abstractmethod
    def block(self, index: int, buffer: Bytes, below: Bytes | None = None) -> Bytes:
        """`below` is the inner content's block, if the caller has read it already."""

    @abstractmethod
    def route(self, index: int) -> Route | None:
        """None unless the block is sparse payloads over an origin of its own size."""


def read_block(content: Content, index: int, scratch: Scratch) -> Bytes:
    return content.block(index, scratch.take(min(BLOCK, content.size - index * BLOCK)))


def blocks_of(content: Content) -> Iterator[Bytes]:
    """Each is valid until the next."""
    scratch = Scratch()
    return (read_block(content, index, scratch) for index in range(block_count(content.size)))


def read_into(content: Content, out: Bytes) -> None:
    for index in range(block_count(content.size)):
        copy_block(content, index, out[index * BLOCK : (index + 1) * BLOCK])


def copy_block(content: Content, index: int, out: Bytes) -> None:
    if (block := content.block(index, out)) is not out:
        out[:] = block


def read_all(content: Content) -> bytes:
    data = np.empty(content.size, np.uint8)
    read_into(content, data)
    return data.tobytes()


class InputFile:
    """A file that must not change while it is in use.

    It is read and not mapped: a mapping shows later writes, and dies when the file is cut.
    It is opened for each read, so any number of files can be in use at once.
    """

    shown: Place
    path: Place
    encoded_path: bytes | None  # if native code can read it

    def __init__(self, path: Path) -> None:
        self._real = Path(os.path.realpath(path))
        self.shown, self.path, self.encoded_path = path, self._real, bytes(self._real)
        status = self._real.stat()
        self.size, self._stamp = status.st_size, _stamp(status)

    def read(self, offset: int, size: int) -> bytes:
        descriptor = self._open()
        try:
            if len(data := os.pread(descriptor, size, offset)) == size:
                return data
        finally:
            os.close(descriptor)
        self.read_into(offset, memoryview(whole := bytearray(size)))  # some mounts give short reads
        return bytes(whole)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        descriptor = self._open()
        try:
            while buffer:
                if not (count := os.preadv(descriptor, [buffer], offset)):
                    raise self._changed()
                buffer, offset = buffer[count:], offset + count
        finally:
            os.close(descriptor)

    def part(self, offset: int, size: int) -> "FileRange":
        """For a reader that goes on elsewhere, so that nothing is fetched ahead beyond it."""
        return FileRange(self, offset, size)

    def _open(self) -> int:
        try:
            return os.open(self._real, os.O_RDONLY)
        except FileNotFoundError:
            raise self._changed() from None
        except PermissionError:
            raise InputError(f"cannot read {self.shown}: permission denied") from None

    def check_unchanged(self) -> None:
        if not self._real.exists() or _stamp(self._real.stat()) != self._stamp:
            raise self._changed()

    def _changed(self) -> InputError:
        return InputError(f"{self.shown} changed while it was read", hint="wait until it is saved, and run again")


def open_input(path: Place) -> InputFile:
    file: InputFile = InputFile(path) if isinstance(path, Path) else path.tree.open(path)
    return file


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class FileRange:
    __slots__ = ("file", "offset", "size")

    def __init__(self, file: InputFile, offset: int, size: int) -> None:
        self.file, self.offset, self.size = file, offset, size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FileRange) and self._place() == other._place()

    def _place(self) -> tuple[Place, int, int]:
        return self.file.path, self.offset, self.size

    def block(self, index: int, buffer: Bytes) -> Bytes:
        self.file.read_into(self.offset + index * BLOCK, buffer.data)
        return buffer

    def read_into(self, offset: int, buffer: Bytes) -> None:
        self.file.read_into(self.offset + offset, buffer.data)


class Memory:
    def __init__(self, data: Bytes) -> None:
        self.data, self.size = data, len(data)

    def block(self, index: int, buffer: Bytes) -> Bytes:
        return self.data[index * BLOCK : (index + 1) * BLOCK]


class Zeros:
    def __init__(self, size: int) -> None:
        self.size = size

    def block(self, index: int, buffer: Bytes) -> Bytes:
        buffer[:] = 0
        return buffer


class Resized:
    """Another content, cut short or filled up with zeros."""

    def __init__(self, inner: Content, size: int) -> None:
        self.inner, self.size = inner, size

    def block(self, index: int, buffer: Bytes) -> Bytes:
        length = min(BLOCK, self.inner.size - index * BLOCK)
        if length == len(buffer):
            return self.inner.block(index, buffer)
        if length > len(buffer):
            buffer[:] = self.inner.block(index, np.empty(length, np.uint8))[: len(buffer)]
            return buffer
        if length > 0:
            copy_block(self.inner, index, buffer[:length])
        buffer[max(length, 0) :] = 0
        return buffer


class RoundedToBf16:
    _floats = Scratch()

    def __init__(self, inner: Content) -> None:
        self.inner, self.size = inner, inner.size // 2

    def block(self, index: int, buffer: Bytes) -> Bytes:
        for half, start in enumerate(range(0, len(buffer), BLOCK // 2)):
            floats = read_block(self.inner, 2 * index + half, self._floats)
            kernel().round_to_bf16(floats, buffer[start : start + BLOCK // 2])
        return buffer


def origin_of(content: Content, index: int) -> Origin | None:
    """Where a block lies, if native code can take it from there. A subclass might read it otherwise."""
    start = index * BLOCK
    rest, is_rounded = content.size - start, False
    size = rest if rest < BLOCK else BLOCK  # a call of `min` is slow, and this runs for every block
    if type(content) is RoundedToBf16:
        content, start, is_rounded = content.inner, 2 * start, True
    if type(content) is FileRange and content.file.encoded_path:
        return content.file.encoded_path, content.offset + start, size, is_rounded
    return (content.data, start, size, is_rounded) if type(content) is Memory else None


def file_behind(content: object) -> Place | None:
    """The file that a content is read from, through any views of it."""
    while hasattr(content, "inner"):
        content = content.inner
    return content.file.path if isinstance(content, FileRange) else None
