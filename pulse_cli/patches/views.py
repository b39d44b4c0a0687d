"""A patch's target as a checkpoint that is decoded when it is read.

A view of a view is a chain: each block goes through all its patches while it is in the cache.
"""

from array import array
from collections import defaultdict
from functools import cached_property

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal
from pulse_cli.checkpoints.contents import Content, Overlay, Route, Zeros, origin_of
from pulse_cli.formats.blocks import Mode, decode_block
from pulse_cli.formats.errors import WrongBaseError
from pulse_cli.formats.layout import BLOCK, Spec
from pulse_cli.formats.manifest import BaseSegment, Entry
from pulse_cli.formats.patch import Patch
from pulse_cli.kernels.words import Bytes, WordFormat, word_format
from pulse_cli.patches.layers import INNER, NOTHING, Layers


class Patched(Overlay):
    """An inner content under the layers of patches. `tops` has the number of each block's top layer."""

    def __init__(self, inner: Content, size: int, words: WordFormat, layers: Layers, tops: "array[int]") -> None:
        self.inner, self.size, self._words, self.layers, self.tops = inner, size, words, layers, tops

    def block(self, index: int, buffer: Bytes, below: Bytes | None = None) -> Bytes:
        def room(length: int) -> Bytes:
            return buffer if length == len(buffer) else np.empty(length, np.uint8)

        start, layers = self.layers.up_to(self.tops[index])
        if start == NOTHING:
            data = buffer[:0]
        elif below is None:
            data = self.inner.block(index, room(min(BLOCK, self.inner.size - index * BLOCK)))
        else:
            data = below
        for mode, length, payload in layers:
            base = data if mode == Mode.DENSE else _fitted(data, length)
            data = decode_block(mode, payload(), base, self._words, room(length))
        return _fitted(data, len(buffer))

    def route(self, index: int) -> Route | None:
        origin = origin_of(self.inner, index)
        if not origin or (self.size != self.inner.size and origin[2] != min(BLOCK, self.size - index * BLOCK)):
            return None
        pieces = self.layers.sparse_up_to(self.tops[index], origin[2])
        return None if pieces is None else (origin, self._words, pieces)


def _fitted(data: Bytes, length: int) -> Bytes:
    """A patch that resizes a segment sees its source cut short, or filled up with zeros."""
    if len(data) == length:
        return data
    fitted = np.zeros(length, np.uint8)
    fitted[: len(data)] = data[:length]
    return fitted


class Catalog:
    """Finds segments of a base. One whose tag is not known yet is taken on trust, by its name."""

    def __init__(self, base: Checkpoint) -> None:
        self._base = base

    @cached_property
    def _by_place(self) -> dict[tuple[str, Spec], list[Segment]]:
        found = defaultdict(list)
        for path, segment in self._base.segments():
            found[path, segment.spec].append(segment)
        return found

    @cached_property
    def _by_spec(self) -> dict[Spec, Segment]:
        return {segment.spec: segment for _, segment in self._base.segments() if segment.spec.is_tensor}

    @cached_property
    def _by_tag(self) -> dict[tuple[int | None, str, int], Segment]:
        return {(segment.tag, segment.spec.dtype, segment.spec.size): segment for _, segment in self._base.segments()}

    def find(self, wanted: BaseSegment) -> Segment | None:
        path, spec, tag = wanted
        for segment in self._by_place.get((path, spec), ()):
            if segment.tag in (None, tag):
                return segment
        if (moved := self._by_spec.get(spec)) and moved.tag in (None, tag):
            return moved
        return self._by_tag.get((tag, spec.dtype, spec.size))

    def find_near(self, wanted: BaseSegment, place: int) -> Segment | None:
        """`find`, with no index if a tensor is at this place of its file, as it usually is."""
        path, spec, tag = wanted
        segments = self._base.files.get(path, ())
        if spec.dtype and place < len(segments) and segments[place].spec == spec and segments[place].tag in (None, tag):
            return segments[place]
        return self.find(wanted)

    def find_result(self, path: str, entry: Entry) -> Segment | None:
        """The segment that already is what an entry would make."""
        return self.find(BaseSegment(path, entry.spec, entry.tag))

    def has_target_of(self, patch: Patch) -> bool:
        """Whether the weights are the patch's target already. The base must be tagged."""
        coded = [(path, entry) for path, entry in patch.manifest.entries() if entry.literal is None]
        weights = [(path, entry) for path, entry in coded if entry.spec.is_tensor] or coded
        return bool(weights) and all(self.find_result(path, entry) for path, entry in weights)


