"""Brings one folder to a version: choose, stage, check, switch, and run the hooks."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pulse_cli import disk
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import as_globs, list_files
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.fleet.lag import Goal
from pulse_cli.fleet.monitor import Monitor
from pulse_cli.fleet.reporter import Reporter
from pulse_cli.folders.cached import CachedFolder
from pulse_cli.folders.following import Allegiance
from pulse_cli.folders.hook_runner import HookRunner
from pulse_cli.folders.hooks import CommandHook, EngineUpdate, Hook, Update
from pulse_cli.folders.in_place import InPlaceFolder
from pulse_cli.folders.pulled_folder import PulledFolder, stamps_of
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.stream import Identity, NonFinite, Version
from pulse_cli.formats.wording import option
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import seeds_at
from pulse_cli.pools import Threads
from pulse_cli.replicas.follower import Fetched, Follower
from pulse_cli.replicas.replica import Receipt
from pulse_cli.stores.urls import Url, is_url
from pulse_cli.streams.outlines import stored_outline
from pulse_cli.streams.stream import Stream, opened_stream
from pulse_cli.sync.options import PullOptions, model_view, refuse_unknown

log = logging.getLogger("pulse")

_HOOK_TIMEOUT = 1800.0


@dataclass(frozen=True)
class PullResult:
    """`anchor` is the version whose anchor the route started from, and `base` the public model in its place.

    `non_finite` is that of the last version on the route that brought NaN or infinity.
    `seconds` has an entry for each phase, and `engines` for each server that was updated.
    A `dry_run` says what would be.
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
    base: str | None = None
    dry_run: bool = False


@contextlib.contextmanager
def opened_updater(
    url: Url,
    dest: StrPath,
    options: PullOptions,
    *,
    is_dry: bool = False,
    own_hooks: Sequence[Hook] = (),
    cache: Path | None = None,
) -> Iterator["FolderUpdater"]:
    """With a `cache`, DEST is a `CachedFolder`."""
    refuse_unknown(options, PullOptions)
    hooks, storage = [*own_hooks, *_hooks(options)], options.get("storage_options")
    threads = Threads(options.get("threads"), options.get("progress"))
    allegiance = Allegiance(PulledFolder(dest, threads), options.get("trust", ()), switch=options.get("switch", False))
    locator = partial(Locator, storage, threads.count, url, trust=allegiance.keys, progress=threads.report)
    with opened_stream(url, storage, allegiance.keys) as stream:
        yield FolderUpdater(stream, dest, threads, [] if is_dry else hooks, allegiance, locator, options, cache)


def _hooks(options: PullOptions) -> list[Hook]:
    hooks: list[Hook] = []
    timeout = options.get("hook_timeout", _HOOK_TIMEOUT)
    if specs := as_globs(options.get("engines", ())):
        from pulse_cli.engines.kinds import engine_hooks

        hooks += engine_hooks(specs, timeout, options.get("max_paused", 1), options.get("audit_every"))
    if command := options.get("on_update"):
        hooks.append(CommandHook(command, timeout))
    return hooks


class _RejectedBeforeError(Exception):
    """The chosen version has failed the check already."""


class RejectedError(PulseError):
    kind = "check"


class CheckCommand:
    """Lets a user's command judge a version that is verified and staged, before it becomes visible."""

    def __init__(self, command: str, timeout: float, url: str) -> None:
        if not command.strip():  # as from a variable that is not set
            raise InputError(f"{option('check')} is empty, and would accept anything")
        self._command, self._url = CommandHook(command, timeout, "check"), url

    def judge(self, destination: PulledFolder, receipt: Receipt) -> None:
        """Raises RejectedError. If nothing is staged, the folder has these files already."""
        if (staged := destination.staged_folder()) is None:
            return
        before = stamps_of(staged, list_files(staged))
        try:
            self._command.run(Update.of(self._url, destination, staged.absolute(), receipt))
            if stamps_of(staged, list(before)) != before:
                raise PulseError("it changed the files that it was to check")
        except PulseError as error:
            identity = receipt.identity
            raise RejectedError(
                f"version {identity.number}, step {identity.step}, failed the check",
                detail=f"{error}, so {destination.path} stays as it was",
            ) from None
        for stray in set(list_files(staged)).difference(before):  # such as a __pycache__
            disk.remove(staged / stray)


