"""Codes and hashes the blocks of a batch: in native calls where their contents allow it, or else one by one."""

from collections.abc import Iterator, Sequence

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import Content, Resized, Route, read_block
from pulse_cli.checkpoints.recipes import recipes_of, route_of, runs
from pulse_cli.formats.blocks import UNCHANGED, Codec, Mode, encode_block, smallest
from pulse_cli.formats.digests import block_digest
from pulse_cli.kernels.batches import Coding, Recipe
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.non_finite import NO_SUSPECT, least_suspect
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import word_format
from pulse_cli.patches.non_finite import NonFiniteSearch
from pulse_cli.pools import Batch

_MOST_HELD = 8 << 20

Pair = tuple[Segment, Content | None]
"""A segment of the target, and what it is coded against."""

Result = tuple[Mode, bytes, int, bytes, bytes]
"""The fields of a `Coded` block, and its digests in the base and in the target."""


class Coder:
    """For one patch, on any thread. A `search` is shown each changed block that may hold a NaN."""

    def __init__(self, pairs: Sequence[Pair], codec: Codec, search: NonFiniteSearch | None) -> None:
        self._pairs, self._codec, self._search = pairs, codec, search
        self._batches = kernel().batches() if codec == "context" else None
        self._base_buffer, self._target_buffer = Scratch(), Scratch()

    def encode(self, batch: Batch) -> list[Result]:
        """It stops early once the payloads are large."""
        results: list[Result] = []
        held = 0
        for some in self._encoded(batch):
            results += some
            if (held := held + sum([len(result[1]) for result in some])) >= _MOST_HELD:
                break
        return results

    def _encoded(self, batch: Batch) -> Iterator[list[Result]]:
        olds, news = self._routes(batch)
        kinds = [old is not None and new is not None for old, new in zip(olds, news, strict=True)]
        for run, is_native in runs(kinds, olds, news):
            if is_native:
                yield from self._together(batch[run], recipes_of(olds[run]), recipes_of(news[run]))
            else:
                yield from ([self._alone(*block)] for block in batch[run])

    def _routes(self, batch: Batch) -> tuple[list[Route | None], list[Route | None]]:
        """In the base and in the target."""
        olds: list[Route | None] = [None] * len(batch)
        news = olds.copy()
        for place, (pair, number) in enumerate(batch if self._batches else ()):
            segment, base = self._pairs[pair]
            if base is not None and base.size == segment.content.size == segment.spec.size:
                olds[place], news[place] = route_of(base, number), route_of(segment.content, number)
        return olds, news

    def _together(self, blocks: Batch, olds: list[Recipe], news: list[Recipe]) -> Iterator[list[Result]]:
        assert self._batches
        specs = [self._pairs[pair][0].spec for pair, _ in blocks]
        dtypes = [spec.dtype for spec in specs]
        suspects = map(least_suspect, dtypes) if self._search else [NO_SUSPECT] * len(blocks)
        codings: list[Coding] = list(zip(olds, news, map(word_format, dtypes), suspects, strict=True))
        start, window, sparse = 0, len(codings), Mode.CONTEXT
        while start < len(codings):
            encodings, sides = self._batches.encode(codings[start : start + window])
            window = 2 * len(encodings) + 1  # where every call stops early, handing it all the rest would be quadratic
            results: list[Result] = [
                (sparse, payload, changed, old, new) if payload else (*UNCHANGED, old, new)
                for payload, changed, old, new in (encodings[:-1] if sides else encodings)
            ]
            if sides:
                spec, (payload, changed, old, new) = specs[start + len(results)], encodings[-1]
                if self._search:
                    self._search.visit(spec, *sides)
                results.append((*smallest(sparse, payload, changed, sides[1], word_format(spec.dtype)), old, new))
            yield results or [self._alone(*blocks[start])]
            start += max(len(results), 1)

    def _alone(self, pair: int, number: int) -> Result:
        (spec, content, _), base = self._pairs[pair]
        new, old = read_block(content, number, self._target_buffer), None
        if base is not None:
            old = read_block(base if base.size == spec.size else Resized(base, spec.size), number, self._base_buffer)
        coded = encode_block(old, new, word_format(spec.dtype), self._codec)
        if self._search and coded.changed:
            self._search.visit(spec, old, new)
        digest = block_digest(new)
        return *coded, block_digest(old) if old is not None and coded.changed else digest, digest
