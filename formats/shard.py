"""The shard: what one trainer sends in one round. It has one block for each page of the weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pulse_cli.formats.container import FIRST_PAYLOAD, ContainerWriter, Kind, Write, read_table
from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.fields import MALFORMED, compact_json, natural, parse_json, typed
from pulse_cli.formats.layout import Read
from pulse_cli.formats.pages import PAGE
from pulse_cli.kernels import dense
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Floats, Halves, on_grid, widened
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import BF16, DecodeError, Positions

SHARD = Kind("shard", b"\x89PLOCO\r\n", 2)

_BF16_BITS = 7
_LARGEST_BLOCK = 8 * PAGE
_INFINITY = 0x7F800000
_marked = Scratch()


def _encode_values(visible: Halves, sent: Delta, value_bits: int) -> bytes:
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


def _decode_values(visible: Halves, payload: bytes, value_bits: int) -> Delta:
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
    return Delta(positions, values)


def _are_rising(positions: Positions, bound: int) -> bool:
    return bool(positions[-1] < bound and (positions[1:] > positions[:-1]).all())


def encode_whole(values: Floats) -> bytes:
    """The block of a page that is averaged."""
    return dense.compress(values.view(np.uint8), values.itemsize)


def _checked(sent: Delta) -> Delta:
    if not np.isfinite(sent.values).all():
        raise DecodeError("it holds NaN or infinity")
    return sent


class Coding(NamedTuple):
    """How a shard's blocks are coded. With a `step` they hold whole steps, and else values of `value_bits`."""

    value_bits: int
    step: float | None = None
    is_portable: bool = False  # it decodes without its round's weights, as steps always do

    def encode(self, sent: Delta, visible: Callable[[], Halves], weights: int) -> bytes:
        """`visible` gives bf16(theta) of a page of this many weights."""
        if self.step:
            return self.encode_steps(sent, weights)
        return _encode_values(self._predictor(visible, weights), sent, self.value_bits)

    def encode_steps(self, steps: Delta, weights: int) -> bytes:
        return b"" if steps.is_empty else kernel().encode_steps(steps, weights)

    def decode(self, payload: bytes, visible: Callable[[], Halves], weights: int) -> Delta:
        """The positions and FP32 values. Raises DecodeError."""
        if not payload:
            return Delta(np.zeros(0, np.uint32), np.zeros(0, np.float32))
        if self.step:
            return _checked(self.values_of(kernel().decode_steps(payload, weights)))
        return _checked(_decode_values(self._predictor(visible, weights), payload, self.value_bits))

    def values_of(self, sent: Delta) -> Delta:
        return sent._replace(values=on_grid(sent.values, self.step)) if self.step else sent

    def _predictor(self, visible: Callable[[], Halves], weights: int) -> Halves:
        return np.zeros(weights, np.uint16) if self.is_portable else visible()


class ShardWriter:
    def __init__(self, write: Write, coding: Coding) -> None:
        self._container = ContainerWriter(SHARD, write, 2 if coding.is_portable else 1)
        self._coding = coding
        self._sizes: list[int] = []

    def add(self, block: bytes) -> None:
        self._container.add(block)
        self._sizes.append(len(block))

    def finish(self, base: str) -> None:
        fields: dict[str, object] = {"base": base, "value_bits": self._coding.value_bits, "sizes": self._sizes}
        if self._coding.step:
            fields["step"] = int(np.float32(self._coding.step).view(np.uint32))
        self._container.finish(compact_json(fields))


class Shard:
    """An open shard whose checksum and structure have been checked."""

    def __init__(self, read: Read, size: int, label: str) -> None:
        self._read, self.label = read, label
        table, payloads_end, self.format = read_table(SHARD, read, size, label)
        try:
            fields = parse_json(table)
            self.base = typed(fields["base"], str)
            step = _step_from(natural(fields["step"])) if self.format > 1 and "step" in fields else None
            self.coding = Coding(natural(fields["value_bits"]), step, is_portable=self.format > 1)
            self._sizes = [natural(length) for length in fields["sizes"]]
            if max(self._sizes) > _LARGEST_BLOCK or FIRST_PAYLOAD + sum(self._sizes) != payloads_end:
                raise ValueError("the sizes of the blocks do not add up")
        except MALFORMED as error:
            raise DamagedError(f"{label} has a malformed manifest", detail=str(error)) from None
        self._offsets = np.cumsum([FIRST_PAYLOAD, *self._sizes]).tolist()
        self.pages = len(self._sizes)

    def page(self, number: int, visible: Callable[[], Halves], weights: int) -> Delta:
        """Raises DecodeError."""
        return self.coding.decode(self._block(number), visible, weights)

    def whole_page(self, number: int, weights: int) -> Delta:
        """Of tensors that are averaged: every value itself. Raises DecodeError."""
        values = np.empty(weights, np.float32)
        dense.decompress(self._block(number), values.itemsize, values.view(np.uint8))
        return _checked(Delta(np.arange(weights, dtype=np.uint32), values))

    def _block(self, number: int) -> bytes:
        return self._read(self._offsets[number], self._sizes[number])


def _step_from(bits: int) -> float:
    if not 0 < bits < _INFINITY:
        raise ValueError("its step is not a positive number")
    return float(np.uint32(bits).view(np.float32))
