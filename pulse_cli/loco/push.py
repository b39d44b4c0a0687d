"""A trainer's side of a round: gate, commit the buffer, and only then deliver the shard."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pulse_cli.checkpoints.listing import Globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError
from pulse_cli.formats.loco import Buffer, Delivery, Settings, Start
from pulse_cli.formats.records import seal
from pulse_cli.formats.wording import option
from pulse_cli.loco.buffers import Buffers, NextBuffer, is_merged, suggesting_reset
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.model import Model
from pulse_cli.loco.routes import Routes
from pulse_cli.loco.run import Run, delivery_key, last_buffer_key, opened_run
from pulse_cli.loco.trained import Trained, open_trained
from pulse_cli.stores.objects import is_sound, read_through
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions, Url, is_url
from pulse_cli.workers import Progress, Workers

log = logging.getLogger("pulse")


@dataclass(frozen=True)
class LocoPushResult:
    """`pushed` is False for a repeat. An earlier shard that missed its round is returned or dropped."""

    url: str
    trainer: str
    round: int
    pushed: bool
    shard_bytes: int
    dense_bytes: int
    density: float
    buffer_norm: float
    returned_round: int | None = None
    dropped_round: int | None = None
    dropped_norm: float = 0.0


class LateError(ConflictError):
    """The round was merged without this trainer."""


def loco_push(
    checkpoint: StrPath,
    url: Url,
    *,
    trainer: str,
    round: int,
    state: Url | None = None,
    reset_buffer: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> LocoPushResult:
    """Deliver the weights that a trainer reached from those after `round` - 1.

    `state` holds the buffer, and must outlast the process. A straggler gets ConflictError, and
    its update joins its next push.
    """
    workers, weights = Workers(threads, progress), open_trained(checkpoint, include, exclude)
    with opened_run(url, storage_options) as run, opened_buffers(run, trainer, state, storage_options) as buffers:
        return Push(buffers, round, partial(Trained, weights), workers).run(reset=reset_buffer)


def check_member(run: Run, settings: Settings, trainer: str) -> None:
    if trainer not in settings.trainers:
        raise InputError(
            f"{run.url} has no trainer {trainer}",
            detail=f"its trainers are {', '.join(settings.trainers)}",
            hint=f"{option('add')} of `loco-set` lets one join",
        )


@contextlib.contextmanager
def opened_buffers(
    run: Run, trainer: str, state: Url | None, storage_options: StorageOptions | None
) -> Iterator[Buffers]:
    check_member(run, run.settings(), trainer)
    if state is None:  # not under the cache, which may be deleted at any time
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "pulse", run.id)
    with open_store(state, storage_options if is_url(state) else None) as store:
        yield Buffers(run, store.under(trainer), trainer)


@dataclass(frozen=True)
class Push:
    """Of one trainer for round `number`. `weights` matches what it has trained to the run's model."""

    buffers: Buffers
    number: int
    weights: Callable[[Model, Start], Trained]
    workers: Workers

    def run(self, *, reset: bool = False) -> LocoPushResult:
        buffers = self.buffers
        buffers.run.check_is_open_or_merged(self.number)
        while True:  # until no other process with this state comes between
            commit, last = buffers.next_number(), buffers.current(reset=reset)
            if last and last.delivery.round >= self.number and not (reset and _is_lost(buffers, last)):
                return self._repeat(last)
            try:
                if result := self._first(None if reset else last, commit):
                    return result
            except DamagedError:
                if buffers.next_number() == commit:
                    raise

    def _first(self, last: Buffer | None, commit: int) -> LocoPushResult | None:
        buffers, run, number = self.buffers, self.buffers.run, self.number
        settings = run.settings()
        if run.delivery(number, buffers.trainer) and buffers.next_number() == commit:
            raise ConflictError(f"trainer {buffers.trainer} has delivered round {number} with another state")
        if run.head().number + 1 - number > settings.max_staleness or number <= run.horizons.first_kept():
            raise _late(run, number, "this update is too stale, and is dropped")

        with opened_cache(run, self.workers) as cache:
            gating = NextBuffer(buffers, last, commit, self.weights(cache.model, run.start), settings)
            if (buffer := Routes(cache, run.round(number - 1)).fill(gating)) is None:
                return None
        if gating.dropped_round:
            warning = "the late shard of round %d is too stale or superseded, and is dropped (norm %.3g)"
            log.warning(warning, gating.dropped_round, gating.dropped_norm)
        _deliver(buffers, buffer)
        return replace(
            _result(run, buffer.delivery, pushed=True),
            returned_round=gating.returned_round,
            dropped_round=gating.dropped_round,
            dropped_norm=gating.dropped_norm,
        )

    def _repeat(self, last: Buffer) -> LocoPushResult:
        run, trainer, number = self.buffers.run, self.buffers.trainer, self.number
        if last.delivery.round > number:
            own = [delivery for delivery in run.round(number).contributors if delivery.trainer == trainer]
            if not own:
                raise _late(run, number, f"this trainer has gone on to round {last.delivery.round}")
            return _result(run, own[0], pushed=False)
        with opened_cache(run, self.workers) as cache:
            if self.weights(cache.model, run.start).checked_digest(cache.workers) != last.trained:
                raise ConflictError(
                    f"trainer {trainer} has pushed other weights for round {number}",
                    hint=f"if it trained on, pull round {number} and push round {number + 1}",
                )
        return redeliver(self.buffers, last)


