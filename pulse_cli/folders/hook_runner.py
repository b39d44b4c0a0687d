"""Runs the hooks that lag behind the disk, and records whether they worked."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pulse_cli import disk
from pulse_cli.folders.hook_states import HookRecord
from pulse_cli.folders.hooks import EngineUpdate, Hook, Update
from pulse_cli.folders.pulled_folder import FILES_CHANGED, PulledFolder, is_as_pulled
from pulse_cli.formats.errors import PulseError, TimedOutError
from pulse_cli.formats.stream import Identity
from pulse_cli.pools import all_of
from pulse_cli.waiting import pauses, wait_until

log = logging.getLogger("pulse")

_FIRST_PAUSE = 0.5


class _Retry(NamedTuple):
    version: str  # its id
    due: float
    gaps: Iterator[float]


def _is_in_effect(hook: Hook, update: Update, identity: Identity | None) -> bool:
    return identity is not None and not hook.why_not_serving(replace(update, identity=identity), is_follower=False)


class HookRunner:
    def __init__(
        self, hooks: Sequence[Hook], destination: PulledFolder, url: str, on_failure: Callable[[], object] = tuple
    ) -> None:
        self._on_failure = on_failure
        self._destination, self._url, self._folder = destination, url, destination.own / "hooks"
        self._hooks = {hook.key: hook for hook in hooks}
        self._records = {key: HookRecord.of(self._folder, key) for key in self._hooks}
        self._engines = [key for key, hook in self._hooks.items() if hook.is_engine]
        self._reports: dict[str, EngineUpdate] = {}
        self._retries: dict[str, _Retry] = {}

    def register(self) -> None:
        """Before a version is visible, so that `status` never takes a hook that is yet to run for none."""
        if not self._hooks:
            return
        disk.ensure_folder(self._folder)
        own = {record.file for record in self._records.values()}
        for record in HookRecord.all_in(self._folder):
            if record.file not in own:
                record.retire()
        for key, record in self._records.items():
            if record.read().is_retired:
                record.write_run(self._hooks[key].name, None, None, is_running=False)

    def is_lost(self) -> bool:
        """Whether the folder was deleted since `register`, though another pull may have made it anew."""
        return bool(self._hooks) and not self._folder.exists()

    def run_due(self) -> tuple[int, list[str]]:
        """Run the engines side by side and then the command, unless they are current or backing off.

        Gives how many ran, and all errors.
        """
        ran = self._run(self._engines, [key for key in self._hooks if key not in self._engines])
        states = [record.read() for record in self._records.values()]
        return ran, [f"{state.name}: {state.error}" for state in states if state.error]

    def finish_interrupted(self) -> None:
        """A kill may have left an engine paused, which must not wait for a store or a download."""
        engines = [key for key in self._engines if self._records[key].read().is_running]
        if (receipt := self._destination.receipt()) and self._destination.looks_intact(receipt):
            self._run(engines, [])

    def take_reports(self) -> list[EngineUpdate]:
        """Each engine's last update since the call before."""
        return [self._reports.pop(key) for key in self._engines if key in self._reports]

    def pause(self) -> None:
        """Sleep until the hooks that failed may run again, or the caller's patience ends."""
        due = max((retry.due for retry in self._retries.values()), default=0.0)
        with contextlib.suppress(TimedOutError):  # the hook's own failure is what to report
            wait_until(lambda: time.monotonic() >= due, "the next try of a hook", logging.INFO)

    def _run(self, together: list[str], afterwards: list[str]) -> int:
        if not together and not afterwards:
            return 0
        with disk.locked(self._folder), self._destination.pinned() as (path, receipt):
            run = partial(self._run_if_due, Update.of(self._url, self._destination, path, receipt))
            return sum(all_of(run, together, len(together)) if together else []) + sum(map(run, afterwards))

    def _run_if_due(self, update: Update, key: str) -> bool:
        hook, record = self._hooks[key], self._records[key]
        state = record.read()
        is_done = state.succeeded == update.identity and not state.error and not state.is_running
        if is_done and not hook.why_not_serving(update, is_follower=True):
            return False
        retry = self._retries.pop(key, None)
        if not retry or retry.version != update.identity.id:
            retry = _Retry(update.identity.id, 0.0, pauses(first=_FIRST_PAUSE))
        if time.monotonic() < retry.due and not hook.may_work_now(update):
            self._retries[key] = retry
            return False
        # `status` bears with a running update, so it must not find a version here that the server has lost.
        served = state.succeeded if state.error or _is_in_effect(hook, update, state.succeeded) else None
        record.write_run(hook.name, served, state.error, is_running=True)
        try:
            if hook.is_engine and not is_as_pulled(update.path):  # mending them would not mend the server
                raise PulseError(FILES_CHANGED, detail="a pull mends them")
            if report := hook.run(update):
                self._reports[key] = report
        except PulseError as error:
            self._retries[key] = retry._replace(due=time.monotonic() + next(retry.gaps))
            self._on_failure()
            log.warning("%s failed for version %d: %s", hook.name, update.identity.number, error)
            record.write_run(hook.name, state.succeeded, str(error), is_running=False)
        else:
            record.write_run(hook.name, update.identity, None, is_running=False)
        return True
