"""Captures on their way to the store, which one thread sends in order."""

import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from pulse_cli.formats.errors import HeldError, InputError, RefusedError
from pulse_cli.replicas.version_writer import Published, PushResult, Rewind
from pulse_cli.torch.capture import Captured
from pulse_cli.waiting import may_pass, pauses, wait_until

log = logging.getLogger("pulse")

_STALE = 5.0  # seconds in the queue, after which a capture gives way to a newer one
_LONGEST_PAUSE = 8.0


@dataclass
class Parcel:
    """One version to be. `captured` is None once the sender has taken it over."""

    captured: Captured | None
    step: int | None
    rewind: Rewind
    meta: dict[str, str] = field(default_factory=dict)
    side_files: dict[str, bytes] | None = None
    futures: list[Future[PushResult]] = field(default_factory=list)
    since: float = field(default_factory=time.monotonic)
    number: int = 0  # where other ranks have their shares of it
    oldest: int = 0  # the number of the first that was merged into it

    def hand_over(self) -> Captured:
        captured, self.captured = self.captured, None
        assert captured is not None
        return captured


def combined(parcels: Sequence[Parcel]) -> Parcel:
    """The newest weights, step and meta, in place of all."""
    captures = [parcel.captured for parcel in parcels if parcel.captured is not None]
    return replace(
        parcels[-1],
        captured=functools.reduce(Captured.then, captures) if captures else None,
        rewind=max(parcel.rewind for parcel in parcels),
        futures=[future for parcel in parcels for future in parcel.futures],
        since=parcels[0].since,
        oldest=parcels[0].oldest,
    )


