"""Codes and hashes the blocks of a batch: in native calls where their contents allow it, or else one by one."""

from collections.abc import Sequence

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import Content, Resized, Route, read_block
from pulse_cli.checkpoints.recipes import MOST_PAYLOAD_BYTES, payload_bytes, recipes_of, route_of
from pulse_cli.formats.blocks import UNCHANGED, Codec, Coded, Mode, encode_block, smallest
from pulse_cli.formats.digests import block_digest
from pulse_cli.kernels.batches import Coding
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.non_finite import NO_SUSPECT, least_suspect
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import word_format
from pulse_cli.patches.non_finite import NonFiniteSearch
from pulse_cli.workers import Batch

Pair = tuple[Segment, Content | None]
"""A segment of the target, and what it is coded against."""

Result = tuple[Coded, bytes, bytes]
"""A block, and its digests in the base and in the target."""


class Coder:
    """For one patch, on any thread. A `search` is shown each changed block that may hold a NaN."""

    def __init__(self, pairs: Sequence[Pair], codec: Codec, search: NonFiniteSearch | None) -> None:
        self._pairs, self._codec, self._search = pairs, codec, search
        self._batches = kernel().batches() if codec == "context" else None
        self._base_buffer, self._target_buffer = Scratch(), Scratch()

    def encode(self, batch: Batch) -> list[Result]:
        results: list[Result] = []
        blocks: Batch = []
        routes: list[Route] = []
        held = 0
        for block in batch:
            old, new = self._routes(*block)
            size = payload_bytes(old) + payload_bytes(new) if old and new else 0
            if blocks and (not old or not new or held + size > MOST_PAYLOAD_BYTES):
                results += self._together(blocks, routes)
                blocks, routes, held = [], [], 0
            if old and new:
                blocks.append(block)
                routes += old, new
                held += size
            else:
                results.append(self._alone(*block))
        return results + self._together(blocks, routes) if blocks else results

    def _routes(self, pair: int, number: int) -> tuple[Route | None, Route | None]:
        (spec, content, _), base = self._pairs[pair]
        if not self._batches or base is None or not base.size == content.size == spec.size:
            return None, None
        return route_of(base, number), route_of(content, number)

    def _together(self, blocks: Batch, routes: list[Route]) -> list[Result]:
        assert self._batches
        specs, recipes = [self._pairs[pair][0].spec for pair, _ in blocks], recipes_of(routes)
        codings: list[Coding] = [
            (old, new, word_format(spec.dtype), least_suspect(spec.dtype) if self._search else NO_SUSPECT)
            for spec, old, new in zip(specs, recipes[::2], recipes[1::2], strict=True)
        ]
        results: list[Result] = []
        window, sparse = len(codings), Mode.CONTEXT
        while (start := len(results)) < len(codings):
            encodings, sides = self._batches.encode(codings[start : start + window])
            window = 2 * len(encodings) + 1  # where every call stops early, handing it all the rest would be quadratic
            if not encodings:
                results.append(self._alone(*blocks[start]))
            results += [
                (Coded(sparse, payload, changed) if payload else UNCHANGED, old, new)
                for payload, changed, old, new in (encodings[:-1] if sides else encodings)
            ]
            if sides:
                spec, (payload, changed, old, new) = specs[len(results)], encodings[-1]
                if self._search:
                    self._search.visit(spec, *sides)
                results.append((smallest(sparse, payload, changed, sides[1], word_format(spec.dtype)), old, new))
        return results

    def _alone(self, pair: int, number: int) -> Result:
        (spec, content, _), base = self._pairs[pair]
        new, old = read_block(content, number, self._target_buffer), None
        if base is not None:
            old = read_block(base if base.size == spec.size else Resized(base, spec.size), number, self._base_buffer)
        coded = encode_block(old, new, word_format(spec.dtype), self._codec)
        if self._search and coded.changed:
            self._search.visit(spec, old, new)
        digest = block_digest(new)
        return coded, block_digest(old) if old is not None and coded.changed else digest, digest
