"""The weights and momentum after a round: a snapshot, and the outer steps since, page by page."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.pages import state_digest
from pulse_cli.kernels.loco_reference import Floats
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.page_files import Page, PageFiles
from pulse_cli.loco.snapshots import Snapshot
from pulse_cli.loco.steps import See, Step

T = TypeVar("T")


class BrokenStateError(DamagedError):
    """One route to a round's state is damaged. Another may not be."""


class GlobalState:
    """By one route: from the snapshot of `origin`, which is in the run or in the cache."""

    def __init__(self, cache: RunCache, origin: Round, target: Round, *, is_cached: bool = False) -> None:
        self.cache, self.round, self._origin, self._is_cached = cache, target, origin, is_cached
        self._theta, self._speed = Scratch(), Scratch()
        self.is_at_hand = is_cached and origin == target
        try:
            self._snapshot = self._open_snapshot()
            rounds = [origin, *cache.run.between(origin.number + 1, target.number)]
            cache.downloads.fetch([stored for merged in rounds[1:] for stored in merged.downloads])
            self._steps = [Step.of_round(cache, base, merged) for base, merged in pairwise(rounds)]
        except (DamagedError, WrongBaseError) as error:
            raise BrokenStateError(str(error)) from None

    def page(self, number: int, *, with_velocity: bool = True) -> tuple[Page, Page | None]:
        """Unverified, and valid until this thread's next call."""
        try:
            weights = self._stored("weights", number)
            if not with_velocity and not self._steps:
                return weights, None
            if self._origin.number or self._is_cached:
                velocity = self._stored("momentum", number)
            else:
                velocity = Page.of(np.zeros_like(weights.values))  # where every run starts
            return self.stepped(number, self._steps, weights, velocity) if self._steps else (weights, velocity)
        except DamagedError as error:
            raise BrokenStateError(str(error)) from None

    def stepped(
        self, number: int, steps: Sequence[Step], weights: Page, velocity: Page, see: See = lambda _: None
    ) -> tuple[Page, Page]:
        """A page after these outer steps, valid until this thread's next call. Raises BadShardError.

        A page that overflows FP32 has no digest.
        """
        theta, speed = _copied(weights.values, self._theta), _copied(velocity.values, self._speed)
        if not all(step.take(number, theta, speed, see) for step in steps):
            return Page(theta, b""), Page(speed, b"")
        return Page.of(theta), Page.of(speed)

    def sweep(
        self,
        phase: str,
        work: Callable[[int, Page, Page], T],
        take: Callable[[T], object] = lambda _: None,
        *,
        with_velocity: bool = True,
    ) -> list[tuple[bytes, bytes]]:
        """`work` sees each page on some thread, and `take` its results in order. All is verified on return.

        Gives each page's two digests. Without `with_velocity`, `work` must ignore its last argument.
        """

        def job(number: int) -> tuple[tuple[bytes, bytes], T]:
            weights, velocity = self.page(number, with_velocity=with_velocity)
            return (weights.digest, velocity.digest if velocity else b""), work(number, weights, velocity or weights)

        digests = self.cache.sweep(phase, job, take)
        of_weights, of_velocity = zip(*digests, strict=True)
        if state_digest(of_weights) != self.round.weights or (
            with_velocity and state_digest(of_velocity) != self.round.velocity
        ):
            raise BrokenStateError(f"the state after round {self.round.number} does not match its digest")
        return digests

    def verify(self) -> None:
        self.sweep("verify", lambda *_: None)

    def _open_snapshot(self) -> PageFiles | Snapshot:
        cache, origin = self.cache, self._origin
        if self._is_cached:
            return PageFiles(cache.store, "snapshots", origin.number, origin.id, cache.model.pages)
        return Snapshot(cache.run.store, origin, cache.model, cache.downloads)

    def _stored(self, kind: str, number: int) -> Page:
        page = self._snapshot.get(kind, number)
        self.cache.snapshot_bytes += 0 if self._is_cached else page.values.nbytes
        return page


def _copied(values: Floats, scratch: Scratch) -> Floats:
    copy = scratch.take(values.nbytes).view(np.float32)
    if not np.may_share_memory(copy, values):
        copy[:] = values
    return copy
