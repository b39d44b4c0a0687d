"""One block of a patch: unchanged, sparse or dense, whichever is smallest."""

from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels import dense
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.words import Bytes, DecodeError, Positions, WordFormat

Codec = Literal["context", "plain"]

_ANY_BASE = np.zeros(BLOCK, np.uint8)  # words without an exponent are all of one class


class Mode(IntEnum):
    UNCHANGED = 0
    CONTEXT = 1
    PLAIN = 2
    DENSE = 3


class Coded(NamedTuple):
    mode: Mode
    payload: bytes
    changed: int


UNCHANGED = Coded(Mode.UNCHANGED, b"", 0)


def encode_block(base: Bytes | None, target: Bytes, words: WordFormat, codec: Codec) -> Coded:
    if base is None:
        return Coded(Mode.DENSE, dense.compress(target, words.width), len(target) // words.width)
    if codec == "context":
        return smallest(Mode.CONTEXT, *kernel().encode(base, target, words), target, words)
    return smallest(Mode.PLAIN, *_encode_plain(base, target, words), target, words)


def smallest(mode: Mode, payload: bytes | None, changed: int, target: Bytes, words: WordFormat) -> Coded:
    """A block's sparse payload, or its dense one."""
    if not changed:
        return UNCHANGED
    if payload is None or _dense_may_win(target, len(payload)):
        whole = dense.compress(target, words.width)
        if payload is None or len(whole) < len(payload):
            mode, payload = Mode.DENSE, whole
    return Coded(mode, payload, changed)


def _dense_may_win(target: Bytes, sparse_size: int) -> bool:
    """Weights never shrink to an eighth. A block that is mostly zeros, or one value, does. batch.c has a twin."""
    middle = len(target) // 16 * 8
    return 8 * sparse_size > len(target) or target[:32].tobytes() == target[middle : middle + 32].tobytes()


def decode_block(mode: int, payload: bytes, base: Bytes, words: WordFormat, out: Bytes) -> Bytes:
    """The target's block: `base` if it is unchanged, or else `out`, which may be `base` too."""
    if mode == Mode.UNCHANGED:
        return base
    if mode == Mode.CONTEXT:
        kernel().decode(base, payload, words, out)
    elif mode == Mode.DENSE:
        dense.decompress(payload, words.width, out)
    else:
        positions, values = decode_plain(payload, len(out), words.width)
        out[:] = base
        out.view(words.unsigned)[positions] = values.view(words.unsigned)
    return out


def _encode_plain(base: Bytes, target: Bytes, words: WordFormat) -> tuple[bytes | None, int]:
    places, changed = kernel().encode(base, target, WordFormat(words.width), with_steps=False)
    if not places:
        return places, changed
    values = target.view(words.unsigned)[kernel().differences(base, target, words.width)].view(np.uint8)
    return len(places).to_bytes(4, "little") + places + dense.compress(values, words.width), changed


def decode_plain(payload: bytes, size: int, width: int) -> tuple[Positions, Bytes]:
    """The positions and the new words of a plain block of `size` bytes. It needs no base."""
    end = 4 + int.from_bytes(payload[:4], "little")
    positions = kernel().positions(_ANY_BASE[:size], payload[4:end], WordFormat(width))
    if not len(positions):
        raise DecodeError("a plain block has no changes")
    values = np.empty(len(positions) * width, np.uint8)
    dense.decompress(payload[end:], width, values)
    return positions, values
