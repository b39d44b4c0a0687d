"""What happens once a version is on disk, and the record of whether it worked."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Protocol

import xxhash

from pulse_cli import disk, staging
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import DamagedError, PulseError, TimedOutError
from pulse_cli.formats.records import seal, unseal
from pulse_cli.replicas.replica import Identity
from pulse_cli.waiting import back_off, uninterrupted, wait_until

log = logging.getLogger("pulse")

_FIRST_PAUSE = 0.5
_WORTH_SAYING = 10.0  # seconds that a command has run
_GRACE = 2.0  # seconds from SIGTERM to SIGKILL; pulse itself has less than five when it is told to end
_STANDARD_ERROR = 2


@dataclass(frozen=True)
class Update:
    """`path` holds the version, and stays as it is until the hook returns."""

    url: str
    dest: Path
    path: Path
    identity: Identity
    digest: str


class Hook(Protocol):
    name: str  # is shown and stored, so it holds no secret
    key: str  # tells hooks apart; only its hash is stored

    def run(self, update: Update) -> None:
        """Raises PulseError."""

    def has_lapsed(self, update: Update) -> bool:
        """Whether the effect of a successful run is gone, as when a server has restarted."""


class CommandHook:
    name = "on-update"

    def __init__(self, command: str, timeout: float) -> None:
        self.key, self._timeout = command, timeout

    def run(self, update: Update) -> None:
        # Facts go through the environment alone, so no name from a store is ever read by the shell.
        facts = {
            "PULSE_PATH": update.path,
            "PULSE_DEST": update.dest,
            "PULSE_URL": update.url,
            "PULSE_VERSION": update.identity.number,
            "PULSE_STEP": update.identity.step,
            "PULSE_DIGEST": update.digest,
        }
        environment = os.environ | {name: str(value) for name, value in facts.items()}
        process = subprocess.Popen(
            self.key, shell=True, env=environment, stdin=subprocess.DEVNULL, stdout=_STANDARD_ERROR, process_group=0
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(min(self._timeout, _WORTH_SAYING))
            if process.returncode is None and self._timeout > _WORTH_SAYING:
                log.info("waiting for the %s command, for up to %g s", self.name, self._timeout)
            if code := process.wait(max(self._timeout - _WORTH_SAYING, 0)):
                raise PulseError(f"it exited with code {code}")
        except subprocess.TimeoutExpired:
            raise PulseError(f"it ran longer than {self._timeout:g} s") from None
        finally:
            if process.returncode is None:  # what a finished command has left running is its own affair
                _stop(process)

    def has_lapsed(self, update: Update) -> bool:
        return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The whole group, since a shell may end and leave its children."""
    deadline = time.monotonic() + _GRACE
    with uninterrupted(), contextlib.suppress(ProcessLookupError, PermissionError):  # the group is gone
        os.killpg(process.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.01)
            process.poll()
            os.killpg(process.pid, 0)
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(0.5)


@dataclass(frozen=True)
class HookState:
    KIND: ClassVar[str] = "HookState"
    name: str
    succeeded: Identity | None
    error: str | None
    is_running: bool  # if it stays so, a kill may have left the work half done; 0.1.0 needs it, so it has no default


def hook_states(destination: PulledFolder) -> list[HookState]:
    return [state for file in sorted((destination.own / "hooks").glob("*.json")) if (state := _read(file))]


def _read(file: Path) -> HookState | None:
    with contextlib.suppress(FileNotFoundError, DamagedError):
        return unseal(file.read_bytes(), HookState, str(file))
    return None


class HookRunner:
    def __init__(self, hooks: Sequence[Hook], destination: PulledFolder, url: str) -> None:
        self._destination, self._url, self._folder = destination, url, destination.own / "hooks"
        self._hooks = {self._folder / f"{xxhash.xxh3_64_hexdigest(os.fsencode(hook.key))}.json": hook for hook in hooks}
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
        """Run the hooks that lag behind the disk, unless they are backing off. Gives how many ran, and all errors."""
        if not self._hooks:
            return 0, []
        with disk.locked(self._folder), self._destination.pinned() as (path, receipt):
            update = Update(self._url, self._destination.path.absolute(), path, receipt.identity, receipt.weights)
            ran = sum(self._run_if_due(file, hook, update) for file, hook in self._hooks.items())
            return ran, [f"{state.name}: {state.error}" for state in map(_read, self._hooks) if state and state.error]

    def pause(self) -> None:
        """Sleep until the hooks that failed may run again, or the caller's patience ends."""
        due = max((at for _, at, _ in self._retries.values()), default=0.0)
        with contextlib.suppress(TimedOutError):  # the hook's own failure is what to report
            wait_until(lambda: time.monotonic() >= due, "the next try of a hook", logging.INFO)

    def _run_if_due(self, file: Path, hook: Hook, update: Update) -> bool:
        state = _read(file) or HookState(hook.name, None, None, False)
        if (
            state.succeeded == update.identity
            and not state.error
            and not state.is_running
            and not hook.has_lapsed(update)
        ):
            return False
        version, at, pause = self._retries.pop(file, ("", 0.0, 0.0))
        if version == update.identity.id and time.monotonic() < at:
            self._retries[file] = version, at, pause
            return False
        staging.replace_file(file, seal(replace(state, is_running=True)))
        try:
            hook.run(update)
            state = HookState(hook.name, update.identity, None, False)
        except PulseError as error:
            pause = back_off(pause if version == update.identity.id else 0.0, _FIRST_PAUSE)
            self._retries[file] = update.identity.id, time.monotonic() + pause, pause
            state = HookState(hook.name, state.succeeded, str(error), False)
            log.warning("%s failed for version %d: %s", hook.name, update.identity.number, error)
        staging.replace_file(file, seal(state))
        return True
