"""Where a trainer starts a round: at the newest merged weights, moved on by its own work that they lack."""

import contextlib
import logging
from dataclasses import dataclass

import numpy as np

from pulse_cli.formats.errors import ConflictError, DamagedError, InputError, WrongBaseError
from pulse_cli.formats.loco import Buffer, Delivery, Handout, Round
from pulse_cli.formats.shard import Shard
from pulse_cli.formats.wording import option
from pulse_cli.kernels.loco_reference import Floats, OuterStep
from pulse_cli.loco.buffers import Buffers, suggesting_reset
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.protocol import Fate, fate_of, has_missed, settle
from pulse_cli.loco.run import Run
from pulse_cli.loco.steps import Step, open_shard
from pulse_cli.waiting import NotYetError

log = logging.getLogger("pulse")


@dataclass(frozen=True)
class StartingPoint:
    """`buffer` is there if the trainer starts anywhere but at `base`."""

    handout: Handout
    base: Round
    buffer: Buffer | None = None

    @classmethod
    def at(cls, base: Round) -> "StartingPoint":
        return cls(Handout(base.number + 1, base.id), base)

    @property
    def guessed(self) -> list[Delivery]:
        return [one for one in self.buffer.deliveries if one.round in self.handout.guessed] if self.buffer else []


class StartingPages:
    """Each unmerged round is stepped as if its mean were this trainer's shard. Then comes the lookahead."""

    def __init__(self, start: StartingPoint, buffers: Buffers, cache: RunCache) -> None:
        handout, buffer, model = start.handout, start.buffer, cache.model
        self._lookahead = np.float32(handout.lookahead)
        self._unsent = buffers.files_of(buffer.number, buffer.id, model) if buffer and handout.lookahead else None
        with suggesting_reset():
            shards = [_own_shard(cache, buffers, delivery) for delivery in start.guessed]
        self._steps = [Step(model, OuterStep(handout.outer_lr, handout.momentum, 1), [shard]) for shard in shards]
        self.needs_velocity = bool(self._steps)

    @np.errstate(all="ignore")  # the gate refuses what is not finite
    def page(self, number: int, theta: Floats, velocity: Floats) -> Floats:
        """Neither argument is changed."""
        with suggesting_reset():
            if self._steps:
                theta, velocity = theta.copy(), velocity.copy()
            for step in self._steps:
                step.take(number, theta, velocity)
            if not self._unsent:
                return theta
            start: Floats = self._unsent.get("buffer", number).values * self._lookahead
        return np.subtract(theta, start, out=start)


def _own_shard(cache: RunCache, buffers: Buffers, delivery: Delivery) -> Shard:
    """The run's copy serves if the trainer's is damaged, or was lost with an earlier state."""
    try:
        return open_shard(cache, delivery.shard, delivery.base, buffers.store)
    except (DamagedError, WrongBaseError) as error:
        with contextlib.suppress(DamagedError, WrongBaseError):
            return open_shard(cache, delivery.shard, delivery.base, cache.run.store)
        raise DamagedError(error.message, detail=error.detail) from None


