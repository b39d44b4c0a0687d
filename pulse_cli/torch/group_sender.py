"""A Publisher on every rank. The leader decides and commits, and a thread on each other rank does as it is told."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch.distributed as dist

from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.replicas.version_writer import Published, PushResult, Rewind, VersionWriter
from pulse_cli.torch.group_capture import GroupCapture
from pulse_cli.torch.lanes import GroupBase, OwnLanes
from pulse_cli.torch.links import RankLostError
from pulse_cli.torch.outbox import Outbox, Parcel, combined
from pulse_cli.torch.plan import RankPlan, with_index
from pulse_cli.torch.sender import Settings
from pulse_cli.torch.team import Team
from pulse_cli.weights.tensors import Weights

_STEPS = 0  # the tag of what the callers' threads say to each other


@dataclass
class _Share(Parcel):
    """One rank's part of a version to be."""

    duties: RankPlan = field(default_factory=RankPlan)


class GroupSender:
    def __init__(self, settings: Settings, group: dist.ProcessGroup) -> None:
        self._settings, self._team, self._number = settings, Team.of(group), 0
        self._steps, self._waits = self._team, self._team.on_line(1)
        orders, anchors = self._team.on_line(2), self._team.on_line(3)
        self._capture = GroupCapture(self._steps, settings)
        self._lanes = OwnLanes(settings, anchors)
        self._role = (_Leader if self._team.is_leader else _Member)(settings, orders, self._lanes)

    def publish(self, weights: Weights, step: int | None, rewind: Rewind) -> Future[PushResult]:
        with self._team.abandoned_on(KeyboardInterrupt):  # the others have gone on without this rank
            return self._publish(weights, step, rewind)

    def _publish(self, weights: Weights, step: int | None, rewind: Rewind) -> Future[PushResult]:
        self._steps.meet("publish")
        try:
            self._waits.lead(self._role.make_room)
        except Exception:
            self._role.forget_failure()
            raise
        if self._lanes.is_damaged:
            self._capture.reset()
        captured = self._capture.take(weights)
        self._number += 1
        share = _Share(captured, step, rewind, number=self._number, oldest=self._number, duties=self._capture.duties)
        try:
            return self._role.put(share, weights, self._steps)
        except BaseException:
            self._capture.reset()
            raise

    def flush(self) -> None:
        self._role.flush()

    def close(self, has_failed: bool) -> None:
        """A rank that is failing must not wait for the others, which may be waiting for it in the training."""
        if has_failed:
            self._team.abandon()
        with self._lanes.background, self._team.abandoned_on(KeyboardInterrupt):
            self._role.close()


def _advance(lanes: OwnLanes, share: _Share) -> None:
    if share.captured is not None:
        captured, share.captured = share.captured, None
        lanes.advance(share.duties.lanes, captured, share.side_files)


class _Leader:
    def __init__(self, settings: Settings, orders: Team, lanes: OwnLanes) -> None:
        self._settings, self._orders, self._lanes = settings, orders, lanes
        self._publisher = VersionWriter(settings.writer, GroupBase(orders, lanes, settings.writer), settings.threads)
        self._outbox = Outbox(self._send, settings.max_pending, settings.keep_going, self._give_up)
        self._side_files: tuple[RankPlan, dict[str, bytes]] | None = None
        self.make_room, self.flush = self._outbox.make_room, self._outbox.flush

    def forget_failure(self) -> None:
        """The outbox raises each only once."""

    def put(self, share: _Share, weights: Weights, steps: Team) -> Future[PushResult]:
        def post() -> int:
            if not self._side_files or self._side_files[0] is not share.duties:
                files = self._settings.side_files(weights)
                self._side_files = share.duties, with_index(files, share.duties.all_lanes, self._settings.fp8_keep)
            share.side_files = self._side_files[1]
            self._outbox.put(share)
            return share.oldest

        steps.lead(post)
        return share.futures[0]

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

    def _send(self, share: Parcel) -> Published:
        assert isinstance(share, _Share)
        self._order("take", share.number)
        self._orders.gather(lambda: _advance(self._lanes, share))
        published = self._publisher.publish(share.duties, share.step, share.rewind)
        self._order("settle", published.committed)
        return published

    def _give_up(self, error: BaseException) -> None:
        self._order("settle", self._orders.portable(error))


class _Member:
    """Its futures are done at the commit, and do not wait for an anchor."""

    def __init__(self, settings: Settings, orders: Team, lanes: OwnLanes) -> None:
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

    def put(self, share: _Share, weights: Weights, steps: Team) -> Future[PushResult]:
        share.futures.append(future := Future[PushResult]())
        future.set_running_or_notify_cancel()
        oldest = steps.hear()  # of those that the leader has merged into this one
        with self._unless_lost(), self._changed:
            merged = [parcel for parcel in self._waiting if parcel.number >= oldest]
            self._waiting = deque(parcel for parcel in self._waiting if parcel.number < oldest)
            self._waiting.append(combined([*merged, share]))
            self._newest = share.number
            self._changed.notify_all()
        if not self._thread.is_alive():
            self._settle(PulseError("the leader of the group is gone"), is_the_end=True)
        return future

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

    def _unless_lost(self) -> AbstractContextManager[None]:
        """The leader counts on every capture. Without one, this rank's lanes would be of another step than the rest."""
        return self._orders.abandoned_on(BaseException)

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
                work: Callable[..., object] = self._take if method == "take" else getattr(self._lanes, method)
                with contextlib.suppress(Exception):  # the leader has it too, and says what comes of it
                    self._orders.gather(lambda: work(*arguments))  # noqa: B023
        except Exception as error:
            self._settle(error, is_the_end=True)
        finally:
            if self._waiting or self._taken:
                self._settle(self._failure or PulseError("the leader of the group has stopped"), is_the_end=True)

    def _take(self, number: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._newest >= number or self._is_closing)
            if self._newest < number:
                raise PulseError(f"rank {self._orders.rank} was closed before it had captured its weights")
            shares = [parcel for parcel in self._waiting if parcel.number <= number]
            self._waiting = deque(parcel for parcel in self._waiting if parcel.number > number)
            self._taken += [future for share in shares for future in share.futures]
        if shares:
            with self._unless_lost():
                share = combined(shares)
            assert isinstance(share, _Share)
            del shares
            _advance(self._lanes, share)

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
