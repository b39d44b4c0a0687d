"""What this machine keeps of a run: downloaded shards, and a state that saves a replay."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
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
from pulse_cli.pools import Threads
from pulse_cli.stores.backend import REQUESTS_AT_ONCE
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.folder import FolderBackend
from pulse_cli.stores.store import Store
from pulse_cli.waiting import wait_until

log = logging.getLogger("pulse")

_MOST_THREADS = 4  # each holds about 100 MB of pages


class RunCache:
    """With a `spare` folder, others are reading `folder` too. Should its state be damaged, this one moves out."""

    def __init__(self, run: Run, folder: Path, threads: Threads, spare: Path | None = None) -> None:
        self.run, self._spare = run, spare
        self.threads = Threads(min(threads.count, _MOST_THREADS), threads.report)
        self.snapshot_bytes = 0  # downloaded so far
        self._move_to(folder)

        template = run.start.template
        patch = Patch(self.downloads.fetch([template])[0], template.size, run.store.label(template.key))
        self.model = Model(patched(Checkpoint("nothing"), patch))

    def round(self) -> Round | None:
        """The round whose snapshot is in `store`."""
        return _round_in(self._folder)

    def forget(self) -> None:
        if self._spare and self._spare != self._folder:
            self._move_to(self._spare)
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
            is_ours = (owner := owner_of(path.name)) is not None and path.is_file()
            if is_ours and (not cached or owner != (cached.number, cached.id)):
                disk.remove(path)

    def _move_to(self, folder: Path) -> None:
        self._folder = folder
        self.downloads = Downloads(self.run.store, folder / "downloads", self.threads.report, REQUESTS_AT_ONCE)
        self.store = Store(FolderBackend(folder, durable=False), str(folder))  # its pages check themselves


def _round_in(folder: Path) -> Round | None:
    with contextlib.suppress(OSError, DamagedError):
        return unseal((folder / "round.json").read_bytes(), Round, "")
    return None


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
def opened_cache(run: Run, threads: Threads, *, use_cache: bool = True) -> Iterator[RunCache]:
    """Processes on one machine take turns. Without a usable cache, a temporary folder serves."""
    with contextlib.ExitStack() as stack:
        if folder := _folder_of(run) if use_cache else None:
            stack.enter_context(disk.locked(folder))
        else:
            folder = stack.enter_context(staging.workspace())
        with _tidied(RunCache(run, folder, threads)) as cache:
            yield cache


@contextlib.contextmanager
def shared_cache(run: Run, threads: Threads, target: Round, fill: Callable[[RunCache], object]) -> Iterator[RunCache]:
    """For ranks that all read the state after `target`. The first to come has `fill` cache it, and all read at once."""

    def is_filled(folder: Path) -> bool:
        if _round_in(folder) == target:
            return True
        with disk.locked(folder, wait=False) as is_ours:  # a wait here could be for those who are already reading
            if is_ours is not False:
                with _tidied(RunCache(run, folder, threads)) as cache:
                    fill(cache)
            return is_ours is not False

    if folder := _folder_of(run):
        wait_until(partial(is_filled, folder), f"{folder}, which another process is using", logging.INFO)
        with disk.locked(folder, shared=True), staging.workspace() as spare:
            if _round_in(folder) == target:
                yield RunCache(run, folder, threads, spare)
                return
    with opened_cache(run, threads) as cache:  # there was no room for the state, or a later one has replaced it
        yield cache


def _folder_of(run: Run) -> Path | None:
    with contextlib.suppress(UnwritableCacheError, OSError):
        return cache_folder("runs", run.store, run.id)
    return None


@contextlib.contextmanager
def _tidied(cache: RunCache) -> Iterator[RunCache]:
    try:
        yield cache
    except PulseError:  # downloads stay, to be resumed
        cache.tidy()
        raise
    cache.tidy()
    cache.downloads.keep_only([cache.run.start.template])
