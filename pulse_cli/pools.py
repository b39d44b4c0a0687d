"""Threads that work through blocks in order and in bounded memory, and report their progress."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import accumulate, chain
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
_LONG_BATCH_BYTES = 256 << 20
_LONG_BATCHES_A_THREAD = 16  # so that none is left alone with a long tail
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
        if threads is not None and threads < 1:
            raise InputError(f"the number of threads must be 1 or more, not {threads}")
        kernel_name()
        self.count = threads or usable_cpus()
        self.report: Progress = progress or (lambda phase, done, total: None)

    def quietly(self) -> "Threads":
        return Threads(self.count)

    @contextlib.contextmanager
    def blocks(self, phase: str, sizes: Sequence[int], work: Callable[[int, int], R]) -> Iterator[Iterator[R]]:
        """`work(segment, block)` for each block of segments of these sizes."""
        with self.batches(phase, sizes, lambda batch: [work(segment, block) for segment, block in batch]) as results:
            yield chain.from_iterable(results)

    @contextlib.contextmanager
    def batches(
        self, phase: str, sizes: Sequence[int], work: Callable[[Batch], list[R]], *, may_be_long: bool = False
    ) -> Iterator[Iterator[list[R]]]:
        """The same, for `work` that takes many blocks at once. It gives the results of each batch.

        Between native calls Python runs on cold caches, so long batches cost much less of it.
        `work` bounds the memory of their results: it may stop early, after one block or more.
        """
        starts = [0, *accumulate(sizes)]
        short = min(_BATCH_BYTES, max(BLOCK, starts[-1] // self.count))  # each thread should get some
        long = min(_LONG_BATCH_BYTES, starts[-1] // (_LONG_BATCHES_A_THREAD * self.count)) if may_be_long else 0

        def reported(finished: Iterator[tuple[Batch, list[R]]]) -> Iterator[list[R]]:
            self.report(phase, 0, starts[-1])
            for batch, results in finished:
                segment, block = batch[len(results) - 1]
                self.report(phase, starts[segment] + min(sizes[segment], (block + 1) * BLOCK), starts[-1])
                yield results

        with contextlib.closing(self._worked(sizes, work, short, long)) as finished:
            yield reported(finished)

    def _worked(
        self, sizes: Sequence[int], work: Callable[[Batch], list[R]], short: int, long: int
    ) -> Generator[tuple[Batch, list[R]], None, None]:
        """In long batches until the work stops early in one, and from there in short ones."""
        blocks = ((segment, block) for segment, size in enumerate(sizes) for block in range(-(-size // BLOCK)))
        begun: deque[tuple[Batch, list[R]]] = deque()
        long_batches = iter(lambda: [] if begun or long <= short else _next_batch(blocks, sizes, long), [])
        with in_order(lambda batch: (batch, work(batch)), long_batches, self.count) as finished:
            for batch, results in finished:
                if begun or len(results) < len(batch):
                    begun.append((batch, results))
                else:
                    yield batch, results

        def short_batches(blocks: Iterator[tuple[int, int]]) -> Iterator[tuple[Batch, list[R]]]:
            while batch := _next_batch(blocks, sizes, short):
                yield batch, []

        def rest() -> Iterator[tuple[Batch, list[R]]]:
            while begun:
                batch, results = begun.popleft()
                yield batch[: len(results)], results
                yield from short_batches(iter(batch[len(results) :]))
            yield from short_batches(blocks)

        def finish(item: tuple[Batch, list[R]]) -> tuple[Batch, list[R]]:
            batch, results = item
            while len(results) < len(batch):
                results += work(batch[len(results) :])
            return item

        with in_order(finish, rest(), self.count) as finished:
            yield from finished


def _next_batch(blocks: Iterator[tuple[int, int]], sizes: Sequence[int], enough: int) -> Batch:
    """Handing a thread one block at a time would cost as much as coding it."""
    batch, cost = [], 0
    for block in blocks:
        batch.append(block)
        rest = sizes[block[0]] - block[1] * BLOCK
        cost += BLOCK if rest > BLOCK else rest if rest > _LEAST_BLOCK_COST else _LEAST_BLOCK_COST  # `min` is slow
        if cost >= enough:
            break
    return batch