class Outbox:
    """With `keep_going` nothing waits for room, a fault that may pass is outlived, and a refused step is passed over.

    `give_up` is told, on the sending thread, of the failure after which a parcel is not tried again.
    """

    def __init__(
        self,
        send: Callable[[Parcel], Published],
        max_pending: int,
        keep_going: bool,
        give_up: Callable[[BaseException], None],
    ) -> None:
        self._give_up = give_up
        self._send, self._max_pending, self._keep_going = send, max_pending, keep_going
        self._sender = ThreadPoolExecutor(1, "pulse-publish")
        self._changed = threading.Condition()
        self._waiting: deque[Parcel] = deque()
        self._failures: deque[BaseException] = deque()
        self._sending = self._unsettled = 0  # parcels before their commit, and before their anchor
        self._is_flushing = False
        self._owed: Parcel | None = None  # what a flush gave up on, until the next capture or flush
        self._passed_over: tuple[BaseException, Rewind] | None = None  # the last parcel, if it was refused
        self._committed: PushResult | None = None
        self._lost: BaseException | None = None  # why the last parcel was not committed
        self._has_rewind = False  # among the parcels that are yet to be committed

    def make_room(self) -> None:
        """Raises the failure of an earlier upload."""
        with self._changed:
            self._changed.wait_for(lambda: self._keep_going or len(self._waiting) + self._sending < self._max_pending)
            self._raise_failure()

    def put(self, parcel: Parcel) -> Future[PushResult]:
        future = Future[PushResult]()
        future.set_running_or_notify_cancel()  # later captures build on it, so it cannot be cancelled
        parcel.futures.append(future)
        with self._changed:
            self._has_rewind |= bool(parcel.rewind)
            if self._owed:
                parcel.rewind = max(parcel.rewind, self._owed.rewind)
            if self._keep_going and self._is_backed_up():
                parcel.oldest = self._waiting[0].oldest
                self._waiting = deque([combined([*self._waiting, parcel])])
            else:
                self._enqueue(parcel)
        return future

    def flush(self) -> None:
        """Whatever waits for the store gets one more attempt. Raises the first failure."""
        with self._changed:
            try:
                if self._owed:
                    self._enqueue(self._owed)
                self._is_flushing = True
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._waiting and not self._unsettled)
            finally:
                self._is_flushing = False
            self._raise_failure()
            if self._passed_over:
                raise self._passed_over[0]

    def wait_for_commit(self, steps: range | None) -> PushResult:
        """The last version, once it is the newest capture or has one of these steps. No anchor is waited for."""

        def is_over() -> bool:
            with self._changed:
                self._raise_failure()
                if self._owed:
                    self._enqueue(self._owed)
                if steps and self._committed and self._committed.step in steps and not self._has_rewind:
                    return True
                if self._waiting or self._sending:
                    return False
                if self._lost:  # also if it was raised before, or an earlier version would pass for it
                    raise self._lost
                return True

        wait_until(is_over, "the upload", logging.INFO)
        if self._committed is None or self._has_rewind:
            raise InputError("this publisher has not published that yet", hint="call `publish` first")
        return self._committed

    def close(self) -> None:
        with self._changed:
            self._is_flushing = True
            self._changed.notify_all()
        self._sender.shutdown()
        self._owed = None

    def _enqueue(self, parcel: Parcel) -> None:
        self._sender.submit(self._send_next)
        self._waiting.append(parcel)
        self._owed = None

    def _raise_failure(self) -> None:
        if self._failures:
            raise self._failures.popleft()

    def _is_backed_up(self) -> bool:
        """A brief delay costs no version. A long one must cost neither memory nor freshness."""
        if not self._waiting:
            return False
        captures = [[*one.saved.items(), *one.inputs.items()] for parcel in self._waiting if (one := parcel.captured)]
        held = sum(delta.nbytes for changes in captures for _, delta in changes)
        whole = sum(spec.size for spec, _ in captures[-1]) if captures else 0
        return held >= whole or time.monotonic() - self._waiting[0].since > _STALE

    def _send_next(self) -> None:
        with self._changed:
            if not self._waiting:  # it was combined with another
                return
            parcel = self._waiting.popleft()
            self._sending, self._unsettled = 1, self._unsettled + 1
            if self._passed_over:  # a restart holds until a version has made it
                parcel.rewind, self._passed_over = max(parcel.rewind, self._passed_over[1]), None
        gaps, complaint = pauses(_LONGEST_PAUSE), ""
        while True:
            is_last_attempt = False
            try:
                if complaint:
                    parcel = self._after_pause(parcel, next(gaps))
                is_last_attempt = not self._keep_going or (self._is_flushing and not self._waiting)
                published = self._send(parcel)
                break
            except BaseException as error:
                is_awaited = self._is_flushing or not self._keep_going  # a flush may have been interrupted
                if (is_last_attempt and is_awaited) or not may_pass(error):
                    self._give_up(error)
                    self._settle(parcel, error, was_sending=True)
                    return
                if complaint != (complaint := str(error) or repr(error)):
                    log.warning("%s; trying again, with the newest weights", error)
        if complaint:
            log.warning("the store is back, and step %d is published", published.committed.step)
        with self._changed:
            self._sending, self._committed, self._lost = 0, published.committed, None
            self._has_rewind = any(waiting.rewind for waiting in self._waiting)
            self._changed.notify_all()
        published.anchor.add_done_callback(lambda _: self._conclude(parcel, published))

    def _after_pause(self, failed: Parcel, seconds: float) -> Parcel:
        with self._changed:
            self._changed.wait_for(lambda: self._is_flushing, seconds)
            parcel = combined([failed, *self._waiting])
            self._waiting.clear()
            return parcel

    def _conclude(self, parcel: Parcel, published: Published) -> None:
        outcome: PushResult | BaseException
        try:
            outcome = published.result_anyway() if self._keep_going else published.result()
        except BaseException as error:
            outcome = error
        self._settle(parcel, outcome)

    def _settle(self, parcel: Parcel, outcome: PushResult | BaseException, *, was_sending: bool = False) -> None:
        with self._changed:
            if self._keep_going and isinstance(outcome, RefusedError | HeldError):
                log.warning("step %s is not published: %s; %s", parcel.step, outcome, outcome.hint)
                self._passed_over = outcome, min(parcel.rewind, Rewind.RESTART)
            elif isinstance(outcome, BaseException):
                self._failures.append(outcome)
                if self._keep_going and was_sending and may_pass(outcome) and not self._waiting:
                    self._owed = replace(parcel, captured=None, futures=[])
            if was_sending and isinstance(outcome, BaseException):
                self._sending, self._lost = 0, outcome
            for future in parcel.futures:
                future.set_exception(outcome) if isinstance(outcome, BaseException) else future.set_result(outcome)
            self._unsettled -= 1
            self._changed.notify_all()