def next_start(
    buffers: Buffers, base: Round | None = None, *, reset: bool, may_overlap: bool = True, is_uploading: bool = False
) -> StartingPoint:
    """For a trainer that is about to train on. Raises NotYetError while too many of its rounds are unmerged.

    `base` is the round that it asks for. With `is_uploading`, the caller will deliver the last push.
    """
    run, last = buffers.run, buffers.current(reset=reset)
    head, settings = run.head(), run.settings()
    pushed = last.delivery.round if last and fate_of(last.delivery, run) is not Fate.ABANDONED else 0
    if base:
        _check_may_start_from(buffers, base, pushed)
    is_own_latest = is_uploading and pushed > head.number
    number = pushed + 1 if is_own_latest else buffers.next_round(pushed)  # after a restore, only the run may know
    if base and base != head and number == head.number + 1:
        number = base.number + 1
    settlement = settle(last, run, number, settings, reset=reset)
    overlap = settings.overlap if may_overlap else 0
    can_guess = settlement.keeps_buffer and pushed == number - 1 and base in (None, head)
    if number - 1 - head.number > (overlap if can_guess else 0):
        detail = f"trainer {buffers.trainer} has delivered round {number - 1}, and may not go further ahead"
        raise NotYetError(f"round {head.number + 1} of {run.url} is not merged", detail=detail)
    if pushed >= number:
        log.warning("the push of round %d did not finish; run it again, or its update is dropped", number)
    if not is_uploading and (last.delivery.round if last else 0) < (started := buffers.last_start()) < number:
        advice = f"what was trained from that start goes with {option('round', started)}, or not at all"
        log.warning("round %d was started, and never pushed; %s", started, advice)
    if has_missed(buffers.trainer, head, settings):
        run.announce(buffers.trainer)

    usable = last if settlement.keeps_buffer else None
    if (earlier := _still_valid(buffers, number, usable)) and base in (None, earlier.base):
        return earlier
    base = base or head
    guessed = tuple(delivery.round for delivery in settlement.pending)
    if not usable or (guessed and not overlap) or not (guessed or settings.lookahead_in_use):
        return StartingPoint.at(base)
    rates = (settings.outer_lr, settings.momentum) if guessed else (0.0, 0.0)
    ahead = number - 1 - base.number
    handout = Handout(number, base.id, usable.id, settings.lookahead_in_use, ahead, guessed, *rates)
    return StartingPoint(handout, base, usable)


def _check_may_start_from(buffers: Buffers, base: Round, pushed: int) -> None:
    run = buffers.run
    if base.number < run.head().rewound_at:
        raise InputError(
            f"{run.url} was rewound in round {run.head().rewound_at}", hint="pull that round or a later one"
        )
    if base.number < min(pushed, run.head().number):
        hint = f"pull the last round, or leave out {option('trainer')} to get the global weights"
        raise InputError(f"trainer {buffers.trainer} has already pushed round {pushed}", hint=hint)


def _still_valid(buffers: Buffers, number: int, last: Buffer | None) -> StartingPoint | None:
    """The trainer may be at work on the first answer, so neither a merge nor new settings may alter the second."""
    run, handout = buffers.run, buffers.handout(number)
    if not handout or not is_of_this_history(run, handout) or handout.buffer_id not in (None, last and last.id):
        return None
    if handout.base_number < max(run.head().rewound_at, run.first_kept):
        return None
    return StartingPoint(handout, run.round(handout.base_number), last if handout.buffer_id else None)


def is_of_this_history(run: Run, handout: Handout) -> bool:
    return handout.base_number <= run.head().number and run.round(handout.base_number).id == handout.base_id


def recorded_start(buffers: Buffers, number: int, last: Buffer | None, handout: Handout | None) -> StartingPoint:
    """Where a trainer has started the round that it now pushes. It is never guessed."""
    run = buffers.run
    pull = f"`pulse loco-pull` with {option('trainer', buffers.trainer)} and {option('state', buffers.state.url)}"
    hint = f"start each round from {pull}"
    if (handout := handout or buffers.handout(number)) is None:
        run.check_is_open_or_merged(number)
        base, started = run.round(number - 1), buffers.last_start(before=number)
        if started > (last.delivery.round if last else 0):
            raise ConflictError(
                f"trainer {buffers.trainer} was handed the start of round {started}, and not of round {number}",
                hint=f"push these weights as round {started}, or {hint}",
            )
        # Who began under other settings had no reason to ask for a start.
        is_due = run.settings().send and run.settings_at(base.settings).send
        if started or (buffers.has_pushed and is_due):
            raise InputError(f"{buffers.store.url} does not say where round {number} was started", hint=hint)
        return StartingPoint.at(base)
    if not is_of_this_history(run, handout):
        detail = "the run has since been restored from a backup, so this update is dropped"
        raise ConflictError(f"round {number} was started from other weights than the run's", detail=detail, hint=hint)
    if handout.buffer_id and not (last and last.id == handout.buffer_id):
        detail = "the trainer has pushed since, or its state was replaced"
        raise ConflictError(f"the buffer that round {number} was started with is gone", detail=detail, hint=hint)
    return StartingPoint(handout, run.round(handout.base_number), last if handout.buffer_id else None)
