"""The merge's own error feedback: what the merged shards have left of the trainers' means."""

import logging
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TypeVar

import numpy as np

from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.wording import option
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Floats
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.gate import PageGate, grid_of
from pulse_cli.loco.page_files import Page, PageFiles
from pulse_cli.loco.snapshots import Snapshot
from pulse_cli.loco.steps import Step

T = TypeVar("T")

log = logging.getLogger("pulse")


class BrokenCarryError(DamagedError):
    """One route to the merge's buffer is damaged. Another may not be."""


def gate_mean(gate: PageGate, mean: Floats, carry: Floats) -> Delta | None:
    """The steps that are sent on. The rest stays in `carry`. None if the page overflows FP32."""
    return gate.split(mean, np.zeros_like(mean), carry)


class Carry:
    """After round `target`, by one route: from that of `origin`, by merging the rounds since again."""

    def __init__(self, cache: RunCache, origin: Round, target: Round, *, is_cached: bool = False) -> None:
        self._cache, self.origin, self._target = cache, origin, target
        self._stored: PageFiles | Snapshot | None = None
        try:
            if is_cached:
                self._stored = cache.carry_files(origin.number, origin.id)
            elif origin.merged:
                self._stored = Snapshot(cache.run.store, origin, cache.model, cache.downloads)
            rounds = [origin, *cache.run.between(origin.number + 1, target.number)]
            cache.downloads.fetch([delivery.shard for later in rounds[1:] for delivery in later.contributors])
            self._since = [
                (Step.of_trainers(cache, base, later), PageGate(grid_of(later.merged.step)))
                for base, later in pairwise(rounds)
                if later.merged
            ]
        except (DamagedError, WrongBaseError) as error:
            raise BrokenCarryError(str(error)) from None

    def page(self, number: int) -> Floats:
        """The caller's own, and unverified."""
        model = self._cache.model
        try:
            stored = self._stored and self._stored.get("carry", number)
            carry = stored.values.copy() if stored else np.zeros(model.sizes[number], np.float32)
            for step, gate in () if model.is_averaged(number) else self._since:
                gate_mean(gate, step.mean(number), carry)
        except DamagedError as error:
            raise BrokenCarryError(str(error)) from None
        return carry

    def sweep(self, phase: str, work: Callable[[int, Floats], T], take: Callable[[T], object] = lambda _: None) -> None:
        """`work` may change each page, and `take` gets its results in order. All is verified on return."""

        def job(number: int) -> tuple[bytes, T]:
            carry = self.page(number)
            return Page.of(carry).digest, work(number, carry)

        digests = self._cache.sweep(phase, job, take)
        if self._target.merged and state_digest(digests) != self._target.merged.carry:
            raise BrokenCarryError(f"the merge's buffer after round {self._target.number} does not match its digest")

    def verify(self) -> None:
        self.sweep("verify", lambda *_: None)


def with_carry(cache: RunCache, target: Round, use: Callable[[Carry], T]) -> T:
    """`use` must sweep it. If one route is damaged, the next is taken."""
    fault = None
    for origin, is_cached in _origins(cache, target):
        if fault:
            log.warning("%s; looking for another route", fault)
        try:
            return use(Carry(cache, origin, target, is_cached=is_cached))
        except BrokenCarryError as error:
            fault = error
    raise DamagedError(
        f"the merge's buffer after round {target.number} cannot be rebuilt",
        detail=str(fault),
        hint=f"`pulse loco-set` goes on without it, given {option('rewind_to', target.number)}",
    )


def stored_carry(cache: RunCache, snapshot: Round, target: Round) -> Carry:
    """By the route from that snapshot, or from a later round that has left the buffer empty."""
    empty = [later for later in cache.run.between(snapshot.number, target.number) if not later.merged]
    return Carry(cache, [snapshot, *empty][-1], target)


def _origins(cache: RunCache, target: Round) -> Iterator[tuple[Round, bool]]:
    """The cached one if it is the cheapest start, and then the stored ones from the newest back to an empty one."""
    run = cache.run
    for number, id in cache.carries():
        if not run.first_kept <= number <= target.number or (cached := run.round(number)).id != id:
            continue
        is_cheapest = run.round(target.snapshot_round).shard_bytes - cached.shard_bytes < 4 * run.start.elements
        if is_cheapest and all(later.merged for later in run.between(number, target.number)):
            yield cached, True
    for earlier in map(run.round, range(target.number, run.first_kept - 1, -1)):
        if earlier.has_snapshot or not earlier.merged:
            yield earlier, False
        if not earlier.merged:
            return
