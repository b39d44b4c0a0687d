"""How often a request is tried, and how long its answer is waited for."""

import contextvars
import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from pulse_cli import waiting
from pulse_cli.formats.errors import OutageError
from pulse_cli.stores.backend import SLOWEST_LINK, BusyError, DeniedError, setting, timeout

T = TypeVar("T")

log = logging.getLogger("pulse")

# All in seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4.0
_GLANCE = 0.1  # between looks at the caller's patience
_GRACE = 2.0  # that a request has, though its caller's patience has ended
_SILENCE = 5.0  # the same, for an answer; connecting may take that long
_WORTH_SAYING = 5.0


class Attempts:
    """The requests to one store. Past the caller's deadline they go on for as long as the store answers."""

    def __init__(self, url: str, is_remote: bool) -> None:
        self._url, self._is_remote = url, is_remote
        self._last_answer = 0.0
        self._has_warned = False

    def run(self, request: Callable[[], T], transfer_bytes: int | None = None, retries: int | None = None) -> T:
        """`transfer_bytes` marks a part of a long transfer, and says how much it sends before any answer."""
        start, has_renewed = time.monotonic(), False
        most = int(setting("PULSE_STORE_RETRIES", 7)) if retries is None else retries
        gaps = enumerate(waiting.pauses(_LONGEST_PAUSE, _FIRST_PAUSE))
        while True:
            try:
                result = self._answer(request, start, transfer_bytes)
            except DeniedError:  # the back end reads its credentials anew
                if has_renewed:
                    raise
                has_renewed = True
            except OutageError as outage:
                earlier, gap = next(gaps)
                if earlier >= most or time.monotonic() - start > 2 * timeout():
                    raise
                asked = min(outage.seconds, 2 * timeout()) if isinstance(outage, BusyError) else 0
                if not self._pause(asked + random.uniform(0, gap), start, transfer_bytes):
                    raise
            else:
                self._last_answer, self._has_warned = time.monotonic(), False
                return result

    def _answer(self, request: Callable[[], T], start: float, transfer_bytes: int | None) -> T:
        if not self._is_remote:
            return request()
        # A blocked socket cannot be interrupted. So the request gets a thread, which can be left to its time-out.
        answer: Future[T] = Future()
        in_context = contextvars.copy_context().run  # messages name options as the caller does
        threading.Thread(target=in_context, args=(_settle, answer, request), name="pulse-request", daemon=True).start()
        while not wait([answer], _GLANCE).done:
            if self._is_overdue(start, _SILENCE, transfer_bytes):
                raise OutageError("it does not answer")
        return answer.result()

    def _pause(self, seconds: float, start: float, transfer_bytes: int | None) -> bool:
        """Whether another attempt may follow."""
        end = time.monotonic() + seconds
        while not self._is_overdue(start, _GRACE, transfer_bytes):
            if (left := end - time.monotonic()) <= 0:
                return True
            time.sleep(min(left, _GLANCE))
        return False

    def _is_overdue(self, start: float, grace: float, transfer_bytes: int | None) -> bool:
        """Raises TimedOutError if the caller has been told to stop."""
        now = time.monotonic()
        if now - start > _GRACE:
            waiting.raise_if_stopped(f"it waited for {self._url}")
        if transfer_bytes is not None:  # a short wait for a version must not make its long download fragile
            grace = max(grace, waiting.time_given()) + transfer_bytes / SLOWEST_LINK
        silence = now - max(start, self._last_answer)
        if silence > grace and waiting.time_left() == 0:
            return True
        if silence > _WORTH_SAYING + (transfer_bytes or 0) / SLOWEST_LINK and not self._has_warned:
            self._has_warned = True
            log.warning("waiting for %s to answer", self._url)
        return False


def _settle(answer: Future[T], request: Callable[[], T]) -> None:
    try:
        answer.set_result(request())
    except BaseException as error:
        answer.set_exception(error)
