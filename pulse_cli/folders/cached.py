"""A pulled folder on a RAM disk, with enough in the cache to make it again without downloading anything twice."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from pulse_cli import disk
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.in_place import InPlaceFolder
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import Copy

_MOST_PATCHES = 2 / 3  # of the model's size; so the disk gets at most 2.5 times the patches' bytes


class CachedFolder(InPlaceFolder):
    """The cache has an anchor or an earlier version, and every patch since."""

    keeps_downloads = True

    def __init__(self, path: StrPath, cache: Path, threads: Threads) -> None:
        super().__init__(path, threads, keep_previous=False, records_changes=True, keeps_edits=False)
        self._cache = PulledFolder(cache, threads, keep_previous=False, keeps_edits=False)

    def downloads(self) -> AbstractContextManager[Path]:
        return self._cache.downloads()

    def copies(self) -> list[Copy]:
        receipt, files = self._cache.receipt(), None if self.receipt() else self._cache.checkpoint()
        return [*super().copies(), *([Copy(receipt.fingerprint, files)] if receipt and files else [])]

    def renew_cache(self) -> None:
        """Once the patches are nearly as large as the model, this version takes their place."""
        with self.locked(), self._cache.locked(), self.downloads() as downloads:
            receipt, current = self.receipt(), self.checkpoint()
            if not receipt or not current:
                return
            room = current.size * (_MOST_PATCHES if self._cache.receipt() else 1 + _MOST_PATCHES)  # with the anchor
            if sum(file.stat().st_size for file in downloads.glob("*")) > room:
                self._cache.stage(replace(current, expected=receipt.fingerprint))
                self._cache.commit(receipt)
                disk.remove(downloads)
