"""Splits a trainer's update into a shard and the buffer that stays."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np

from pulse_cli.formats.errors import InputError
from pulse_cli.formats.loco import Buffer, Delivery, Size
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.shard import Coding, ShardWriter, encode_whole
from pulse_cli.formats.wording import option
from pulse_cli.kernels.loco_reference import SIZE_BINS, Floats, Gate, Grid, widened
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.loco.buffers import Buffers, suggesting_reset
from pulse_cli.loco.gate import PageGate, grid_for, sizes_of_update, visible_bits
from pulse_cli.loco.global_state import GlobalState
from pulse_cli.loco.outliers import joined, size_of
from pulse_cli.loco.page_files import Page
from pulse_cli.loco.protocol import Settlement, stays_until
from pulse_cli.loco.rounding import Evidence, evidence_of, has_been_rounded
from pulse_cli.loco.run import shard_key
from pulse_cli.loco.starts import StartingPages, StartingPoint
from pulse_cli.loco.trained import Trained
from pulse_cli.staging import token
from pulse_cli.stores.objects import ObjectWriter, Uploads, discard, part_keys


class _GatedPage(NamedTuple):
    block: bytes
    trained_digest: bytes
    weights_sent: int
    sent: Size
    kept: Size
    evidence: Evidence | None


class NextBuffer:
    """A sink for the global state after the round that the trainer started from. `number` is that of the commit."""

    def __init__(
        self,
        buffers: Buffers,
        number: int,
        last: Buffer | None,
        settlement: Settlement,
        start: StartingPoint,
        trained: Trained,
    ) -> None:
        self._buffers, self._number, self._settlement = buffers, number, settlement
        self._start, self._trained, self._settings = start, trained, buffers.run.settings()
        self._last = last
        self._old = buffers.files_of(last.number, last.id, trained.model) if last and settlement.keeps_buffer else None
        self._from_bf16 = buffers.run.start.trainer_dtype == "bf16"
        self._buffer_page, self._visible = Scratch(), Scratch()

    def stage(self, state: GlobalState) -> None:
        run, id, round_number = self._buffers.run, token(), self._start.handout.round
        # The newest round that it follows, so that it falls with any that a restore takes away.
        newest = run.round(min(run.head().number, round_number - 1))
        until = stays_until(round_number, state.round.number, run.head(), self._settings)
        self._starts, base = StartingPages(self._start, self._buffers, state.cache), newest.weights
        gate = PageGate(self._chosen_gate(state))
        step = gate.settings.step if isinstance(gate.settings, Grid) else None
        coding = Coding(self._settings.value_bits, step, is_portable=until is not None)
        self._files = self._buffers.files_of(self._number, id, self._trained.model)
        pages: list[_GatedPage] = []

        def take(page: _GatedPage) -> None:
            shard.add(page.block)
            pages.append(page._replace(block=b""))

        try:
            with Uploads(self._buffers.store) as uploads:
                writer = ObjectWriter(uploads, shard_key(round_number, id))
                shard = ShardWriter(writer.write, coding)
                state.sweep(
                    "gate", partial(self._gate_page, gate, coding), take, with_velocity=self._starts.needs_velocity
                )
                self._trained.check_after_gating()
                self._check_is_exact(pages)
                digest = state_digest(page.trained_digest for page in pages)
                sent = sum(page.weights_sent for page in pages)
                if sent > self._trained.model.averaged_weights:
                    self._check_is_new(digest, base)
                shard.finish(base)
                stored = writer.finish()
        except BaseException:
            self._files.discard()
            raise
        delivery = Delivery(
            trainer=self._buffers.trainer,
            round=round_number,
            time=round(time.time(), 3),
            base=base,
            shard=stored,
            sent=sent,
            buffer_norm=joined(page.kept for page in pages).norm,
            norm=joined(page.sent for page in pages).norm,
            until=until,
            ahead=round_number - 1 - newest.number,
            guessed=tuple((one.round, one.shard.key) for one in self._start.guessed),
        )
        self._buffer = Buffer(self._number, id, self._buffers.run.id, digest, delivery, self._settlement.pending)

    def commit(self) -> Buffer | None:
        """None if another process came first."""
        if self._buffers.commits.append(self._buffer):
            return self._buffer
        self._files.discard()
        discard(self._buffers.store, part_keys(self._buffer.delivery.shard))
        return None

    def _check_is_new(self, digest: str, base: str) -> None:
        """An old checkpoint would undo the rounds since. From the same base, training may give the same weights."""
        hint = "pull the last round, train from it, and push the new checkpoint"
        if (last := self._last) and last.trained == digest and (last.delivery.base != base or self._start.guessed):
            raise InputError(
                f"trainer {self._buffers.trainer} has already pushed these very weights in round {last.delivery.round}",
                hint=hint,
            )
        if self._buffers.was_dropped(digest, self._start.base.weights):
            raise InputError("these very weights were trained from an earlier start, and came too late", hint=hint)

    def _check_is_exact(self, pages: list[_GatedPage]) -> None:
        if has_been_rounded(page.evidence for page in pages if page.evidence is not None):
            raise InputError(
                f"{self._trained.checkpoint.label} has been rounded to half precision",
                detail="the run has FP32 trainers, so it would take the rounding for an update",
                hint=f"load and train the start in FP32, or make a run with {option('trainer_dtype', 'bf16')}",
            )

    def _chosen_gate(self, state: GlobalState) -> Gate | Grid:
        """A grid takes a sweep of its own, which keeps only a histogram."""
        settings, counts = self._settings, np.zeros(SIZE_BINS, np.int64)
        if not settings.send:
            return Gate(settings.gate_gain, settings.value_bits, settings.gate, self._from_bf16)

        def count(number: int, theta: Page, velocity: Page) -> np.ndarray | int:
            if self._trained.model.is_averaged(number):
                return 0
            start = self._as_pulled(self._starts.page(number, theta.values, velocity.values))
            return sizes_of_update(start, self._trained.page(number), self._carried(number))

        state.sweep("measure", count, counts.__iadd__, with_velocity=self._starts.needs_velocity)
        return grid_for(counts, settings.send)

    def _gate_page(self, gate: PageGate, coding: Coding, number: int, theta: Page, velocity: Page) -> _GatedPage:
        exact = self._starts.page(number, theta.values, velocity.values)
        trained = self._trained.page_beside(number, theta.values)
        if self._trained.model.is_averaged(number):
            return self._whole_page(number, exact, trained)
        buffer = self._carried(number)
        if not coding.step and self._start.buffer:  # the run has moved to the paper's gate, which measures from theta
            buffer += self._as_pulled(exact) - self._as_pulled(theta.values)
        if (
            sent := gate.split(self._as_pulled(exact) if coding.step else theta.values, trained.values, buffer)
        ) is None:
            raise self._trained.not_finite(number)
        self._files.put("buffer", number, Page.of(buffer))
        if not coding.is_portable:  # should it miss its round, it returns to the buffer
            self._files.put_sent(number, sent)
        block = coding.encode(sent, partial(visible_bits, theta.values, self._visible), len(buffer))
        sizes = size_of(coding.values_of(sent).values), size_of(buffer)
        evidence = None if self._from_bf16 else evidence_of(exact, trained.values)
        return _GatedPage(block, trained.digest, len(sent.values), *sizes, evidence)

    def _whole_page(self, number: int, exact: Floats, trained: Page) -> _GatedPage:
        """Statistics are sent as they are. Where a BF16 trainer has left them alone, they keep their precision."""
        if not np.isfinite(trained.values).all():
            raise self._trained.not_finite(number)
        values = np.where(trained.values == self._as_pulled(exact), exact, trained.values)
        self._files.put("buffer", number, Page.of(np.zeros_like(values)))
        return _GatedPage(encode_whole(values), trained.digest, len(values), Size(0, 0), Size(0, 0), None)

    def _carried(self, number: int) -> Floats:
        """What earlier rounds have left unsent. It is valid until this thread's next call."""
        buffer = self._buffer_page.take(4 * self._trained.model.sizes[number]).view(np.float32)
        with suggesting_reset():
            buffer[:] = self._old.get("buffer", number).values if self._old else 0
            if self._old and self._settlement.returned:
                late = self._old.get_sent(number)
                buffer[late.indices] += late.values
        return buffer

    def _as_pulled(self, weights: Floats) -> Floats:
        return widened(visible_bits(weights, self._visible)) if self._from_bf16 else weights
