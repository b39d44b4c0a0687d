"""The weights, the momentum and the merge's buffer after a round, in the run.

A page's own checksum finds damage, but not a forgery. So a signed run also keeps the SHA-256 of each page.
"""

import hashlib

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.stream import StoredObject
from pulse_cli.loco.model import Model
from pulse_cli.loco.page_files import Page, PageFiles
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.objects import ObjectWriter, Uploads, discard, part_keys
from pulse_cli.stores.store import Store

_KINDS = ("weights", "momentum")
_HASH_BYTES = 32


def _place(kind: str, number: int, pages: int) -> int:
    """The hashes of the carry follow all others."""
    return _HASH_BYTES * (2 * pages + number if kind == "carry" else 2 * number + _KINDS.index(kind))


def _sha256(page: Page) -> bytes:
    return hashlib.sha256(page.values.data).digest()


class SnapshotWriter:
    def __init__(self, store: Store, number: int, id: str, model: Model, *, is_signed: bool) -> None:
        self._store, self._files = store, PageFiles(store, "snapshots", number, id, model.pages)
        self._key = f"snapshots/{number:010}-{id}-hashes.bin"
        self._hashes = bytearray(3 * _HASH_BYTES * len(model.pages)) if is_signed else None
        self._pages = len(model.pages)
        self._stored: StoredObject | None = None

    def put(self, kind: str, number: int, page: Page) -> None:
        self._files.put(kind, number, page)
        if self._hashes is not None:
            place = _place(kind, number, self._pages)
            self._hashes[place : place + _HASH_BYTES] = _sha256(page)

    def put_state(self, number: int, weights: Page, velocity: Page) -> None:
        for kind, page in zip(_KINDS, (weights, velocity), strict=True):
            self.put(kind, number, page)

    def finish(self) -> StoredObject | None:
        """The round's `page_hashes`."""
        if self._hashes is not None:
            with Uploads(self._store) as uploads:
                writer = ObjectWriter(uploads, self._key)
                writer.write(bytes(self._hashes))
                self._stored = writer.finish()
        return self._stored

    def discard(self) -> None:
        self._files.discard()
        discard(self._store, part_keys(self._stored) if self._stored else ())


class Snapshot:
    """Raises DamagedError."""

    def __init__(self, store: Store, merged: Round, model: Model, downloads: Downloads) -> None:
        self._files, self._round = PageFiles(store, "snapshots", merged.number, merged.id, model.pages), merged
        stored, self._pages = merged.page_hashes, len(model.pages)
        self._hashes = stored and downloads.fetch([stored])[0](0, stored.size)

    def get(self, kind: str, number: int) -> Page:
        page = self._files.get(kind, number)
        if self._hashes and not self._hashes.startswith(_sha256(page), _place(kind, number, self._pages)):
            raise DamagedError(f"page {number} of the {kind} after round {self._round.number} is not the signed one")
        return page
