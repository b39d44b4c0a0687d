"""The one pass over a checkpoint's bytes, which checks them against whatever is expected."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Literal, NamedTuple, TypeGuard

import numpy as np

from pulse_cli import disk
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import Content, Overlay, Route, read_block
from pulse_cli.checkpoints.recipes import recipes_of, route_of, runs
from pulse_cli.formats.digests import Fingerprint, block_digest, segment_digests, tag_of
from pulse_cli.formats.journal import UNDIGESTED_START
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels.batches import Recipe
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import Bytes, DecodeError, WordFormat, word_format
from pulse_cli.pools import Batch, Threads

_WORTH_SKIPPING = 1 << 16


class MismatchError(DecodeError):
    """Bytes are not what their digest says. Only the caller can tell whose fault that is."""


Detail = Literal["bytes", "changes", "edits"]
"""What a sink needs of the blocks that have a base. With less than their bytes, stretches are far longer.

For "edits", a stretch without `data` has a `result`. The start of a file and large dense blocks always have `data`.
"""


class Stretch(NamedTuple):
    """One or more blocks that lie end to end in a file."""

    path: str
    offset: int
    blocks: Batch  # their segments count in the order of `Checkpoint.segments`
    words: WordFormat
    size: int
    data: Bytes  # it may be empty if the sink does not need the bytes
    changes: Delta | None  # the words that differ from the base, if the scan was given one
    replaced: np.ndarray | None  # what the base has in their place, for a sink that needs the bytes
    result: int | None  # the journal's digest of the bytes


Sink = Callable[[Stretch], object]


class _Pass:
    """Makes and hashes blocks, one at a time or, where their contents allow it, many in a native call."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        bases: Sequence[Content | None],
        sink: Sink | None,
        detail: Detail,
        files: Mapping[str, Path],
    ) -> None:
        self.places = [
            (path, offset, segment)
            for path, segments in checkpoint.files.items()
            for segment, offset in zip(segments, accumulate([s.spec.size for s in segments], initial=0), strict=False)
        ]
        self._bases = bases if bases and sink else [None] * len(self.places)
        self._sink, self._detail, self._files = sink, detail, files
        self._batches = kernel().batches()
        self._buffer, self._base_buffer = Scratch(), Scratch()

    def digests(self, batch: Batch) -> list[bytes]:
        routes, kinds = self._routes(batch)
        digests = []
        for run, is_native in runs(kinds, routes):
            if is_native:
                digests += self._in_few_calls(batch[run], recipes_of(routes[run]))
            else:
                digests += [self._alone(place, number) for place, number in batch[run]]
        return digests

    def _routes(self, batch: Batch) -> tuple[list[Route | None], list[object]]:
        """Each block's route, and its kind: one call makes only blocks of one kind."""
        routes: list[Route | None] = []
        kinds: list[object] = []
        first_routed = UNDIGESTED_START if self._detail == "edits" else 0
        for place, number in batch:
            (path, offset, segment), base = self.places[place], self._bases[place]
            has_route = self._batches and (base is None or _lies_over(segment.content, base))
            route = route_of(segment.content, number) if has_route and (number or offset >= first_routed) else None
            routes.append(route)
            if route and base is not None:  # a large block without changes is kept apart, so that no edit spans it
                origin, words, pieces = route
                kinds.append((path, words.width, bool(pieces) or origin[2] < _WORTH_SKIPPING))
            else:
                kinds.append(route and (path,))
        return routes, kinds

    def _in_few_calls(self, blocks: Batch, recipes: list[Recipe]) -> list[bytes]:
        digests: list[bytes] = []
        window = len(blocks)
        while (start := len(digests)) < len(blocks):
            part = slice(start, start + window)
            made = self._together(blocks[part], recipes[part]) or [self._alone(*blocks[start])]
            window = 2 * len(made) + 1  # where every call stops early, handing it all the rest would be quadratic
            digests += made
        return digests

    def _together(self, blocks: Batch, recipes: list[Recipe]) -> list[bytes]:
        """The digests of as many as one call makes."""
        batches = self._batches
        assert batches
        place, number = blocks[0]
        path, start, _ = self.places[place]
        offset, has_base = start + number * BLOCK, self._bases[place] is not None
        if path in self._files and not self._sink:
            digests: list[bytes] = []
            disk.write_with(self._files[path], lambda file: digests.extend(batches.write(recipes, (file, offset))))
            return digests
        keep = bool(self._sink) and (self._detail == "bytes" or not has_base or path in self._files)
        scanned = batches.scan(recipes, keep=keep, list_changes=has_base, is_edit=self._detail == "edits" and not keep)
        if not scanned:
            return []
        self._deliver(Stretch(path, offset, blocks[: len(scanned.digests)], recipes[0][1], *scanned[1:]))
        return scanned.digests

    def _alone(self, place: int, number: int) -> bytes:
        path, offset, segment = self.places[place]
        content, base, words = segment.content, self._bases[place], word_format(segment.spec.dtype)
        old = None if base is None else read_block(base, number, self._base_buffer)
        if old is not None and _lies_over(content, base):  # as usual; it spares a read
            data = content.block(number, self._buffer.take(len(old)), old)
        else:
            data = read_block(content, number, self._buffer)
        changes = replaced = None
        if old is not None:
            positions = kernel().differences(old, data, words.width)
            changes = Delta(positions, data.view(words.unsigned).take(positions))
            replaced = old.view(words.unsigned).take(positions) if self._detail == "bytes" else None
        offset += number * BLOCK
        self._deliver(Stretch(path, offset, [(place, number)], words, len(data), data, changes, replaced, None))
        return block_digest(data)

    def _deliver(self, stretch: Stretch) -> None:
        if stretch.path in self._files:
            disk.write_at(self._files[stretch.path], stretch.offset, stretch.data.data)
        if self._sink:
            self._sink(stretch)


def _lies_over(content: Content, base: Content | None) -> TypeGuard[Overlay]:
    return isinstance(content, Overlay) and (content.inner is base or content.inner == base)


def scan(
    checkpoint: Checkpoint,
    threads: Threads,
    phase: str,
    *,
    bases: Sequence[Content | None] = (),
    sink: Sink | None = None,
    detail: Detail = "bytes",
    files: Mapping[str, Path] | None = None,
) -> list[bytes]:
    """The digest of each segment. Raises DecodeError at the first sign of a wrong byte.

    `sink` sees all blocks on threads, before they are verified. A stretch's arrays last until it returns.
    `bases` has for each segment a content of its size to read beside it, or None.
    `files` says for some of the checkpoint's paths which file their bytes are written to. These files must exist.
    """
    work = _Pass(checkpoint, bases, sink, detail, files or {})
    digests, sizes = [], [segment.spec.size for _, _, segment in work.places]
    with threads.batches(phase, sizes, work.digests, may_be_long=checkpoint.is_local) as results:
        found = segment_digests(chain.from_iterable(results), sizes)
        for (path, _, segment), digest in zip(work.places, found, strict=True):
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
