"""A patch's table of contents: the target's files, and where each of their segments comes from."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from pulse_cli.formats import limits, safetensors
from pulse_cli.formats.blocks import Codec
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.fields import (
    MALFORMED,
    UnknownError,
    check_typed,
    from_columns,
    natural,
    parse_json,
    table_json,
    typed,
)
from pulse_cli.formats.layout import BLOCK, Spec, checked_spec, checked_specs, opaque, word_counts
from pulse_cli.formats.paths import check_paths

Column = NDArray[np.int64]

FP8_VIEW = "fp8-e4m3-128x128"

_LITERAL_KINDS = {"literal", "header"}
_ROW_KINDS = {*_LITERAL_KINDS, "new", "same", "from"}


class BaseSegment(NamedTuple):
    """The base's segment that a segment is coded against. The tag decides; the rest are clues."""

    path: str
    spec: Spec
    tag: int


class Entry(NamedTuple):
    """A segment of the target. It has either its literal bytes or a run of blocks."""

    spec: Spec
    tag: int = 0
    changed: int = 0
    source: BaseSegment | None = None
    literal: bytes | None = None


def block_counts(entries: list[Entry]) -> list[int]:
    return [-(-entry.spec.size // BLOCK) if entry.literal is None else 0 for entry in entries]


def literal_entry(data: bytes) -> Entry:
    return Entry(opaque(len(data)), literal=data)


@dataclass(frozen=True)
class Manifest:
    codec: Codec
    base: str | None  # the weights digest; an anchor has none
    target: Fingerprint
    files: dict[str, list[Entry]]
    removed: list[str]  # files of the base that the target lacks
    view: str | None = None  # how to make the sources from unquantised weights; a reader may ignore it

    def entries(self) -> Iterator[tuple[str, Entry]]:
        return chain.from_iterable(zip(repeat(path), entries) for path, entries in self.files.items())


def pack(manifest: Manifest, modes: list[int], sizes: list[int]) -> bytes:
    literals: list[bytes] = []
    outline = {
        "codec": manifest.codec,
        "base": manifest.base,
        "target": manifest.target._asdict(),
        "removed": manifest.removed,
        "files": {path: _rows(path, entries, literals) for path, entries in manifest.files.items()},
    }
    if manifest.view:
        outline["view"] = manifest.view
    coded = [entry for entries in manifest.files.values() for entry in entries if entry.literal is None]
    columns = [
        _pack_column([entry.tag for entry in coded], 4),
        _pack_column([entry.source.tag if entry.source else 0 for entry in coded], 4),
        _pack_column([entry.changed for entry in coded], 8),
        _pack_column(modes, 1),
        _pack_column(sizes, 4),
    ]
    return b"".join([table_json(outline, len(coded)), b"\n", *literals, *columns])


def _rows(path: str, entries: list[Entry], literals: list[bytes]) -> list[list[Any]]:
    rows: list[list[Any]] = []
    for entry in entries:
        source = entry.source
        if entry.literal is not None:
            metadata = None if rows else _standard_metadata(entry.literal, entries[1:])
            literals.append(entry.literal if metadata is None else metadata)
            rows.append(["literal" if metadata is None else "header", len(literals[-1])])
        elif source is None:
            rows.append(["new", *entry.spec])
        elif source.spec == entry.spec and source.path == path:
            rows.append(["same", *entry.spec])
        else:
            rows.append(["from", *entry.spec, source.path, *source.spec])
    return rows


def _standard_metadata(header: bytes, rest: list[Entry]) -> bytes | None:
    """A safetensors header's metadata, if all else in it follows from the file's tensors."""
    if safetensors.header_size(header) != len(header):
        return None
    try:
        metadata = safetensors.metadata_of(header)
    except MALFORMED:
        return None
    return metadata if safetensors.standard_header([e.spec for e in rest], metadata) == header else None


def _pack_column(values: list[int], width: int) -> bytes:
    """All first bytes, then all second bytes..., which compresses better."""
    return np.array(values, f"<u{width}").view(np.uint8).reshape(-1, width).T.tobytes()


class _Cursor:
    def __init__(self, data: bytes, at: int) -> None:
        self._data, self._at = data, at

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._data):
            raise ValueError("the manifest is cut off")
        self._at += size
        return self._data[self._at - size : self._at]

    def column(self, count: int, width: int) -> Column:
        planes = np.frombuffer(self.take(count * width), np.uint8).reshape(width, count)
        return np.ascontiguousarray(planes.T).view(f"<u{width}").ravel().astype(np.int64)

    def finish(self) -> None:
        if self._at != len(self._data):
            raise ValueError("stray bytes follow the manifest")


def unpack(data: bytes) -> tuple[Manifest, Column, Column]:
    """The manifest, and the mode and size of each block. Raises one of `fields.MALFORMED`."""
    end = data.index(b"\n")
    segments = data.count(b'["', 0, end)
    limits.require(segments, 3 * limits.TENSORS, "the number of segments")
    outline, cursor = parse_json(data[:end], limits.json_values_for(segments)), _Cursor(data, end + 1)
    if typed(outline["codec"], str) not in get_args(Codec):
        raise UnknownError(f"it uses the codec {outline['codec'][:40]!r}")
    files, removed = typed(outline["files"], dict), [typed(path, str) for path in outline["removed"]]
    limits.require(len(files), limits.FILES, "the number of files")
    check_paths(list(files))
    check_paths(removed)
    if not files:
        raise ValueError("there are no files")

    rows = [row for rows in files.values() for row in rows]
    check_typed(kinds := [row[0] for row in rows], str)
    if unknown := set(kinds) - _ROW_KINDS:
        raise UnknownError(f"it has a segment of kind {min(unknown)[:40]!r}")
    literals = [cursor.take(natural(row[1])) for row in rows if row[0] in _LITERAL_KINDS]
    unused_literals, unused_coded = iter(literals), iter(_coded_entries(files, cursor))
    manifest = Manifest(
        codec=outline["codec"],
        base=None if outline["base"] is None else typed(outline["base"], str),
        target=Fingerprint(typed(outline["target"]["weights"], str), typed(outline["target"]["files"], str)),
        files={path: _entries(rows, unused_literals, unused_coded) for path, rows in files.items()},
        removed=removed,
        view=typed(outline["view"], str) if "view" in outline else None,
    )
    entries = [entry for _, entry in manifest.entries()]
    limits.require(sum([entry.spec.size for entry in entries]), limits.CHECKPOINT_BYTES, "the target's size")
    blocks = sum(block_counts(entries))
    modes, sizes = cursor.column(blocks, 1), cursor.column(blocks, 4)
    cursor.finish()
    return manifest, modes, sizes


def _coded_entries(files: dict[str, list[list[Any]]], cursor: _Cursor) -> list[Entry]:
    """Those of all files that are not literal, in order."""
    paths = [path for path, rows in files.items() for row in rows if row[0] not in _LITERAL_KINDS]
    coded = [row for rows in files.values() for row in rows if row[0] not in _LITERAL_KINDS]
    tags, source_tags, changes = (cursor.column(len(coded), width).tolist() for width in (4, 4, 8))
    specs = checked_specs(*([row[field] for row in coded] for field in range(1, 5)))
    sources: list[BaseSegment | None] = [
        *from_columns(BaseSegment, paths, specs, source_tags)
    ]  # as for the kind "same"
    for number, row in enumerate(coded):
        if row[0] == "new":
            sources[number] = None
        elif row[0] == "from":
            sources[number] = source = BaseSegment(typed(row[5], str), checked_spec(*row[6:]), source_tags[number])
            if source.spec.dtype != specs[number].dtype:
                raise ValueError("a segment does not fit its source")
    if min(changes, default=0) < 0 or any(map(operator.gt, changes, word_counts(specs))):
        raise ValueError("a segment does not fit its source")
    return from_columns(Entry, specs, tags, changes, sources, [None] * len(coded))


def _entries(rows: list[list[Any]], literals: Iterator[bytes], coded: Iterator[Entry]) -> list[Entry]:
    entries = [literal_entry(next(literals)) if row[0] in _LITERAL_KINDS else next(coded) for row in rows]
    if rows and rows[0][0] == "header":
        tensors = [entry.spec for entry in entries[1:]]
        entries[0] = literal_entry(safetensors.standard_header(tensors, entries[0].literal or b""))
    return entries
