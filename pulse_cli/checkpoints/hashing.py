"""The one pass over a checkpoint's bytes, which checks them against whatever is expected."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, TypeGuard

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import Content, Overlay, Route, read_block
from pulse_cli.checkpoints.recipes import recipes_of, route_of, runs
from pulse_cli.formats.digests import Fingerprint, block_digest, segment_digests, tag_of
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Bytes, DecodeError, WordFormat, word_format
from pulse_cli.pools import Batch, Threads

_WORTH_SKIPPING = 1 << 16


class MismatchError(DecodeError):
    """Bytes are not what their digest says. Only the caller can tell whose fault that is."""


class Stretch(NamedTuple):
    """One or more blocks that lie end to end in a file."""

    path: str
    offset: int
    blocks: Batch  # their segments count in the order of `Checkpoint.segments`
    data: Bytes
    words: WordFormat
    changes: Delta | None  # the words that differ from the base, if the scan was given one
    replaced: np.ndarray | None  # what the base has in their place


class _Pass:
    """Makes and hashes blocks, one at a time or, where their contents allow it, many in a native call."""

    def __init__(
        self, checkpoint: Checkpoint, bases: Sequence[Content | None], sink: Callable[[Stretch], object] | None
    ) -> None:
        self.places = [
            (path, offset, segment)
            for path, segments in checkpoint.files.items()
            for segment, offset in zip(segments, accumulate([s.spec.size for s in segments], initial=0), strict=False)
        ]
        self._bases, self._sink = bases or [None] * len(self.places), sink
        self._batches = kernel().batches()
        self._buffer, self._base_buffer = Scratch(), Scratch()

    def digests(self, batch: Batch) -> list[bytes]:
        routes, kinds = self._routes(batch)
        digests = []
        for run, is_native in runs(kinds, routes):
            together = self._together(batch[run], routes[run]) if is_native else None
            digests += together or [self._alone(place, number) for place, number in batch[run]]
        return digests

    def _routes(self, batch: Batch) -> tuple[list[Route | None], list[object]]:
        """Each block's route, and its kind: one call makes only blocks of one kind."""
        routes: list[Route | None] = []
        kinds: list[object] = []
        for place, number in batch:
            (path, _, segment), base = self.places[place], self._bases[place]
            has_route = self._batches and (base is None or _lies_over(segment.content, base))
            routes.append(route := route_of(segment.content, number) if has_route else None)
            if route and base is not None:  # a large block without changes is kept apart, so that no edit spans it
                origin, words, pieces = route
                kinds.append((path, words.width, bool(pieces) or origin[2] < _WORTH_SKIPPING))
            else:
                kinds.append(route and (path,))
        return routes, kinds

    def _together(self, blocks: Batch, routes: list[Route | None]) -> list[bytes] | None:
        assert self._batches
        place, number = blocks[0]
        has_base = bool(self._sink) and self._bases[place] is not None
        recipes = recipes_of(routes)
        scanned = self._batches.scan(recipes, keep=bool(self._sink), list_changes=has_base)
        if scanned and self._sink:
            path, offset, _ = self.places[place]
            _, data, changes, replaced = scanned
            self._sink(Stretch(path, offset + number * BLOCK, blocks, data, recipes[0][1], changes, replaced))
        return scanned.digests if scanned else None

    def _alone(self, place: int, number: int) -> bytes:
        path, offset, segment = self.places[place]
        content, base = segment.content, self._bases[place]
        old = None if base is None else read_block(base, number, self._base_buffer)
        if old is not None and _lies_over(content, base):  # as usual; it spares a read
            data = content.block(number, self._buffer.take(len(old)), old)
        else:
            data = read_block(content, number, self._buffer)
        if self._sink:
            words = word_format(segment.spec.dtype)
            changes, replaced = (None, None) if old is None else _changes(old, data, words)
            self._sink(Stretch(path, offset + number * BLOCK, [(place, number)], data, words, changes, replaced))
        return block_digest(data)


def _changes(old: Bytes, new: Bytes, words: WordFormat) -> tuple[Delta, np.ndarray]:
    positions = kernel().differences(old, new, words.width)
    return Delta(positions, new.view(words.unsigned).take(positions)), old.view(words.unsigned).take(positions)


def _lies_over(content: Content, base: Content | None) -> TypeGuard[Overlay]:
    return isinstance(content, Overlay) and (content.inner is base or content.inner == base)


def scan(
    checkpoint: Checkpoint,
    threads: Threads,
    phase: str,
    *,
    bases: Sequence[Content | None] = (),
    sink: Callable[[Stretch], object] | None = None,
) -> list[bytes]:
    """The digest of each segment. Raises DecodeError at the first sign of a wrong byte.

    `sink` sees all bytes on worker threads, before they are verified. A stretch's arrays last until it returns.
    `bases` has for each segment a content of its size to read beside it, or None.
    """
    work = _Pass(checkpoint, bases, sink)
    digests, sizes = [], [segment.spec.size for _, _, segment in work.places]
    with threads.batches(phase, sizes, work.digests, has_small_results=True) as results:
        for (path, _, segment), digest in zip(work.places, segment_digests(results, sizes), strict=True):
            digests.append(digest)
            if segment.tag is not None and segment.tag != tag_of(digest):
                raise MismatchError(f"{segment.spec.name or path} does not match its digest")
    if checkpoint.expected and not checkpoint.is_as_expected(checkpoint.fingerprint(digests)):
        raise MismatchError("the files do not match their digest")
    checkpoint.check_unchanged()
    return digests


def fingerprint_of(checkpoint: Checkpoint, threads: Threads) -> Fingerprint:
    return checkpoint.fingerprint(scan(checkpoint, threads, "hash"))


def tagged(checkpoint: Checkpoint, threads: Threads) -> Checkpoint:
    """The same checkpoint, with the tag that each segment really has."""
    untagged = checkpoint.mapped(lambda segment: segment._replace(tag=None))
    digests = scan(untagged, threads, "hash")
    tags = map(tag_of, digests)
    result = checkpoint.mapped(lambda segment: segment._replace(tag=next(tags)))
    return replace(result, expected=checkpoint.fingerprint(digests))
