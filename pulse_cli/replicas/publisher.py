"""Adds versions to a stream. A replica holds the base of the next patch, and anchors follow in the background."""

import contextlib
import logging
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError, PulseError
from pulse_cli.formats.stream import NonFinite, StoredObject, Version
from pulse_cli.formats.wording import option
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches.summary import PatchInfo
from pulse_cli.replicas.background import Background
from pulse_cli.replicas.follower import Follower
from pulse_cli.replicas.replica import Receipt, Replica
from pulse_cli.streams.writer import StreamWriter
from pulse_cli.workers import Workers, all_of

log = logging.getLogger("pulse")

_RACES = 5
_MOST_ANCHORS = 3  # under way at once, since each keeps a version of the replica; later ones are owed


@dataclass(frozen=True)
class PushResult:
    """`pushed` is False if the stream's head already was this checkpoint."""

    url: str
    version: int
    step: int
    digest: str
    pushed: bool
    patch_bytes: int | None
    anchor_bytes: int | None
    target_bytes: int
    density: float
    left_out: list[str]
    notes: list[str]
    non_finite: NonFinite | None = None


class Published(NamedTuple):
    """A committed version. `anchor` is done once any anchor that is due for it is in the store too."""

    committed: PushResult
    anchor: Future[StoredObject | None]

    def result(self) -> PushResult:
        """Waits for the anchor, and raises its failure."""
        stored = self.anchor.result()
        return replace(self.committed, anchor_bytes=stored.size if stored else None)

    def result_anyway(self) -> PushResult:
        """The same for a service, to which a failed anchor is only a warning."""
        try:
            return self.result()
        except (PulseError, OSError) as error:
            log.warning("version %d has no anchor (%s); a later one will", self.committed.version, error)
            return self.committed


