"""The lanes that one rank owns, and the base that the leader's publisher makes of those of all ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.formats import digests
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.stream import StoredObject, Version, lane_key
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.pools import Pool, Threads, all_of
from pulse_cli.replicas.background import Background
from pulse_cli.replicas.bases import AnchorJob, ReplicaBase
from pulse_cli.replicas.replica import Receipt
from pulse_cli.stores.objects import TRANSFERS
from pulse_cli.streams.outlines import outline_of
from pulse_cli.streams.writer import StreamWriter, Upload, joined_upload
from pulse_cli.torch.host_copy import HostCopy
from pulse_cli.torch.plan import LanePlan, RankPlan
from pulse_cli.torch.sender import Settings
from pulse_cli.torch.team import Team

T = TypeVar("T")

SIDE_FILES = "files"  # the lane of the config, the tokenizer and the index

_FEWEST_AT_ONCE = 2  # lanes, so that one is encoded while another waits for the store


class _Hashed(NamedTuple):
    """What the digests of the whole need of one lane."""

    files: dict[str, list[Spec]]
    digests: list[bytes]

    @classmethod
    def of(cls, checkpoint: Checkpoint, digests: list[bytes]) -> "_Hashed":
        return cls({path: [s.spec for s in segments] for path, segments in checkpoint.files.items()}, digests)


class _Owned(NamedTuple):
    copy: HostCopy
    base: ReplicaBase


class OwnLanes:
    """The leader calls the public methods by name, on every rank at once."""

    def __init__(self, settings: Settings, anchors: Team) -> None:
        self._writer, self._fp8_keep, self._threads = settings.writer, settings.fp8_keep, settings.threads.count
        self._anchors, self._lanes = anchors, dict[str, _Owned]()
        self.background = Background(settings.threads)
        self.anchor_job: AbstractContextManager[AnchorJob] | None = None  # for the leader's own publisher to run

    @property
    def is_damaged(self) -> bool:
        return any(lane.copy.is_damaged for lane in self._lanes.values())

    def advance(self, plans: Sequence[LanePlan], captured: Changes, side_files: dict[str, bytes] | None) -> None:
        names = [plan.name for plan in plans] + ([SIDE_FILES] if side_files is not None else [])
        self._lanes = {name: self._lanes.get(name) or self._new_lane(len(plans)) for name in names}

        with contextlib.closing(Pool(self._threads)) as pool:  # each lane must get its capture, or know that it has not
            jobs = [pool.submit(partial(self._advance, plan, captured)) for plan in plans]
            futures.wait(jobs)
        if side_files is not None:
            self._lanes[SIDE_FILES].copy.advance(Changes(), side_files, "")
        for job in jobs:
            job.result()

    def _advance(self, plan: LanePlan, captured: Changes) -> None:
        own = Changes({spec: captured[spec] for spec in plan.specs})
        self._lanes[plan.name].copy.advance(own, {}, plan.path, plan.quantised)

    def _new_lane(self, count: int) -> _Owned:
        threads = Threads(max(self._threads // max(count, 1), 1))
        copy = HostCopy(threads, self._fp8_keep)
        return _Owned(copy, ReplicaBase(self._writer, copy.base, threads))

    def _each(self, work: Callable[[str, _Owned], T], fewest_at_once: int = _FEWEST_AT_ONCE) -> dict[str, T]:
        lanes = self._lanes
        results = all_of(lambda name: work(name, lanes[name]), lanes, max(self._threads, fewest_at_once))
        return dict(zip(lanes, results, strict=True))

    def hash(self) -> dict[str, _Hashed]:
        return self._each(
            lambda _, lane: _Hashed.of(lane.copy.target, scan(lane.copy.target, lane.base.threads, "hash"))
        )

    def outline(self) -> dict[str, dict[str, list[Segment]]]:
        return self._each(lambda _, lane: outline_of(lane.copy.target).files)

    def fetch(self, version: Version) -> dict[str, bool]:
        if not self._anchors.is_leader:  # which has just looked for the head
            self._writer.stream.forget()
        return self._each(lambda name, lane: (own := version.lane(name)) is not None and lane.base.fetch(own))

    def upload(self, key: str, is_patch: bool) -> dict[str, tuple[Upload, _Hashed]]:
        def upload(name: str, lane: _Owned) -> tuple[Upload, _Hashed]:
            uploaded = lane.base.upload(lane.copy.target, lane_key(key, name), is_patch=is_patch)
            brief = uploaded._replace(info=replace(uploaded.info, tensors=[]), digests=[])
            return brief, _Hashed.of(lane.copy.target, uploaded.digests)

        return self._each(upload) if is_patch else self._each(upload, 1)  # a whole lane fills the uploads by itself

    def keep(self, version: Version) -> dict[str, None]:
        def keep(name: str, lane: _Owned) -> None:
            if own := version.lane(name):
                lane.base.keep(lane.copy.target, own)
                lane.copy.fold()

        return self._each(keep)

    def distrust(self) -> dict[str, None]:
        return self._each(lambda _, lane: lane.base.distrust(lane.copy.target))

    def start_anchor(self, key: str) -> dict[str, None]:
        """The lanes are frozen now, and uploaded in the background."""
        job = self._frozen_anchor(key)
        if self._anchors.is_leader:
            self.anchor_job = job
        else:
            self.background.submit_within(job, lambda upload: upload(self.background.threads))
        return {}

    @contextlib.contextmanager
    def _frozen_anchor(self, key: str) -> Iterator[AnchorJob]:
        with contextlib.ExitStack() as stack:
            frozen = {name: stack.enter_context(lane.copy.base.frozen()) for name, lane in self._lanes.items()}

            def upload_own(threads: Threads) -> list[StoredObject]:
                return [self._writer.upload_anchor(frozen[name], lane_key(key, name), threads) for name in frozen]

            def upload(threads: Threads) -> StoredObject:
                return self._anchors.together(partial(upload_own, threads), partial(_for_all, key))

            yield upload


def _for_all(key: str, shares: list[list[StoredObject]]) -> list[StoredObject]:
    lanes = sorted((lane for share in shares for lane in share), key=lambda lane: lane.key)
    return [StoredObject.joined(key, lanes)] * len(shares)


class GroupBase:
    """The base of a version in lanes. It publishes what the ranks have last captured under these duties."""

    def __init__(self, orders: Team, own: OwnLanes, writer: StreamWriter) -> None:
        self._orders, self._own, self._writer = orders, own, writer
        self._is_one_store = False
        self._receipt: Receipt | None = None
        self._outlined: tuple[RankPlan, Checkpoint] | None = None

    def _on_all(self, method: str, *arguments: object) -> dict[str, Any]:
        self._orders.lead(lambda: (method, arguments))
        shares = self._orders.gather(lambda: getattr(self._own, method)(*arguments))
        return dict(sorted(item for share in shares for item in share.items()))

    def locked(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def receipt(self) -> Receipt | None:
        return self._receipt

    def fingerprint(self, target: RankPlan) -> Fingerprint:
        return _fingerprint(list(self._on_all("hash").values()))

    def outline(self, target: RankPlan) -> Checkpoint:
        if not self._outlined or self._outlined[0] is not target:
            files = {path: own for lane in self._on_all("outline").values() for path, own in lane.items()}
            self._outlined = target, Checkpoint("the model", dict(sorted(files.items())))
        return self._outlined[1]

    def fetch(self, version: Version | None) -> bool:
        """A version that one process wrote, or one of another model, has not these lanes."""
        if not version or not version.lanes:
            return False
        fetched = self._on_all("fetch", version)
        return all(fetched.values()) and len(fetched) == len(version.lanes)

    def upload(self, target: RankPlan, key: str, *, is_patch: bool) -> Upload:
        shares: dict[str, tuple[Upload, _Hashed]] = self._on_all("upload", key, is_patch)
        whole = _fingerprint([hashed for _, hashed in shares.values()])
        joined = joined_upload(key, {name: upload for name, (upload, _) in shares.items()}, whole)
        if not self._is_one_store:
            self._check_is_one_store(joined.stored)
        return joined

    def _check_is_one_store(self, stored: StoredObject) -> None:
        """URLs cannot tell: one path is another folder on each host, and one folder may have several paths."""
        store = self._writer.stream.store
        if None in all_of(store.size, [lane.key for lane in stored.lanes], TRANSFERS):
            self._writer.discard(stored)
            raise InputError(
                f"what other ranks have uploaded is not in {self._writer.stream.url}",
                hint="give all ranks the same URL; a folder must be one that their hosts share",
            )
        self._is_one_store = True

    def keep(self, target: RankPlan, version: Version) -> None:
        self._on_all("keep", version)
        self._receipt = Receipt.of(version)

    def distrust(self, target: RankPlan) -> None:
        self._on_all("distrust")

    def anchor_job(self, target: RankPlan, version: Version, key: str) -> AbstractContextManager[AnchorJob] | None:
        if not self.fetch(version):
            return None
        self._on_all("start_anchor", key)
        return self._own.anchor_job


def _fingerprint(lanes: list[_Hashed]) -> Fingerprint:
    files: dict[str, tuple[list[Spec], list[bytes]]] = {}
    for lane in lanes:
        hashes = iter(lane.digests)
        files |= {path: (specs, [next(hashes) for _ in specs]) for path, specs in lane.files.items()}
    paths = sorted(files)
    return digests.fingerprint(
        [(path, files[path][0]) for path in paths], [d for path in paths for d in files[path][1]]
    )
