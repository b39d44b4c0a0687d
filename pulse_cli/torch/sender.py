"""What is behind a Publisher. The leader decides and commits, and a thread on each other rank does as it is told."""

import contextlib
import threading
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from pulse_cli.fleet.workers import Demand, Fleet, wait_until_ready
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.pools import Threads
from pulse_cli.replicas.bases import Base, ReplicaBase
from pulse_cli.replicas.version_writer import Published, PushResult, Rewind, VersionWriter
from pulse_cli.streams.meta import Meta, checked_meta
from pulse_cli.streams.stream import Stream
from pulse_cli.streams.writer import StreamWriter
from pulse_cli.torch.capture import Capture, Captured
from pulse_cli.torch.lanes import GroupBase, OwnLanes
from pulse_cli.torch.links import RankLostError
from pulse_cli.torch.outbox import Outbox, Parcel, combined
from pulse_cli.torch.plan import with_index
from pulse_cli.torch.team import Team
from pulse_cli.waiting import patience
from pulse_cli.weights.last import Last
from pulse_cli.weights.side_files import Folder
from pulse_cli.weights.source import Saving, Yielding, is_iterator
from pulse_cli.weights.wholeness import check_is_not_split

_STEPS, _WAITS, _ORDERS, _ANCHORS = range(4)  # the tags of a team's lines
_SURVEY_INTERVAL = 0.1  # seconds; the trainer stands still meanwhile


@dataclass(frozen=True)
class Settings:
    """The options of a Publisher that outlast its construction."""

    writer: StreamWriter
    threads: Threads
    saving: Saving
    files: dict[str, bytes]
    mirror: str
    max_pending: int
    keep_going: bool
    base: str | None


