"""Adds versions to a stream. Each is a patch against a base, and anchors follow in the background."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Generic, NamedTuple, Self, TypeVar

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError, PulseError
from pulse_cli.formats.stream import NonFinite, StoredObject, Version
from pulse_cli.formats.wording import option
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches.summary import PatchInfo
from pulse_cli.pools import Threads, all_of
from pulse_cli.replicas.background import Background
from pulse_cli.replicas.bases import AnchorJob, Base
from pulse_cli.streams.outlines import names_digest, stored_outline
from pulse_cli.streams.writer import StreamWriter

log = logging.getLogger("pulse")

T = TypeVar("T")

_RACES = 5
_MOST_ANCHORS = 3  # under way at once, since each keeps a version of the base; later ones are owed


class Rewind(IntEnum):
    """On whose word a version may have a step that does not advance."""

    NO = 0
    RESTART = 1  # the trainer has gone back by itself, which lifts no hold
    ON_PURPOSE = 2
    ROLLBACK = 3

    @classmethod
    def asked(cls, is_asked: bool) -> "Rewind":
        return cls.ON_PURPOSE if is_asked else cls.NO


@dataclass(frozen=True)
class PushResult:
    """`pushed` is False if the stream's head already was this checkpoint. A `dry_run` says what would be."""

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
    dry_run: bool = False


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