def _is_lost(buffers: Buffers, last: Buffer) -> bool:
    """Whether a shard can never be delivered, because its only copy is damaged."""
    run, delivery = buffers.run, last.delivery
    is_due = (
        run.head().number < delivery.round and run.store.size(delivery_key(delivery.round, buffers.trainer)) is None
    )
    return is_due and not is_sound(buffers.store, delivery.shard)


def redeliver(buffers: Buffers, buffer: Buffer) -> LocoPushResult:
    """Finish a push whose buffer is committed."""
    try:
        was_there = buffers.run.delivery(buffer.delivery.round, buffers.trainer) is not None
    except DamagedError:
        buffers.run.store.put(delivery_key(buffer.delivery.round, buffers.trainer), seal(buffer.delivery))
        was_there = False
    _deliver(buffers, buffer, may_be_there=was_there)
    return _result(buffers.run, buffer.delivery, pushed=not was_there)


def _deliver(buffers: Buffers, buffer: Buffer, *, may_be_there: bool = False) -> None:
    run, delivery = buffers.run, buffer.delivery
    run.store.put(last_buffer_key(buffers.trainer), seal(buffer))
    buffers.tidy(buffer)
    if run.head().number < delivery.round:
        if not (may_be_there and is_sound(run.store, delivery.shard)):
            with suggesting_reset():
                read_through(buffers.store, delivery.shard, run.store.put)
        is_ours = run.store.create(delivery_key(delivery.round, buffers.trainer), seal(delivery))
        if not is_ours:
            raise ConflictError(f"another process has delivered round {delivery.round} as trainer {buffers.trainer}")
    if run.head().number >= delivery.round and not is_merged(run, delivery):
        raise _late(run, delivery.round, "this update stays in the trainer's state, and joins its next push")


def _late(run: Run, number: int, fate: str) -> LateError:
    head = run.head().number
    hint = f"`pulse loco-pull` gives round {head}; train from it, and push round {head + 1}"
    return LateError(f"round {number} is already merged", detail=fate, hint=hint)


def _result(run: Run, delivery: Delivery, *, pushed: bool) -> LocoPushResult:
    return LocoPushResult(
        url=run.url,
        trainer=delivery.trainer,
        round=delivery.round,
        pushed=pushed,
        shard_bytes=delivery.shard.size,
        dense_bytes=4 * run.start.elements,
        density=delivery.sent / run.start.elements,
        buffer_norm=delivery.buffer_norm,
    )
