"""What a publisher makes its patches against: one replica, or the lanes of many ranks."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol, TypeVar

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError, PulseError
from pulse_cli.formats.stream import StoredObject, Version
from pulse_cli.kernels.words import DecodeError
from pulse_cli.pools import Threads
from pulse_cli.replicas.background import Background
from pulse_cli.replicas.follower import Follower
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import Receipt, Replica
from pulse_cli.streams.public_bases import check_is_public, pin_base
from pulse_cli.streams.writer import StreamWriter, Upload

T_contra = TypeVar("T_contra", contravariant=True)

AnchorJob = Callable[[Threads], StoredObject]

log = logging.getLogger("pulse")


class Base(Protocol[T_contra]):
    """`target` is what is being published."""

    def locked(self) -> AbstractContextManager[None]: ...

    def receipt(self) -> Receipt | None: ...

    def fingerprint(self, target: T_contra) -> Fingerprint: ...

    def outline(self, target: T_contra) -> Checkpoint | None:
        """Its weights need not be there. None for what has passed the gate before."""

    def fetch(self, version: Version | None) -> bool:
        """Become this version, or without one what a new stream starts from. False if that cannot be."""

    def upload(self, target: T_contra, key: str, *, is_patch: bool) -> Upload:
        """Raises DecodeError, with nothing left in the store, if the base is not what it should be."""

    def keep(self, target: T_contra, version: Version) -> None:
        """Become the target, which is committed as this version."""

    def distrust(self, target: T_contra) -> None:
        """Raises if the target is no more to be trusted than the base."""

    def anchor_job(self, target: T_contra, version: Version, key: str) -> AbstractContextManager[AnchorJob] | None:
        """It may run in the background until its block is left, whatever is published meanwhile."""


class ReplicaBase:
    def __init__(self, writer: StreamWriter, replica: Replica, threads: Threads, public: str | None = None) -> None:
        """A new stream starts from the `public` model, if one is named."""
        check_is_public(public)
        self._public, self._is_first = public, False
        self._writer, self._replica, self.threads = writer, replica, threads
        # A dry run must leave the replica a base for the real push, so it only refers to what it has published.
        self._keeper = MemoryReplica(replica.label, threads) if writer.stream.store.is_rehearsal else replica
        self._beside = contextlib.ExitStack()
        self._copying: Future[None] | None = None

    def receipt(self) -> Receipt | None:
        return self._replica.receipt()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._replica.locked():
            try:
                yield
            finally:
                self._stop_copying()

    def fingerprint(self, target: Checkpoint) -> Fingerprint:
        return fingerprint_of(target, self.threads)

    def outline(self, target: Checkpoint) -> Checkpoint:
        return target

    def fetch(self, version: Version | None) -> bool:
        self._stop_copying()
        self._is_first = version is None
        if version is None:
            return self._public is not None
        follower = Follower(self._writer.stream, self._replica, self.threads)
        try:
            follower.commit(follower.stage_version(version))
        except DamagedError as error:
            log.warning("%s; this push sends the whole checkpoint", error)
            return False
        self._fetched = version.fingerprint
        return True

    def upload(self, target: Checkpoint, key: str, *, is_patch: bool) -> Upload:
        self._stop_copying()
        if is_patch and self._is_first and self._public:
            pinned, view = pin_base(self._public, target, self._writer.gate, self.threads)
            return self._writer.upload_version(view, target, key, self.threads, is_first=True)._replace(base=pinned)
        if is_patch and (base := self._replica.checkpoint()):
            return self._writer.upload_version(replace(base, expected=self._fetched), target, key, self.threads)
        # A whole checkpoint waits for the link, so the next base is written in that time.
        beside = self._beside.enter_context(Background(self.threads.quietly()))
        self._copying = beside.submit(lambda: self._keeper.stage_published(target, beside.threads))
        return self._writer.upload_version(None, target, key, self.threads)

    def keep(self, target: Checkpoint, version: Version) -> None:
        try:
            if self._copying:
                self._copying.result()
            else:
                self._keeper.stage_published(target, self.threads)
            self._keeper.commit(Receipt.of(version))
            self._replica = self._keeper
        except (DecodeError, PulseError, OSError) as error:  # the version is committed whatever happens here
            log.warning("no copy was kept as the next base (%s); it will be rebuilt from the stream", error)
        self._stop_copying()

    def distrust(self, target: Checkpoint) -> None:
        self._replica.distrust()
        target.check_unchanged()

    def anchor_job(self, target: Checkpoint, version: Version, key: str) -> AbstractContextManager[AnchorJob] | None:
        """A version in lanes needs its anchor in lanes, which only its group can make."""
        if version.lanes:
            return None
        return self._job(
            self._replica.frozen() if self.fetch(version) else contextlib.nullcontext(target), version, key
        )

    @contextlib.contextmanager
    def _job(self, frozen: AbstractContextManager[Checkpoint], version: Version, key: str) -> Iterator[AnchorJob]:
        with frozen as source:
            yield lambda threads: self._writer.upload_anchor(
                replace(source, expected=version.fingerprint), key, threads
            )

    def _stop_copying(self) -> None:
        self._copying = None
        self._beside.close()