class Sender:
    """Without a group it is a team of one, and the ranks of a default group but `rank` only help it to gather."""

    def __init__(self, settings: Settings, group: dist.ProcessGroup | None, rank: int) -> None:
        self._team = team = Team.of(group)
        self._in_lanes, self._rank, self._number = group is not None, rank, 0
        saving, orders = settings.saving, team.on_line(_ORDERS)
        self._fp8_keep = saving.keep if saving.cast == "fp8" else None
        self._folder, self._with_index = Folder(settings.files, saving.cast, saving.lora), Last(with_index)
        self._capture = Capture(team, saving, settings.threads.count, settings.mirror, in_lanes=self._in_lanes)
        anchors = team.on_line(_ANCHORS) if self._in_lanes else None
        self._lanes = OwnLanes(settings.writer, settings.threads, self._fp8_keep, orders, anchors)
        self._role = _Leader(settings, orders, self._lanes) if team.is_leader else _Member(orders, self._lanes)
        self._described = "", dict[str, bytes]()
        self._gate, self.flush = settings.writer.gate, self._role.flush
        self._surveyed = Stream(settings.writer.stream.store)  # the writer's belongs to the sending thread

    @property
    def only_assists(self) -> bool:
        return not self._in_lanes and dist.is_available() and dist.is_initialized() and dist.get_rank() != self._rank

    def publish(
        self, weights: Yielding, step: int | None, rewind: Rewind, meta: Meta | None
    ) -> Future[PushResult] | None:
        if self.only_assists:
            self._capture.assist(weights)
            return None
        with self._team.abandoned_on(KeyboardInterrupt):  # the others have gone on without this rank
            self._team.meet("publish with an iterator" if is_iterator(weights) else "publish")
            try:
                path, pairs = self._team.on_line(_WAITS).lead(partial(self._get_ready, weights, meta))
            except Exception:
                self._role.forget_failure()
                self._capture.assist(weights)  # the other ranks may be waiting for this one
                raise
            if self._lanes.is_damaged:
                self._capture.reset()
            try:
                return self._post(self._capture.take(weights, path), step, rewind, pairs)
            except BaseException:
                self._capture.reset()
                raise

    def wait_for_commit(self) -> PushResult:
        """Of the last capture, on the rank that leads."""
        assert isinstance(self._role, _Leader)
        return self._role.wait_for_commit(None)

    def wait_until_served(self, demand: Demand, timeout: float) -> Fleet:
        with self._team.abandoned_on(KeyboardInterrupt):
            self._team.meet("wait_until_served")
            try:
                return self._team.on_line(_WAITS).lead(partial(self._watch_workers, demand, timeout))
            except Exception:
                self._role.forget_failure()
                raise

    def close(self, has_failed: bool) -> None:
        """A rank that is failing must not wait for the others, which may be waiting for it in the training."""
        if has_failed:
            self._team.abandon()
        with self._lanes.background, self._team.abandoned_on(KeyboardInterrupt):
            self._role.close()

    def _get_ready(self, weights: Yielding, meta: Meta | None) -> tuple[str, dict[str, str]]:
        """On the leader. Gives the name of the weights' file, and the meta to store."""
        pairs = checked_meta(meta, self._gate)
        check_is_not_split(weights)  # before anything reads a state dict that the other ranks would have to gather
        self._role.make_room()
        self._described = self._folder.describe(weights if isinstance(weights, torch.nn.Module) else None)
        return self._described[0], pairs

    def _watch_workers(self, demand: Demand, timeout: float) -> Fleet:
        """On the leader. Until its own version is in, the store may show another run's under the same step."""
        assert isinstance(self._role, _Leader)
        self._surveyed.store.check_can_list()
        step, lag = demand.step, demand.steps_behind
        with patience(timeout):
            own = self._role.wait_for_commit(range(step - lag, step + 1) if lag and step is not None else None)
            demand = replace(demand, step=own.step if step is None else step, own=own)
            return wait_until_ready(self._surveyed, demand, timeout, _SURVEY_INTERVAL)

    def _post(self, captured: Captured, step: int | None, rewind: Rewind, meta: dict[str, str]) -> Future[PushResult]:
        self._number += 1
        parcel = Parcel(captured, step, rewind, meta, number=self._number, oldest=self._number)

        def post() -> int:
            path, files = self._described
            parcel.side_files = self._with_index(files, path, captured.plan.all_lanes, self._fp8_keep)
            return self._role.put(parcel, parcel.number)

        oldest = self._team.lead(post)  # of those that the leader has merged into this one
        if not self._team.is_leader:
            self._role.put(parcel, oldest)
        return parcel.futures[0]


class _Leader:
    def __init__(self, settings: Settings, orders: Team, lanes: OwnLanes) -> None:
        self._orders, self._lanes, writer, threads = orders, lanes, settings.writer, settings.threads
        base: Base[Any]
        if lanes.whole:
            base = ReplicaBase(writer, lanes.whole.base, threads, settings.base)
        else:
            base = GroupBase(orders, lanes, writer, threads, settings.base)
        self._publisher: VersionWriter[Any] = VersionWriter(writer, base, threads)
        self._outbox = Outbox(self._send, settings.max_pending, settings.keep_going, self._give_up)
        self.make_room, self.flush = self._outbox.make_room, self._outbox.flush
        self.wait_for_commit = self._outbox.wait_for_commit

    def forget_failure(self) -> None:
        """The outbox raises each only once."""

    def put(self, parcel: Parcel, oldest: int) -> int:
        self._outbox.put(parcel)
        return parcel.oldest

    def close(self) -> None:
        failure: Exception | None = None
        try:
            with self._publisher, contextlib.closing(self._outbox):
                self._outbox.flush()
        except Exception as error:
            failure = error
            raise
        finally:
            self._order("stop", failure and self._orders.portable(failure))

    def _order(self, method: str, *arguments: object) -> None:
        self._orders.lead(lambda: (method, arguments))

    def _send(self, parcel: Parcel) -> Published:
        """A retry has no capture, unless newer ones were merged into it."""
        self._order("take", parcel.number, parcel.captured is not None)
        if parcel.captured is not None:
            self._lanes.advance(parcel.hand_over, parcel.side_files)
        whole = self._lanes.whole
        target = whole.target if whole else parcel.side_files
        published = self._publisher.publish(target, parcel.step, parcel.rewind, parcel.meta)
        if whole:
            whole.fold()
        self._order("settle", published.committed)
        return published

    def _give_up(self, error: BaseException) -> None:
        self._order("settle", self._orders.portable(error))


