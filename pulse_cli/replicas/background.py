"""Passes over a checkpoint that run beside the caller's own work."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Self, TypeVar

from pulse_cli.pools import Threads

T = TypeVar("T")
R = TypeVar("R")


class Background:
    """One job at a time. Leaving the block ends a job at the next block that it reads through `threads`."""

    def __init__(self, threads: Threads) -> None:
        self._pool, self._is_left = ThreadPoolExecutor(1, "pulse-background"), threading.Event()
        self._report, self.threads = threads.report, Threads(threads.count, self._report_or_stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_left.set()
        self._pool.shutdown(cancel_futures=True)

    def submit(self, job: Callable[[], R]) -> Future[R]:
        return self._pool.submit(job)

    def submit_within(self, context: AbstractContextManager[T], job: Callable[[T], R]) -> Future[R]:
        """The context is entered now, and left when the job is over."""
        with contextlib.ExitStack() as stack:
            entered = stack.enter_context(context)
            future = self.submit(lambda: job(entered))
            leaving = stack.pop_all()
        future.add_done_callback(lambda _: leaving.close())
        return future

    def _report_or_stop(self, phase: str, done: int, total: int) -> None:
        if self._is_left.is_set():
            raise CancelledError
        self._report(phase, done, total)
