"""Reads the open round from the run: who has delivered what, and when. Only small records are read."""

import contextlib
import time
from functools import partial

from pulse_cli.formats.errors import DamagedError, NewerFormatError, PulseError
from pulse_cli.formats.loco import Buffer, Delivery, is_trainer_name
from pulse_cli.loco.protocol import SPOILT, Fate, OpenRound, fate_of, has_missed, is_void
from pulse_cli.loco.run import TRAINERS, Run, delivery_key
from pulse_cli.pools import all_of, call_all
from pulse_cli.stores.backend import REQUESTS_AT_ONCE


def read_open_round(run: Run, buffers: dict[str, Buffer | None] | None = None) -> OpenRound:
    """With no times yet. `buffers` are the `last_buffers`, if they have been read."""
    open_round, settings = OpenRound(run.head(), run.settings()), run.settings()
    if buffers is None:
        buffers = last_buffers(run)
    names = [name for name in buffers if settings.admits(name)]
    pushed = [(name, own) for name in names if (buffer := buffers[name]) for own in buffer.deliveries]
    late = [(name, own.round) for name, own in pushed if own.round < open_round.number <= own.last_round]
    wanted = list(dict.fromkeys([*((name, open_round.number) for name in names), *late]))

    for (name, number), found in zip(wanted, all_of(partial(_look, run), wanted, REQUESTS_AT_ONCE), strict=True):
        if isinstance(found, DamagedError):
            open_round.refuse(name, number, found)
        elif found:
            _admit(run, open_round, found)
    open_round.shards.sort(key=lambda delivery: (delivery.trainer, delivery.round))

    silent = [name for name in names if name not in open_round.delivered and has_missed(name, run.head(), settings)]
    answers = all_of(run.has_announced, silent, REQUESTS_AT_ONCE)
    open_round.heard = {name for name, is_back in zip(silent, answers, strict=True) if is_back}
    return open_round


def _admit(run: Run, open_round: OpenRound, delivery: Delivery) -> None:
    """One that was made for the last round's weights is judged when it is opened, so that a wrong base is named."""
    fate, is_due = fate_of(delivery, run), delivery.round == open_round.number
    if is_due and fate is Fate.DIVERGED:
        open_round.refuse_as_diverged(delivery, PulseError(SPOILT))
    elif fate is Fate.PENDING or (is_due and not is_void(delivery, run)):
        open_round.shards.append(delivery)


def last_buffers(run: Run) -> dict[str, Buffer | None]:
    """Of the named trainers, and in an open run of all who have ever shown up."""

    def read(name: str) -> Buffer | None:
        with contextlib.suppress(DamagedError, NewerFormatError):
            return run.last_buffer(name)
        return None

    names = run.settings().trainers
    if run.settings().is_open:
        files = [file.rpartition(".") for file in sorted(run.store.objects(TRAINERS))]
        guests = [name for name, _, suffix in files if suffix in ("json", "here") and is_trainer_name(name)]
        names = list(dict.fromkeys([*names, *guests]))
    return dict(zip(names, all_of(read, names, REQUESTS_AT_ONCE), strict=True))


def add_times(run: Run, open_round: OpenRound, *, may_write: bool) -> None:
    """By the store's clock. Who may not write takes its own for the present."""
    on_time = [delivery for delivery in open_round.shards if delivery.round == open_round.number]
    if on_time:
        open_round.started = min(call_all([partial(_time_of, run, one) for one in on_time], REQUESTS_AT_ONCE))
        if any(delivery.ahead for delivery in on_time):  # the others get their time once the round is open
            opened = run.store.stat(run.rounds.key(open_round.base.number))
            open_round.started = max(
                open_round.started, opened.time if opened and opened.time else open_round.base.time
            )
        open_round.now = time.time() + (run.clock_offset if may_write and open_round.settings.deadline else 0)


def _look(run: Run, wanted: tuple[str, int]) -> Delivery | DamagedError | None:
    trainer, number = wanted
    try:
        return run.delivery(number, trainer)
    except DamagedError as error:
        return error


def _time_of(run: Run, delivery: Delivery) -> float:
    stat = run.store.stat(delivery_key(delivery.round, delivery.trainer))
    return stat.time if stat and stat.time else delivery.time  # a store that keeps no times leaves no choice
