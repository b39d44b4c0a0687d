"""Turns two checkpoints into a patch, in one pass over both."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, is_safetensors
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.checkpoints.hashing import MismatchError, scan
from pulse_cli.formats.blocks import Codec
from pulse_cli.formats.container import Write
from pulse_cli.formats.digests import Fingerprint, digest_of, segment_digests, tags_of
from pulse_cli.formats.fields import from_columns
from pulse_cli.formats.layout import block_count
from pulse_cli.formats.manifest import BaseSegment, Entry, Manifest, literal_entry
from pulse_cli.formats.patch import PatchWriter
from pulse_cli.patches.coder import Coder
from pulse_cli.patches.matching import Matcher
from pulse_cli.patches.non_finite import NonFiniteSearch
from pulse_cli.pools import Threads

SMALL = 1 << 16
"""Opaque segments up to this size travel in the patch, so that no base needs to have them."""

_LITERAL_BYTES = 64 << 20  # the manifest is held in memory; what passes this goes into blocks


class Encoded(NamedTuple):
    manifest: Manifest
    size: int
    segment_bytes: list[int]  # what the blocks of each entry take
    digests: list[bytes]  # of the target's segments


class _Coded(NamedTuple):
    """Columns, with a row for each segment of the target. A literal one counts as empty."""

    stored: list[int]
    changed: list[int]
    base_digests: list[bytes]  # of the source, if it has the segment's size
    digests: list[bytes]


def encode_patch(
    base: Checkpoint | None,
    target: Checkpoint,
    write: Write,
    threads: Threads,
    codec: Codec = "context",
    *,
    search: NonFiniteSearch | None = None,
) -> Encoded:
    """Without a base, the patch is an anchor. A `search` is shown each block that changed.

    Raises DecodeError, before the patch is whole, if either side is not what it is expected to be.
    """
    old, new = list(base.segments()) if base else [], list(target.segments())
    sourceless = dict(_sourceless(target))
    literals = _literals(sourceless)
    sources = Matcher(old).sources_of(new, sourceless)
    origins = [None if source is None else old[source][1] for source in sources]
    pairs = [(segment, origin and origin.content) for (_, segment), origin in zip(new, origins, strict=True)]
    specs = [segment.spec for _, segment in new]
    sizes = [0 if place in literals else spec.size for place, spec in enumerate(specs)]

    writer = PatchWriter(write)
    may_be_long = base is not None and base.is_local and target.is_local
    stored, changed, source_digests, digests = _code(Coder(pairs, codec, search), sizes, writer, threads, may_be_long)
    known = {
        source: digest
        for source, origin, size, digest in zip(sources, origins, sizes, source_digests, strict=True)
        if source is not None and origin and origin.spec.size == size
    }
    base_digests = _complete(known, old, threads)

    candidates = from_columns(BaseSegment, [path for path, _ in old], [s.spec for _, s in old], tags_of(base_digests))
    coded_against = [None if source is None else candidates[source] for source in sources]
    entries = from_columns(Entry, specs, tags_of(digests), changed, coded_against, [None] * len(specs))
    for place, data in literals.items():
        entries[place], digests[place] = literal_entry(data), digest_of(data)
    unfiled = iter(entries)
    files = {path: list(islice(unfiled, len(segments))) for path, segments in target.files.items()}

    manifest = Manifest(
        codec=codec,
        base=_verified(base, base_digests).weights if base else None,
        target=_verified(target, digests),
        files=files,
        removed=[path for path in base.files if path and path not in files] if base else [],
        view=target.view or (base.view if base else None),
    )
    return Encoded(manifest, writer.finish(manifest), stored, digests)


def _sourceless(target: Checkpoint) -> Iterator[tuple[int, Segment]]:
    """The segments that no base needs to have, with their places in the target."""
    start = 0
    for path, segments in target.files.items():
        for place in [place for place, segment in enumerate(segments) if not segment.spec.dtype]:
            # Headers and indexes describe the sharding, in which a base is free to differ.
            is_listing = path.endswith(".index.json") or (place == 0 and is_safetensors(segments))
            if is_listing or segments[place].spec.size <= SMALL:
                yield start + place, segments[place]
        start += len(segments)


def _literals(sourceless: dict[int, Segment]) -> dict[int, bytes]:
    """The bytes of those that fit into the manifest."""
    literals, room = {}, _LITERAL_BYTES
    for place, (spec, content, _) in sourceless.items():
        if spec.size <= room:
            literals[place], room = read_all(content), room - spec.size
    return literals


def _code(coder: Coder, sizes: list[int], writer: PatchWriter, threads: Threads, may_be_long: bool) -> _Coded:
    """Writes the blocks of segments of these sizes."""
    stored: list[int] = []
    changed: list[int] = []
    old_digests: list[bytes] = []
    new_digests: list[bytes] = []
    with threads.batches("encode", sizes, coder.encode, may_be_long=may_be_long) as batches:
        for results in batches:
            modes, payloads, counts, olds, news = zip(*results, strict=True)
            stored += writer.add(modes, payloads)
            changed += counts
            old_digests += olds
            new_digests += news
    starts = np.cumsum([0, *map(block_count, sizes)])

    def totals(of_blocks: list[int]) -> list[int]:
        return list(np.diff(np.cumsum([0, *of_blocks])[starts]).tolist())

    old, new = list(segment_digests(old_digests, sizes)), list(segment_digests(new_digests, sizes))
    return _Coded(totals(stored), totals(changed), old, new)


def _complete(known: dict[int, bytes], old: list[tuple[str, Segment]], threads: Threads) -> list[bytes]:
    """The digests of all the base's segments, also of those that coding did not read whole."""
    unread = [number for number in range(len(old)) if number not in known]
    rest = Checkpoint("", {"": [old[number][1] for number in unread]})
    known.update(zip(unread, scan(rest, threads.quietly(), "hash"), strict=True))
    return [known[number] for number in range(len(old))]


def _verified(checkpoint: Checkpoint, digests: list[bytes]) -> Fingerprint:
    checkpoint.check_unchanged()
    fingerprint = checkpoint.fingerprint(digests)
    if not checkpoint.is_as_expected(fingerprint):
        raise MismatchError(f"{checkpoint.label} does not match its digest")
    return fingerprint
