"""Closes one round: from cron or CI, or in a trainer."""

import contextlib
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import InputError, PulseError, WrongBaseError
from pulse_cli.formats.loco import Delivery, Round
from pulse_cli.formats.records import Sign
from pulse_cli.formats.wording import option
from pulse_cli.loco.buffers import Buffers, check_member
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.open_round import add_times, read_open_round
from pulse_cli.loco.outer_step import take_outer_step
from pulse_cli.loco.protocol import OpenRound
from pulse_cli.loco.push import Push
from pulse_cli.loco.run import Run
from pulse_cli.loco.shard_uploader import LateError
from pulse_cli.loco.starts import recorded_start
from pulse_cli.loco.trained import Trained
from pulse_cli.pools import Threads
from pulse_cli.waiting import NotYetError

log = logging.getLogger("pulse")


@dataclass(frozen=True)
class MergeResult:
    """`status` is "merged", "already_merged", "waiting", or in a dry run "ready".

    `merged` has all rounds that this call has closed, and the rest describes the last of them. `published` has the
    rounds that went onto the stream, and `late` the earlier rounds whose shards are merged now, by trainer.
    `download_bytes` is what each trainer fetches. A round is `overdue` if it is past its deadline without a quorum.
    """

    url: str
    status: str
    round: int
    contributors: list[str]
    left_out: dict[str, str]
    waiting_for: list[str]
    shard_bytes: int
    dense_bytes: int
    published: list[int] = field(default_factory=list)
    late: dict[str, list[int]] = field(default_factory=dict)
    overdue: bool = False
    merged: list[int] = field(default_factory=list)
    download_bytes: int = 0


def why_overdue(result: MergeResult) -> str:
    missing = ", ".join(result.waiting_for) or "more trainers"
    return f"round {result.round} is past its deadline and has no quorum; it is waiting for {missing}"


