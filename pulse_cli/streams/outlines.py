"""An outline is a checkpoint with zeros for its weights. It says which tensors a version has, and under what config."""

import contextlib
from functools import partial

import xxhash

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal
from pulse_cli.checkpoints.contents import Zeros
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.fields import table_json
from pulse_cli.formats.manifest import Entry
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.stream import PART_BYTES, StoredObject, Version
from pulse_cli.stores.objects import reading_object
from pulse_cli.stores.store import Store


def names_digest(checkpoint: Checkpoint) -> str:
    names = [[segment.spec for segment in segments if segment.spec.dtype] for segments in checkpoint.files.values()]
    return xxhash.xxh3_64_hexdigest(table_json([list(checkpoint.files), names], sum(map(len, names))))


def outline_of(checkpoint: Checkpoint) -> Checkpoint:
    return checkpoint.mapped(lambda s: Segment(s.spec, Zeros(s.spec.size)) if s.spec.is_tensor else s)


def stored_outline(store: Store, version: Version) -> Checkpoint | None:
    """From the manifests at the ends of its objects. None if they are damaged, which a new version mends."""
    files: dict[str, list[Segment]] = {}
    with contextlib.suppress(DamagedError, InputError):
        for member in next(filter(None, (version.patch, version.anchor))).members:
            patch = Patch(partial(_read, store, member), member.size, store.label(member.key), checksum=False)
            files |= {path: list(map(_outlined, entries)) for path, entries in patch.manifest.files.items()}
        return Checkpoint(f"step {version.step}", files)
    return None


def _outlined(entry: Entry) -> Segment:
    return Segment(entry.spec, Zeros(entry.spec.size)) if entry.literal is None else literal(entry.literal)


def _read(store: Store, stored: StoredObject, offset: int, size: int) -> bytes:
    data = b""
    with reading_object(store, stored):
        while len(data) < size:
            number, start = divmod(offset + len(data), PART_BYTES)
            length = min(size - len(data), PART_BYTES - start)
            if len(piece := store.get_range(stored.parts()[number][0], start, length)) != length:
                raise DamagedError("it is cut off")
            data += piece
    return data
