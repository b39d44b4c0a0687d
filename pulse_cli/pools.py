"""Threads that work through blocks in order and in bounded memory, and report their progress."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels.choice import UnknownKernelError, kernel
from pulse_cli.waiting import unless_abandoned

T = TypeVar("T")
R = TypeVar("R")

Progress = Callable[[str, int, int], None]
"""Called with the name of a phase, the bytes done and the bytes in all."""

Batch = list[tuple[int, int]]
"""Blocks in a row, each as the number of its segment and its number within that."""

_BATCH_BYTES = 8 << 20  # a thread holds one batch, and the results of two may wait
_LONGEST_TURN = 4  # batches; waking a thread costs about as much Python as a batch does
_TURNS_A_THREAD = 16  # so that none is left alone with a long tail
_LEAST_BLOCK_COST = 1 << 15


def kernel_name() -> str:
    """The kernel in use: avx512, avx2, neon, portable or numpy."""
    try:
        return kernel().name
    except UnknownKernelError as error:
        raise InputError(str(error)) from None


def usable_cpus() -> int:
    """The CPUs that this process may use, by affinity and by a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, -(-quota // period))
    return count


class Pool:
    """Threads that work with the caller's patience."""

    def __init__(self, threads: int, name: str = "pulse") -> None:
        self._executor, self._abandoned = ThreadPoolExecutor(threads, name), threading.Event()

    def submit(self, work: Callable[[], R]) -> Future[R]:
        return self._executor.submit(unless_abandoned(self._abandoned, work))

    def close(self) -> None:
        """Drops the work that has not begun. The rest is awaited, but stops waiting for anything itself."""
        self._abandoned.set()
        self._executor.shutdown(cancel_futures=True)


@contextlib.contextmanager
def in_order(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[Iterator[R]]:
    """Like `map`, on threads that run a few items ahead, with the caller's patience. No work outlives the block."""
    pool = Pool(threads)

    def results() -> Iterator[R]:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(partial(function, item)))
            if len(pending) >= 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    try:
        yield results()
    finally:
        pool.close()


def all_of(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    with in_order(function, items, threads) as results:
        return list(results)


def call_all(calls: Sequence[Callable[[], R]], threads: int) -> list[R]:
    """For many short calls: each thread takes the next itself, since a future for each would cost as much."""
    queue, results = iter(list(enumerate(calls))), dict[int, R]()
    all_of(lambda _: results.update((place, call()) for place, call in queue), range(threads), threads)
    return [results[place] for place in range(len(calls))]


class Threads:
    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        self.batch_bytes = _BATCH_BYTES
        if threads is not None and threads < 1:
            raise InputError(f"the number of threads must be 1 or more, not {threads}")
        kernel_name()
        self.count = threads or usable_cpus()
        self.report: Progress = progress or (lambda phase, done, total: None)

    def quietly(self) -> "Threads":
        return Threads(self.count)

    def blocks(
        self, phase: str, sizes: Sequence[int], work: Callable[[int, int], R]
    ) -> contextlib.AbstractContextManager[Iterator[R]]:
        """`work(segment, block)` for each block of segments of these sizes."""
        return self.batches(phase, sizes, lambda batch: [work(segment, block) for segment, block in batch])

    @contextlib.contextmanager
    def batches(
        self, phase: str, sizes: Sequence[int], work: Callable[[Batch], list[R]], *, has_small_results: bool = False
    ) -> Iterator[Iterator[R]]:
        """The same, for `work` that takes many blocks at once. It gives their results one by one.

        Small results cost no memory while they wait, so then a thread takes several batches in one turn.
        """
        total, batches = sum(sizes), self._batches(sizes)
        longest = min(_LONGEST_TURN, total // (_BATCH_BYTES * _TURNS_A_THREAD * self.count))
        length = max(longest, 1) if has_small_results else 1
        turns = iter(lambda: list(islice(batches, length)), [])

        def take(turn: list[tuple[Batch, int]]) -> tuple[list[R], int]:
            _, done = turn[-1]
            return [result for batch, _ in turn for result in work(batch)], done

        def reported(finished: Iterator[tuple[list[R], int]]) -> Iterator[list[R]]:
            self.report(phase, 0, total)
            for results, done in finished:
                self.report(phase, done, total)
                yield results

        with in_order(take, turns, self.count) as finished:
            yield chain.from_iterable(reported(finished))

    def _batches(self, sizes: Sequence[int]) -> Iterator[tuple[Batch, int]]:
        """Handing a thread one block at a time would cost as much as coding it. But each thread should get some."""
        enough = min(self.batch_bytes, max(BLOCK, sum(sizes) // self.count))
        batch, cost, done = [], 0, 0
        for segment, size in enumerate(sizes):
            for start in range(0, size, BLOCK):
                batch.append((segment, start // BLOCK))
                length = size - start if size - start < BLOCK else BLOCK
                cost, done = cost + (length if length > _LEAST_BLOCK_COST else _LEAST_BLOCK_COST), done + length
                if cost >= enough:
                    yield batch, done
                    batch, cost = [], 0
        if batch:
            yield batch, done
