import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pulse_cli.checkpoints.listing import as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.hook_runner import HookRunner
from pulse_cli.folders.hooks import CommandHook, EngineUpdate, Hook
from pulse_cli.folders.in_place import InPlaceFolder
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.stream import NonFinite
from pulse_cli.pools import Progress, Workers
from pulse_cli.replicas.follower import Fetched, Follower
from pulse_cli.stores.urls import StorageOptions, Url, is_url
from pulse_cli.streams.stream import Keys, Stream, opened_stream
from pulse_cli.waiting import patience, poll, wait_for

log = logging.getLogger("pulse")

_HOOK_ATTEMPTS = 3


@dataclass(frozen=True)
class PullResult:
    """`anchor` is the version whose anchor the route started from. `seconds` has an entry for each phase.

    `non_finite` is that of the last version on the route that brought NaN or infinity.
    `engines` has an entry for each server that was updated.
    """

    url: str
    dest: str
    version: int
    step: int
    digest: str
    updated: bool
    anchor: int | None
    patches: int
    downloaded_bytes: int
    seconds: dict[str, float]
    hook_errors: list[str]
    non_finite: NonFinite | None = None
    engines: list[EngineUpdate] = field(default_factory=list)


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
    on_update: str | None = None,
    engines: str | Iterable[str] = (),
    max_paused: int = 1,
    audit_every: int | None = None,
    hook_timeout: float = 1800.0,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> PullResult:
    """Bring the folder `dest` to a version of a stream, by default the latest.

    `wait` is how many seconds the stream, step or version may take to appear, and other processes to
    let go of `dest`. A hook that keeps failing raises PulseError, with the version on disk.
    """
    hooks = _hooks(on_update, engines, hook_timeout, max_paused, audit_every)
    with patience(wait), opened_stream(url, storage_options, trust) as stream:
        puller = _Puller(stream, dest, Workers(threads, progress), hooks, seed, in_place)
        fetched = wait_for(lambda: puller.update(step, version, is_waiting=wait is not None), wait)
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
    on_update: str | None = None,
    engines: str | Iterable[str] = (),
    max_paused: int = 1,
    audit_every: int | None = None,
    hook_timeout: float = 1800.0,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Iterator[PullResult]:
    """Keep `dest` at the head of a stream until `stop` is set, through outages and failing hooks.

    It yields the version that it starts with, and each one after that.
    """
    hooks = _hooks(on_update, engines, hook_timeout, max_paused, audit_every)
    with opened_stream(url, storage_options, trust) as stream:
        puller = _Puller(stream, dest, Workers(threads, progress), hooks, seed, in_place)
        yield from poll(puller.follow_once, interval, stop, puller.tend_hooks)


@contextlib.contextmanager
def hold(dest: StrPath, *, wait: float | None = None) -> Iterator[Path]:
    """The current version of a pulled folder, at a path that no pull changes or removes meanwhile.

    `wait` is how many seconds an update in place may take to end.
    """
    with contextlib.ExitStack() as stack:
        with patience(wait):
            path, _ = stack.enter_context(PulledFolder(dest, Workers(1)).pinned())
        yield path


def _hooks(
    on_update: str | None, engines: str | Iterable[str], timeout: float, max_paused: int, audit_every: int | None
) -> list[Hook]:
    hooks: list[Hook] = []
    if specs := as_globs(engines):
        from pulse_cli.engines.kinds import engine_hooks

        hooks += engine_hooks(specs, timeout, max_paused, audit_every)
    return [*hooks, CommandHook(on_update, timeout)] if on_update else hooks


class _Puller:
    def __init__(
        self, stream: Stream, dest: StrPath, workers: Workers, hooks: list[Hook], seed: StrPath | None, in_place: bool
    ) -> None:
        if is_url(dest):
            raise InputError("DEST must be a local folder", hint="`pulse mirror` copies a stream to a store")
        if not is_url(stream.url) and Path(stream.url).resolve() == Path(dest).resolve():
            raise InputError(f"{dest} is the stream itself")
        folder = InPlaceFolder if in_place else PulledFolder
        is_sparse = any(hook.takes_changes for hook in hooks)
        self._destination = folder(dest, workers, keep_previous=not in_place, seed=seed, records_changes=is_sparse)
        self._stream = stream
        self._destination.distrust()  # anything may have happened to it since the last process
        self._follower = Follower(stream, self._destination, workers)
        self._hooks = HookRunner(hooks, self._destination, stream.url)
        self._reported: str | None = None
        self._is_registered = False
        self._hooks.finish_interrupted()

    def tend_hooks(self) -> None:
        """A restarted server need not wait for the store."""
        if self._is_registered and self._destination.receipt():
            with contextlib.suppress(PulseError, OSError):  # the next poll reports it
                self._hooks.run_due()
            _log_updates(self._hooks.take_reports())

    def follow_once(self) -> PullResult | None:
        try:
            fetched = self.update()
        except PulseError:
            self.tend_hooks()
            raise
        result = self.conclude(fetched, 1)
        is_news = fetched.is_news or self._reported != fetched.version.id
        self._reported, self._destination.seed = fetched.version.id, None
        if not is_news:
            _log_updates(result.engines)
        return result if is_news else None

    def update(self, step: int | None = None, number: int | None = None, *, is_waiting: bool = False) -> Fetched:
        if not self._destination.own.exists():
            self._is_registered = False
            self._stream.select(step=step, number=number)  # leave no folder behind for a mistyped URL
        with self._destination.locked():
            if not self._is_registered or self._hooks.is_lost():
                self._hooks.register()
                self._is_registered = True
            fetched = self._follower.stage(step, number, is_waiting=is_waiting)
            self._follower.commit(fetched)
            return fetched

    def conclude(self, done: Fetched, attempts: int) -> PullResult:
        marked = next((version for version in [done.version, *reversed(done.passed)] if version.non_finite), None)
        if marked and done.is_news:
            log.warning("version %d, step %d, brought %s", marked.number, marked.step, marked.non_finite)
        with done.timing("hooks"):
            ran, errors = self._hooks.run_due()
            for _ in range(attempts - 1):
                if errors:
                    self._hooks.pause()
                    ran, errors = self._hooks.run_due()
        if not ran:
            del done.seconds["hooks"]
        return PullResult(
            url=self._stream.url,
            dest=str(self._destination.path),
            version=done.version.number,
            step=done.version.step,
            digest=done.version.weights,
            updated=done.is_news,
            anchor=done.anchor,
            patches=done.patches,
            downloaded_bytes=done.downloaded_bytes,
            seconds={phase: round(seconds, 4) for phase, seconds in done.seconds.items()},
            hook_errors=errors,
            non_finite=marked.non_finite if marked else None,
            engines=self._hooks.take_reports(),
        )


def _log_updates(updates: list[EngineUpdate]) -> None:
    for update in updates:
        log.info("%s", update)
