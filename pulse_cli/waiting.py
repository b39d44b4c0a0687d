"""Polling, with jitter so that a fleet does not ask all at once."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from pulse_cli.formats.errors import DamagedError, InputError, StoreError, TimedOutError
from pulse_cli.stores.backend import OutageError

T = TypeVar("T")

log = logging.getLogger("pulse")

_LONGEST_BACK_OFF = 60.0


class NotYetError(InputError):
    """What was asked for is not in the store, but may come."""


def wait_for(attempt: Callable[[], T], seconds: float | None, interval: float = 2.0) -> T:
    """Repeat `attempt` while it raises NotYetError or meets an outage. Without `seconds`, try once."""
    if seconds is None:
        return attempt()
    deadline, pause = time.monotonic() + seconds, min(0.05, interval)
    while True:
        try:
            return attempt()
        except NotYetError as error:
            if time.monotonic() >= deadline:
                raise TimedOutError(f"gave up after {seconds:g} s", detail=str(error)) from None
        except OutageError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(max(min(_jittered(pause), deadline - time.monotonic()), 0))
        pause = min(2 * pause, interval)


def poll(attempt: Callable[[], T | None], interval: float, stop: threading.Event | None) -> Iterator[T]:
    """The results of `attempt` until `stop` is set. It outlives outages and damage, which later pushes mend.

    A store that refuses the very first request is set up wrongly, and that is raised.
    """
    if interval <= 0:
        raise InputError("the interval must be more than zero")
    stop, pause, has_connected, complaint = stop or threading.Event(), interval, False, ""
    while not stop.is_set():
        try:
            result = attempt()
        except (NotYetError, StoreError, DamagedError) as error:
            is_lasting = isinstance(error, StoreError) and not isinstance(error, OutageError)
            if is_lasting and not has_connected:
                raise
            if complaint != (complaint := str(error)):
                log.warning("%s; trying again", error)
            has_connected |= not isinstance(error, StoreError)
            pause = interval if isinstance(error, NotYetError) else max(min(2 * pause, _LONGEST_BACK_OFF), interval)
        else:
            pause, has_connected, complaint = interval, True, ""
            if result is not None:
                yield result
                continue
        stop.wait(_jittered(pause))


def _jittered(seconds: float) -> float:
    return seconds * random.uniform(0.8, 1.2)