class FolderUpdater:
    def __init__(
        self,
        stream: Stream,
        dest: StrPath,
        threads: Threads,
        hooks: list[Hook],
        allegiance: Allegiance,
        locator: Callable[[], Locator],
        options: PullOptions,
        cache: Path | None,
    ) -> None:
        check, in_place, name = options.get("check"), options.get("in_place", False), options.get("report")
        timeout = options.get("hook_timeout", _HOOK_TIMEOUT)
        self._checker = None if check is None else CheckCommand(check, timeout, stream.url)
        if is_url(dest):
            raise InputError("DEST must be a local folder", hint="`pulse mirror` copies a stream to a store")
        if not is_url(stream.url) and Path(stream.url).resolve() == Path(dest).resolve():
            raise InputError(f"{dest} is the stream itself")
        if check and in_place:
            detail = "an update in place has no copy of the new version to check"
            raise InputError(f"{option('check')} cannot go with {option('in_place', True)}", detail=detail)
        kind = InPlaceFolder if in_place else PulledFolder
        is_sparse = any(hook.takes_changes for hook in hooks)
        self.cached = CachedFolder(dest, cache, threads) if cache else None
        self.folder = self.cached or kind(dest, threads, keep_previous=not in_place, records_changes=is_sparse)
        self.folder.distrust()  # anything may have happened to it since the last process
        self.monitor = Monitor()
        self._stream, self._allegiance, self._locator = stream, allegiance, locator
        self._tag, self._seed = options.get("tag"), options.get("seed")
        self._seed_view = partial(model_view, options)
        self._follower = Follower(stream, self.folder, threads, self._tag)
        self._hooks = HookRunner(hooks, self.folder, stream.url, partial(self.monitor.failed, "hook"))
        self._reported: str | None = None
        self._rejected: tuple[str, RejectedError] | None = None  # a version's id, and why
        self._judged: tuple[Version | None, Version | None, bool] = None, None, False
        self._is_registered = False
        self._hooks.finish_interrupted()
        self.reporter = None if name is None else Reporter(stream.store, name, self.folder, self._tag, self._problem)

    def _problem(self) -> str | None:
        return self.monitor.problem or (str(self._rejected[1]) if self._rejected else None)

    def reporting(self, interval: float) -> contextlib.AbstractContextManager[None]:
        return self.reporter.running(interval) if self.reporter else contextlib.nullcontext()

    def load_what_it_has(self) -> None:
        """Run the hooks, with no request to the store. Raises PulseError if one fails."""
        self._hooks.register()
        self._is_registered = True
        if errors := self._hooks.run_due()[1]:
            raise PulseError("; ".join(errors))
        self._hooks.take_reports()

    def tend_hooks(self) -> None:
        """A restarted server need not wait for the store."""
        if self._is_registered and self.folder.receipt():
            with contextlib.suppress(PulseError, OSError):  # the next poll reports it
                self._hooks.run_due()
            _log_updates(self._engine_updates())

    def follow_once(self, step: int | None = None) -> PullResult | None:
        try:
            fetched = self.update(step)
        except (PulseError, _RejectedBeforeError) as error:
            self.tend_hooks()
            if isinstance(error, RejectedError):
                self.monitor.failed(error.kind)
                log.warning("%s; waiting for the next version", error, extra={"fault": error})
            elif isinstance(error, PulseError):
                raise
            return None
        result = self.conclude(fetched, 1)
        is_news = fetched.is_news or self._reported != fetched.version.id
        self._reported, self._seed = fetched.version.id, None
        if not is_news:
            _log_updates(result.engines)
        return result if is_news else None

    def update(self, step: int | None = None, number: int | None = None, *, is_waiting: bool = False) -> Fetched:
        if not self.folder.own.exists():
            self._is_registered = False
            self._stream.select(step=step, number=number, tag=self._tag)  # a mistyped URL leaves no folder
        with self.folder.locked():
            if not self._is_registered or self._hooks.is_lost():
                self._hooks.register()
                self._is_registered = True
            with self._locator() as locate:  # a follower keeps no copy of a seed
                choose = partial(self._choose, step, number, is_waiting)
                fetched = self._follower.stage(choose, partial(self._seeds, locate))
            if self._seed is not None and (fetched.anchor or fetched.base):
                log.warning("the seed matches no version near %d, so it was not used", fetched.version.number)
            self._check(fetched)
            self._allegiance.remember(fetched.version.stream, self._stream.url, self._if_abandoned(fetched.version))
            self._follower.commit(fetched)
        if metrics := self.monitor.metrics:
            metrics.saw(0, None)
        return fetched

    def rehearse(self, step: int | None, number: int | None, *, is_waiting: bool) -> PullResult:
        """What `update` would do. Nothing is written, not even what a killed pull has left undone."""
        folder = self.folder
        reading = disk.locked(folder.own, shared=True) if folder.own.is_dir() else contextlib.nullcontext()
        with reading, self._locator() as locate:
            planned = self._follower.plan(self._choose(step, number, is_waiting), partial(self._seeds, locate))
            is_first = planned.is_news and folder.path.is_dir() and folder.receipt() is None
            takes_over = isinstance(folder, InPlaceFolder) and not (planned.anchor or planned.base)
            if is_first and not takes_over and (outline := stored_outline(self._stream.store, planned.version)):
                folder.links.check_free(outline.files)
        _warn_of_non_finite(planned)
        return replace(self._result(planned, []), dry_run=True)

    def conclude(self, done: Fetched, attempts: int) -> PullResult:
        _warn_of_non_finite(done)
        with done.timing("hooks"):
            ran, errors = self._hooks.run_due()
            for _ in range(attempts - 1):
                if errors:
                    self._hooks.pause()
                    ran, errors = self._hooks.run_due()
        if not ran:
            del done.seconds["hooks"]
        if metrics := self.monitor.metrics:
            metrics.holds(done.version.number, done.version.step)
            if done.is_news:
                metrics.transferred(done.downloaded_bytes)
                metrics.updated(done.seconds)
        return self._result(done, errors)

    def _result(self, done: Fetched, errors: list[str]) -> PullResult:
        marked = _last_non_finite(done)
        return PullResult(
            url=self._stream.url,
            dest=str(self.folder.path),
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
            engines=self._engine_updates(),
            base=done.base,
        )

    def _choose(self, step: int | None, number: int | None, is_waiting: bool) -> Version:
        held = receipt.identity if (receipt := self.folder.receipt()) else None
        if held and self.monitor.metrics:
            self.monitor.metrics.holds(held.number, held.step)
        target = self._follower.select(step, number, is_waiting=is_waiting)
        self._allegiance.check(target.stream, self._stream.url)
        self._measure_lag(held, target)
        if self._rejected and self._rejected[0] == target.id:
            raise _RejectedBeforeError
        self._rejected = None
        return target

    def _measure_lag(self, held: Identity | None, target: Version) -> None:
        if not self.monitor.metrics:
            return
        is_current = held and held.id == target.id
        goal = Goal(self._stream, target, target) if is_current else Goal.of(self._stream, target, self._tag)
        lag = goal.lag_of(held)
        self.monitor.metrics.saw(target.number if lag is None else lag, goal.behind_since(held))

    def _seeds(self, locate: Locator) -> list[Checkpoint]:
        try:
            return [] if self._seed is None else seeds_at(locate(self._seed), self._seed_view(locate))
        except InputError as error:
            if not self.folder.receipt():
                raise
            log.info("%s; going on without the seed", error)  # it has served, and may be gone
            self._seed = None
            return []

    def _if_abandoned(self, version: Version) -> str | None:
        """Only a tag can keep a follower on such a version. It is judged again whenever the head or the tag moves."""
        if self._tag is None:
            return None
        if self._judged[:2] != (version, head := self._stream.seen_head):
            self._judged = version, head, bool(head and self._stream.is_abandoned(version, head))
        return version.id if self._judged[2] else None

    def _check(self, fetched: Fetched) -> None:
        if self._checker and self.folder.staged_folder():
            try:
                with fetched.timing("check"):
                    self._checker.judge(self.folder, fetched.receipt)
            except RejectedError as error:
                self._rejected = fetched.version.id, error
                raise
        elif self._checker and self._reported is None:
            log.info("%s has version %d already, so it is not checked", self.folder.path, fetched.version.number)

    def _engine_updates(self) -> list[EngineUpdate]:
        updates = self._hooks.take_reports()
        for update in updates:
            if self.monitor.metrics:
                self.monitor.metrics.paused(update.name, update.pause_seconds)
        return updates


def _last_non_finite(done: Fetched) -> Version | None:
    return next((version for version in [done.version, *reversed(done.passed)] if version.non_finite), None)


def _warn_of_non_finite(done: Fetched) -> None:
    if done.is_news and (marked := _last_non_finite(done)):
        log.warning("version %d, step %d, brought %s", marked.number, marked.step, marked.non_finite)


def _log_updates(updates: list[EngineUpdate]) -> None:
    for update in updates:
        log.info("%s", update)
