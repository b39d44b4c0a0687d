"""A patch's target as a checkpoint that is decoded when it is read.

A view of a view is a chain: each block goes through all its patches while it is in the cache.
"""

from collections import defaultdict
from collections.abc import Iterable

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal
from pulse_cli.checkpoints.contents import Content, Overlay, Resized, Zeros
from pulse_cli.formats.blocks import Mode, decode_block
from pulse_cli.formats.errors import WrongBaseError
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.manifest import Entry, Source
from pulse_cli.formats.patch import Patch
from pulse_cli.kernels.words import Bytes, WordFormat, word_format


class Patched(Overlay):
    """An inner content under layers of patches. A layer is a patch and the number of its first block."""

    def __init__(self, below: Content, patch: Patch, first_block: int, words: WordFormat) -> None:
        self.size, self._words = below.size, words
        self.inner: Content = below.inner if isinstance(below, Patched) else below
        self._layers: list[tuple[Patch, int]] = [*(below._layers if isinstance(below, Patched) else [])]
        self._layers.append((patch, first_block))

    def block(self, index: int, buffer: Bytes, below: Bytes | None = None) -> Bytes:
        needed, data = [], buffer
        for patch, first in reversed(self._layers):
            if (mode := patch.modes[first + index]) != Mode.UNCHANGED:
                needed.append((mode, patch, first + index))
            if mode == Mode.DENSE:
                break
        else:
            data = self.inner.block(index, buffer) if below is None else below
        for mode, patch, number in reversed(needed):
            data = decode_block(mode, patch.payload(number), data, self._words, buffer)
        return data


class Catalog:
    """Finds segments of a base. One whose tag is not known yet is taken on trust, by its name."""

    def __init__(self, base: Checkpoint) -> None:
        self._by_place: dict[tuple[str, Spec], list[Segment]] = defaultdict(list)
        self._by_spec: dict[Spec, Segment] = {}
        self._by_tag: dict[tuple[int | None, str, int], Segment] = {}
        for path, segment in base.segments():
            self._by_place[path, segment.spec].append(segment)
            self._by_tag[segment.tag, segment.spec.dtype, segment.spec.size] = segment
            if segment.spec.is_tensor:
                self._by_spec[segment.spec] = segment

    def find(self, wanted: Source) -> Segment | None:
        path, spec, tag = wanted
        for segment in [*self._by_place.get((path, spec), ()), self._by_spec.get(spec)]:
            if segment and segment.tag in (None, tag):
                return segment
        return self._by_tag.get((tag, spec.dtype, spec.size))

    def find_result(self, path: str, entry: Entry) -> Segment | None:
        """The segment that already is what an entry would make."""
        return self.find(Source(path, entry.spec, entry.tag))

    def has_target_of(self, patch: Patch) -> bool:
        """Whether the weights are the patch's target already. The base must be tagged."""
        coded = [(path, entry) for path, entry in patch.manifest.entries() if entry.literal is None]
        weights = [(path, entry) for path, entry in coded if entry.spec.is_tensor] or coded
        return bool(weights) and all(self.find_result(path, entry) for path, entry in weights)


def patched(base: Checkpoint, patch: Patch, *, reuse: bool = False) -> Checkpoint:
    """Raises WrongBaseError. With `reuse`, a segment that is its own result is not patched again."""
    catalog = Catalog(base)
    files: dict[str, list[Segment]] = {path: [] for path in patch.manifest.files}
    missing: list[Source] = []
    for (path, entry), blocks in zip(patch.manifest.entries(), patch.blocks, strict=True):
        if entry.literal is not None:
            files[path].append(literal(entry.literal))
            continue
        content: Content = Zeros(entry.spec.size)
        if reuse and (done := catalog.find_result(path, entry)):
            files[path].append(Segment(entry.spec, done.content, entry.tag))
            continue
        if entry.source and (found := catalog.find(entry.source)):
            content = found.content if found.spec.size == entry.spec.size else Resized(found.content, entry.spec.size)
        elif entry.source:
            missing.append(entry.source)
        content = Patched(content, patch, blocks.start, word_format(entry.spec.dtype))
        files[path].append(Segment(entry.spec, content, entry.tag))
    if missing:
        raise _wrong_base(base, patch, missing)
    return Checkpoint(f"the target of {patch.label}", files, base.inputs, patch.manifest.target)


def chained(base: Checkpoint, patches: Iterable[Patch]) -> Checkpoint:
    for patch in patches:
        base = patched(base, patch)
    return base


def _wrong_base(base: Checkpoint, patch: Patch, missing: list[Source]) -> WrongBaseError:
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
