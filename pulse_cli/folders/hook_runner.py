"""Runs the hooks that lag behind the disk, and keeps the record of whether they worked."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from pulse_cli import disk, staging
from pulse_cli.folders.hooks import EngineUpdate, Hook, Update, hook_file
from pulse_cli.folders.pulled_folder import PulledFolder, is_as_pulled
from pulse_cli.formats.errors import DamagedError, PulseError, TimedOutError
from pulse_cli.formats.records import seal, unseal
from pulse_cli.formats.stream import Identity
from pulse_cli.pools import all_of
from pulse_cli.waiting import back_off, wait_until

log = logging.getLogger("pulse")

_FIRST_PAUSE = 0.5


@dataclass(frozen=True)
class HookState:
    KIND: ClassVar[str] = "HookState"
    name: str
    succeeded: Identity | None
    error: str | None
    is_running: bool  # if it stays so, a kill may have left the work half done


def hook_states(destination: PulledFolder) -> list[HookState]:
    return [state for file in sorted((destination.own / "hooks").glob("*.json")) if (state := _read(file))]


def are_hooks_running(destination: PulledFolder) -> bool:
    """Whether a live process is at work on them. A state that says so may be left from a killed one."""
    with disk.locked(destination.own / "hooks", shared=True, wait=False) as is_free:
        return not is_free


def _read(file: Path) -> HookState | None:
    with contextlib.suppress(FileNotFoundError, DamagedError):
        return unseal(file.read_bytes(), HookState, str(file))
    return None


def _is_in_effect(hook: Hook, update: Update, identity: Identity | None) -> bool:
    return identity is not None and not hook.why_not_serving(replace(update, identity=identity), is_follower=False)


class HookRunner:
    def __init__(
        self, hooks: Sequence[Hook], destination: PulledFolder, url: str, on_failure: Callable[[], object] = tuple
    ) -> None:
        self._on_failure = on_failure
        self._destination, self._url, self._folder = destination, url, destination.own / "hooks"
        self._hooks = {hook_file(self._folder, hook.key): hook for hook in hooks}
        self._engines = [file for file, hook in self._hooks.items() if hook.is_engine]
        self._reports: dict[Path, EngineUpdate] = {}
        self._retries: dict[Path, tuple[str, float, float]] = {}  # the version, when to try again, the last pause

    def register(self) -> None:
        """Before a version is visible, so that `status` never takes a hook that is yet to run for none."""
        if not self._hooks:
            return
        disk.ensure_folder(self._folder)
        for file in set(self._folder.glob("*.json")).difference(self._hooks):
            disk.remove(file)
        for file, hook in self._hooks.items():
            if not _read(file):
                staging.replace_file(file, seal(HookState(hook.name, None, None, False)))

    def is_lost(self) -> bool:
        """Whether the folder was deleted since `register`, though another pull may have made it anew."""
        return bool(self._hooks) and not self._folder.exists()

    def run_due(self) -> tuple[int, list[str]]:
        """Run the engines side by side and then the command, unless they are current or backing off.

        Gives how many ran, and all errors.
        """
        ran = self._run(self._engines, [file for file in self._hooks if file not in self._engines])
        return ran, [f"{state.name}: {state.error}" for state in map(_read, self._hooks) if state and state.error]

    def finish_interrupted(self) -> None:
        """A kill may have left an engine paused, which must not wait for a store or a download."""
        engines = [file for file in self._engines if (state := _read(file)) and (state.is_running)]
        if (receipt := self._destination.receipt()) and self._destination.looks_intact(receipt):
            self._run(engines, [])

    def take_reports(self) -> list[EngineUpdate]:
        """Each engine's last update since the call before."""
        return [self._reports.pop(file) for file in self._engines if file in self._reports]

    def pause(self) -> None:
        """Sleep until the hooks that failed may run again, or the caller's patience ends."""
        due = max((at for _, at, _ in self._retries.values()), default=0.0)
        with contextlib.suppress(TimedOutError):  # the hook's own failure is what to report
            wait_until(lambda: time.monotonic() >= due, "the next try of a hook", logging.INFO)

    def _run(self, together: list[Path], afterwards: list[Path]) -> int:
        if not together and not afterwards:
            return 0
        with disk.locked(self._folder), self._destination.pinned() as (path, receipt):
            run = partial(self._run_if_due, Update.of(self._url, self._destination, path, receipt))
            return sum(all_of(run, together, len(together)) if together else []) + sum(map(run, afterwards))

    def _run_if_due(self, update: Update, file: Path) -> bool:
        hook = self._hooks[file]
        state = _read(file) or HookState(hook.name, None, None, False)
        is_done = state.succeeded == update.identity and not state.error and not state.is_running
        if is_done and not hook.why_not_serving(update, is_follower=True):
            return False
        version, at, pause = self._retries.pop(file, ("", 0.0, 0.0))
        if version == update.identity.id and time.monotonic() < at and not hook.may_work_now(update):
            self._retries[file] = version, at, pause
            return False
        # `status` bears with a running update, so it must not find a version here that the server has lost.
        served = state.succeeded if state.error or _is_in_effect(hook, update, state.succeeded) else None
        staging.replace_file(file, seal(replace(state, succeeded=served, is_running=True)))
        try:
            if hook.is_engine and not is_as_pulled(update.path):  # mending them would not mend the server
                raise PulseError("files on disk have changed since they were pulled", detail="a pull mends them")
            if report := hook.run(update):
                self._reports[file] = report
            state = HookState(hook.name, update.identity, None, False)
        except PulseError as error:
            pause = back_off(pause if version == update.identity.id else 0.0, _FIRST_PAUSE)
            self._retries[file] = update.identity.id, time.monotonic() + pause, pause
            state = HookState(hook.name, state.succeeded, str(error), False)
            self._on_failure()
            log.warning("%s failed for version %d: %s", hook.name, update.identity.number, error)
        staging.replace_file(file, seal(state))
        return True
