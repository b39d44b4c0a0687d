import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.fleet.reporter import Reporter
from pulse_cli.fleet.status import status
from pulse_cli.folders.checks import CheckCommand
from pulse_cli.folders.following import Allegiance
from pulse_cli.folders.hooks import CommandHook, Hook
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import PulseError
from pulse_cli.pools import Progress, Threads
from pulse_cli.saves.reading import open_seed
from pulse_cli.stores.locating import Locator
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, opened_stream
from pulse_cli.sync.folder_update import Plan, Puller, PullResult
from pulse_cli.waiting import patience, poll, wait_for

_HOOK_ATTEMPTS = 3


def pull(
    url: Url,
    dest: StrPath,
    *,
    step: int | None = None,
    version: int | None = None,
    seed: StrPath | None = None,
    wait: float | None = None,
    in_place: bool = False,
    trust: Keys = (),
    switch: bool = False,
    on_update: str | None = None,
    engines: str | Iterable[str] = (),
    max_paused: int = 1,
    audit_every: int | None = None,
    hook_timeout: float = 1800.0,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    tag: str | None = None,
    check: str | None = None,
    report: str | None = None,
) -> PullResult:
    """Bring the folder `dest` to a version of a stream, by default the latest.

    `wait` is how many seconds the stream, step or version may take to appear, and other processes to
    let go of `dest`. A hook that keeps failing raises PulseError, with the version on disk.
    `check` is a command that must accept the version first, and `report` the name that `workers` lists it under.
    `dest` remembers the keys in `trust`, and takes no other stream unless it is told to `switch`.
    """
    hooks = _hooks(on_update, engines, hook_timeout, max_paused, audit_every)
    pool = Threads(threads, progress)
    allegiance = Allegiance(PulledFolder(dest, pool), trust, switch=switch)
    with (
        patience(wait),
        opened_stream(url, storage_options, allegiance.keys) as stream,
        contextlib.ExitStack() as stack,
    ):
        locate = stack.enter_context(Locator(storage_options, pool.count, beside=url))
        checking = None if check is None else CheckCommand(check, hook_timeout, stream.url)
        puller = Puller(stream, dest, pool, Plan(hooks, tag, _seed_at(seed, locate), checking, in_place, allegiance))
        if report is not None:
            stack.callback(Reporter(stream.store, report, puller.folder, tag, lambda: puller.problem).send_once)
        update = partial(puller.update, step, version, is_waiting=wait is not None)
        fetched = puller.monitor.attempt(partial(wait_for, update, wait))
        result = puller.conclude(fetched, _HOOK_ATTEMPTS)
    if result.hook_errors:
        raise PulseError(
            f"version {result.version} is in {dest}, but a hook failed", detail="; ".join(result.hook_errors)
        )
    return result


def follow(
    url: Url,
    dest: StrPath,
    *,
    interval: float = 2.0,
    stop: threading.Event | None = None,
    seed: StrPath | None = None,
    in_place: bool = False,
    trust: Keys = (),
    switch: bool = False,
    on_update: str | None = None,
    engines: str | Iterable[str] = (),
    max_paused: int = 1,
    audit_every: int | None = None,
    hook_timeout: float = 1800.0,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    tag: str | None = None,
    check: str | None = None,
    report: str | None = None,
    metrics: str | None = None,
) -> Iterator[PullResult]:
    """Keep `dest` at the head of a stream, or at a `tag`, until `stop` is set. It outlives outages and failing hooks.

    It yields the version that it starts with, and each one after that.
    `metrics` is an address, such as 127.0.0.1:9400, at which it serves /metrics, /healthz and /readyz.
    """
    hooks = _hooks(on_update, engines, hook_timeout, max_paused, audit_every)
    pool = Threads(threads, progress)
    allegiance = Allegiance(PulledFolder(dest, pool), trust, switch=switch)
    with opened_stream(url, storage_options, allegiance.keys) as stream, contextlib.ExitStack() as stack:
        locate = stack.enter_context(Locator(storage_options, pool.count, beside=url))
        checking = None if check is None else CheckCommand(check, hook_timeout, stream.url)
        puller = Puller(stream, dest, pool, Plan(hooks, tag, _seed_at(seed, locate), checking, in_place, allegiance))
        stack.enter_context(puller.monitor.serving(metrics, lambda: status(url, dest, local=True).reason))
        if report is not None:
            stack.enter_context(
                Reporter(stream.store, report, puller.folder, tag, lambda: puller.problem).running(interval)
            )
        yield from poll(partial(puller.monitor.attempt, puller.follow_once), interval, stop, puller.tend_hooks)


@contextlib.contextmanager
def hold(dest: StrPath, *, wait: float | None = None) -> Iterator[Path]:
    """The current version of a pulled folder, at a path that no pull changes or removes meanwhile.

    `wait` is how many seconds an update in place may take to end.
    """
    with contextlib.ExitStack() as stack:
        with patience(wait):
            path, _ = stack.enter_context(PulledFolder(dest, Threads(1)).pinned())
        yield path


def _hooks(
    on_update: str | None, engines: str | Iterable[str], timeout: float, max_paused: int, audit_every: int | None
) -> list[Hook]:
    hooks: list[Hook] = []
    if specs := as_globs(engines):
        from pulse_cli.engines.kinds import engine_hooks

        hooks += engine_hooks(specs, timeout, max_paused, audit_every)
    return [*hooks, CommandHook(on_update, timeout)] if on_update else hooks


def _seed_at(seed: StrPath | None, locate: Locator) -> Callable[[], Checkpoint] | None:
    return None if seed is None else lambda: open_seed(locate(seed))
