"""A trainer's side of a round: gate, commit the buffer, and only then deliver the shard."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import Globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError
from pulse_cli.formats.loco import Buffer, Settings
from pulse_cli.formats.records import seal
from pulse_cli.loco.buffers import Buffers, Settlement, is_merged, reset_hint
from pulse_cli.loco.local import Local, opened_local
from pulse_cli.loco.run import Run, delivery_key, last_buffer_key, opened_run
from pulse_cli.loco.state import BrokenStateError, State, with_state
from pulse_cli.loco.trained import Trained, matched, open_trained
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
        return push_round(buffers, partial(trained_from, weights), round, workers, reset=reset_buffer)


def trained_from(checkpoint: Checkpoint, local: Local) -> Trained:
    return Trained(local.model, matched(checkpoint, local.model, local.run.start), checkpoint)


def check_member(run: Run, settings: Settings, trainer: str) -> None:
    if trainer not in settings.trainers:
        raise InputError(
            f"{run.url} has no trainer {trainer}",
            detail=f"its trainers are {', '.join(settings.trainers)}",
            hint="`pulse loco-set --add` lets one join",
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


def push_round(
    buffers: Buffers, weights: Callable[[Local], Trained], number: int, workers: Workers, *, reset: bool = False
) -> LocoPushResult:
    run = buffers.run
    if not 1 <= number <= (head := run.head().number) + 1:
        raise InputError(f"round {number} of {run.url} is not open", detail=f"the open round is {head + 1}")
    while True:  # until no other process with this state comes between
        commit, last = buffers.next_number(), buffers.current(reset=reset)
        if last and last.delivery.round >= number and not (reset and _is_lost(buffers, last)):
            return _repeat(buffers, last, weights, number, workers)
        try:
            result = _first_push(buffers, None if reset else last, commit, weights, number, workers)
        except DamagedError:
            if buffers.next_number() == commit:
                raise
        else:
            if result:
                return result


def _is_lost(buffers: Buffers, last: Buffer) -> bool:
    """Whether a shard can never be delivered, because its only copy is damaged."""
    run, delivery = buffers.run, last.delivery
    is_due = (
        run.head().number < delivery.round and run.store.size(delivery_key(delivery.round, buffers.trainer)) is None
    )
    return is_due and not is_sound(buffers.store, delivery.shard)


def _first_push(
    buffers: Buffers,
    last: Buffer | None,
    commit: int,
    weights: Callable[[Local], Trained],
    number: int,
    workers: Workers,
) -> LocoPushResult | None:
    run, settings = buffers.run, buffers.run.settings()
    if run.delivery(number, buffers.trainer) and buffers.next_number() == commit:
        raise ConflictError(f"trainer {buffers.trainer} has delivered round {number} with another state")
    head = run.head().number
    if head + 1 - number > settings.max_staleness or number <= run.horizons.first_kept():
        raise _late(run, number, "this update is too stale, and is dropped")

    with opened_local(run, workers) as local:
        trained = weights(local)

        def gate(state: State) -> tuple[Buffer, float] | None:
            try:
                gated = buffers.gate(state, trained, last, commit, settings)
            except BrokenStateError:
                raise
            except DamagedError as error:
                error.hint = reset_hint()
                raise
            return gated and (gated[0], math.sqrt(gated[1].unmerged_norm))

        if (gated := with_state(local, run.round(number - 1), gate)) is None:
            return None
    (buffer, unmerged_norm), settlement = gated, buffers.settlement(last, number, settings)
    if settlement.dropped_round:
        log.warning(
            "the late shard of round %d is too stale or superseded, and is dropped (norm %.3g)",
            settlement.dropped_round,
            unmerged_norm,
        )
    _deliver(buffers, buffer)
    return replace(
        _result(run, buffer, settlement, pushed=True), dropped_norm=unmerged_norm if settlement.dropped_round else 0.0
    )


def _repeat(
    buffers: Buffers, last: Buffer, weights: Callable[[Local], Trained], number: int, workers: Workers
) -> LocoPushResult:
    run = buffers.run
    if last.delivery.round > number:
        own = [delivery for delivery in run.round(number).contributors if delivery.trainer == buffers.trainer]
        if not own:
            raise _late(run, number, f"this trainer has gone on to round {last.delivery.round}")
        return _result(run, replace(last, delivery=own[0]), Settlement(), pushed=False)
    with opened_local(run, workers) as local:
        if weights(local).checked_digest(local.workers) != last.trained:
            raise ConflictError(
                f"trainer {buffers.trainer} has pushed other weights for round {number}",
                hint=f"if it trained on, pull round {number} and push round {number + 1}",
            )
    return redeliver(buffers, last)


def redeliver(buffers: Buffers, buffer: Buffer) -> LocoPushResult:
    """Finish a push whose buffer is committed."""
    try:
        was_there = buffers.run.delivery(buffer.delivery.round, buffers.trainer) is not None
    except DamagedError:
        buffers.run.store.put(delivery_key(buffer.delivery.round, buffers.trainer), seal(buffer.delivery))
        was_there = False
    _deliver(buffers, buffer, may_be_there=was_there)
    return _result(buffers.run, buffer, Settlement(), pushed=not was_there)


def _deliver(buffers: Buffers, buffer: Buffer, *, may_be_there: bool = False) -> None:
    run, delivery = buffers.run, buffer.delivery
    run.store.put(last_buffer_key(buffers.trainer), seal(buffer))
    buffers.tidy(buffer)
    if run.head().number < delivery.round:
        if not (may_be_there and is_sound(run.store, delivery.shard)):
            try:
                read_through(buffers.store, delivery.shard, run.store.put)
            except DamagedError as error:
                error.hint = reset_hint()
                raise
        is_ours = run.store.create(delivery_key(delivery.round, buffers.trainer), seal(delivery))
        if not is_ours:
            raise ConflictError(f"another process has delivered round {delivery.round} as trainer {buffers.trainer}")
    if run.head().number >= delivery.round and not is_merged(run, delivery):
        raise _late(run, delivery.round, "this update stays in the trainer's state, and joins its next push")


def _late(run: Run, number: int, fate: str) -> LateError:
    head = run.head().number
    hint = f"`pulse loco-pull` gives round {head}; train from it, and push round {head + 1}"
    return LateError(f"round {number} is already merged", detail=fate, hint=hint)


def _result(run: Run, buffer: Buffer, settlement: Settlement, *, pushed: bool) -> LocoPushResult:
    delivery, elements = buffer.delivery, run.start.elements
    return LocoPushResult(
        url=run.url,
        trainer=delivery.trainer,
        round=delivery.round,
        pushed=pushed,
        shard_bytes=delivery.shard.size,
        dense_bytes=4 * elements,
        density=delivery.sent / elements,
        buffer_norm=delivery.buffer_norm,
        **vars(settlement),
    )