class _Member:
    """Its futures are done at the commit, and do not wait for an anchor."""

    def __init__(self, orders: Team, lanes: OwnLanes) -> None:
        self._orders, self._lanes = orders, lanes
        self._changed = threading.Condition()
        self._waiting: deque[Parcel] = deque()
        self._taken: list[Future[PushResult]] = []
        self._newest, self._is_closing = 0, False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="pulse-publish")
        self._thread.start()

    def make_room(self) -> None:
        """Only the leader's outbox counts."""

    def forget_failure(self) -> None:
        with self._changed:
            self._failure = None

    def put(self, parcel: Parcel, oldest: int) -> int:
        """The leader counts on every capture. Without one, this rank's lanes would be of another step than the rest."""
        parcel.futures.append(future := Future[PushResult]())
        future.set_running_or_notify_cancel()
        with self._orders.abandoned_on(BaseException), self._changed:
            merged = [waiting for waiting in self._waiting if waiting.number >= oldest]
            self._waiting = deque(waiting for waiting in self._waiting if waiting.number < oldest)
            self._waiting.append(combined([*merged, parcel]))
            self._newest = parcel.number
            self._changed.notify_all()
        if not self._thread.is_alive():
            self._settle(PulseError("the leader of the group is gone"), is_the_end=True)
        return oldest

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting and not self._taken)
            failure, self._failure = self._failure, None
        if failure:
            raise failure

    def close(self) -> None:
        """Only a leader that is publishing comes to the meeting. One that closes ends it with its order to stop."""
        team = self._orders
        try:
            with team.abandoned_on(InputError), contextlib.suppress(RankLostError):
                team.on_line(_STEPS).meet("close")
        finally:
            with self._changed:
                self._is_closing = True
                self._changed.notify_all()
            self._thread.join()
        self.flush()

    def _serve(self) -> None:
        try:
            while True:
                method, arguments = self._orders.hear()
                if method == "stop":
                    self._failure = arguments[0]
                    self._orders.abandon()  # the caller may be waiting for the leader
                    return
                if method == "settle":
                    self._settle(*arguments)
                    continue
                with contextlib.suppress(Exception):  # the leader has it too, and says what comes of it
                    if method != "take":
                        self._orders.gather(partial(getattr(self._lanes, method), *arguments))
                    elif arguments[1]:
                        self._lanes.advance(partial(self._take, arguments[0]), None)
        except Exception as error:
            self._settle(error, is_the_end=True)
        finally:
            if self._waiting or self._taken:
                self._settle(self._failure or PulseError("the leader of the group has stopped"), is_the_end=True)

    def _take(self, number: int) -> Captured:
        with self._changed:
            self._changed.wait_for(lambda: self._newest >= number or self._is_closing)
            if self._newest < number:
                raise PulseError(f"rank {self._orders.rank} was closed before it had captured its weights")
            shares = [parcel for parcel in self._waiting if parcel.number <= number]
            self._waiting = deque(parcel for parcel in self._waiting if parcel.number > number)
            self._taken += [future for share in shares for future in share.futures]
        return combined(shares).hand_over()

    def _settle(self, outcome: PushResult | Exception, *, is_the_end: bool = False) -> None:
        with self._changed:
            if is_the_end:
                self._taken += [future for share in self._waiting for future in share.futures]
                self._waiting.clear()
            for future in self._taken:
                future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
            if isinstance(outcome, Exception):
                self._failure = outcome
            self._taken = []
            self._changed.notify_all()
