"""XXH3-128 digests of blocks, segments and checkpoints. They catch accidents, not forgeries."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import xxhash

from pulse_cli.formats.fields import table_json
from pulse_cli.formats.layout import BLOCK, Spec
from pulse_cli.kernels.words import Bytes


class Fingerprint(NamedTuple):
    """`weights` covers the tensors, however they are filed. `files` covers every path and byte."""

    weights: str
    files: str


def block_digest(block: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(block.data)


def segment_digest(block_digests: Iterable[bytes]) -> bytes:
    return xxhash.xxh3_128_digest(b"".join(block_digests))


def digest_of(data: bytes) -> bytes:
    """The digest of a segment that is at hand whole."""
    starts = range(0, len(data), BLOCK)
    return segment_digest(xxhash.xxh3_128_digest(data[start : start + BLOCK]) for start in starts)


def tag_of(digest: bytes) -> int:
    """Enough of a segment's digest to find it in a base, and to name it when it is wrong."""
    return int.from_bytes(digest[:4], "big")


def fingerprint(files: Sequence[tuple[str, Sequence[Spec]]], digests: Sequence[bytes]) -> Fingerprint:
    """`digests` has one entry for each segment of each file, in order."""
    specs = [spec for _, layout in files for spec in layout]
    outline = [(path, [spec.size for spec in layout]) for path, layout in files]
    whole = xxhash.xxh3_128_hexdigest(table_json(outline, len(specs)) + b"".join(digests))
    tensors = [entry for entry in zip(specs, digests, strict=True) if entry[0].dtype]
    tensors.sort(key=lambda entry: entry[0].name)  # quick, and it leaves only equal names to the next
    tensors.sort()
    if not tensors:
        return Fingerprint(whole, whole)
    listing = table_json([spec for spec, _ in tensors], len(tensors)) + b"".join([digest for _, digest in tensors])
    return Fingerprint(xxhash.xxh3_128_hexdigest(listing), whole)
