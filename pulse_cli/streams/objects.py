"""Opens the patch in a stream's object, and holds it to what the version's record says."""

from functools import partial
from itertools import accumulate

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.layout import Read
from pulse_cli.formats.patch import JoinedPatch, Patch
from pulse_cli.formats.stream import StoredObject, Version
from pulse_cli.stores.objects import BrokenObjectError
from pulse_cli.stores.store import Store


def patch_in(store: Store, stored: StoredObject, version: Version, read: Read, *, checksum: bool = True) -> Patch:
    """Raises BrokenObjectError. The digests of a version in lanes are checked when its files are read."""
    starts = accumulate((member.size for member in stored.members), initial=0)
    try:
        patches = [
            Patch(
                partial(_read_from, read, start) if start else read,
                member.size,
                store.label(member.key),
                checksum=checksum,
            )
            for member, start in zip(stored.members, starts, strict=False)
        ]
        patch = JoinedPatch(patches, read, store.label(stored.key), version.fingerprint) if stored.lanes else patches[0]
    except DamagedError:
        raise BrokenObjectError(store, stored, "is malformed") from None
    if patch.manifest.target != version.fingerprint:
        raise BrokenObjectError(store, stored, "is not what its record says")
    return patch


def _read_from(read: Read, start: int, offset: int, size: int) -> bytes:
    return read(start + offset, size)