def patched(base: Checkpoint, patch: Patch, *, reuse: bool = False) -> Checkpoint:
    """It keeps no reference to the patch's manifest. Raises WrongBaseError.

    With `reuse`, a segment that is its own result is not patched again.
    """
    sources = _sources(base, patch, reuse)
    layers = next((source.layers for source in sources if type(source) is Patched), None) or Layers()
    tops = _add_layers(layers, patch, sources)
    files: dict[str, list[Segment]] = {path: [] for path in patch.manifest.files}
    for (path, entry), blocks, source in zip(patch.manifest.entries(), patch.blocks, sources, strict=True):
        if not isinstance(source, Segment):
            inner = source.inner if type(source) is Patched and source.layers is layers else source
            words = word_format(entry.spec.dtype)
            content = Patched(inner, entry.spec.size, words, layers, tops[blocks.start : blocks.stop])
            files[path].append(Segment(entry.spec, content, entry.tag))
        else:
            files[path].append(source)
    if base.is_tensors_only:
        files = {path: segments for path, segments in files.items() if any(s.spec.dtype for s in segments)}
    label, expected = f"the target of {patch.label}", patch.manifest.target
    return Checkpoint(label, files, base.inputs, expected, is_tensors_only=base.is_tensors_only)


def _sources(base: Checkpoint, patch: Patch, reuse: bool) -> list[Content | Segment]:
    """For each entry, the content that it is decoded from; or its segment, if there is nothing to decode."""
    catalog = Catalog(base)
    sources: list[Content | Segment] = []
    missing: list[BaseSegment] = []
    for path, entries in patch.manifest.files.items():
        is_left_out = base.is_tensors_only and not any(entry.spec.dtype for entry in entries)
        for place, entry in enumerate(entries):
            if is_left_out:
                sources.append(Segment(entry.spec, Zeros(entry.spec.size)))
            elif entry.literal is not None:
                sources.append(literal(entry.literal))
            elif reuse and (done := catalog.find_result(path, entry)):
                sources.append(Segment(entry.spec, done.content, entry.tag))
            elif not entry.source:
                sources.append(Zeros(entry.spec.size))
            elif found := catalog.find_near(entry.source, place):
                sources.append(found.content)
            else:
                missing.append(entry.source)
    if missing:
        raise _wrong_base(base, patch, missing)
    return sources


def _add_layers(layers: Layers, patch: Patch, sources: list[Content | Segment]) -> "array[int]":
    """Gives the top layer of each of the patch's blocks."""
    counts = np.array(list(map(len, patch.blocks)), np.int64)
    sizes = np.array([entry.spec.size for entries in patch.manifest.files.values() for entry in entries], np.int64)
    source_sizes = np.array([0 if isinstance(source, Segment) else source.size for source in sources], np.int64)
    ends = np.cumsum(counts)
    offsets = BLOCK * (np.arange(len(patch.modes)) - np.repeat(ends - counts, counts))  # of each block, in its segment

    below = array("q", np.where(offsets < np.repeat(source_sizes, counts), INNER, NOTHING).astype(np.int64).tobytes())
    for blocks, source in zip(patch.blocks, sources, strict=True):
        if type(source) is Patched and source.layers is layers:
            kept = source.tops[: len(blocks)]
            below[blocks.start : blocks.start + len(kept)] = kept
    lengths = np.minimum(np.repeat(sizes, counts) - offsets, BLOCK)
    cut = ends[(sizes < source_sizes) & (counts > 0)] - 1
    return array("q", layers.add(patch, np.asarray(below), lengths, cut).tobytes())


def _wrong_base(base: Checkpoint, patch: Patch, missing: list[BaseSegment]) -> WrongBaseError:
    hint = f"`pulse inspect {patch.label}` shows the base that it needs"
    if not (names := [source.spec.name for source in missing if source.spec.is_tensor]):
        files = ", ".join(sorted({source.path or "its one file" for source in missing}))
        return WrongBaseError(f"{patch.label} needs a file that {base.label} lacks or has changed: {files}", hint=hint)
    total = sum(entry.spec.is_tensor for _, entry in patch.manifest.entries() if entry.source)
    return WrongBaseError(
        f"{patch.label} was made for other weights than {base.label}",
        detail=f"{len(names)} of {total} tensors differ or are missing, first {', '.join(names[:3])}",
        hint=hint,
    )
