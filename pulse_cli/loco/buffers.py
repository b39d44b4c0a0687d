"""A trainer's state: its error feedback, and its last shard until a round's record settles it."""

import contextlib
import math
import operator
import time
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.loco import Buffer, Delivery, Settings
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.shard import ShardWriter, encode_page
from pulse_cli.formats.wording import option
from pulse_cli.kernels.loco_reference import Floats, Gate
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.loco.gate import PageGate
from pulse_cli.loco.global_state import GlobalState
from pulse_cli.loco.page_files import Page, PageFiles, owner_of
from pulse_cli.loco.run import Run, shard_key
from pulse_cli.loco.trained import Trained
from pulse_cli.staging import token
from pulse_cli.stores.ledger import Ledger
from pulse_cli.stores.objects import ObjectWriter, Uploads, discard, part_keys
from pulse_cli.stores.store import Store


@contextlib.contextmanager
def suggesting_reset() -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        error.hint = f"push with the trainer's own state, or start it afresh with {option('reset_buffer', True)}"
        raise


def is_merged(run: Run, delivery: Delivery) -> bool:
    return any(merged.shard == delivery.shard for merged in run.round(delivery.round).contributors)


class Buffers:
    def __init__(self, run: Run, store: Store, trainer: str) -> None:
        self.run, self.store, self.trainer = run, store, trainer
        self.commits = Ledger(store, "commits", Buffer)

    def next_number(self) -> int:
        return (self.commits.last_number() or 0) + 1

    def current(self, *, reset: bool = False) -> Buffer | None:
        """None for a new trainer. With `reset`, also for one whose state is lost."""
        with contextlib.suppress(DamagedError) if reset else suggesting_reset():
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
            return held
        return None

    def _known_and_held(self) -> tuple[Buffer | None, Buffer | None]:
        try:
            known = self.run.last_buffer(self.trainer)  # first, since it is written last
        except DamagedError:  # it is only a copy, and the next push replaces it
            if (known := self.commits.last()) is None:
                raise
        return known, self.commits.last()

    def _is_up_to_date(self, held: Buffer, known: Buffer) -> bool:
        if held.delivery.round != known.delivery.round:
            return held.delivery.round > known.delivery.round
        # A rival with another state may have written its copy last, and still have lost the delivery.
        return held == known or self.run.delivery(held.delivery.round, self.trainer) == held.delivery

    def tidy(self, buffer: Buffer) -> None:
        """Delete what came before this commit, or lost to it. A later commit's files are left alone."""
        for folder, newest in (("buffers", buffer.number), ("shards", buffer.delivery.round)):
            owners = {f"{folder}/{name}": owner_of(name) for name in self.store.objects(folder)}
            discard(
                self.store,
                [key for key, owner in owners.items() if owner and owner[0] <= newest and owner[1] != buffer.id],
            )


class _GatedPage(NamedTuple):
    block: bytes
    trained_digest: bytes
    sent: int
    buffer_squares: float
    late_squares: float


class NextBuffer:
    """A sink for the global state, against which it splits a trainer's update into a shard and what stays.

    If the shard of `last` missed its round, what it sent is returned to the buffer or dropped.
    """

    def __init__(
        self, buffers: Buffers, last: Buffer | None, number: int, trained: Trained, settings: Settings
    ) -> None:
        self._buffers, self._last, self._number = buffers, last, number
        self._trained, self._settings = trained, settings
        from_bf16 = buffers.run.start.trainer_dtype == "bf16"
        self._gate = PageGate(Gate(settings.gate_gain, settings.value_bits, settings.gate, from_bf16))
        self._scratch = Scratch()
        self.returned_round: int | None = None
        self.dropped_round: int | None = None
        self.dropped_norm = 0.0

    def stage(self, state: GlobalState) -> None:
        id, round_number, base = token(), state.round.number + 1, state.round.weights
        self._settle(round_number)
        self._files = self._files_of(self._number, id)
        pages: list[_GatedPage] = []

        def take(page: _GatedPage) -> None:
            shard.add(page.block)
            pages.append(page._replace(block=b""))

        try:
            with Uploads(self._buffers.store) as uploads:
                writer = ObjectWriter(uploads, shard_key(round_number, id))
                shard = ShardWriter(writer.write)
                state.sweep("gate", self._gate_page, take, with_velocity=False)
                self._trained.check_after_gating()
                shard.finish(base, self._settings.value_bits)
                stored = writer.finish()
        except BaseException:
            self._files.discard()
            raise
        if self.dropped_round:
            self.dropped_norm = _norm(page.late_squares for page in pages)
        sent, norm = sum(page.sent for page in pages), _norm(page.buffer_squares for page in pages)
        delivery = Delivery(self._buffers.trainer, round_number, round(time.time(), 3), base, stored, sent, norm)
        digest = state_digest(page.trained_digest for page in pages)
        self._buffer = Buffer(self._number, id, self._buffers.run.id, digest, delivery)

    def commit(self) -> Buffer | None:
        """None if another process came first."""
        if self._buffers.commits.append(self._buffer):
            return self._buffer
        self._files.discard()
        discard(self._buffers.store, part_keys(self._buffer.delivery.shard))
        return None

    def _settle(self, round_number: int) -> None:
        run, late = self._buffers.run, self._last and self._last.delivery
        if not late or is_merged(run, late):
            return
        has_rival = any(merged.trainer == late.trainer for merged in run.round(late.round).contributors)
        if round_number - late.round <= self._settings.max_staleness and not has_rival:
            self.returned_round = late.round
        else:
            self.dropped_round = late.round

    def _gate_page(self, number: int, theta: Page, _: Page) -> _GatedPage:
        buffer, late_squares = self._scratch.take(theta.values.nbytes).view(np.float32), 0.0
        old = self._last and self._files_of(self._last.number, self._last.id)
        with suggesting_reset():
            buffer[:] = old.get("buffer", number).values if old else 0
            if old and self.returned_round:
                late = old.get_sent(number)
                buffer[late.indices] += late.values
            elif old and self.dropped_round:
                late_squares = _squares(old.get_sent(number).values)
        sent, digest = self._trained.gate(number, self._gate, theta.values, buffer)
        self._files.put("buffer", number, Page.of(buffer))
        self._files.put_sent(number, sent.delta)
        block = encode_page(*sent, self._settings.value_bits)
        return _GatedPage(block, digest, len(sent.delta.indices), _squares(buffer), late_squares)

    def _files_of(self, number: int, id: str) -> PageFiles:
        return PageFiles(self._buffers.store, "buffers", number, id, self._trained.model.pages)


def _squares(values: Floats) -> float:
    with np.errstate(all="ignore"):
        return min(float(np.einsum("i,i", values, values)), 1e300)


def _norm(squares: Iterable[float]) -> float:
    return math.sqrt(reduce(operator.add, squares))  # `sum` rounds differently from Python 3.12 on
