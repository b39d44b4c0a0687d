"""Every wait: it says what it waits for, ends at the caller's deadline, and has jitter so that a fleet spreads out."""

import contextlib
import errno
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from typing import NamedTuple, TypeVar

from pulse_cli.formats.errors import DamagedError, InputError, NoSpaceError, OutageError, StoreError, TimedOutError

T = TypeVar("T")

log = logging.getLogger("pulse")

_LONGEST_BACK_OFF = 60.0
_WORTH_SAYING = 1.0  # seconds of waiting
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.ENOENT, errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE)


class NotYetError(InputError):
    """What was asked for is not in the store, but may come."""


class _StoppedError(TimedOutError):
    """A service was told to stop while it waited."""


class _Patience(NamedTuple):
    seconds: float | None = None
    deadline: float | None = None
    stop: threading.Event | None = None
    abandoned: tuple[threading.Event, ...] = ()  # set by the pools that the work runs in


_UNLIMITED = _Patience()
_patience = ContextVar("patience", default=_UNLIMITED)


@contextlib.contextmanager
def patience(seconds: float | None, stop: threading.Event | None = None) -> Iterator[None]:
    """All waits in the block end `seconds` from now at the latest, or once `stop` is set. Work under way goes on."""
    outer = _patience.get()
    own = outer
    if seconds is not None and (outer.deadline is None or time.monotonic() + seconds < outer.deadline):
        own = outer._replace(seconds=seconds, deadline=time.monotonic() + seconds)
    token = _patience.set(own._replace(stop=stop or outer.stop))
    try:
        yield
    finally:
        _patience.reset(token)


def unless_abandoned(abandoned: threading.Event, work: Callable[[], T]) -> Callable[[], T]:
    """`work` for another thread. Its waits end as the caller's do, and also once `abandoned` is set."""
    context, outer = copy_context(), _patience.get()
    context.run(_patience.set, outer._replace(abandoned=(*outer.abandoned, abandoned)))
    return lambda: context.run(work)


def _is_stopped() -> bool:
    current = _patience.get()
    return any(event and event.is_set() for event in (current.stop, *current.abandoned))


def raise_if_stopped(cause: str) -> None:
    if _is_stopped():
        raise _StoppedError("stopped", detail=cause)


def time_given() -> float:
    """The length of the caller's whole wait."""
    return _patience.get().seconds or 0.0


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """SIGTERM and Ctrl-C take effect only after the block."""
    caught: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # no other thread is ever interrupted
    numbers = [number for number in (signal.SIGTERM, signal.SIGINT) if is_main and callable(signal.getsignal(number))]
    handlers = {number: signal.signal(number, lambda which, _: caught.append(which)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


def time_left() -> float | None:
    """Until the caller's deadline; None if there is none."""
    if _is_stopped():
        return 0.0
    deadline = _patience.get().deadline
    return None if deadline is None else max(deadline - time.monotonic(), 0.0)


def sleep(seconds: float) -> None:
    """With jitter, and no longer than the caller's patience."""
    import random  # it would slow every start

    left, seconds = time_left(), seconds * random.uniform(0.8, 1.2)
    (_patience.get().stop or threading.Event()).wait(seconds if left is None else min(seconds, left))


def pauses(longest: float = _LONGEST_BACK_OFF, first: float | None = None) -> Iterator[float]:
    """The back-off of every retry loop. Its pauses double, and start short so that a brief wait costs little."""
    pause = longest / 64 if first is None else first
    while True:
        yield pause
        pause = min(2 * pause, longest)


def wait_until(is_over: Callable[[], bool], what: str, level: int = logging.WARNING) -> None:
    """Raises TimedOutError, also if the caller is told to stop."""
    start, has_said = time.monotonic(), False
    for pause in pauses(0.05):
        if is_over():
            return
        if time_left() == 0:
            raise _gave_up(f"it waited for {what}")
        if not has_said and (has_said := time.monotonic() - start > _WORTH_SAYING):
            log.log(level, "waiting for %s", what)
        sleep(pause)


def wait_for(attempt: Callable[[], T], seconds: float | None, interval: float = 2.0) -> T:
    """Repeat `attempt` while it raises NotYetError or meets an outage. Without `seconds`, try once."""
    if seconds is None:
        return attempt()
    start, said, gaps = time.monotonic(), "", pauses(interval)
    with patience(seconds):
        while True:
            try:
                return attempt()
            except (NotYetError, OutageError) as error:
                is_outage = isinstance(error, OutageError)
                if time_left() == 0:
                    raise (error if is_outage else _gave_up(str(error))) from None
                if time.monotonic() - start > _WORTH_SAYING and said != (said := error.message):
                    # Waiting for a round is routine, and a warning would make cron send mail.
                    level = logging.WARNING if is_outage else logging.INFO
                    log.log(level, "%s; waiting for up to %g s", error, seconds)
            sleep(next(gaps))


def _gave_up(cause: str) -> TimedOutError:
    if _is_stopped():
        return _StoppedError("stopped", detail=cause)
    return TimedOutError(f"gave up after {time_given():g} s", detail=cause)


def may_pass(fault: BaseException) -> bool:
    """Whether a fault can end without a change to how pulse was started. Later pushes mend damage."""
    if isinstance(fault, OSError):
        return fault.errno in _PASSING
    return isinstance(fault, NotYetError | StoreError | DamagedError | NoSpaceError)


def _gist(fault: Exception) -> str:
    """What stays the same while a fault lasts; its details hold temporary names, ports and counts."""
    if isinstance(fault, OSError | NoSpaceError):
        return f"{type(fault).__name__} {getattr(fault, 'errno', '')}"
    return fault.message if isinstance(fault, OutageError) else str(fault)


def _pauses_after_faults(interval: float) -> Iterator[float]:
    longest = max(_LONGEST_BACK_OFF, interval)
    return pauses(longest, first=min(2 * interval, longest))


def poll(
    attempt: Callable[[], T | None],
    interval: float,
    stop: threading.Event | None,
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[T]:
    """The loop of a service: the results of `attempt` until `stop` is set. It ends on a fault that cannot pass.

    A store that refuses the very first request is set up wrongly, and that is raised too.
    `meanwhile` is called at each interval while `attempt` backs off.
    """
    if interval <= 0:
        raise InputError("the interval must be more than zero")
    stop, gaps, complaint = stop or threading.Event(), _pauses_after_faults(interval), ""
    has_connected = is_fault = False
    while not stop.is_set():
        try:
            with patience(None, stop):
                result = attempt()
        except _StoppedError:
            return
        except Exception as error:
            is_refusal = isinstance(error, StoreError) and not isinstance(error, OutageError)
            if not may_pass(error) or (is_refusal and not has_connected):
                raise
            if not is_fault:
                gaps = _pauses_after_faults(interval)
            is_fault = not isinstance(error, NotYetError)
            if complaint != (complaint := _gist(error)):
                log.warning("%s; trying again", error, extra={"fault": error if is_fault else None})
            has_connected |= not isinstance(error, StoreError)
        else:
            if is_fault:
                log.info("the fault has passed")
            has_connected, is_fault, complaint = True, False, ""
            if result is not None:
                yield result
                continue
        pause = next(gaps) if is_fault else interval
        with patience(None, stop):
            for _ in range(int(pause / interval) - 1):
                sleep(interval)
                if not stop.is_set():
                    meanwhile()
            sleep(interval)
