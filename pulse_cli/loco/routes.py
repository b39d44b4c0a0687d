"""The routes to the global state after a round. If one is damaged, the next is taken."""

import logging
from collections.abc import Iterator
from typing import TypeVar

from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.loco import Round
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.global_state import BrokenStateError, GlobalState
from pulse_cli.loco.run import Run
from pulse_cli.staging import Sink

T = TypeVar("T")

log = logging.getLogger("pulse")

_LONGEST_REPLAY = 100


class Routes:
    def __init__(self, cache: RunCache, target: Round) -> None:
        self._cache, self._target, self._untried = cache, target, _origins(cache, target)

    def fill(self, sink: Sink[GlobalState, T]) -> T:
        """The sink's `stage` must sweep the state, which is what verifies it."""
        state = self.next()
        while True:
            try:
                sink.stage(state)
            except BrokenStateError as fault:
                state = self.next(fault)
            else:
                return sink.commit()

    def next(self, fault: BrokenStateError | None = None) -> GlobalState:
        """`fault` is what was wrong with the one before. Raises if none is left."""
        run, number = self._cache.run, self._target.number
        for origin, is_cached in self._untried:
            if fault:
                log.warning("%s; looking for another route", fault)
            try:
                return GlobalState(self._cache, origin, self._target, is_cached=is_cached)
            except BrokenStateError as error:
                fault = error
        if number < (first_kept := run.horizons.first_kept()):
            raise InputError(f"round {number} of {run.url} was pruned", detail=f"the oldest is {first_kept}")
        raise DamagedError(f"round {number} of {run.url} cannot be rebuilt", detail=str(fault or "no snapshot is kept"))


def _origins(cache: RunCache, target: Round) -> Iterator[tuple[Round, bool]]:
    """The cached state if it is the cheapest start, and then the snapshots from the newest back to a rewind."""
    run, cached = cache.run, cache.round()
    if cached and cached.number <= target.number and run.round(cached.number) != cached:
        cache.forget()  # of a copy of this run, which went another way
    elif cached and _is_cheapest(run, cached, target):
        yield cached, True
        cache.forget()  # it has failed, or no other would be asked for
    snapshot = run.round(target.snapshot_round)
    while snapshot.number >= run.first_kept:
        yield snapshot, False
        if snapshot.number == target.rewound_at or target.number - snapshot.number > _LONGEST_REPLAY:
            return
        snapshot = run.snapshot_for(snapshot.number - 1)


def _is_cheapest(run: Run, cached: Round, target: Round) -> bool:
    earliest = max(run.first_kept - 1, target.rewound_at, target.number - _LONGEST_REPLAY)
    if not earliest <= cached.number <= target.number:
        return False
    if cached.number >= target.snapshot_round:
        return True
    return run.round(target.snapshot_round).downloaded_so_far - cached.downloaded_so_far < 8 * run.start.elements
