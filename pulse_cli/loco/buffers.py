"""A trainer's state: its error feedback, and its last shard until a round's record settles it."""

import logging
import math
import time
from dataclasses import dataclass

import numpy as np

from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.loco import Buffer, Delivery, Settings
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.shard import ShardWriter, encode_page
from pulse_cli.formats.wording import option
from pulse_cli.kernels.loco_reference import Floats, Gate
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.loco.run import Run, shard_key
from pulse_cli.loco.shelf import Page, Shelf, owner_of
from pulse_cli.loco.state import State
from pulse_cli.loco.trained import Trained
from pulse_cli.staging import token
from pulse_cli.stores.ledger import Ledger
from pulse_cli.stores.objects import ObjectWriter, Uploads, discard, part_keys
from pulse_cli.stores.store import Store

log = logging.getLogger("pulse")


def reset_hint() -> str:
    return f"push with the trainer's own state, or start it afresh with {option('reset_buffer', True)}"


_buffer = Scratch()


@dataclass
class Tally:
    """Sums over the pages of one push. The norms are squared."""

    sent: int = 0
    buffer_norm: float = 0.0
    unmerged_norm: float = 0.0


@dataclass(frozen=True)
class Settlement:
    """What became of the shard before, if its round was merged without it."""

    returned_round: int | None = None
    dropped_round: int | None = None


def is_merged(run: Run, delivery: Delivery) -> bool:
    return any(merged.shard == delivery.shard for merged in run.round(delivery.round).contributors)


class Buffers:
    def __init__(self, run: Run, store: Store, trainer: str) -> None:
        self.run, self.store, self.trainer = run, store, trainer
        self._ledger = Ledger(store, "commits", Buffer)

    def next_number(self) -> int:
        return (self._ledger.last_number() or 0) + 1

    def current(self, *, reset: bool = False) -> Buffer | None:
        """None for a new trainer. With `reset`, also for one whose state is lost."""
        try:
            known, held = self._known_and_held()
            if held and (held.run, held.delivery.trainer) != (self.run.id, self.trainer):
                raise InputError(
                    f"{self.store.url} is the state of another run or trainer", hint=f"choose another {option('state')}"
                )
            if known and not (held and self._is_up_to_date(held, known)):
                raise DamagedError(
                    f"the buffer of trainer {self.trainer} is missing from {self.store.url}",
                    detail=f"it pushed round {known.delivery.round} with another state than this one",
                )
        except DamagedError as error:
            if reset:
                return None
            error.hint = reset_hint()
            raise
        return held

    def _known_and_held(self) -> tuple[Buffer | None, Buffer | None]:
        try:
            known = self.run.last_buffer(self.trainer)  # first, since it is written last
        except DamagedError:  # it is only a copy, and the next push replaces it
            if (known := self._ledger.last()) is None:
                raise
        return known, self._ledger.last()

    def _is_up_to_date(self, held: Buffer, known: Buffer) -> bool:
        if held.delivery.round != known.delivery.round:
            return held.delivery.round > known.delivery.round
        # A rival with another state may have written its copy last, and still have lost the delivery.
        return held == known or self.run.delivery(held.delivery.round, self.trainer) == held.delivery

    def settlement(self, last: Buffer | None, number: int, settings: Settings) -> Settlement:
        if not last or is_merged(self.run, last.delivery):
            return Settlement()
        has_rival = any(d.trainer == self.trainer for d in self.run.round(last.delivery.round).contributors)
        if number - last.delivery.round <= settings.max_staleness and not has_rival:
            return Settlement(returned_round=last.delivery.round)
        return Settlement(dropped_round=last.delivery.round)

    def gate(
        self, state: State, trained: Trained, last: Buffer | None, number: int, settings: Settings
    ) -> tuple[Buffer, Tally] | None:
        """Split the trainer's update, and commit both parts as `number`. None if another process came first."""
        id, round_number, tally, digests = token(), state.round.number + 1, Tally(), list[bytes]()
        settlement, pages = self.settlement(last, round_number, settings), trained.model.pages
        old, new = last and self._shelf(last.number, last.id), self._shelf(number, id)
        from_bf16 = self.run.start.trainer_dtype == "bf16"
        gate = Gate(settings.gate_gain, settings.value_bits, settings.gate, from_bf16)

        def work(page: int, theta: Page, _: Page) -> tuple[bytes, bytes, Tally]:
            buffer, unmerged_norm = _buffer.take(theta.values.nbytes).view(np.float32), 0.0
            buffer[:] = old.get("buffer", page, pages[page]).values if old else 0
            if old and settlement != Settlement():
                positions, values = old.get_sent(page)
                unmerged_norm = _squared_norm(values)
                if settlement.returned_round:
                    buffer[positions] += values
            sent, digest = trained.gate(page, gate, theta.values, buffer)
            new.put("buffer", page, pages[page], Page.of(buffer))
            new.put_sent(page, sent.positions, sent.values)
            block = encode_page(*sent, gate.value_bits)
            return block, digest, Tally(len(sent.positions), _squared_norm(buffer), unmerged_norm)

        def take(result: tuple[bytes, bytes, Tally]) -> None:
            shard.add(result[0])
            digests.append(result[1])
            for name, value in vars(result[2]).items():
                vars(tally)[name] += value

        try:
            with Uploads(self.store) as uploads:
                writer = ObjectWriter(uploads, shard_key(round_number, id))
                shard = ShardWriter(writer.write)
                state.sweep("gate", work, take, with_velocity=False)
                trained.check_after_gating()
                shard.finish(state.round.weights, gate.value_bits)
                stored = writer.finish()
        except BaseException:
            discard(self.store, new.keys)
            raise
        now, norm = round(time.time(), 3), math.sqrt(tally.buffer_norm)
        delivery = Delivery(self.trainer, round_number, now, state.round.weights, stored, tally.sent, norm)
        buffer = Buffer(number, id, self.run.id, state_digest(digests), delivery)
        if self._ledger.append(buffer):
            return buffer, tally
        discard(self.store, new.keys + part_keys(stored))
        return None

    def tidy(self, buffer: Buffer) -> None:
        """Delete what came before this commit, or lost to it. A later commit's files are left alone."""
        for folder, newest in (("buffers", buffer.number), ("shards", buffer.delivery.round)):
            owners = {f"{folder}/{name}": owner_of(name) for name in self.store.objects(folder)}
            discard(
                self.store,
                [key for key, owner in owners.items() if owner and owner[0] <= newest and owner[1] != buffer.id],
            )

    def _shelf(self, number: int, id: str) -> Shelf:
        return Shelf(self.store, "buffers", number, id)


def _squared_norm(values: Floats) -> float:
    with np.errstate(all="ignore"):
        return min(float(np.einsum("i,i", values, values)), 1e300)
