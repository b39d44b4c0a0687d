"""The bit stream of a sparse block: numbers, lists and subsets, lowest bit first.

A list keeps its unary parts apart from its binary parts, so that it is coded without a loop.
"""

import numpy as np
from numpy.typing import NDArray

from pulse_cli.kernels.words import Bytes, DecodeError, as_bytes

Integers = NDArray[np.int64]

ORDER_BITS = 5
VALUE_BITS = 31


def _bit_lengths(values: Integers) -> Integers:
    return np.frexp(values)[1].astype(np.int64)


def _unary_parts(values: Integers, exponential: bool, order: int) -> Integers:
    return _bit_lengths((values >> order) + 1) - 1 if exponential else values >> order


def _choose_code(values: Integers) -> tuple[bool, int]:
    """The cheapest of two Rice codes near the mean, and an exponential one for heavy tails."""
    high = max((int(values.sum()) // len(values)).bit_length() - 1, 0)
    tail = max(int(_bit_lengths(values).sum()) // len(values) - 1, 0)

    def bits(code: tuple[bool, int]) -> int:
        exponential, order = code
        return len(values) * order + (1 + exponential) * int(_unary_parts(values, *code).sum())

    return min([(False, max(high - 1, 0)), (False, high), (True, tail)], key=bits)


def _gaps(members: Integers) -> Integers:
    return np.diff(members, prepend=-1) - 1


def _absent(members: Integers, bound: int) -> Integers:
    """The integers under `bound` that are not members."""
    is_absent = np.ones(bound, bool)
    is_absent[members] = False
    return np.flatnonzero(is_absent)


class BitWriter:
    def __init__(self) -> None:
        self._runs: list[Bytes] = []

    def to_bytes(self) -> bytes:
        return np.packbits(np.concatenate(self._runs), bitorder="little").tobytes()

    def fields(self, values: Integers, lengths: Integers | int) -> None:
        """The lowest `lengths` bits of each value."""
        bits = np.unpackbits(values.astype("<u4").view(np.uint8), bitorder="little").reshape(-1, 32)
        wanted = np.arange(32) < np.broadcast_to(lengths, values.shape)[:, None]
        self._runs.append(bits[wanted])

    def field(self, value: int, length: int) -> None:
        self.fields(np.array([value]), length)

    def number(self, value: int, order: int) -> None:
        self._coded(np.array([value]), True, order)

    def list(self, values: Integers) -> None:
        exponential, order = _choose_code(values)
        self.field(exponential, 1)
        self.field(order, ORDER_BITS)
        self._coded(values, exponential, order)

    def subset(self, members: Integers) -> None:
        """One or more rising members; or, where those are far fewer, the holes between them."""
        span = int(members[-1]) + 1
        inverted = 2 * (span - len(members)) < len(members)
        self.field(inverted, 1)
        if inverted:
            members = _absent(members, span)
            self.number(len(members), 0)
        if len(members):
            self.list(_gaps(members))

    def _coded(self, values: Integers, exponential: bool, order: int) -> None:
        zeros = _unary_parts(values, exponential, order)
        ends = np.cumsum(zeros + 1)
        unary = np.zeros(ends[-1], np.uint8)
        unary[ends - 1] = 1
        self._runs.append(unary)
        self.fields(values + (1 << order), zeros + order if exponential else order)


class BitReader:
    def __init__(self, payload: bytes) -> None:
        self._bits = np.unpackbits(as_bytes(payload), bitorder="little")
        self._ones = np.flatnonzero(self._bits)
        self._at = 0

    def finish(self) -> None:
        if len(self._bits) - self._at >= 8:
            raise DecodeError("bytes are left over")

    def fields(self, lengths: Integers) -> Integers:
        end = self._at + int(lengths.sum())
        if end > len(self._bits) or lengths.max() > VALUE_BITS:
            raise DecodeError("a field is cut off or too long")
        bits = np.zeros((len(lengths), 32), np.uint8)
        bits[np.arange(32) < lengths[:, None]] = self._bits[self._at : end]
        self._at = end
        return np.packbits(bits, bitorder="little").view("<u4").astype(np.int64)

    def field(self, length: int) -> int:
        return int(self.fields(np.array([length]))[0])

    def number(self, order: int, most: int) -> int:
        value = int(self._coded(1, True, order)[0])
        if value > most:
            raise DecodeError("a count is too large")
        return value

    def list(self, count: int) -> Integers:
        return self._coded(count, bool(self.field(1)), self.field(ORDER_BITS))

    def subset(self, count: int, bound: int) -> Integers:
        inverted = self.field(1)
        listed = self.number(0, count - 1) if inverted else count
        members = np.cumsum(self.list(listed) + 1) - 1 if listed else np.zeros(0, np.int64)
        if inverted:
            if listed and members[-1] + 1 >= count + listed:
                raise DecodeError("a hole lies past the last member")
            members = _absent(members, count + listed)
        if members[-1] >= bound:
            raise DecodeError("a member is out of range")
        return members

    def _coded(self, count: int, exponential: bool, order: int) -> Integers:
        first = np.searchsorted(self._ones, self._at)
        ones = self._ones[first : first + count]
        if len(ones) < count:
            raise DecodeError("a list is cut off")
        zeros = _gaps(ones - self._at)
        self._at = int(ones[-1]) + 1
        if exponential:
            values = self.fields(zeros + order) + (1 << (zeros + order)) - (1 << order)
        else:
            values = self.fields(np.full(count, order)) + (zeros << order)
        if values.max() >> VALUE_BITS:
            raise DecodeError("a value is too large")
        return values
