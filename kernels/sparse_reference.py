"""The sparse coder in NumPy: the executable specification of `c/sparse.c`.

Words are sorted into classes by the base's exponent. A change is named by its rank within its
class, and described by its step: the distance from the old value in representable values.
"""

import numpy as np

from pulse_cli.kernels.bits import BitReader, BitWriter, Integers
from pulse_cli.kernels.words import Bytes, DecodeError, WordFormat

CLASSES = 16
SAMPLES = 64
STRETCH = 1 << 16  # words of a list of steps that share their codes


def exponents(data: Bytes, words: WordFormat) -> Bytes:
    return np.asarray((data.view(words.unsigned) >> words.shift) & words.mask, np.uint8)


def steps_between(old: Integers, new: Integers, words: WordFormat) -> Integers:
    """How many representable values each word moved, the shorter way round."""
    half = 1 << (8 * words.width - 1)
    return np.asarray((_ordinals(new, words) - _ordinals(old, words) + half) % (2 * half) - half)


def _ordinals(bits: Integers, words: WordFormat) -> Integers:
    """Number floats in rising order, so that neighbours differ by one. It is its own inverse."""
    sign = 1 << (8 * words.width - 1)
    return np.where(bits & sign, bits ^ (sign - 1), bits) if words.mask else bits


def _classes(exponent: Bytes, lowest: int) -> Bytes:
    return np.asarray(np.minimum(np.maximum(exponent, lowest) - lowest, CLASSES - 1), np.uint8)


def encode(base: Bytes, target: Bytes, words: WordFormat, with_steps: bool) -> tuple[bytes, int]:
    old, new = base.view(words.unsigned), target.view(words.unsigned)
    changed = old != new
    if not changed.any():
        return b"", 0
    exponent = exponents(base, words)
    # Models differ in scale, so the classes end at the largest exponent of a sample.
    lowest = max(int(exponent[np.arange(SAMPLES) * len(old) // SAMPLES].max()) - (CLASSES - 1), 0)
    classes = _classes(exponent, lowest)
    counts = np.bincount(classes[changed], minlength=CLASSES).tolist()

    out = BitWriter()
    out.field(lowest, 8)
    for previous, count in zip([0, *counts], counts, strict=False):
        out.number(count, previous.bit_length())
    for number in np.flatnonzero(counts).tolist():
        members = np.flatnonzero(classes == number)
        ranks = np.flatnonzero(changed[members])
        out.subset(ranks)
        if with_steps:
            places = members[ranks]
            _write_steps(out, steps_between(old[places].astype(np.int64), new[places].astype(np.int64), words))
    return out.to_bytes(), sum(counts)


def _write_steps(out: BitWriter, steps: Integers) -> None:
    out.fields((steps < 0).astype(np.int64), 1)
    large = np.flatnonzero(abs(steps) > 1)
    out.number(len(large), 0)
    if len(large):
        out.subset(large)
        out.list(abs(steps[large]) - 2)


def _read_steps(bits: BitReader, count: int) -> Integers:
    steps = 1 - 2 * bits.fields(np.ones(count, np.int64))
    if larger := bits.number(0, count):
        large = bits.subset(larger, count)
        steps[large] *= bits.list(larger) + 2
    return steps


def read_changes(base: Bytes, payload: bytes, words: WordFormat, with_steps: bool) -> tuple[Integers, Integers]:
    """The positions of the changes and their steps, class by class."""
    bits = BitReader(payload)
    classes = _classes(exponents(base, words), bits.field(8))
    counts: list[int] = []
    for _ in range(CLASSES):
        counts.append(bits.number(counts[-1].bit_length() if counts else 0, len(classes) - sum(counts)))

    positions, steps = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for number in np.flatnonzero(counts).tolist():
        members = np.flatnonzero(classes == number)
        if counts[number] > len(members):
            raise DecodeError("a class has more changes than words")
        positions.append(members[bits.subset(counts[number], len(members))])
        if with_steps:
            steps.append(_read_steps(bits, counts[number]))
    bits.finish()
    return np.concatenate(positions), np.concatenate(steps)


def new_words(base: Bytes, payload: bytes, words: WordFormat) -> tuple[Integers, np.ndarray]:
    """The positions of the changes and their new words, class by class."""
    positions, steps = read_changes(base, payload, words, with_steps=True)
    moved = _ordinals(base.view(words.unsigned)[positions].astype(np.int64), words) + steps
    return positions, _ordinals(moved, words).astype(words.unsigned)


def decode(base: Bytes, payload: bytes, words: WordFormat, out: Bytes) -> None:
    positions, values = new_words(base, payload, words)
    out[:] = base
    out.view(words.unsigned)[positions] = values


def encode_steps(positions: Integers, steps: Integers, words: int) -> bytes:
    """Changes that have no base to predict them. Each stretch is coded as a class is."""
    out = BitWriter()
    for start in range(0, words, STRETCH):
        first, last = positions.searchsorted([start, start + STRETCH]).tolist()
        out.number(last - first, 0)
        if last > first:
            out.subset(positions[first:last] - start)
            _write_steps(out, steps[first:last])
    return out.to_bytes()


def decode_steps(payload: bytes, words: int) -> tuple[Integers, Integers]:
    bits = BitReader(payload)
    positions, steps = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for start in range(0, words, STRETCH):
        size = min(STRETCH, words - start)
        if count := bits.number(0, size):
            positions.append(start + bits.subset(count, size))
            steps.append(_read_steps(bits, count))
    bits.finish()
    return np.concatenate(positions), np.concatenate(steps)
