"""The weights and momentum after a round: a snapshot, and the outer steps since, page by page."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from pulse_cli.formats.errors import DamagedError, InputError, WrongBaseError
from pulse_cli.formats.loco import Delivery, Round
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.shard import Shard
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Floats, OuterStep
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import DecodeError
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.gate import visible_bits
from pulse_cli.loco.page_files import Page, PageFiles
from pulse_cli.loco.snapshots import Snapshot
from pulse_cli.pools import in_order

T = TypeVar("T")


class BrokenStateError(DamagedError):
    """One route to a round's state is damaged. Another may not be."""


class BadShardError(DamagedError):
    def __init__(self, shard: Shard, problem: DecodeError) -> None:
        super().__init__(f"{shard.label} cannot be used", detail=str(problem))
        self.shard = shard


def open_shard(cache: RunCache, delivery: Delivery, base: Round) -> Shard:
    """For the round after `base`. A late shard was made for earlier weights, and must decode without them."""
    label = cache.run.store.label(delivery.shard.key)
    try:
        shard = Shard(cache.downloads.fetch([delivery.shard])[0], delivery.shard.size, label)
    except InputError as error:
        raise DamagedError(error.message, detail=error.detail, hint=error.hint) from None
    is_late = delivery.round <= base.number and shard.coding.is_portable
    if shard.base != (delivery.base if is_late else base.weights) or shard.pages != len(cache.model.pages):
        raise WrongBaseError(f"{label} was made for other weights than those of round {base.number}")
    return shard


class Step(NamedTuple):
    settings: OuterStep
    shards: Sequence[Shard]

    @classmethod
    def of(cls, lr: float, momentum: float, shards: Mapping[Delivery, Shard]) -> "Step":
        return cls(OuterStep(lr, momentum, len({delivery.trainer for delivery in shards})), list(shards.values()))


class GlobalState:
    """By one route: from the snapshot of `origin`, which is in the run or in the cache."""

    def __init__(self, cache: RunCache, origin: Round, target: Round, *, is_cached: bool = False) -> None:
        self.cache, self.round, self._origin, self._is_cached = cache, target, origin, is_cached
        self._theta, self._speed, self._visible = Scratch(), Scratch(), Scratch()
        self.is_at_hand = is_cached and origin == target
        self._steps: list[Step] = []
        try:
            self._snapshot = self._open_snapshot()
            rounds = [origin, *cache.run.between(origin.number + 1, target.number)]
            cache.downloads.fetch([delivery.shard for merged in rounds[1:] for delivery in merged.contributors])
            for base, merged in pairwise(rounds):
                shards = {delivery: open_shard(cache, delivery, base) for delivery in merged.contributors}
                self._steps.append(Step.of(merged.outer_lr, merged.momentum, shards))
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
        self,
        number: int,
        steps: Sequence[Step],
        weights: Page,
        velocity: Page,
        see: Callable[[list[Delta]], object] = lambda _: None,
    ) -> tuple[Page, Page]:
        """A page after these outer steps, valid until this thread's next call. Raises BadShardError.

        `see` gets what the shards of each step have sent. A page that overflows FP32 has no digest.
        """
        theta, speed = _copied(weights.values, self._theta), _copied(velocity.values, self._speed)
        for settings, shards in steps:
            visible, sent = functools.cache(lambda: visible_bits(theta, self._visible)), []
            for shard in shards:
                try:
                    sent.append(shard.page(number, visible, len(theta)))
                except DecodeError as error:
                    raise BadShardError(shard, error) from None
            see(sent)
            if not kernel().outer_step(settings, sent, theta, speed):
                return Page(theta, b""), Page(speed, b"")
        return Page.of(theta), Page.of(speed)

    def sweep(
        self,
        phase: str,
        work: Callable[[int, Page, Page], T],
        take: Callable[[T], object] = lambda _: None,
        *,
        with_velocity: bool = True,
    ) -> list[bytes]:
        """`work` sees each page on some thread, and `take` its results in order. All is verified on return.

        Gives the digest of each page of the weights. Without `with_velocity`, `work` must ignore its last argument.
        """

        def job(number: int) -> tuple[bytes, bytes, T]:
            weights, velocity = self.page(number, with_velocity=with_velocity)
            return (weights.digest, velocity.digest if velocity else b"", work(number, weights, velocity or weights))

        sizes, threads = self.cache.model.sizes, self.cache.threads
        digests, done, total = [], 0, 4 * sum(sizes)
        with in_order(job, range(len(sizes)), threads.count) as results:
            for size, (weights, velocity, result) in zip(sizes, results, strict=True):
                digests.append((weights, velocity))
                take(result)
                threads.report(phase, done := done + 4 * size, total)
        of_weights, of_velocity = zip(*digests, strict=True)
        if state_digest(of_weights) != self.round.weights or (
            with_velocity and state_digest(of_velocity) != self.round.velocity
        ):
            raise BrokenStateError(f"the state after round {self.round.number} does not match its digest")
        return list(of_weights)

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
