"""Which payloads of a chain of patches each block must go through, in little memory for any length of chain.

A layer is what one patch does to one block, and names the layer below it. So a view keeps one number for
each block, its top layer, and a patch's manifest can be dropped once its layers are added.
"""

import os
import struct
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from pulse_cli.checkpoints.contents import PayloadRange
from pulse_cli.formats.blocks import Mode
from pulse_cli.formats.layout import Read
from pulse_cli.formats.manifest import Column
from pulse_cli.formats.patch import Patch

INNER, NOTHING = -1, -2
"""In place of a layer's number: the block of the content under all patches, or none at all."""

_ROW = struct.Struct("<qQIIIB")
_COLUMNS = np.dtype({"names": ["below", "offset", "size", "length", "patch", "mode"], "formats": [*_ROW.format[1:]]})
_BYTES_IN_MEMORY = 1 << 20
_CONTEXT = int(Mode.CONTEXT)


class Layer(NamedTuple):
    mode: int
    length: int  # of the block, as this patch leaves it
    payload: Callable[[], bytes]


class Layers:
    """It only grows, so every view that was made of it stays valid. Any thread may read it between additions."""

    def __init__(self) -> None:
        self._reads: list[Read] = []
        self._rows = bytearray()  # the newest; those before them are in the file
        self._file: IO[bytes] | None = None
        self._filed_bytes = 0

    def add(self, patch: Patch, below: Column, lengths: Column, cut: Column) -> Column:
        """Gives the top layer of each of the patch's blocks. `cut` are those that it makes shorter."""
        if len(self._rows) > _BYTES_IN_MEMORY:
            self._move_to_file()
        modes = np.frombuffer(patch.modes, np.uint8)
        is_layer = modes != Mode.UNCHANGED
        is_layer[cut] = True
        blocks = np.flatnonzero(is_layer)
        rows = np.empty(len(blocks), _COLUMNS)
        rows["below"] = np.where(modes == Mode.DENSE, NOTHING, below)[blocks]
        rows["offset"], rows["size"] = patch.offsets[blocks], patch.sizes[blocks]
        rows["length"], rows["patch"], rows["mode"] = lengths[blocks], len(self._reads), modes[blocks]
        tops = below.copy()
        tops[blocks] = (self._filed_bytes + len(self._rows)) // _ROW.size + np.arange(len(blocks))
        self._rows += rows.tobytes()
        self._reads.append(patch.read)
        return tops

    def up_to(self, top: int) -> tuple[int, list[Layer]]:
        """What a block starts from, INNER or NOTHING, and its layers in the order of the patches."""
        layers = []
        while top >= 0:
            top, offset, size, length, patch, mode = self._row(top * _ROW.size)
            layers.append(Layer(mode, length, partial(self._reads[patch], offset, size)))
        return top, layers[::-1]

    def sparse_up_to(self, top: int, length: int) -> tuple[PayloadRange, ...] | None:
        """A block's payloads, if all are sparse over the inner content, and leave it of this length."""
        pieces = []
        while top >= 0:
            top, offset, size, own_length, patch, mode = self._row(top * _ROW.size)
            if mode != _CONTEXT or own_length != length:
                return None
            pieces.append((self._reads[patch], offset, size))
        return tuple(pieces[::-1]) if top == INNER else None

    def _row(self, at: int) -> tuple[int, ...]:
        if self._file and at < self._filed_bytes:
            return _ROW.unpack(os.pread(self._file.fileno(), _ROW.size, at))
        return _ROW.unpack_from(self._rows, at - self._filed_bytes)

    def _move_to_file(self) -> None:
        if not self._file:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the views do
            weakref.finalize(self, self._file.close)
        self._file.write(self._rows)
        self._file.flush()
        self._filed_bytes, self._rows = self._filed_bytes + len(self._rows), bytearray()
