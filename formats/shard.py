"""The shard: what one trainer sends in one round. It has one block for each page of the weights."""

import numpy as np

from pulse_cli.formats.container import FIRST_PAYLOAD, ContainerWriter, Kind, Write, read_table
from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.fields import MALFORMED, compact_json, natural, parse_json, typed
from pulse_cli.formats.layout import Read
from pulse_cli.formats.pages import PAGE
from pulse_cli.kernels import dense
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Halves, widened
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import BF16, DecodeError, Positions

SHARD = Kind("shard", b"\x89PLOCO\r\n", 1)

_BF16_BITS = 7
_LARGEST_BLOCK = 8 * PAGE
_marked = Scratch()


def encode_page(visible: Halves, sent: Delta, value_bits: int) -> bytes:
    """`visible` is bf16(theta), whose exponents predict the positions as they do in a patch."""
    positions, values = sent.indices, sent.values
    if sent.is_empty:
        return b""
    marked = _marked.take(visible.nbytes).view(np.uint16)
    marked[:] = visible
    kernel().scatter(marked, where := positions.astype(np.int64), ~visible.take(where))
    places, _ = kernel().encode(visible.view(np.uint8), marked.view(np.uint8), BF16, with_steps=False)
    if places is None:  # a page of a few weights, for which a plain list is shorter
        places, size = positions.tobytes(), 2 * positions.nbytes + 1
    else:
        size = 2 * len(places)
    words = values.view(np.uint16)[1::2].copy() if value_bits <= _BF16_BITS else values
    return size.to_bytes(4, "little") + places + dense.compress(words.view(np.uint8), words.itemsize)


def decode_page(visible: Halves, payload: bytes, value_bits: int) -> Delta:
    """Raises DecodeError."""
    if not payload:
        return Delta(np.zeros(0, np.uint32), np.zeros(0, np.float32))
    size, is_plain = divmod(int.from_bytes(payload[:4], "little"), 2)
    places = payload[4 : 4 + size]
    if is_plain:
        positions = np.frombuffer(places, np.uint32, len(places) // 4)
    else:
        positions = kernel().positions(visible.view(np.uint8), places, BF16)
    if not len(positions) or (is_plain and not _are_rising(positions, len(visible))):
        raise DecodeError("a block's positions are not valid")
    words = np.empty(len(positions), np.uint16 if value_bits <= _BF16_BITS else np.uint32)
    dense.decompress(payload[4 + size :], words.itemsize, words.view(np.uint8))
    values = widened(words.view(np.uint16)) if value_bits <= _BF16_BITS else words.view(np.float32)
    if not np.isfinite(values).all():
        raise DecodeError("it holds NaN or infinity")
    return Delta(positions, values)


def _are_rising(positions: Positions, bound: int) -> bool:
    return bool(positions[-1] < bound and (positions[1:] > positions[:-1]).all())


class ShardWriter:
    def __init__(self, write: Write, format: int = 1) -> None:
        self._container = ContainerWriter(SHARD, write, format)
        self._sizes: list[int] = []

    def add(self, block: bytes) -> None:
        self._container.add(block)
        self._sizes.append(len(block))

    def finish(self, base: str, value_bits: int) -> None:
        self._container.finish(compact_json({"base": base, "value_bits": value_bits, "sizes": self._sizes}))


class Shard:
    """An open shard whose checksum and structure have been checked."""

    def __init__(self, read: Read, size: int, label: str) -> None:
        self._read, self.label = read, label
        table, payloads_end, self.format = read_table(SHARD, read, size, label)
        try:
            fields = parse_json(table)
            self.base, self._value_bits = typed(fields["base"], str), natural(fields["value_bits"])
            self._sizes = [natural(length) for length in fields["sizes"]]
            if max(self._sizes) > _LARGEST_BLOCK or FIRST_PAYLOAD + sum(self._sizes) != payloads_end:
                raise ValueError("the sizes of the blocks do not add up")
        except MALFORMED as error:
            raise DamagedError(f"{label} has a malformed manifest", detail=str(error)) from None
        self._offsets = np.cumsum([FIRST_PAYLOAD, *self._sizes]).tolist()
        self.pages = len(self._sizes)

    def page(self, number: int, visible: Halves) -> Delta:
        """Raises DecodeError."""
        return decode_page(visible, self._read(self._offsets[number], self._sizes[number]), self._value_bits)
