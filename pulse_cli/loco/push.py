"""A trainer's side of a round: gate, commit the buffer, and only then deliver the shard."""

import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pulse_cli.checkpoints.listing import Globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError, PulseError
from pulse_cli.formats.loco import Buffer, Delivery, Handout, Start
from pulse_cli.formats.records import Sign
from pulse_cli.formats.wording import option
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import AsModel
from pulse_cli.loco.buffers import Buffers, opened_buffers
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.model import Model
from pulse_cli.loco.next_buffer import NextBuffer
from pulse_cli.loco.outliers import joined, size_of
from pulse_cli.loco.protocol import Fate, Settlement, fate_of, settle, why_too_late
from pulse_cli.loco.routes import Routes
from pulse_cli.loco.run import Run, opened_run
from pulse_cli.loco.shard_uploader import LateError, ShardUploader, late_error
from pulse_cli.loco.starts import recorded_start
from pulse_cli.loco.trained import Trained, open_trained
from pulse_cli.pools import Progress, Threads
from pulse_cli.stores.objects import is_sound
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys

log = logging.getLogger("pulse")


@dataclass(frozen=True)
class LocoPushResult:
    """`pushed` is False for a repeat. An earlier shard that no round took is returned to the buffer, or dropped.

    `dropped_round` is the last round of which anything is dropped, and `dropped_norm` the norm of all of it.
    """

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


