"""What this machine keeps of a run: downloaded shards, and a state that saves a replay."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pulse_cli import disk, staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.folders.cache import UnwritableCacheError, cache_folder
from pulse_cli.formats.errors import DamagedError, PulseError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.records import seal, unseal
from pulse_cli.loco.model import Model
from pulse_cli.loco.page_files import Page, PageFiles, owner_of
from pulse_cli.loco.run import Run
from pulse_cli.patches.views import patched
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.folder import FolderBackend
from pulse_cli.stores.store import Store
from pulse_cli.workers import Workers

log = logging.getLogger("pulse")

_MOST_THREADS = 4  # each holds about 100 MB of pages


class RunCache:
    def __init__(self, run: Run, folder: Path, workers: Workers) -> None:
        self.run, self._folder = run, folder
        self.workers = Workers(min(workers.threads, _MOST_THREADS), workers.report)
        self.downloads = Downloads(run.store, folder / "downloads", workers.report)
        self.store = Store(FolderBackend(folder, durable=False), str(folder))  # its pages check themselves
        self.snapshot_bytes = 0  # downloaded so far

        template = run.start.template
        patch = Patch(self.downloads.fetch([template])[0], template.size, run.store.label(template.key))
        self.model = Model(patched(Checkpoint("nothing"), patch))

    def round(self) -> Round | None:
        """The round whose snapshot is in `store`."""
        with contextlib.suppress(OSError, DamagedError):
            return unseal((self._folder / "round.json").read_bytes(), Round, "")
        return None

    def forget(self) -> None:
        disk.remove(self._folder / "round.json")

    def draft(self, number: int, id: str) -> "Draft":
        self.tidy()
        cached = self.round()
        is_news = not cached or cached.number < number
        has_room = disk.has_space(self._folder, 2 * 8 * self.run.start.elements)  # leave as much again to others
        files = PageFiles(self.store, "snapshots", number, id, self.model.pages)
        return Draft(files if is_news and has_room else None, self._folder)

    def tidy(self) -> None:
        cached = self.round()
        for path in (self._folder / "snapshots").glob("*"):
            if not cached or owner_of(path.name) != (cached.number, cached.id):
                disk.remove(path)


class Draft:
    """A state on its way into the cache. Whatever goes wrong with it costs only time."""

    def __init__(self, files: PageFiles | None, folder: Path) -> None:
        self._files, self._folder = files, folder

    def put_state(self, number: int, weights: Page, velocity: Page) -> None:
        with self._optional():
            if files := self._files:
                files.put_state(number, weights, velocity)

    def commit(self, merged: Round) -> None:
        with self._optional():
            if self._files:
                staging.replace_file(self._folder / "round.json", seal(merged))

    @contextlib.contextmanager
    def _optional(self) -> Iterator[None]:
        try:
            yield
        except (PulseError, OSError) as error:
            self._files = None
            log.warning("the state was not cached: %s", error)


@contextlib.contextmanager
def opened_cache(run: Run, workers: Workers, *, use_cache: bool = True) -> Iterator[RunCache]:
    """Processes on one machine take turns. Without a usable cache, a temporary folder serves."""
    with contextlib.ExitStack() as stack:
        folder = None
        with contextlib.suppress(UnwritableCacheError, OSError):
            folder = cache_folder("runs", run.store, run.id) if use_cache else None
        if folder:
            stack.enter_context(disk.locked(folder))
        else:
            folder = stack.enter_context(staging.workspace(Path(tempfile.gettempdir())))
        cache = RunCache(run, folder, workers)
        try:
            yield cache
        except PulseError:  # downloads stay, to be resumed
            cache.tidy()
            raise
        cache.tidy()
        cache.downloads.keep_only([run.start.template])
