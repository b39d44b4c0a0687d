"""The one pass over a checkpoint's bytes, which checks them against whatever is expected."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import NamedTuple

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Content, Overlay, read_block
from pulse_cli.formats.digests import Fingerprint, block_digest, segment_digest, tag_of
from pulse_cli.formats.layout import BLOCK, block_count
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Bytes, DecodeError
from pulse_cli.workers import Workers


class MismatchError(DecodeError):
    """Bytes are not what their digest says. Only the caller can tell whose fault that is."""


class Block(NamedTuple):
    place: int  # of its segment, in the order of `Checkpoint.segments`
    path: str
    segment: Segment
    segment_offset: int
    number: int  # within the segment
    data: Bytes
    base: Bytes | None  # the same block of the segment's base, if the scan was given one

    @property
    def offset(self) -> int:
        """Within the file."""
        return self.segment_offset + self.number * BLOCK


def scan(
    checkpoint: Checkpoint,
    workers: Workers,
    phase: str,
    visit: Callable[[Block], object] | None = None,
    bases: Sequence[Content | None] = (),
) -> list[bytes]:
    """The digest of each segment. Raises DecodeError at the first sign of a wrong byte.

    `visit` sees each block on a worker thread, before it is verified; the block's bytes last until it returns.
    `bases` has for each segment a content of its size to read beside it, or None.
    """
    places = [
        (path, offset, segment)
        for path, segments in checkpoint.files.items()
        for segment, offset in zip(segments, accumulate((s.spec.size for s in segments), initial=0), strict=False)
    ]
    buffer, base_buffer = Scratch(), Scratch()

    def work(place: int, number: int) -> bytes:
        path, offset, segment = places[place]
        content, base = segment.content, bases[place] if bases else None
        old = None if base is None else read_block(base, number, base_buffer)
        if old is not None and isinstance(content, Overlay) and content.inner == base:  # as usual; it spares a read
            data = content.block(number, buffer.take(len(old)), old)
        else:
            data = read_block(content, number, buffer)
        if visit:
            visit(Block(place, path, segment, offset, number, data, old))
        return block_digest(data)

    digests = []
    with workers.blocks(phase, [segment.spec.size for _, _, segment in places], work) as results:
        for path, _, segment in places:
            digests.append(segment_digest(islice(results, block_count(segment.spec.size))))
            if segment.tag not in (None, tag_of(digests[-1])):
                raise MismatchError(f"{segment.spec.name or path} does not match its digest")
    if checkpoint.expected and checkpoint.expected != checkpoint.fingerprint(digests):
        raise MismatchError("the files do not match their digest")
    checkpoint.check_unchanged()
    return digests


def fingerprint_of(checkpoint: Checkpoint, workers: Workers) -> Fingerprint:
    return checkpoint.fingerprint(scan(checkpoint, workers, "hash"))


def tagged(checkpoint: Checkpoint, workers: Workers) -> Checkpoint:
    """The same checkpoint, with the tag that each segment really has."""
    untagged = checkpoint.mapped(lambda segment: segment._replace(tag=None))
    digests = scan(untagged, workers, "hash")
    tags = map(tag_of, digests)
    result = checkpoint.mapped(lambda segment: segment._replace(tag=next(tags)))
    return replace(result, expected=checkpoint.fingerprint(digests))
