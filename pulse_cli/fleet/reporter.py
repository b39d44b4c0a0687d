"""Tells the store how a worker is. It never holds up the pull, and its failures are only warnings."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from pulse_cli.folders.hook_states import hook_states
from pulse_cli.folders.pulled_folder import FILES_CHANGED, PulledFolder
from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.stream import HookReport, Report
from pulse_cli.stores.store import Store
from pulse_cli.streams.reports import write_report
from pulse_cli.streams.tags import check_name
from pulse_cli.waiting import patience

log = logging.getLogger("pulse")

_POLLS_A_HEARTBEAT = 15
_SINGLE_PULL_HEARTBEAT = 300.0  # as from cron
_SHORTEST_GLANCE, _LONGEST_GLANCE = 0.02, 0.2  # seconds between looks at the disk
_LAST_WORDS = 2.0  # seconds for the report that it leaves


def silence_after(heartbeat: float) -> float:
    """Stores count whole seconds, and clocks differ a little."""
    return 3 * heartbeat + 2


class Reporter:
    """It reads the state from the disk, so it goes on during a long download or hook."""

    def __init__(
        self, store: Store, name: str, folder: PulledFolder, tag: str | None, problem: Callable[[], str | None]
    ) -> None:
        check_name(name, "a worker")
        self._store, self._name, self._folder, self._tag = store, name, folder, tag
        self._problem, self._has_warned, self._has_left = problem, False, False

    def send_once(self) -> None:
        self._send(self._state(_SINGLE_PULL_HEARTBEAT))

    @contextlib.contextmanager
    def running(self, interval: float) -> Iterator[None]:
        """Reports each change, and at every heartbeat. Unless the block fails, it says at last that it has left."""
        stop = threading.Event()
        heartbeat = max(_POLLS_A_HEARTBEAT * interval, 1.0)
        glance = min(max(interval / 2, _SHORTEST_GLANCE), _LONGEST_GLANCE)  # a trainer may be waiting for a quick one
        thread = threading.Thread(target=self._run, args=(heartbeat, glance, stop), name="pulse-report", daemon=True)
        thread.start()
        try:
            yield
            self._has_left = True
        except (KeyboardInterrupt, GeneratorExit):
            self._has_left = True
            raise
        finally:
            stop.set()
            thread.join(_LAST_WORDS)

    def _run(self, heartbeat: float, glance: float, stop: threading.Event) -> None:
        sent, due, is_last = None, 0.0, False
        while not is_last:
            is_last = stop.wait(glance)
            if (state := self._state(heartbeat)) and self._has_left:
                state = replace(state, has_left=True)
            if state and (state != sent or time.monotonic() >= due):
                sent, due = state, time.monotonic() + (heartbeat if self._send(state) else heartbeat / 5)

    def _state(self, heartbeat: float) -> Report | None:
        """None until the stream has been found, so that a mistyped URL gets no report."""
        with contextlib.suppress(OSError, PulseError):
            if not self._folder.own.exists():
                return None
            receipt = self._folder.receipt()
            hooks = tuple(HookReport(s.name, s.succeeded, s.error) for s in hook_states(self._folder))
            if receipt and self._folder.has_changed(receipt):
                return Report(0.0, heartbeat, None, self._tag, hooks, FILES_CHANGED)
            held = receipt.identity if receipt else None
            return Report(0.0, heartbeat, held, self._tag, hooks, self._problem())
        return None

    def _send(self, state: Report | None) -> bool:
        try:
            with patience(0):
                if state:
                    write_report(self._store, self._name, replace(state, time=round(time.time(), 3)))
        except (PulseError, OSError) as error:
            if not self._has_warned:
                log.warning("the report of %s was not written: %s", self._name, error)
            self._has_warned = True
        else:
            self._has_warned = False
        return not self._has_warned