class Publisher:
    """Leaving its block gives up the anchors that are still under way."""

    def __init__(self, writer: StreamWriter, base: Replica, workers: Workers) -> None:
        self.stream, self._writer, self._base, self.workers = writer.stream, writer, base, workers
        self._follower = Follower(self.stream, base, workers)
        self._background = Background(workers)
        self._anchoring: dict[str, Future[StoredObject | None]] = {}  # by the version's id
        self._owes_anchor = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._background.__exit__(*failure)

    def publish(self, target: Checkpoint, step: int | None, rewind: bool = False) -> Published:
        """Returns once the version is committed. A service goes on to the next without waiting for the anchor."""
        if step is not None and not 0 <= step < 1 << 62:
            raise InputError(f"a step cannot be {step}")
        with self._base.locked():
            try:
                version, info = self._add_version(target, step, rewind)
            except DecodeError:  # the base is not what it should be
                self._base.distrust()
                target.check_unchanged()
                version, info = self._add_version(target, step, rewind)
            if info is None and version.anchor_due and not self._is_anchored(version):
                self._base.distrust()  # it may be why the anchor is missing
            return Published(self._result(version, info), self._start_anchor(version, target))

    def _add_version(self, target: Checkpoint, step: int | None, rewind: bool) -> tuple[Version, PatchInfo | None]:
        """The info is None if the head already was this checkpoint."""
        for _ in range(_RACES):
            head, number = self._head(rewind)
            if head and step is not None and step <= head.step:
                if step == head.step and self._is_repeat(target, head, rewind):
                    return head, None
                if not rewind:
                    raise ConflictError(
                        f"step {step} does not advance {self.stream.url}, which is at step {head.step}",
                        hint=f"if the trainer restarted from an earlier step, add {option('rewind', True)}",
                    )
            if head:
                self._writer.check_may_follow(head)
            if outcome := self._race_for(number, head, target, step):
                return outcome
        raise ConflictError(f"other pushes to {self.stream.url} keep coming first")

    def _is_repeat(self, target: Checkpoint, head: Version, rewind: bool) -> bool:
        pushed, held = fingerprint_of(target, self.workers), self._base.receipt()
        if pushed.weights != head.weights or (rewind and pushed.files != head.files):
            return False
        if pushed.files != head.files:
            hint = f"{option('rewind', True)} publishes them"
            log.warning("step %d has these tensors already, but other files; %s", head.step, hint)
        elif not held or held.fingerprint != pushed:  # it spares a restarted trainer the download
            self._keep_as_base(target, head)
        return True

    def _head(self, rewind: bool) -> tuple[Version | None, int]:
        """The last sound version, and the next number. A rewind may pass over damaged records."""
        stream, held = self.stream, self._base.receipt()
        if held:  # the URL is known to be right, so the probe need not wait
            asks = (lambda: stream.last_number(held.identity.number), stream.store.check_exclusive)
            last = all_of(lambda ask: ask(), asks, len(asks))[0] or 0
        else:
            last = stream.last_number() or 0
        if not last:
            stream.check_is_free()
        stream.store.check_exclusive()
        for number in range(last, 0, -1):
            try:
                return stream.versions.get(number), last + 1
            except DamagedError as error:
                if not rewind:
                    error.hint = f"{option('rewind', True)} starts afresh after it"
                    raise
        return None, last + 1

    def _race_for(
        self, number: int, head: Version | None, target: Checkpoint, step: int | None
    ) -> tuple[Version, PatchInfo | None] | None:
        """None if another writer has taken the number."""
        base = self._fetch_base(head) if head and head.number + 1 == number else None
        with Background(self.workers.quietly()) as beside:
            # A whole checkpoint waits for the link, so the next base is written in that time.
            copying = None if base else beside.submit(lambda: self._base.stage_published(target, beside.workers))
            upload = self._writer.upload_version(base, target, number, self.workers)
            stored, info = upload.stored, upload.info
            if head and step is None and base and info.files_digest == head.files:
                self._writer.discard(stored)
                return head, None
            is_anchored = head is not None and self._is_anchored(head)
            version = self._writer.describe(head, number, step, upload, is_head_anchored=is_anchored)
            if self._is_owing() and not version.anchor:
                version = replace(version, anchor_due=True)
            if not self._writer.commit(version):
                self._writer.discard(stored)
                return None
            if version.non_finite:
                log.warning("step %d is published with %s", version.step, version.non_finite)
            self._owes_anchor = False
            self._keep_as_base(target, version, copying)
            return version, info

    def _fetch_base(self, version: Version) -> Checkpoint | None:
        """After a restart, or another writer's push, it comes from the stream."""
        try:
            self._follower.commit(self._follower.stage_version(version))
        except DamagedError as error:
            log.warning("%s; this push sends the whole checkpoint", error)
            return None
        base = self._base.checkpoint()
        return base and replace(base, expected=version.fingerprint)

    def _keep_as_base(self, target: Checkpoint, version: Version, copying: Future[None] | None = None) -> None:
        try:
            if copying:
                copying.result()
            else:
                self._base.stage_published(target, self.workers)
            self._base.commit(Receipt.of(version))
        except (DecodeError, PulseError, OSError) as error:  # the version is committed whatever happens here
            log.warning("no copy was kept as the next base (%s); it will be rebuilt from the stream", error)

    def _is_anchored(self, version: Version) -> bool:
        if (anchor := self._anchoring.get(version.id)) and not anchor.done():
            return True
        try:
            return self.stream.anchor_of(version) is not None
        except DamagedError:
            return False

    def _is_owing(self) -> bool:
        """Whether an anchor has failed that later versions have counted on."""
        for version_id, anchor in list(self._anchoring.items()):
            if anchor.done():
                self._owes_anchor |= anchor.exception() is not None
                del self._anchoring[version_id]
        return self._owes_anchor

    def _start_anchor(self, version: Version, target: Checkpoint) -> Future[StoredObject | None]:
        under_way = {key: anchor for key, anchor in self._anchoring.items() if not anchor.done()}
        if version.id in under_way:
            return under_way[version.id]
        settled = Future[StoredObject | None]()
        try:
            stored = self.stream.anchor_of(version)
        except DamagedError as error:  # its record's place is taken for good, so the next version gets the anchor
            settled.set_exception(error)
            return settled
        if stored or not version.anchor_due or len(under_way) >= _MOST_ANCHORS:
            settled.set_result(stored)
            return settled
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(self._base.frozen()) if self._fetch_base(version) else target
            anchor = self._anchoring[version.id] = self._background.submit(lambda: self._add_anchor(version, source))
            thaw = stack.pop_all()
        anchor.add_done_callback(lambda _: thaw.close())
        return anchor

    def _add_anchor(self, version: Version, source: Checkpoint) -> StoredObject | None:
        try:
            return self._writer.add_anchor(version, source, self._background.workers)
        except DecodeError:
            raise DamagedError(f"{source.label} is not version {version.number}, so it gives no anchor") from None

    def _result(self, version: Version, info: PatchInfo | None) -> PushResult:
        return PushResult(
            url=self.stream.url,
            version=version.number,
            step=version.step,
            digest=version.weights,
            pushed=info is not None,
            patch_bytes=version.patch.size if version.patch else None,
            anchor_bytes=version.anchor.size if version.anchor else None,
            target_bytes=version.size,
            density=version.changed / max(version.elements, 1),
            left_out=[],
            notes=info.notes if info else [],
            non_finite=version.non_finite,
        )
