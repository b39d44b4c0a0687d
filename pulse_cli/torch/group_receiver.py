"""A Subscriber on every rank. Each fetches and verifies its lanes, and sends the others their slices of them."""

from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Memory, read_into
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.stream import Version
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.patches.updates import Updated, element_type, folded
from pulse_cli.pools import Threads, all_of
from pulse_cli.replicas.follower import Fetched, Follower
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.streams.stream import PrunedError, Stream
from pulse_cli.torch.receiver import Arrival, Choice
from pulse_cli.torch.team import CachedExchange, Team
from pulse_cli.torch.wants import Shard, Want, needs_of
from pulse_cli.waiting import wait_for
from pulse_cli.weights.last import Last
from pulse_cli.weights.layouts import Layout
from pulse_cli.weights.loading import Load, Loader, check_no_strangers, configs_of, model_tensors, strangers_to
from pulse_cli.weights.slices import Slice, assembled, slice_of
from pulse_cli.weights.tensors import Named, Weights, local_part

_WHOLE = ""  # the one lane of a version that has none
_FEWEST_AT_ONCE = 4


_Catalog = tuple[list[Spec], dict[str, bytes]]  # the tensors and the configs in a rank's lanes
_Order = list[tuple[Want, bool]]  # each with whether the rank that asks has that slice of its version


