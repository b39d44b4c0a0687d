"""Turns two checkpoints into a patch, in one pass over both."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, is_safetensors
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.checkpoints.hashing import MismatchError, scan
from pulse_cli.formats.blocks import Codec
from pulse_cli.formats.container import Write
from pulse_cli.formats.digests import Fingerprint, digest_of, segment_digest, tag_of
from pulse_cli.formats.layout import block_count
from pulse_cli.formats.manifest import Entry, Manifest, Source, literal_entry
from pulse_cli.formats.patch import PatchWriter
from pulse_cli.patches.coder import Coder
from pulse_cli.patches.matching import Matcher
from pulse_cli.patches.non_finite import NonFiniteSearch
from pulse_cli.workers import Workers

SMALL = 1 << 16
"""Opaque segments up to this size travel in the patch, so that no base needs to have them."""

_LITERAL_BYTES = 64 << 20  # the manifest is held in memory; what passes this goes into blocks


class Encoded(NamedTuple):
    manifest: Manifest
    size: int
    segment_bytes: list[int]  # what the blocks of each entry take
    digests: list[bytes]  # of the target's segments


class _Job(NamedTuple):
    """One segment of the target: literal, or coded against the base's segment number `source`."""

    path: str
    segment: Segment
    is_literal: bool = False
    source: int | None = None


def encode_patch(
    base: Checkpoint | None,
    target: Checkpoint,
    write: Write,
    workers: Workers,
    codec: Codec = "context",
    *,
    search: NonFiniteSearch | None = None,
) -> Encoded:
    """Without a base, the patch is an anchor. A `search` is shown each block that changed.

    Raises DecodeError, before the patch is whole, if either side is not what it is expected to be.
    """
    old = list(base.segments()) if base else []
    jobs = list(_plan(old, target))
    writer = PatchWriter(write)
    pairs = [(job.segment, None if job.source is None else old[job.source][1].content) for job in jobs]

    entries, digests, segment_bytes = [], [], []
    base_digests: dict[int, bytes] = {}
    sizes = [0 if job.is_literal else job.segment.spec.size for job in jobs]
    with workers.batches("encode", sizes, Coder(pairs, codec, search).encode) as results:
        for _, (spec, content, _), is_literal, source in jobs:
            if is_literal:
                entries.append(literal_entry(data := read_all(content)))
                digests.append(digest_of(data))
                segment_bytes.append(0)
                continue
            stored, changed, old_digests, new_digests = 0, 0, [], []
            for coded, old_digest, new_digest in islice(results, block_count(spec.size)):
                stored += writer.add(coded)
                changed += coded.changed
                old_digests.append(old_digest)
                new_digests.append(new_digest)
            digests.append(segment_digest(new_digests))
            entries.append(Entry(spec, tag_of(digests[-1]), changed))
            segment_bytes.append(stored)
            if source is not None and old[source][1].spec.size == spec.size:
                base_digests[source] = segment_digest(old_digests)

    all_base_digests = _complete(base_digests, old, workers)
    files: dict[str, list[Entry]] = {path: [] for path in target.files}
    for (path, _, _, source), entry in zip(jobs, entries, strict=True):
        if source is not None:
            old_path, origin = old[source]
            coded_against = Source(old_path, origin.spec, tag_of(all_base_digests[source]))
            entry = Entry(entry.spec, entry.tag, entry.changed, coded_against)
        files[path].append(entry)

    manifest = Manifest(
        codec=codec,
        base=_verified(base, all_base_digests).weights if base else None,
        target=_verified(target, digests),
        files=files,
        removed=[path for path in base.files if path and path not in files] if base else [],
        view=target.view or (base.view if base else None),
    )
    return Encoded(manifest, writer.finish(manifest), segment_bytes, digests)


def _plan(old: list[tuple[str, Segment]], target: Checkpoint) -> Iterator[_Job]:
    matcher, literal_bytes = Matcher(old), 0
    for path, segments in target.files.items():
        for place, segment in enumerate(segments):
            spec = segment.spec
            # Headers and indexes describe the sharding, in which a base is free to differ.
            if spec.is_tensor or not (
                spec.size <= SMALL or path.endswith(".index.json") or (place == 0 and is_safetensors(segments))
            ):
                yield _Job(path, segment, source=matcher.source_of(path, segment))
            elif literal_bytes + spec.size <= _LITERAL_BYTES:
                literal_bytes += spec.size
                yield _Job(path, segment, is_literal=True)
            else:
                yield _Job(path, segment)


def _complete(known: dict[int, bytes], old: list[tuple[str, Segment]], workers: Workers) -> list[bytes]:
    """The digests of all the base's segments, also of those that coding did not read whole."""
    unread = [number for number in range(len(old)) if number not in known]
    rest = Checkpoint("", {"": [old[number][1] for number in unread]})
    digests = known | dict(zip(unread, scan(rest, workers.quietly(), "hash"), strict=True))
    return [digests[number] for number in range(len(old))]


def _verified(checkpoint: Checkpoint, digests: list[bytes]) -> Fingerprint:
    checkpoint.check_unchanged()
    fingerprint = checkpoint.fingerprint(digests)
    if checkpoint.expected not in (None, fingerprint):
        raise MismatchError(f"{checkpoint.label} does not match its digest")
    return fingerprint
