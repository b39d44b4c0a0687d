import contextlib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import Globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, InputError, OutageError, PulseError, WrongBaseError
from pulse_cli.formats.loco import Delivery
from pulse_cli.formats.wording import option
from pulse_cli.loco.buffers import Buffers
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.global_weights import global_weights
from pulse_cli.loco.open_round import OpenRound, read_open_round
from pulse_cli.loco.outer_step import take_outer_step
from pulse_cli.loco.push import LateError, Push, check_member
from pulse_cli.loco.run import Run, opened_run
from pulse_cli.loco.trained import Trained, open_trained
from pulse_cli.replicas.publisher import Publisher
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Stream
from pulse_cli.sync.push import opened_publisher
from pulse_cli.waiting import NotYetError, patience, wait_for
from pulse_cli.workers import Progress, Workers

log = logging.getLogger("pulse")


@dataclass(frozen=True)
class MergeResult:
    """`status` is "merged", "already_merged", "waiting", or in a dry run "ready".

    `published` has the rounds that went onto the stream.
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


def loco_merge(
    url: Url,
    checkpoints: Mapping[str, StrPath] | None = None,
    *,
    round: int | None = None,
    wait: float | None = None,
    publish: Url | None = None,
    sign_key: StrPath | None = None,
    dry_run: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    storage_options: StorageOptions | None = None,
    publish_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> MergeResult:
    """Merge the open round if it may close, waiting up to `wait` seconds for that.

    `checkpoints`, by trainer, are gated first, with buffers that are stored with the run.
    `publish` is a stream that gets each round's BF16 model.
    """
    if checkpoints and round is None:
        raise InputError(
            f"checkpoints need {option('round')}", detail="weights do not show which round they started from"
        )
    if publish is None and (sign_key or publish_options):
        raise InputError(f"{option('sign_key')} and {option('publish_options')} need {option('publish')}")
    workers = Workers(threads, progress)
    with patience(wait), opened_run(url, storage_options) as run, contextlib.ExitStack() as stack:
        publisher = None
        if publish is not None:
            options = storage_options if publish_options is None else publish_options
            publisher = stack.enter_context(opened_publisher(publish, options, None, sign_key, workers))
        before = run.head().number
        merger = _Merger(run, before + 1 if round is None else round, workers, dry_run)
        if round is not None:
            run.check_is_open_or_merged(round)

        if publisher:
            with contextlib.suppress(OutageError):  # an outage there must not hold up the trainers
                _next_to_publish(run, publisher.stream, before)
        published = []
        if publisher and not dry_run and wait is not None:  # what a crash left must not wait for the trainers
            published += _publish(run, publisher, before)
        if checkpoints and merger.number > before:
            merger.deliver(checkpoints, include, exclude)
        result = merger.attempt() if wait is None else wait_for(merger.insist, wait)
        if publisher and not dry_run:
            try:
                published += _publish(run, publisher, before)
            except PulseError as error:
                error.message = f"round {run.head().number} is merged, but not published: {error.message}"
                raise
        return replace(result, published=published)


class _Merger:
    def __init__(self, run: Run, number: int, workers: Workers, dry_run: bool) -> None:
        self._run, self.number, self._workers, self._dry_run = run, number, workers, dry_run
        self._refused: dict[str, PulseError] = {}
        self._promised: list[str] = []  # in a dry run: the checkpoints that would be delivered

    def deliver(self, checkpoints: Mapping[str, StrPath], include: Globs, exclude: Globs) -> None:
        """All are checked before any buffer changes, so a round without a quorum leaves no trace."""
        run, settings, usable = self._run, self._run.settings(), {}
        with opened_cache(run, self._workers) as cache:
            for trainer, path in checkpoints.items():
                check_member(run, settings, trainer)
                try:
                    checkpoint = open_trained(path, include, exclude)
                    Trained(checkpoint, cache.model, run.start).checked_digest(cache.workers)
                    usable[trainer] = checkpoint
                except (InputError, WrongBaseError) as error:
                    self._refused[trainer] = error
        self._open_round().check_can_close()
        buffers = {trainer: Buffers(run, run.store.under(f"state/{trainer}"), trainer) for trainer in usable}
        for own in buffers.values():
            own.current()
        if self._dry_run:
            self._promised = list(usable)
            return
        with contextlib.suppress(LateError):  # another merge came first
            for trainer, checkpoint in usable.items():
                Push(buffers[trainer], self.number, partial(Trained, checkpoint), self._workers).run()

    def insist(self) -> MergeResult:
        if (result := self.attempt()).status == "waiting":
            raise NotYetError(f"round {self.number} is waiting for {', '.join(result.waiting_for)}")
        return result

    def attempt(self) -> MergeResult:
        open_round = self._open_round()
        if open_round.number > self.number:
            return self._already_merged()
        if self._dry_run:
            return self._foreseen(open_round)
        merged = None
        if open_round.may_close():
            with opened_cache(self._run, self._workers) as cache:
                if self._run.head().number < self.number:  # or it was merged while we waited for our turn
                    merged = take_outer_step(cache, open_round)
            if not merged and self._run.head().number >= self.number:
                return self._already_merged()
        if not merged:
            open_round.check_can_close()
        for trainer, reason in open_round.refused.items():
            log.warning("%s is refused: %s", trainer, reason)
        return self._result("merged", merged.contributors, merged.left_out) if merged else self._foreseen(open_round)

    def _open_round(self) -> OpenRound:
        open_round = read_open_round(self._run)
        for trainer, reason in self._refused.items():
            if trainer not in open_round.delivered:
                open_round.refuse(trainer, reason)
        return open_round

    def _foreseen(self, open_round: OpenRound) -> MergeResult:
        awaited = [name for name in open_round.awaited if name not in self._promised]
        is_ready = open_round.may_close() or (bool(self._promised) and not awaited)
        missed = [*open_round.refused, *awaited] if is_ready else open_round.refused
        left_out = {name: reason for name, reason in open_round.left_out.items() if name in missed}
        result = self._result("ready" if is_ready else "waiting", open_round.delivered.values(), left_out)
        contributors = sorted({*open_round.delivered, *self._promised})
        return replace(result, contributors=contributors, waiting_for=[] if is_ready else awaited)

    def _already_merged(self) -> MergeResult:
        merged = self._run.round(self.number)
        return self._result("already_merged", merged.contributors, merged.left_out)

    def _result(self, status: str, deliveries: Collection[Delivery], left_out: dict[str, str]) -> MergeResult:
        trainers = [delivery.trainer for delivery in deliveries]
        shard_bytes = sum(delivery.shard.size for delivery in deliveries)
        dense_bytes = 4 * self._run.start.elements * len(deliveries)
        return MergeResult(self._run.url, status, self.number, trainers, left_out, [], shard_bytes, dense_bytes)


def _next_to_publish(run: Run, stream: Stream, first: int) -> int:
    """A round is its version's step. A new stream starts at `first`."""
    if (latest := stream.head()) is None:
        stream.check_is_free()
    elif latest.step > (head := run.head().number):
        raise ConflictError(f"{stream.url} is at step {latest.step}, past round {head}", hint="publish to a new URL")
    return max(latest.step + 1 if latest else first, run.horizons.first_kept())


def _publish(run: Run, publisher: Publisher[Checkpoint], first: int) -> list[int]:
    published: list[int] = []
    while (number := _next_to_publish(run, publisher.stream, first)) <= run.head().number:
        try:
            with opened_cache(run, publisher.workers) as cache:
                if publisher.publish(global_weights(cache, run.round(number), "BF16"), number).result().pushed:
                    published.append(number)
        except ConflictError:  # harmless if another merge came first
            if _next_to_publish(run, publisher.stream, first) == number:
                raise
    return published
