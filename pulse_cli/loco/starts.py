"""Where a trainer starts a round: at the global weights, or a little ahead of them by its own unsent update."""

import logging
from dataclasses import dataclass

import numpy as np

from pulse_cli.formats.errors import ConflictError, InputError
from pulse_cli.formats.loco import Buffer, Handout, Round
from pulse_cli.formats.wording import option
from pulse_cli.kernels.loco_reference import Floats
from pulse_cli.loco.buffers import Buffers, suggesting_reset
from pulse_cli.loco.model import Model
from pulse_cli.loco.protocol import Fate, fate_of, has_missed, settle
from pulse_cli.waiting import NotYetError

log = logging.getLogger("pulse")


@dataclass(frozen=True)
class StartingPoint:
    """`buffer` is there if the trainer starts ahead."""

    base: Round
    buffer: Buffer | None = None
    lookahead: float = 0.0

    @property
    def handout(self) -> Handout:
        return Handout(self.base.number + 1, self.base.id, self.buffer.id if self.buffer else None, self.lookahead)

    def page(self, number: int, theta: Floats, buffers: Buffers, model: Model) -> Floats:
        if self.buffer is None:
            return theta
        with suggesting_reset():
            unsent = buffers.files_of(self.buffer.number, self.buffer.id, model).get("buffer", number).values
        with np.errstate(all="ignore"):  # the gate refuses what is not finite
            start: Floats = unsent * np.float32(self.lookahead)
            np.subtract(theta, start, out=start)
        return start


def next_start(buffers: Buffers, base: Round, *, reset: bool) -> StartingPoint:
    """For a trainer that is about to train on from `base`. Raises NotYetError while its last round is open."""
    run, last = buffers.run, buffers.current(reset=reset)
    if base.number < run.head().rewound_at:
        raise InputError(
            f"{run.url} was rewound in round {run.head().rewound_at}", hint="pull that round or a later one"
        )
    pushed = last.delivery.round if last and fate_of(last.delivery, run) is not Fate.ABANDONED else 0
    if base.number < pushed <= run.head().number:
        hint = f"pull the last round, or leave out {option('trainer')} to get the global weights"
        raise InputError(f"trainer {buffers.trainer} has already pushed round {pushed}", hint=hint)
    if buffers.is_delivered(open_number := run.head().number + 1):  # after a restore, only the run may know
        detail = f"trainer {buffers.trainer} has delivered it, and starts from its result"
        raise NotYetError(f"round {open_number} of {run.url} is not merged", detail=detail)
    if pushed > base.number:
        log.warning("the push of round %d did not finish; run it again, or its update is dropped", pushed)
    if has_missed(buffers.trainer, run.head(), run.settings()):
        run.announce(buffers.trainer)

    settlement = settle(last, run, base.number + 1, run.settings(), reset=reset)
    if not last or not settlement.keeps_buffer or settlement.pending:  # a late shard may yet prove to have diverged
        return StartingPoint(base)
    earlier = buffers.handout(base.number + 1)
    is_repeat = earlier and earlier.base_id == base.id and earlier.buffer_id in (None, last.id)
    # The trainer may be at work on the first answer, so a change of settings must not alter the second.
    lookahead = earlier.lookahead if earlier and is_repeat else run.settings().lookahead_in_use
    return StartingPoint(base, last, lookahead) if lookahead else StartingPoint(base)


def recorded_start(buffers: Buffers, number: int, last: Buffer | None, handout: Handout | None) -> StartingPoint:
    """Where a trainer has started the round that it now pushes. It is never guessed."""
    run, base = buffers.run, buffers.run.round(number - 1)
    pull = f"`pulse loco-pull` with {option('trainer', buffers.trainer)} and {option('state', buffers.state.url)}"
    hint = f"start each round from {pull}"
    if (handout := handout or buffers.handout(number)) is None:
        if (started := buffers.last_start_before(number)) > (last.delivery.round if last else 0):
            raise ConflictError(
                f"trainer {buffers.trainer} was handed the start of round {started}, and not of round {number}",
                hint=f"push these weights as round {started}, or {hint}",
            )
        # Who began under other settings had no reason to ask for a start.
        if buffers.has_pushed and run.settings().lookahead_in_use and run.settings_at(base.settings).lookahead_in_use:
            raise InputError(f"{buffers.store.url} does not say where round {number} was started", hint=hint)
        return StartingPoint(base)
    if handout.base_id != base.id:
        detail = "the run has since been restored from a backup, so this update is dropped"
        raise ConflictError(f"round {number} was started from other weights than the run's", detail=detail, hint=hint)
    if handout.buffer_id is None:
        return StartingPoint(base)
    if not last or last.id != handout.buffer_id:
        detail = "the trainer has pushed since, or its state was replaced"
        raise ConflictError(f"the buffer that round {number} was started with is gone", detail=detail, hint=hint)
    return StartingPoint(base, last, handout.lookahead)
