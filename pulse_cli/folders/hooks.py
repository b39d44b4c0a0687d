"""What happens once a version is on disk."""

import contextlib
import logging
import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.stream import Identity
from pulse_cli.replicas.replica import Receipt
from pulse_cli.waiting import uninterrupted

log = logging.getLogger("pulse")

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
    changes: Path  # it may be missing, or lead to another version
    hooks: Path  # the folder of the hooks' records

    @classmethod
    def of(cls, url: str, destination: PulledFolder, path: Path, receipt: Receipt) -> Self:
        dest, changes = destination.path.absolute(), destination.changes.absolute()
        return cls(url, dest, path, receipt.identity, receipt.weights, changes, destination.own / "hooks")


@dataclass(frozen=True)
class EngineUpdate:
    """`how` is sparse, full or adapter, and `reason` says why. An audit is part of the pause."""

    name: str
    how: str
    reason: str
    pause_seconds: float
    audited: bool = False

    def __str__(self) -> str:
        audit = ", audited" if self.audited else ""
        return f"{self.name}: {self.how}{audit}, paused for {self.pause_seconds:.2f} s ({self.reason})"


class Hook(Protocol):
    name: str  # is shown and stored, so it holds no secret
    key: str  # tells hooks apart; only its hash is stored
    is_engine: bool
    takes_changes: bool

    def run(self, update: Update) -> EngineUpdate | None:
        """Raises PulseError."""

    def why_not_serving(self, update: Update, *, is_follower: bool) -> str | None:
        """Why the effect of a successful run is gone, if it is; as when a server has restarted."""

    def may_work_now(self, update: Update) -> bool:
        """After a failure: whether anything has changed, so that the next try need not wait."""


class CommandHook:
    name, is_engine, takes_changes = "on-update", False, False

    def __init__(self, command: str, timeout: float, name: str = name) -> None:
        self.key, self._timeout, self.name = command, timeout, name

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

    def why_not_serving(self, update: Update, *, is_follower: bool) -> None:
        return None

    def may_work_now(self, update: Update) -> bool:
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
