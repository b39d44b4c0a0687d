"""What is behind a Subscriber. Each rank fetches and verifies its lanes; a lone one takes a version in one piece."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.formats.stream import Version
from pulse_cli.pools import Threads, all_of
from pulse_cli.replicas.follower import Fetched, Follower, Seeds
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.streams.early_lanes import Coming, coming_after, fetching_early
from pulse_cli.streams.outlines import stored_outline
from pulse_cli.streams.stream import PrunedError, Stream
from pulse_cli.torch.deliveries import Deliveries, Delivery
from pulse_cli.torch.team import Team
from pulse_cli.waiting import NotYetError, patience, wait_for
from pulse_cli.weights.loading import Loader
from pulse_cli.weights.tensors import Weights
from pulse_cli.weights.views import seeds_in
from pulse_cli.weights.writes import Load

log = logging.getLogger("pulse")

_WHOLE = ""  # the one lane of a version that is taken in one piece
_FEWEST_AT_ONCE = 4
_POLL = 0.5  # seconds


class Choice(NamedTuple):
    step: int | None
    number: int | None
    wait: float | None


class Arrival(NamedTuple):
    """A version that is ready. `news` has the tensors that differ from the committed ones."""

    fetched: Fetched
    news: Checkpoint
    commit: Callable[[], None]


class Receiver:
    def __init__(self, stream: Stream, threads: Threads, team: Team, tag: str | None) -> None:
        self._stream, self._threads, self._team, self._waits = stream, threads, team, team.on_line(1)
        self.replica = MemoryReplica("this subscriber", threads)  # it holds only the receipt
        self._follower, self._loader = Follower(stream, self.replica, threads, tag), Loader(threads.count)
        self._lanes: dict[str, MemoryReplica] = {}
        self._early: dict[str, bytes] = {}  # parts of lanes that came before their record
        self._deliveries = Deliveries(team, self._loader, threads) if team.size > 1 else None

    def close(self, has_failed: bool) -> None:
        if has_failed:
            self._team.abandon()

    def receive(self, model: Weights | None, choice: Choice, needs_load: bool) -> Arrival:
        """Unless it `needs_load`, the model is not read if there is nothing new."""
        self._team.meet("prepare")
        with patience(choice.wait):
            fetched, lanes, has_work = self._fetch(model, choice, needs_load)
        if not has_work:
            return Arrival(fetched, NOTHING, lambda: None)
        if self._deliveries:
            delivery = self._deliveries.deliver(model, list(lanes), fetched.version.fingerprint)
        else:  # it needs no second copy
            (lane,) = lanes
            delivery = Delivery(lane.staged or lane.committed, lane.committed.expected, lane.staged or NOTHING)

        def plan() -> Load | None:
            return None if model is None else self._loader.plan(model, delivery.weights, delivery.base, delivery.fit)

        load = self._team.agree(plan)

        def commit() -> None:
            self._team.meet("commit")
            commit_everywhere(self._team, load)
            with delivery.keeping():
                for lane, own in lanes.items():
                    lane.commit(own.receipt)
                self.replica.commit(fetched.receipt)

        return Arrival(fetched, delivery.news, commit)

    def _fetch(
        self, model: Weights | None, choice: Choice, needs_load: bool
    ) -> tuple[Fetched, dict[MemoryReplica, Fetched], bool]:
        """The version, this rank's lanes of it, and whether any rank has something to load."""
        lanes: dict[MemoryReplica, Fetched] = {}

        def stage(version: Version, seeds: Mapping[str, Seeds], is_last_try: bool) -> bool | None:
            try:
                lanes.update(self._stage_own_lanes(version, seeds, choice.wait))
            except PrunedError:  # the head may have been pruned while we were on our way
                if is_last_try:
                    raise
                return None
            return needs_load or self._follower.begin(version).is_news or any(f.is_news for f in lanes.values())

        failed, has_work = None, None
        while has_work is None:
            lanes.clear()
            version, is_first = self._await_version(choice, model)
            seeds = self._seeds(model, version) if is_first else {}
            has_work = self._waits.together(partial(stage, version, seeds, version == failed), _any_unless_pruned)
            failed = version
        if is_first and self._team.is_leader and any(own.anchor for own in lanes.values()):
            log.info("the model holds no recent version of the stream, so it starts from an anchor")
        return self._summed_up(version, list(lanes.values())), lanes, has_work

    def _await_version(self, choice: Choice, model: Weights | None) -> tuple[Version, bool]:
        """All ranks wait here for the leader's choice, and meanwhile fetch the lanes that it sees coming.

        The leader also says whether a model's own weights may be the start.
        """
        held, seen = self.replica.receipt(), None

        def look() -> Version | Coming:
            try:
                return self._follower.select(choice.step, choice.number, is_waiting=choice.wait is not None)
            except NotYetError:
                coming = coming_after(self._stream, held.identity.id) if held and choice.wait else None
                if coming is None or coming == seen:
                    raise
                return coming

        def choose() -> tuple[Version | Coming, bool]:
            return wait_for(look, choice.wait, _POLL / 4 if seen else _POLL), model is not None and not held

        with contextlib.ExitStack() as fetching:
            while True:
                found, is_first = self._waits.lead(choose)
                if isinstance(found, Version):
                    return found, is_first
                fetching.close()
                seen, self._early = found, {}
                lanes = found.lanes[self._team.rank :: self._team.size]
                fetching.enter_context(fetching_early(self._stream.store, found.key, lanes, self._early))

    def _summed_up(self, version: Version, lanes: list[Fetched]) -> Fetched:
        fetched = self._follower.begin(version)
        fetched.downloaded_bytes = sum(own.downloaded_bytes for own in lanes)
        ancestors = max((own.receipt.ancestors for own in [fetched, *lanes]), key=len)
        fetched.receipt = replace(fetched.receipt, ancestors=ancestors)
        return fetched

    def _own_lanes(self, version: Version) -> dict[str, Version]:
        names = [lane.name for lane in version.lanes if self._deliveries] or [_WHOLE]
        return {name: version.lane(name) or version for name in names[self._team.rank :: self._team.size]}

    def _seeds(self, model: Weights | None, version: Version) -> Mapping[str, Seeds]:
        if not self._deliveries:
            return {} if model is None else {_WHOLE: partial(seeds_in, model)}

        def outlines() -> dict[str, Checkpoint]:
            own = self._own_lanes(version)
            return {name: stored_outline(self._stream.store, lane) or NOTHING for name, lane in own.items()}

        found = self._deliveries.seeds(model, self._waits.agree(outlines))
        return {name: seeds.copy for name, seeds in found.items()}

    def _stage_own_lanes(
        self, version: Version, seeds: Mapping[str, Seeds], wait: float | None
    ) -> Iterable[tuple[MemoryReplica, Fetched]]:
        if not self._team.is_leader:
            self._stream.forget()
        own, early, self._early = self._own_lanes(version), self._early, {}
        threads = Threads(max(self._threads.count // max(len(own), 1), 1))
        self._lanes = {name: self._lanes.get(name) or MemoryReplica("the copy in memory", threads) for name in own}

        def stage(name: str) -> tuple[MemoryReplica, Fetched]:
            (lane := self._lanes[name]).fold()  # here, and not in the pause
            staging = partial(Follower(self._stream, lane, threads).stage_version, own[name], seeds.get(name, tuple))
            return lane, wait_for(partial(staging, early), wait, _POLL)

        return all_of(stage, own, max(self._threads.count, _FEWEST_AT_ONCE)) if len(own) > 1 else map(stage, own)


def commit_everywhere(team: Team, load: Load | None) -> None:
    """If it fails on any rank, the others undo theirs."""
    written: list[Load] = []

    def write() -> None:
        if load:
            load.commit()
            written.append(load)

    try:
        team.agree(write)
    except BaseException:
        for done in written:
            done.undo()
        raise


def _any_unless_pruned(reports: list[bool | None]) -> list[bool | None]:
    return [None if None in reports else any(reports)] * len(reports)