class VersionWriter(Generic[T]):
    """Leaving its block gives up the anchors that are still under way."""

    def __init__(self, writer: StreamWriter, base: Base[T], threads: Threads) -> None:
        self.stream, self._writer, self._base, self.threads = writer.stream, writer, base, threads
        self.gate, self.check_is_not_held = writer.gate, writer.check_is_not_held
        self._background = Background(threads)
        self._anchoring: dict[str, Future[StoredObject | None]] = {}  # by the version's id
        self._owes_anchor = False
        self._is_dry = self.stream.store.is_rehearsal
        self._rehearsed: Checkpoint | None = None  # the last outline of a dry run, which stores no manifest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._background.__exit__(*failure)

    def publish(
        self, target: T, step: int | None, rewind: Rewind = Rewind.NO, meta: dict[str, str] | None = None
    ) -> Published:
        """Returns once the version is committed. A service goes on to the next without waiting for the anchor.

        `meta` is what `checked_meta` gives.
        """
        if step is not None and not 0 <= step < 1 << 62:
            raise InputError(f"a step cannot be {step}")
        with self._base.locked():
            try:
                version, info = self._add_version(target, step, rewind, meta or {})
            except DecodeError:  # the base is not what it should be
                self._base.distrust(target)
                version, info = self._add_version(target, step, rewind, meta or {})
            if info is None and version.anchor_due and not self._is_anchored(version):
                self._base.distrust(target)  # it may be why the anchor is missing
            return Published(self._result(version, info), self._start_anchor(version, target))

    def _add_version(
        self, target: T, step: int | None, rewind: Rewind, meta: dict[str, str]
    ) -> tuple[Version, PatchInfo | None]:
        """The info is None if the head already was this checkpoint."""
        for _ in range(_RACES):
            head, number = self._head(rewind)
            if head and rewind < Rewind.ON_PURPOSE:
                self._writer.check_is_not_held(head)
            # A hold begins and ends with a version, also where the weights stay the same.
            is_needed = head is None or rewind is Rewind.ROLLBACK or self.stream.is_held(head)
            if head and step is not None and step <= head.step:
                pushed = self._base.fingerprint(target) if step == head.step else None
                if pushed == head.fingerprint and not is_needed and meta in ({}, head.meta):
                    self._keep_repeated(target, head)
                    return head, None
                if not rewind and not (pushed and pushed.weights == head.weights):  # or only its files are mended
                    raise ConflictError(
                        f"step {step} does not advance {self.stream.url}, which is at step {head.step}",
                        hint=f"if the trainer restarted from an earlier step, add {option('rewind', True)}",
                    )
            if head:
                self._writer.check_may_follow(head)
            if outcome := self._race_for(number, head, target, step, meta, is_needed or step is not None):
                return outcome
        raise ConflictError(f"other pushes to {self.stream.url} keep coming first")

    def _keep_repeated(self, target: T, head: Version) -> None:
        """It spares a restarted trainer the download of its base."""
        if not (held := self._base.receipt()) or held.fingerprint != head.fingerprint:
            self._base.keep(target, head)

    def _head(self, rewind: Rewind) -> tuple[Version | None, int]:
        """The last sound version, and the next number. A rewind on purpose may pass over damaged records."""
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
                if rewind < Rewind.ON_PURPOSE:
                    error.hint = f"{option('rewind', True)} starts afresh after it"
                    raise
        return None, last + 1

    def _race_for(
        self, number: int, head: Version | None, target: T, step: int | None, meta: dict[str, str], is_needed: bool
    ) -> tuple[Version, PatchInfo | None] | None:
        """None if another writer has taken the number."""
        names = self._checked_names(target, head)
        is_patch = (head.number if head else 0) + 1 == number and self._base.fetch(head)
        key = self._writer.new_key(number, "patch" if is_patch else "anchor")
        upload = self._base.upload(target, key, is_patch=is_patch)
        if head and not is_needed and is_patch and upload.info.files_digest == head.files:
            if meta in ({}, head.meta):
                self._writer.discard(upload.stored)
                return head, None
            step = head.step  # new notes make no new step
        if upload.base and 2 * upload.stored.size > upload.info.target_bytes:
            log.warning("%s is far from these weights, so it saves little; is it the right base?", upload.base.url)
        is_anchored = head is not None and self._is_anchored(head)
        version = self._writer.describe(head, number, step, upload, is_head_anchored=is_anchored)
        if head and not meta and (version.step, version.weights) == (head.step, head.weights):
            meta = head.meta  # only its files are mended
        version = replace(version, names=names, meta=meta)
        if self._is_owing() and not version.anchor:
            version = replace(version, anchor_due=True)
        if not self._writer.commit(version):
            self._writer.discard(upload.stored)
            return None
        if version.non_finite:
            verb = "would be" if self._is_dry else "is"
            log.warning("step %d %s published with %s", version.step, verb, version.non_finite)
        if self._is_dry:
            self._rehearsed = self._base.outline(target)
        self._owes_anchor = False
        self._base.keep(target, version)
        return version, upload.info

    def _checked_names(self, target: T, head: Version | None) -> str | None:
        """The gate looks at the tensors whenever they are not the head's."""
        if (outline := self._base.outline(target)) is None:
            return None
        if (names := names_digest(outline)) != (head and head.names):
            self.gate.check_tensors(outline, partial(self._outline_of, head))
        return names

    def _outline_of(self, head: Version | None) -> Checkpoint | None:
        return self._rehearsed or (stored_outline(self.stream.store, head) if head else None)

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

    def _start_anchor(self, version: Version, target: T) -> Future[StoredObject | None]:
        under_way = {key: anchor for key, anchor in self._anchoring.items() if not anchor.done()}
        if version.id in under_way:
            return under_way[version.id]
        settled = Future[StoredObject | None]()
        try:
            stored = self.stream.anchor_of(version)
        except DamagedError as error:  # its record's place is taken for good, so the next version gets the anchor
            settled.set_exception(error)
            return settled
        is_due = not stored and version.anchor_due and len(under_way) < _MOST_ANCHORS
        job = self._base.anchor_job(target, version, self._writer.new_key(version.number, "anchor")) if is_due else None
        if job is None:
            settled.set_result(stored)
            return settled
        self._anchoring[version.id] = self._background.submit_within(job, partial(self._add_anchor, version))
        return self._anchoring[version.id]

    def _add_anchor(self, version: Version, upload: AnchorJob) -> StoredObject | None:
        try:
            return self._writer.commit_anchor(version, upload(self._background.threads))
        except DecodeError:
            raise DamagedError(f"the copy of version {version.number} is damaged, so it gives no anchor") from None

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
            dry_run=self._is_dry,
        )
