"""Passes over a checkpoint that run beside the caller's own work."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Self, TypeVar

from pulse_cli.workers import Workers

R = TypeVar("R")


class Background:
    """One job at a time. Leaving the block ends a job at the next block that it reads through `workers`."""

    def __init__(self, workers: Workers) -> None:
        self._pool, self._is_left = ThreadPoolExecutor(1, "pulse-background"), threading.Event()
        self._report, self.workers = workers.report, Workers(workers.threads, self._report_or_stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_left.set()
        self._pool.shutdown(cancel_futures=True)

    def submit(self, job: Callable[[], R]) -> Future[R]:
        return self._pool.submit(job)

    def _report_or_stop(self, phase: str, done: int, total: int) -> None:
        if self._is_left.is_set():
            raise CancelledError
        self._report(phase, done, total)
