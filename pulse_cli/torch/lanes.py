"""The lanes that one rank owns, and the base that the leader's publisher makes of those of all ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.formats import digests
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.manifest import FP8_VIEW
from pulse_cli.formats.stream import PublicBase, StoredObject, Version, lane_key
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.pools import Threads, all_of
from pulse_cli.replicas.background import Background
from pulse_cli.replicas.bases import AnchorJob, ReplicaBase
from pulse_cli.replicas.replica import Receipt
from pulse_cli.stores.objects import TRANSFERS
from pulse_cli.streams.early_lanes import Coming, announce
from pulse_cli.streams.outlines import outline_of
from pulse_cli.streams.public_bases import open_base, pin_base, share_of_base
from pulse_cli.streams.writer import StreamWriter, Upload, joined_upload
from pulse_cli.torch.capture import Captured
from pulse_cli.torch.host_copy import Finisher, HostCopy, damage
from pulse_cli.torch.plan import LanePlan, RankPlan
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
    """The leader calls the public methods by name, on every rank at once.

    Without `anchors` there is no group. Then one lane is the `whole` checkpoint, with its side files.
    """

    def __init__(
        self, writer: StreamWriter, threads: Threads, fp8_keep: Sequence[str] | None, orders: Team, anchors: Team | None
    ) -> None:
        self._writer, self._fp8_keep, self._threads = writer, fp8_keep, threads.count
        self._orders, self._anchors, self._finisher = orders, anchors or orders, Finisher(threads.count)
        self.whole = None if anchors else HostCopy(threads, fp8_keep)
        self._lanes: dict[str, _Owned] = {}
        self._has_lost_a_capture, self.view = False, None if fp8_keep is None else FP8_VIEW
        self.plan, self.background = RankPlan(), Background(threads)
        self.anchor_job: AbstractContextManager[AnchorJob] | None = None  # for the leader's own publisher to run

    @property
    def is_damaged(self) -> bool:
        """Then only a whole capture helps."""
        copies = [self.whole] if self.whole else [lane.copy for lane in self._lanes.values()]
        return self._has_lost_a_capture or any(copy.base.was_damaged for copy in copies)

    def advance(self, take: Callable[[], Captured], side_files: dict[str, bytes] | None) -> None:
        """All ranks do this together, and if one fails, all have lost that capture. The leader has the side files."""

        def usable() -> Captured:
            captured = take()
            if self.is_damaged and not captured.is_whole:
                raise damage()
            return captured

        try:
            captured = self._orders.agree(usable)
            made = (
                self._orders.exchange(lambda: self._finisher.finish(captured)) if captured.plan.has_conversions else {}
            )
            changes = Changes(chain(captured.saved.items(), *(own.items() for own in made.values())))
            self._orders.agree(lambda: self._advance(captured.plan, changes, side_files))
        except BaseException:
            self._has_lost_a_capture = True
            raise
        self._has_lost_a_capture = False

    def _advance(self, plan: RankPlan, changes: Changes, side_files: dict[str, bytes] | None) -> None:
        def advance(lane: LanePlan) -> None:
            own = Changes({spec: changes[spec] for spec in lane.specs})
            self._lanes[lane.name].copy.advance(own, {}, lane.path, lane.quantised)

        self.plan = plan
        if self.whole:
            self.whole.advance(changes, side_files or {}, plan.lanes[0].path)
            return
        names = [lane.name for lane in plan.lanes] + ([SIDE_FILES] if side_files is not None else [])
        self._lanes = {name: self._lanes.get(name) or self._new_lane(len(plan.lanes)) for name in names}
        all_of(advance, plan.lanes, self._threads)
        if side_files is not None:
            self._lanes[SIDE_FILES].copy.advance(Changes(), side_files, "")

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

    def upload(self, key: str, is_patch: bool, public: PublicBase | None) -> dict[str, tuple[Upload, _Hashed]]:
        model = open_base(public) if public and self._lanes else None

        def upload(name: str, lane: _Owned) -> tuple[Upload, _Hashed]:
            target, own_key = lane.copy.target, lane_key(key, name)
            if model:
                base = share_of_base(model, target, self.view)
                uploaded = self._writer.upload_version(base, target, own_key, lane.base.threads, is_first=True)
            else:
                uploaded = lane.base.upload(target, own_key, is_patch=is_patch)
            brief = uploaded._replace(info=replace(uploaded.info, tensors=[]), digests=[])
            return brief, _Hashed.of(target, uploaded.digests)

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
    """The base of a version in lanes. Its target is whatever the ranks have last captured."""

    def __init__(self, orders: Team, own: OwnLanes, writer: StreamWriter, threads: Threads, public: str | None) -> None:
        self._orders, self._own, self._writer, self._threads = orders, own, writer, threads
        self._public, self._is_one_store = public, False
        self._head: Version | None = None  # the version that was last fetched, which the next patch applies to
        self._receipt: Receipt | None = None
        self._outlined: tuple[object, RankPlan, Checkpoint] | None = None

    def _on_all(self, method: str, *arguments: object) -> dict[str, Any]:
        self._orders.lead(lambda: (method, arguments))
        shares = self._orders.gather(lambda: getattr(self._own, method)(*arguments))
        return dict(sorted(item for share in shares for item in share.items()))

    def locked(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def receipt(self) -> Receipt | None:
        return self._receipt

    def fingerprint(self, target: object) -> Fingerprint:
        return _fingerprint(list(self._on_all("hash").values()))

    def outline(self, target: object) -> Checkpoint:
        """The target is the side files. The ranks are asked only when those or the plan have changed."""
        if not self._outlined or self._outlined[0] is not target or self._outlined[1] is not self._own.plan:
            files = {path: own for lane in self._on_all("outline").values() for path, own in lane.items()}
            self._outlined = target, self._own.plan, Checkpoint("the model", dict(sorted(files.items())))
        return self._outlined[2]

    def fetch(self, version: Version | None) -> bool:
        """A version that one process wrote, or one of another model, has not these lanes."""
        self._head = version
        if not version or not version.lanes:
            return version is None and self._public is not None
        fetched = self._on_all("fetch", version)
        return all(fetched.values()) and len(fetched) == len(version.lanes)

    def upload(self, target: object, key: str, *, is_patch: bool) -> Upload:
        public = None
        if is_patch and not self._head and self._public:
            outline = replace(self.outline(target), view=self._own.view)
            public, _ = pin_base(self._public, outline, self._writer.gate, self._threads)
        elif is_patch and (head := self._head):
            announce(self._writer.stream.store, Coming(head.id, key, tuple(lane.name for lane in head.lanes)))
        shares: dict[str, tuple[Upload, _Hashed]] = self._on_all("upload", key, is_patch, public)
        whole = _fingerprint([hashed for _, hashed in shares.values()])
        joined = joined_upload(key, {name: upload for name, (upload, _) in shares.items()}, whole)
        if not self._is_one_store:
            self._check_is_one_store(joined.stored)
        return joined._replace(base=public)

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

    def keep(self, target: object, version: Version) -> None:
        self._on_all("keep", version)
        self._receipt = Receipt.of(version)

    def distrust(self, target: object) -> None:
        self._on_all("distrust")

    def anchor_job(self, target: object, version: Version, key: str) -> AbstractContextManager[AnchorJob] | None:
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