class Merger:
    """It does not repeat a warning that is in `warned`, and adds its own there."""

    def __init__(
        self,
        run: Run,
        number: int,
        sign: Sign | None,
        threads: Threads,
        *,
        dry_run: bool = False,
        warned: set[str] | None = None,
    ) -> None:
        self._run, self.number, self._sign, self._threads, self._dry_run = run, number, sign, threads, dry_run
        self._refused: dict[str, PulseError] = {}
        self._promised: list[str] = []  # in a dry run: the checkpoints that would be delivered
        self._is_fresh = True  # the run has just been read
        self._warnings = set[str]() if warned is None else warned

    def deliver(self, checkpoints: Mapping[str, StrPath], opened: Callable[[StrPath], Checkpoint]) -> None:
        """All are checked before any buffer changes, so a round without a quorum leaves no trace."""
        run, usable = self._run, {}
        with opened_cache(run, self._threads) as cache:
            for trainer, path in checkpoints.items():
                check_member(run, trainer)
                try:
                    checkpoint = opened(path)
                    Trained(checkpoint, cache.model, run.start).checked_digest(cache.threads)
                    usable[trainer] = checkpoint
                except (InputError, WrongBaseError) as error:
                    self._refused[trainer] = error
        _check_can_close(self._open_round())
        buffers = {trainer: Buffers(run, run.store.under("state"), trainer) for trainer in usable}
        for own in buffers.values():
            last = own.current()
            if not last or last.delivery.round < self.number:
                recorded_start(own, self.number, last, None)
        if self._dry_run:
            self._promised = list(usable)
            return
        with contextlib.suppress(LateError):  # another merge came first
            for trainer, checkpoint in usable.items():
                Push(buffers[trainer], self.number, partial(Trained, checkpoint), self._threads, self._sign).run()

    def insist(self) -> MergeResult:
        if (result := self.attempt()).status == "waiting":
            raise NotYetError(f"round {self.number} is waiting for {', '.join(result.waiting_for) or 'a trainer'}")
        return result

    def attempt(self) -> MergeResult:
        if not self._is_fresh:
            self._run.refresh()
        self._is_fresh = False
        if self._run.head().number >= self.number:
            return self._already_merged()
        open_round = self._open_round()
        if open_round.missing or not open_round.has_quorum:
            add_times(self._run, open_round, may_write=not self._dry_run)
        if open_round.may_close() and not self._dry_run:
            with opened_cache(self._run, self._threads) as cache:
                is_open = self._run.refresh_head().number < self.number  # it may have closed while we took turns
                merged = take_outer_step(cache, open_round, self._sign) if is_open else None
            if merged:
                self._warn_of_refusals(open_round)
                return replace(self._result_of("merged", merged), merged=[self.number])
            if self._run.refresh_head().number >= self.number:
                return self._already_merged()
        if not self._dry_run:
            _check_can_close(open_round)
            self._warn_of_refusals(open_round)
        if (result := self._foreseen(open_round)).overdue:
            self._warn(why_overdue(result))
        return result

    def next(self) -> "Merger":
        """For the round after this one, which must be merged."""
        self._run.refresh_head()
        return Merger(self._run, self.number + 1, self._sign, self._threads, warned=self._warnings)

    def _open_round(self) -> OpenRound:
        open_round = read_open_round(self._run)
        for trainer, reason in self._refused.items():
            if trainer not in open_round.delivered:
                open_round.refuse(trainer, open_round.number, reason)
        return open_round

    def _foreseen(self, open_round: OpenRound) -> MergeResult:
        awaited = [name for name in open_round.waiting_for if name not in self._promised]
        is_ready = open_round.may_close() or (bool(self._promised) and not awaited)
        left_out = open_round.left_out if is_ready else open_round.reasons
        result = self._result("ready" if is_ready else "waiting", open_round.shards, {})
        return replace(
            result,
            contributors=sorted({*result.contributors, *self._promised}),
            left_out={name: reason for name, reason in left_out.items() if name not in self._promised},
            waiting_for=[] if is_ready else awaited,
            overdue=not is_ready and open_round.is_overdue,
        )

    def _already_merged(self) -> MergeResult:
        return self._result_of("already_merged", self._run.round(self.number))

    def _result_of(self, status: str, merged: Round) -> MergeResult:
        result = self._result(status, merged.contributors, merged.left_out)
        return replace(result, download_bytes=sum(stored.size for stored in merged.downloads))

    def _result(self, status: str, deliveries: Collection[Delivery], left_out: dict[str, str]) -> MergeResult:
        trainers = list(dict.fromkeys(delivery.trainer for delivery in deliveries))
        shard_bytes = sum(delivery.shard.size for delivery in deliveries)
        dense_bytes = 4 * self._run.start.elements * len(deliveries)
        late: dict[str, list[int]] = {}
        for delivery in deliveries:
            if delivery.round < self.number:
                late.setdefault(delivery.trainer, []).append(delivery.round)
        return MergeResult(
            self._run.url, status, self.number, trainers, left_out, [], shard_bytes, dense_bytes, late=late
        )

    def _warn_of_refusals(self, open_round: OpenRound) -> None:
        for trainer, reason in open_round.reasons.items():
            self._warn(f"{trainer} is refused: {reason}")

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


def _check_can_close(open_round: OpenRound) -> None:
    """Raises if waiting cannot help, because the rest cannot make a quorum."""
    if open_round.can_ever_close():
        return
    hint = "push again, or lower the quorum or remove the trainer with `pulse loco-set`"
    if open_round.diverged:
        give_up, accept = option("rewind_to", open_round.base.number), option("outlier_factor")
        hint = f"`pulse loco-set` gives up these shards with {give_up}, or accepts them with a larger {accept}"
    refused = open_round.refused_on_time
    raise type(next(iter(refused.values())))(
        f"round {open_round.number} has no quorum of {open_round.needed}",
        detail="\n".join(f"{name} is refused: {reason}" for name, reason in refused.items()),
        hint=hint,
    )