def loco_push(
    checkpoint: StrPath,
    url: Url,
    *,
    trainer: str,
    round: int | None = None,
    state: Url | None = None,
    reset_buffer: bool = False,
    sign_key: StrPath | None = None,
    trust: Keys = (),
    as_model: bool = False,
    files: StrPath | None = None,
    model: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> LocoPushResult:
    """Deliver the weights that a trainer reached from its start of `round`, by default the last that it has pulled.

    `state` holds the buffer, and must outlast the process. A straggler gets ConflictError; within the
    staleness, a later round still takes its update.
    """
    pool = Threads(threads, progress)
    with Locator(storage_options, pool.count, url, trust=trust, progress=progress) as locate:
        weights = open_trained(locate(checkpoint), include, exclude, AsModel.of(as_model, files, model, locate))
        with (
            opened_run(url, storage_options, trust) as run,
            opened_buffers(run, trainer, state, storage_options) as own,
        ):
            sign = run.keys.for_trainer(sign_key, run.settings(), trainer)
            number = _round_under_way(own) if round is None else round
            return Push(own, number, partial(Trained, weights), pool, sign).run(reset=reset_buffer)


def _round_under_way(buffers: Buffers) -> int:
    """Before the first merge, there is only one start that a trainer can have."""
    if (number := buffers.last_start()) or not buffers.run.head().number:
        return number or 1
    pull = f"`pulse loco-pull` with {option('trainer', buffers.trainer)} and the same {option('state')}"
    raise InputError(f"{buffers.store.url} does not say which round was started", hint=f"start each round from {pull}")


@dataclass(frozen=True)
class Push:
    """Of one trainer for round `number`. `weights` matches what it has trained to the run's model.

    Without a `handout`, the trainer's state says where it has started.
    """

    buffers: Buffers
    number: int
    weights: Callable[[Model, Start], Trained]
    threads: Threads
    sign: Sign | None = None
    handout: Handout | None = None

    def run(self, *, reset: bool = False) -> LocoPushResult:
        buffer, result = self.commit(reset=reset)
        if buffer:
            ShardUploader(self.buffers, self.sign).deliver(buffer, is_fresh=True)
        return result

    def commit(self, *, reset: bool = False) -> tuple[Buffer | None, LocoPushResult]:
        """The buffer whose shard is still to be delivered. A repeat has none."""
        buffers = self.buffers
        if self.number < 1:
            raise InputError(f"a round cannot be {self.number}")
        while True:  # until no other process with this state comes between
            commit, last = buffers.next_number(), buffers.current(reset=reset)
            if last and (result := self._repeat(last, reset=reset)):
                return None, result
            try:
                gated = self._gated(last, commit, reset=reset)
            except (DamagedError, ConflictError, InputError) as error:
                if buffers.next_number() != commit:
                    continue
                if isinstance(error, LateError):
                    self._note_dropped()
                raise
            if gated:
                return gated

    def _gated(self, last: Buffer | None, commit: int, *, reset: bool) -> tuple[Buffer, LocoPushResult] | None:
        """Commits the next buffer. None if another process came first."""
        buffers, run, number = self.buffers, self.buffers.run, self.number
        handout = self.handout or buffers.handout(number)
        self._check_is_in_time(handout.base_number if handout else number - 1)
        if buffers.is_delivered(number):
            raise ConflictError(f"trainer {buffers.trainer} has delivered round {number} with another state")
        start = recorded_start(buffers, number, last, handout)
        if any(fate_of(delivery, run) in (Fate.DIVERGED, Fate.ABANDONED) for delivery in start.guessed):
            raise late_error(run, number, "it was trained on from a shard that the run has given up, so it is dropped")
        earlier = last or buffers.known  # the late shards of a lost state still count
        settlement = settle(earlier, run, number, run.settings(), reset=reset)

        with opened_cache(run, self.threads) as cache:
            trained = self.weights(cache.model, run.start)
            # Before the commit, since a kill after it would leave them unsaid.
            losses = self._reported_losses(earlier, settlement, cache.model) if earlier else []
            try:
                buffer = Routes(cache, start.base).fill(NextBuffer(buffers, commit, last, settlement, start, trained))
            except (InputError, DamagedError):
                run.refresh()  # a prune may have come between
                self._check_is_in_time(start.base.number)
                raise
            if buffer is None:
                return None
        return buffer, replace(
            result_of(run, buffer.delivery, pushed=True),
            returned_round=settlement.returned.round if settlement.returned else None,
            dropped_round=max((number for number, _ in losses), default=None),
            dropped_norm=math.hypot(*(norm for _, norm in losses)),
        )

    def _note_dropped(self) -> None:
        """A script may answer by pulling, and pushing the same checkpoint, which would undo the rounds since."""
        with contextlib.suppress(PulseError):
            if not self.handout and (handout := self.buffers.handout(self.number)):
                self.buffers.note_dropped(self._digest(), self.buffers.run.round(handout.base_number).weights)

    def _check_is_in_time(self, base: int) -> None:
        run = self.buffers.run
        reason = why_too_late(self.number, base, run.head(), run.settings())
        if reason or base < run.first_kept:
            run.announce(self.buffers.trainer)
            raise late_error(
                run, self.number, reason or "the weights that it started from were pruned, so it is dropped"
            )

    def _reported_losses(self, last: Buffer, settlement: Settlement, model: Model) -> list[tuple[int, float]]:
        """The round and the norm of each thing that is dropped."""
        losses = []
        for delivery, fate in settlement.dropped:
            norm = self._norm_of_sent(last, model) if delivery.norm is None else delivery.norm
            log.warning("the shard of round %d is dropped (norm %.3g): %s", delivery.round, norm, fate.value)
            losses.append((delivery.round, norm))
        if not settlement.keeps_buffer:
            log.warning(
                "the buffer after round %d is dropped (norm %.3g)", last.delivery.round, last.delivery.buffer_norm
            )
            losses.append((last.delivery.round, last.delivery.buffer_norm))
        return losses

    def _norm_of_sent(self, last: Buffer, model: Model) -> float:
        """For a record of format 1, which may lack it."""
        files = self.buffers.files_of(last.number, last.id, model)
        with contextlib.suppress(DamagedError):
            return joined(size_of(files.get_sent(number).values) for number in range(len(model.pages))).norm
        return 0.0

    def _repeat(self, last: Buffer, *, reset: bool) -> LocoPushResult | None:
        """None if this push is a new one."""
        buffers, run, number = self.buffers, self.buffers.run, self.number
        if last.delivery.round < number or fate_of(last.delivery, run) is Fate.ABANDONED:
            return None
        since = range(number, last.delivery.round + 1)
        is_replaceable = run.head().number < number and not any(map(buffers.is_delivered, since))
        if last.delivery.round > number:
            return None if is_replaceable else self._overtaken(last)
        is_same = self._digest() == last.trained
        if is_replaceable and (not is_same or (reset and not is_sound(buffers.store, last.delivery.shard))):
            return None
        if not is_same:
            raise self._other_weights(f"pull the start of round {number + 1}, train from that, and push again")
        return result_of(run, last.delivery, pushed=ShardUploader(buffers, self.sign).deliver(last, is_fresh=False))

    def _overtaken(self, last: Buffer) -> LocoPushResult:
        run, trainer = self.buffers.run, self.buffers.trainer
        is_merged = self.number <= run.head().number
        for delivery in run.round(self.number).contributors if is_merged else last.pending:
            if (delivery.trainer, delivery.round) == (trainer, self.number):
                commits = map(self.buffers.commits.find, range(last.number, 0, -1))
                commit = next((found for found in commits if found and found.delivery == delivery), None)
                if commit and commit.trained != self._digest():
                    raise self._other_weights(f"its last push was of round {last.delivery.round}")
                if not is_merged:  # the repeat may be meant to mend it
                    ShardUploader(self.buffers, self.sign).deliver(last, is_fresh=False)
                return result_of(run, delivery, pushed=False)
        raise late_error(run, self.number, f"this trainer has gone on to round {last.delivery.round}")

    def _digest(self) -> str:
        with opened_cache(self.buffers.run, self.threads) as cache:
            return self.weights(cache.model, cache.run.start).checked_digest(cache.threads)

    def _other_weights(self, hint: str) -> ConflictError:
        trainer = self.buffers.trainer
        return ConflictError(f"trainer {trainer} has pushed other weights for round {self.number}", hint=hint)


def result_of(run: Run, delivery: Delivery, *, pushed: bool) -> LocoPushResult:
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
