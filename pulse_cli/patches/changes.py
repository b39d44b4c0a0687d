from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulse_cli.formats.blocks import Mode, decode_block, decode_plain
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.layout import BLOCK, Spec
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.wording import option
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.words import DecodeError, word_format
from pulse_cli.patches.locations import Location, opened_patch
from pulse_cli.stores.urls import StorageOptions


class Change(NamedTuple):
    """New bits at flat indices. Both count words: unsigned integers as wide as the dtype, up to 32 bits."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    indices: NDArray[np.int64]
    values: NDArray[np.unsignedinteger]


def changes(patch: Location, *, storage_options: StorageOptions | None = None) -> Iterator[Change]:
    """The changed tensors of a patch made with `codec="plain"`. No base is needed, and none is checked."""
    with opened_patch(patch, storage_options) as opened:
        if opened.manifest.codec != "plain":
            raise InputError(
                f"{opened.label} decodes only against its base", hint=f"make it with {option('codec', 'plain')}"
            )
        for (_, entry), blocks in zip(opened.manifest.entries(), opened.blocks, strict=True):
            if entry.spec.is_tensor and opened.modes_of(blocks) - {Mode.UNCHANGED}:
                try:
                    delta = Delta.joined(list(_decoded(opened, entry.spec, blocks)))
                except DecodeError as error:
                    raise DamagedError(f"{opened.label} is malformed", detail=str(error)) from None
                yield Change(*entry.spec[:3], delta.indices.astype(np.int64, copy=False), delta.values)


def _decoded(patch: Patch, spec: Spec, blocks: range) -> Iterator[Delta]:
    words = word_format(spec.dtype)
    for start, block in zip(range(0, spec.size, BLOCK), blocks, strict=True):
        size, first = min(BLOCK, spec.size - start), start // words.width
        if patch.modes[block] == Mode.PLAIN:
            positions, values = decode_plain(patch.payload(block), size, words.width)
            yield Delta(positions.astype(np.int64) + first, values.view(words.unsigned))
        elif patch.modes[block] == Mode.DENSE:
            values = np.empty(size, np.uint8)
            decode_block(Mode.DENSE, patch.payload(block), values, words, values)
            yield Delta(np.arange(first, first + size // words.width), values.view(words.unsigned))
        elif patch.modes[block] == Mode.CONTEXT:
            raise DecodeError("a plain patch has a block of the context codec")
