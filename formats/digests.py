"""XXH3-128 digests of blocks, segments and checkpoints. They catch accidents, not forgeries."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import xxhash

from pulse_cli.formats.fields import table_json
from pulse_cli.formats.layout import BLOCK, Spec, block_count
from pulse_cli.kernels.words import Bytes


class Fingerprint(NamedTuple):
    """`weights` covers the tensors, however they are filed. `files` covers every path and byte."""

    weights: str
    files: str


def block_digest(block: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(block.data)


def segment_digest(block_digests: Iterable[bytes]) -> bytes:
    return xxhash.xxh3_128_digest(b"".join(block_digests))


def segment_digests(block_digests: Iterable[bytes], sizes: Iterable[int]) -> Iterator[bytes]:
    """Of segments of these sizes, from the digests of all their blocks. Each comes as soon as its blocks have."""
    blocks, digest = iter(block_digests), xxhash.xxh3_128_digest
    for size in sizes:
        yield digest(next(blocks)) if 0 < size <= BLOCK else segment_digest(islice(blocks, block_count(size)))


def digest_of(data: bytes) -> bytes:
    """The digest of a segment that is at hand whole."""
    starts = range(0, len(data), BLOCK)
    return segment_digest(xxhash.xxh3_128_digest(data[start : start + BLOCK]) for start in starts)


def tag_of(digest: bytes) -> int:
    """Enough of a segment's digest to find it in a base, and to name it when it is wrong."""
    return int.from_bytes(digest[:4], "big")


def tags_of(digests: Iterable[bytes]) -> list[int]:
    tags: list[int] = np.frombuffer(b"".join(digests), ">u4")[::4].tolist()
    return tags


def fingerprint(files: Sequence[tuple[str, Sequence[Spec]]], digests: Sequence[bytes]) -> Fingerprint:
    """`digests` has one entry for each segment of each file, in order."""
    specs = [spec for _, layout in files for spec in layout]
    outline = [(path, [spec.size for spec in layout]) for path, layout in files]
    assert len(specs) == len(digests)
    whole = xxhash.xxh3_128_hexdigest(table_json(outline, len(specs)) + b"".join(digests))
    if not (order := [number for number, spec in enumerate(specs) if spec.dtype]):
        return Fingerprint(whole, whole)
    names = [spec.name for spec in specs]
    order.sort(key=names.__getitem__)
    sorted_names = [names[number] for number in order]
    if any(map(operator.eq, sorted_names, sorted_names[1:])):
        order.sort(key=lambda number: (specs[number], digests[number]))
    listing = table_json([specs[number] for number in order], len(order)) + b"".join([digests[n] for n in order])
    return Fingerprint(xxhash.xxh3_128_hexdigest(listing), whole)
