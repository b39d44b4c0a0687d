"""What this machine keeps of a run: downloaded shards, and a state that saves a replay."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TypeVar

from pulse_cli import disk, staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.folders.cache import UnwritableCacheError, cache_folder
from pulse_cli.formats.errors import DamagedError, PulseError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.records import seal, unseal
from pulse_cli.formats.stream import StoredObject
from pulse_cli.loco.model import Model
from pulse_cli.loco.page_files import Page, PageFiles, owner_of
from pulse_cli.loco.run import Run
from pulse_cli.patches.views import patched
from pulse_cli.pools import Threads, in_order
from pulse_cli.stores.backend import REQUESTS_AT_ONCE
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.folder import FolderBackend
from pulse_cli.stores.store import Store
from pulse_cli.waiting import wait_until

D = TypeVar("D")
T = TypeVar("T")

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
        self.model = Model(patched(Checkpoint("nothing"), patch), run.start.averaged)

    def downloads_from(self, store: Store) -> Downloads:
        """For what no other rank has fetched beforehand, so that they do not all write the same file."""
        return self._downloads(store, self._spare or self._folder)

    def sweep(self, phase: str, job: Callable[[int], tuple[D, T]], take: Callable[[T], object]) -> list[D]:
        """`job` gives a page's digest and a result, on some thread. `take` gets the results in order."""
        sizes, digests = self.model.sizes, []
        with in_order(job, range(len(sizes)), self.threads.count) as results:
            for done, (digest, result) in zip(accumulate(sizes), results, strict=True):
                digests.append(digest)
                take(result)
                self.threads.report(phase, 4 * done, 4 * self.run.start.elements)
        return digests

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
        self._keep_only("snapshots", self.round())

    def carries(self) -> set[tuple[int, str]]:
        """The numbers and ids of the rounds after which the merge's buffer may be here."""
        return {owner for path in (self._folder / "carry").glob("*") if (owner := owner_of(path.name))}

    def carry_files(self, number: int, id: str) -> PageFiles:
        return PageFiles(self.store, "carry", number, id, self.model.pages)

    def carry_draft(self, number: int, id: str) -> "Draft":
        has_room = disk.has_space(self._folder, 2 * 4 * self.run.start.elements)
        return Draft(self.carry_files(number, id) if has_room else None, self._folder)

    def keep_carry(self, merged: Round) -> None:
        self._keep_only("carry", merged)

    def downloads_to_come(self) -> list[StoredObject]:
        """What leads from the cached state to the last round, for a trainer that has run ahead."""
        cached, head = self.round(), self.run.head().number
        is_near = cached and 0 < head - cached.number <= self.run.settings().overlap + 1
        rounds = self.run.between(cached.number + 1, head) if cached and is_near else []
        return [stored for merged in rounds for stored in merged.downloads]

    def _keep_only(self, folder: str, kept: Round | None) -> None:
        for path in (self._folder / folder).glob("*"):
            is_ours = (owner := owner_of(path.name)) is not None and path.is_file()
            if is_ours and (not kept or owner != (kept.number, kept.id)):
                disk.remove(path)

    def _downloads(self, store: Store, folder: Path) -> Downloads:
        return Downloads(store, folder / "downloads", self.threads.report, REQUESTS_AT_ONCE)

    def _move_to(self, folder: Path) -> None:
        self._folder = folder
        self.downloads = self._downloads(self.run.store, folder)
        self.store = Store(FolderBackend(folder, durable=False), str(folder))  # its pages check themselves


def _round_in(folder: Path) -> Round | None:
    with contextlib.suppress(OSError, DamagedError):
        return unseal((folder / "round.json").read_bytes(), Round, "")
    return None


class Draft:
    """A state on its way into the cache. Whatever goes wrong with it costs only time."""

    def __init__(self, files: PageFiles | None, folder: Path) -> None:
        self._files, self._folder = files, folder

    def put(self, kind: str, number: int, page: Page) -> None:
        with self._optional():
            if files := self._files:
                files.put(kind, number, page)

    def put_state(self, number: int, weights: Page, velocity: Page) -> None:
        self.put("weights", number, weights)
        self.put("momentum", number, velocity)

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
    cache.downloads.keep_only([cache.run.start.template, *cache.downloads_to_come()])
