"""The weights and momentum after a round: a snapshot, and the outer steps since, page by page."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np

from pulse_cli.formats.errors import DamagedError, InputError, PulseError, WrongBaseError
from pulse_cli.formats.loco import Delivery, Round
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.shard import Shard
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.loco_reference import Floats, Halves, OuterStep
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import DecodeError
from pulse_cli.loco.local import Local
from pulse_cli.loco.shelf import Page, Shelf
from pulse_cli.workers import in_order

T = TypeVar("T")

log = logging.getLogger("pulse")

_LONGEST_REPLAY = 100
_visible, _weights, _velocity = Scratch(), Scratch(), Scratch()


class BrokenStateError(DamagedError):
    """One way to a round's state is damaged. Another may not be."""


class BadShardError(DamagedError):
    def __init__(self, shard: Shard, problem: DecodeError) -> None:
        super().__init__(f"{shard.label} cannot be used", detail=str(problem))
        self.shard = shard


def open_shard(local: Local, delivery: Delivery, base: Round) -> Shard:
    label = local.run.store.label(delivery.shard.key)
    try:
        shard = Shard(local.downloads.fetch([delivery.shard])[0], delivery.shard.size, label)
    except InputError as error:
        raise DamagedError(error.message, detail=error.detail, hint=error.hint) from None
    if shard.base != base.weights or shard.pages != len(local.model.pages):
        raise WrongBaseError(f"{label} was made for other weights than those of round {base.number}")
    return shard


def visible_bits(theta: Floats) -> Halves:
    """bf16(theta), valid until this thread's next call."""
    out = _visible.take(2 * len(theta))
    kernel().round_to_bf16(theta.view(np.uint8), out)
    return out.view(np.uint16)


def writable(weights: Floats, velocity: Floats) -> tuple[Floats, Floats]:
    """The same values in this thread's own buffers."""
    copies = []
    for values, scratch in ((weights, _weights), (velocity, _velocity)):
        copies.append(copy := scratch.take(values.nbytes).view(np.float32))
        if not np.may_share_memory(copy, values):
            copy[:] = values
    return copies[0], copies[1]


def take_step(
    number: int, shards: Sequence[Shard], lr: float, momentum: float, theta: Floats, velocity: Floats
) -> None:
    """The outer step of one page, in place. Raises BadShardError."""
    visible, sent = visible_bits(theta), []
    for shard in shards:
        try:
            sent.append(shard.page(number, visible))
        except DecodeError as error:
            raise BadShardError(shard, error) from None
    if not kernel().outer_step(OuterStep(lr, momentum), sent, theta, velocity):
        raise PulseError("the outer step overflows FP32", hint="remove the trainer that has diverged with loco-set")


class State:
    def __init__(self, local: Local, origin: Round, is_cached: bool, target: Round) -> None:
        self.local, self.round, self._origin, self._is_cached = local, target, origin, is_cached
        self._shelf = Shelf.of_snapshot(local.store if is_cached else local.run.store, origin)
        self.is_at_hand = is_cached and origin == target
        self.digests: list[bytes] = []  # of each page of the weights, once they are verified
        try:
            rounds = [origin, *local.run.rounds.get_all(range(origin.number + 1, target.number + 1))]
            local.downloads.fetch([delivery.shard for merged in rounds[1:] for delivery in merged.contributors])
            self._steps = [
                (merged, [open_shard(local, delivery, base) for delivery in merged.contributors])
                for base, merged in pairwise(rounds)
            ]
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
            if not self._steps:
                return weights, velocity
            theta, speed = writable(weights.values, velocity.values)
            for merged, shards in self._steps:
                take_step(number, shards, merged.outer_lr, merged.momentum, theta, speed)
            return Page.of(theta), Page.of(speed)
        except DamagedError as error:
            raise BrokenStateError(str(error)) from None

    def sweep(
        self,
        phase: str,
        work: Callable[[int, Page, Page], T],
        take: Callable[[T], object],
        *,
        with_velocity: bool = True,
    ) -> None:
        """`work` sees each page on some thread, and `take` its results in order. All is verified on return.

        Without `with_velocity`, `work` must ignore its last argument.
        """

        def job(number: int) -> tuple[bytes, bytes, T]:
            weights, velocity = self.page(number, with_velocity=with_velocity)
            return (weights.digest, velocity.digest if velocity else b"", work(number, weights, velocity or weights))

        sizes, workers = self.local.model.sizes, self.local.workers
        digests, done, total = [], 0, 4 * sum(sizes)
        with in_order(job, range(len(sizes)), workers.threads) as results:
            for size, (weights, velocity, result) in zip(sizes, results, strict=True):
                digests.append((weights, velocity))
                take(result)
                workers.report(phase, done := done + 4 * size, total)
        of_weights, of_velocity = zip(*digests, strict=True)
        if state_digest(of_weights) != self.round.weights or (
            with_velocity and state_digest(of_velocity) != self.round.velocity
        ):
            raise BrokenStateError(f"the state after round {self.round.number} does not match its digest")
        self.digests = list(of_weights)

    def verify(self) -> None:
        self.sweep("verify", lambda *_: None, lambda _: None)

    def _stored(self, kind: str, number: int) -> Page:
        page = self._shelf.get(kind, number, self.local.model.pages[number])
        self.local.snapshot_bytes += 0 if self._is_cached else page.values.nbytes
        return page


def with_state(local: Local, target: Round, use: Callable[[State], T]) -> T:
    """`use` must show nothing before a sweep has passed. It is called again if there is another way."""
    faults: list[BrokenStateError] = []
    for origin, is_cached in _origins(local, target):
        if faults:
            log.warning("%s; looking for another route", faults[-1])
        try:
            return use(State(local, origin, is_cached, target))
        except BrokenStateError as error:
            faults.append(error)
            if is_cached:
                local.forget()
    if target.number < (first_kept := local.run.horizons.first_kept()):
        raise InputError(f"round {target.number} of {local.run.url} was pruned", detail=f"the oldest is {first_kept}")
    raise DamagedError(f"round {target.number} of {local.run.url} cannot be rebuilt", detail=str(faults[-1]))


def _origins(local: Local, target: Round) -> Iterator[tuple[Round, bool]]:
    """The cached state if it is the cheapest start, and then the snapshots from the newest back."""
    run, cached = local.run, local.cached()
    first_kept, snapshot = run.horizons.first_kept(), run.round(target.snapshot_round)
    if cached and cached.number <= target.number and run.round(cached.number) != cached:
        local.forget()  # of a copy of this run, which went another way
    elif (
        cached
        and max(first_kept - 1, target.number - _LONGEST_REPLAY) <= cached.number <= target.number
        and snapshot.shard_bytes - cached.shard_bytes < 8 * run.start.elements
    ):
        yield cached, True
    while snapshot.number >= first_kept:
        yield snapshot, False
        if not snapshot.number or target.number - snapshot.number > _LONGEST_REPLAY:
            return
        snapshot = run.round(run.round(snapshot.number - 1).snapshot_round)
