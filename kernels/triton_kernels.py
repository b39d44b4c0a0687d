"""The Triton kernels. They give the CPU's bits, and take contiguous, flat tensors of any size.

Compacting reads the weights once. The first kernel leaves one bit a weight and a count for each
tile; the second turns those bits into indices and values, in order and without atomics.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"

import torch
import triton
import triton.language as tl

WORDS = 128  # of 32 bits each, in one tile
BLOCK = 1024


@triton.jit
def _bf16_bits(bits):
    """Of FP32 bits, as int32 from 0 to 0xFFFF. The twin of `loco_reference.bf16_bits`."""
    rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) & 0xFFFF
    return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0xFFFF, rounded)


@triton.jit
def _count_ones(bits):
    bits = bits - ((bits >> 1) & 0x55555555)
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return ((((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24) & 0x3F


@triton.jit
def mark_changes(source, reference, marks, counts, size, CAST: tl.constexpr, WORDS: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    words, lanes = tile * WORDS + tl.arange(0, WORDS), tl.arange(0, 32)
    at = words[:, None] * 32 + lanes[None, :]
    new = tl.load(source + at, at < size, other=0)
    if CAST:
        new = _bf16_bits(new).to(tl.int16)
    changed = (new != tl.load(reference + at, at < size, other=0)).to(tl.int32)
    bits = tl.sum(changed << lanes[None, :], 1)
    tl.store(marks + words, bits)
    tl.store(counts + tile, tl.sum(_count_ones(bits), 0))


@triton.jit
def gather_changes(source, marks, ends, indices, values, CAST: tl.constexpr, WORDS: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    words = tile * WORDS + tl.arange(0, WORDS)
    bits = tl.load(marks + words)
    counts = _count_ones(bits)
    slots = tl.load(ends + tile) - tl.sum(counts, 0) + tl.cumsum(counts, 0) - counts
    left = tl.max(counts, 0)
    while left > 0:
        at = words * 32 + _count_ones((bits - 1) & ~bits)
        new = tl.load(source + at, bits != 0, other=0)
        if CAST:
            new = _bf16_bits(new).to(tl.int16)
        tl.store(indices + slots, at, bits != 0)
        tl.store(values + slots, new, bits != 0)
        bits, slots, left = bits & (bits - 1), slots + 1, left - 1


@triton.jit
def scatter_values(target, indices, values, count, BLOCK: tl.constexpr):
    slots = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    at = tl.load(indices + slots, slots < count, other=0)
    tl.store(target + at, tl.load(values + slots, slots < count), slots < count)


def compact(source: torch.Tensor, reference: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both are integer views. An int32 source against an int16 reference is cast from FP32 to BF16."""
    tiles, is_cast = triton.cdiv(len(source), 32 * WORDS), source.dtype != reference.dtype
    marks = source.new_empty(tiles * WORDS, dtype=torch.int32)
    counts = source.new_empty(tiles, dtype=torch.int32)
    mark_changes[tiles,](source, reference, marks, counts, len(source), is_cast, WORDS)
    ends = counts.cumsum(0)
    count = int(ends[-1])
    indices, values = ends.new_empty(count), reference.new_empty(count)
    if count:
        gather_changes[tiles,](source, marks, ends, indices, values, is_cast, WORDS, num_warps=1)
    return indices, values


def scatter(target: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    scatter_values[triton.cdiv(len(indices), BLOCK),](target, indices, values, len(indices), BLOCK)