class GroupReceiver:
    """Each rank keeps its lanes on the host, and its own slices, against which it mends drift."""

    def __init__(self, stream: Stream, threads: Threads, group: dist.ProcessGroup, tag: str | None) -> None:
        self._stream, self._threads, self._team = stream, threads, Team.of(group)
        self._steps, self._waits = self._team, self._team.on_line(1)
        self.replica = MemoryReplica("this group of subscribers", threads)  # it holds only the receipt
        self._follower, self._loader = Follower(stream, self.replica, threads, tag), Loader(threads.count)
        self._lanes: dict[str, MemoryReplica] = {}
        self._slices, self._wants = NOTHING, list[Want]()
        self._catalogs = CachedExchange[_Catalog](self._steps)
        self._orders = CachedExchange[_Order](self._steps)
        self._needs, self._owners, self._ordered = Last(needs_of), Last(_owners), Last(_orders)

    def close(self, has_failed: bool) -> None:
        if has_failed:
            self._team.abandon()

    def receive(self, model: Weights | None, choice: Choice, needs_load: bool) -> Arrival:
        self._steps.meet("prepare")
        self._slices = folded(self._slices)
        fetched, lanes = self._fetch(choice)
        if not self._steps.on_any(lambda: fetched.is_news or needs_load):
            return Arrival(fetched, NOTHING, lambda: None)

        staged = {s.spec: s for lane in lanes for s in model_tensors(lane.staged or lane.committed)}
        unchanged = {s.spec for lane in lanes if not lane.staged for s in model_tensors(lane.committed)}
        own_configs = {path: data for lane in lanes for path, data in configs_of(lane.staged or lane.committed).items()}
        catalogs = self._catalogs.exchange(dict.fromkeys(range(self._team.size), (list(staged), own_configs)))
        owners = self._owners({rank: specs for rank, (specs, _) in catalogs.items()})
        configs = {path: data for _, files in catalogs.values() for path, data in files.items()}
        layout, wants, strangers = self._steps.agree(lambda: self._wanted(model, owners, configs))
        held = self._steps.together(lambda: (strangers, self._held_id()), _versions_if_all_is_taken)
        asked = self._ordered(wants, owners, self._wants)
        orders = self._orders.exchange(asked)
        answers = self._steps.exchange(lambda: self._answers(orders, held, staged, unchanged))

        def plan() -> tuple[Checkpoint, Checkpoint, Load | None]:
            captured = Changes(
                {want.spec: answers[rank][want.spec] for rank, order in asked.items() for want, _ in order}
            )
            slices = captured.over(self._slices, configs)
            changed = [s for s in model_tensors(slices) if not captured[s.spec].is_empty]
            load = None if model is None or layout is None else self._loader.plan(model, slices, layout)
            return slices, Checkpoint("the changes", {"": changed}), load

        slices, news, load = self._steps.agree(plan)

        def commit() -> None:
            self._steps.meet("commit")
            self._commit_everywhere(load)
            self._wants = []  # if this is interrupted, the slices are older than the lanes
            for lane, own in lanes.items():
                lane.commit(own.receipt)
            self.replica.commit(fetched.receipt)
            self._slices, self._wants = slices, wants

        return Arrival(fetched, news, commit)

    def _commit_everywhere(self, load: Load | None) -> None:
        written: list[Load] = []

        def write() -> None:
            if load:
                load.commit()
                written.append(load)

        try:
            self._steps.agree(write)
        except BaseException:
            for done in written:
                done.undo()
            raise

    def _fetch(self, choice: Choice) -> tuple[Fetched, dict[MemoryReplica, Fetched]]:
        def select() -> Version:
            return self._follower.select(choice.step, choice.number, is_waiting=choice.wait is not None)

        failed: Version | None = None
        while True:
            version = self._waits.lead(lambda: wait_for(select, choice.wait, interval=0.5))
            lanes: dict[MemoryReplica, Fetched] = {}

            def is_pruned(version: Version = version, lanes: dict[MemoryReplica, Fetched] = lanes) -> bool:
                try:
                    lanes.update(self._stage_own_lanes(version))
                except PrunedError:  # the head may have been pruned while we were on our way
                    if version == failed:  # noqa: B023
                        raise
                    return True
                return False

            if not self._waits.on_any(is_pruned):
                fetched = self._follower.begin(version)
                fetched.downloaded_bytes = sum(own.downloaded_bytes for own in lanes.values())
                return fetched, lanes
            failed = version

    def _stage_own_lanes(self, version: Version) -> dict[MemoryReplica, Fetched]:
        if not self._team.is_leader:
            self._stream.forget()
        names = [lane.name for lane in version.lanes] or [_WHOLE]
        own = names[self._team.rank :: self._team.size]
        threads = Threads(max(self._threads.count // max(len(own), 1), 1))
        self._lanes = {name: self._lanes.get(name) or MemoryReplica("a lane in memory", threads) for name in own}

        def stage(name: str) -> tuple[MemoryReplica, Fetched]:
            (lane := self._lanes[name]).fold()
            return lane, Follower(self._stream, lane, threads).stage_version(version.lane(name) or version)

        return dict(all_of(stage, own, max(self._threads.count, _FEWEST_AT_ONCE)))

    def _wanted(
        self, model: Weights | None, owners: dict[Spec, int], configs: dict[str, bytes]
    ) -> tuple[Layout | None, list[Want], set[str]]:
        """The model's layout with slices in place of DTensors, what that needs, and what it has no place for."""
        if model is None:
            return None, self._needs(None, {}, owners).wants, set()
        layout = self._loader.layouts.that_fits(model, [spec.name for spec in owners], configs.get("config.json"))
        sharded = {place: named for place, named in enumerate(layout.tensors) if isinstance(named.tensor, DTensor)}
        own = {place: local_part(named.tensor) for place, named in sharded.items()}
        shards = {place: Shard(slice_of(n.names[0], n.tensor), tuple(own[place].shape)) for place, n in sharded.items()}
        needs, tensors = self._needs(layout.groups, shards, owners), list(layout.tensors)
        for place, name in needs.sliced.items():
            tensors[place] = Named([name], own[place])
        strangers = strangers_to(model, needs.unused) if isinstance(model, torch.nn.Module) else set()
        return replace(layout, tensors=tensors, groups=needs.groups), needs.wants, strangers

    def _held_id(self) -> str | None:
        return receipt.identity.id if (receipt := self.replica.receipt()) else None

    def _answers(
        self, orders: dict[int, _Order], held: list[str | None], staged: dict[Spec, Segment], unchanged: set[Spec]
    ) -> dict[int, Changes]:
        """`held` has the id of each rank's version."""
        askers: dict[tuple[tuple[Spec, ...], bool], list[tuple[int, Want]]] = {}
        for rank, order in orders.items():
            is_level = held[rank] == held[self._team.rank]
            for want, has_it in order:
                askers.setdefault((want.pieces, has_it and is_level), []).append((rank, want))
        answers = {rank: Changes() for rank in orders}
        for (pieces, is_current), wanting in askers.items():
            delta = _end_to_end([(s, _delta_of(staged[s], is_current, s in unchanged)) for s in pieces])
            cuts = {part: part.cut(delta) for part in {want.slice for _, want in wanting}}
            for rank, want in wanting:
                cut = cuts[want.slice]
                is_lent = rank == self._team.rank and cut.is_whole  # a lane's memory changes when it is folded
                answers[rank][want.spec] = Delta.whole(cut.values.copy()) if is_lent else cut
        return answers


def _owners(catalogs: dict[int, list[Spec]]) -> dict[Spec, int]:
    return {spec: rank for rank, specs in catalogs.items() for spec in specs}


def _orders(wants: list[Want], owners: dict[Spec, int], fulfilled: list[Want]) -> dict[int, _Order]:
    orders, has = dict[int, _Order](), set(fulfilled)
    for want in wants:
        orders.setdefault(owners[want.pieces[0]], []).append((want, want in has))
    return orders


def _delta_of(segment: Segment, is_current: bool, is_unchanged: bool) -> Delta:
    """Since the committed version if the rank that asks `is_current`, and else whole."""
    content, dtype = segment.content, element_type(segment.spec)
    if is_current and is_unchanged:
        return Delta(np.empty(0, np.int64), np.empty(0, dtype))
    if is_current and isinstance(content, Updated):
        return content.delta
    if isinstance(content, Memory):
        return Delta.whole(content.data.view(dtype))
    read_into(content, data := np.empty(content.size, np.uint8))
    return Delta.whole(data.view(dtype))


def _end_to_end(pieces: list[tuple[Spec, Delta]]) -> Delta:
    if len(pieces) == 1:
        return pieces[0][1]
    total, parts, start = sum(spec.elements for spec, _ in pieces), [], 0
    for spec, delta in pieces:
        parts.append((Slice((total,), (((start, start + spec.elements),),)), delta))
        start += spec.elements
    return assembled(parts)


def _versions_if_all_is_taken(reports: list[tuple[set[str], str | None]]) -> list[list[str | None]]:
    """The stages of a pipeline each take their own layers."""
    check_no_strangers(set.intersection(*(strangers for strangers, _ in reports)))
    return [[held for _, held in reports]] * len(reports)
