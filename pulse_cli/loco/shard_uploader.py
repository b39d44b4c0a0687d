"""Takes the shards of a committed buffer to the run. Doing it again finishes what a failure left."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress

from pulse_cli.formats.errors import ConflictError, DamagedError
from pulse_cli.formats.loco import Buffer, Delivery
from pulse_cli.formats.records import Sign, seal
from pulse_cli.loco.buffers import Buffers, suggesting_reset
from pulse_cli.loco.protocol import Fate, fate_of, is_void
from pulse_cli.loco.run import Run, delivery_key, last_buffer_key
from pulse_cli.pools import all_of, call_all
from pulse_cli.stores.backend import REQUESTS_AT_ONCE
from pulse_cli.stores.objects import is_sound, read_through


class LateError(ConflictError):
    """The round was merged without this trainer."""


def late_error(run: Run, number: int, fate: str) -> LateError:
    head = run.head().number
    if number > head:
        return LateError(f"round {number} cannot take this update", detail=fate, hint="pull, and train the round again")
    hint = f"`pulse loco-pull` gives round {head}; train from it, and push round {head + 1}"
    return LateError(f"round {number} is already merged", detail=fate, hint=hint)


def is_awaited(delivery: Delivery, run: Run) -> bool:
    """An open round also needs one that it will refuse, or it would wait for this trainer."""
    fate = fate_of(delivery, run)
    return fate is Fate.PENDING or (fate is Fate.DIVERGED and delivery.round > run.head().number)


@dataclass(frozen=True)
class ShardUploader:
    buffers: Buffers
    sign: Sign | None

    def deliver(self, buffer: Buffer, *, is_fresh: bool) -> bool:
        """Whether its newest shard was new to the run. Raises LateError if that has missed its round."""
        run, newest = self.buffers.run, buffer.delivery
        copy = partial(run.store.put, last_buffer_key(self.buffers.trainer), seal(buffer))
        calls: list[Callable[[], object]] = [copy, run.store.check_exclusive, partial(self.buffers.tidy, buffer)]
        call_all(calls, len(calls))
        is_new = False
        # To check a shard is to download it. A repeat does, and so mends those that wait for their rounds.
        early = [one.round for one in buffer.pending if is_fresh and one.round > run.head().number]
        there = set(compress(early, all_of(self.buffers.is_delivered, early, REQUESTS_AT_ONCE)))
        for delivery in buffer.deliveries:
            if delivery.round not in there and is_awaited(delivery, run):
                is_new = self._deliver(delivery, is_fresh=is_fresh and delivery is newest, is_due=delivery is newest)
        if run.refresh_head().number >= newest.round:
            self._check_is_merged(newest)
        return is_new

    def _deliver(self, delivery: Delivery, *, is_fresh: bool, is_due: bool) -> bool:
        run, key, record = self.buffers.run, delivery_key(delivery.round, delivery.trainer), seal(delivery, self.sign)
        was_there = not is_fresh and self.buffers.is_delivered(delivery.round)
        if not (was_there and is_sound(run.store, delivery.shard)):
            is_late = delivery.round <= run.head().number
            if is_late and not is_due and not is_sound(self.buffers.store, delivery.shard):
                return False  # it will be reported as dropped, and must not hold up the newest
            with suggesting_reset():
                read_through(self.buffers.store, delivery.shard, run.store.put)
        if not run.store.create(key, record):
            try:
                found = run.delivery(delivery.round, delivery.trainer)
            except DamagedError:  # or forged
                found = None
            if not found or is_void(found, run):
                run.store.put(key, record)
            elif found != delivery and is_due:
                raise ConflictError(
                    f"another process has delivered round {delivery.round} as trainer {delivery.trainer}"
                )
        return not was_there

    def _check_is_merged(self, delivery: Delivery) -> None:
        run, fate = self.buffers.run, fate_of(delivery, self.buffers.run)
        if fate is Fate.MERGED:
            return
        run.announce(delivery.trainer)
        if fate is Fate.PENDING:
            outlook = f"this update is delivered, and one of the rounds up to {delivery.last_round} will take it"
        elif fate is Fate.MISSED and not delivery.until:
            outlook = "this update stays in the trainer's state, and joins its next push"
        else:
            outlook = f"this update is dropped: {fate.value}"
        raise late_error(run, delivery.round, outlook)
