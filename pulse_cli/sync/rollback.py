"""Makes an earlier version the new head, by a patch that leads back to it, and holds the stream there."""

import contextlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from pulse_cli import staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError, InputError, PulseError
from pulse_cli.formats.stream import Version, lane_key
from pulse_cli.formats.wording import option
from pulse_cli.kernels.words import DecodeError
from pulse_cli.pools import Progress, Threads
from pulse_cli.replicas.follower import Follower
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.replicas.version_writer import Rewind, VersionWriter
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, Stream
from pulse_cli.streams.writer import StreamWriter, Upload, joined_upload, opened_writer

log = logging.getLogger("pulse")


@dataclass(frozen=True)
class RollbackResult:
    """`version` is the new head, and has the files of version `restored`. Nothing is `pushed` if it was held there."""

    url: str
    version: int
    step: int
    digest: str
    restored: int
    pushed: bool
    patch_bytes: int | None


def rollback(
    url: Url,
    *,
    step: int | None = None,
    version: int | None = None,
    tag: str | None = None,
    sign_key: StrPath | None = None,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> RollbackResult:
    """Publish an earlier version again, with its own step, as the new head. It needs temporary room for two copies.

    Publishers are then refused until `resume`, or until one rewinds on purpose.
    On a signed stream, it builds only on records that `sign_key` or a key in `trust` has signed.
    """
    if [step, version, tag].count(None) != 2:
        raise InputError(f"give one of {option('step')}, {option('version')} and {option('tag')}")
    pool = Threads(threads, progress)
    with opened_writer(url, storage_options, sign_key, trust) as writer:
        old = writer.stream.select_to_keep(step=step, number=version, tag=tag)
        head = writer.stream.require_head()
        if (old.files, old.step) == (head.files, head.step) and writer.stream.is_held(head):
            return RollbackResult(writer.stream.url, head.number, head.step, head.weights, old.number, False, None)
        with VersionWriter(writer, _Head(writer, pool), pool) as publisher:
            done = publisher.publish(old, old.step, Rewind.ROLLBACK, old.meta).committed
        _warn_of_tags(writer.stream)
    return RollbackResult(done.url, done.version, done.step, done.digest, old.number, True, done.patch_bytes)


@dataclass(frozen=True)
class ResumeResult:
    """`version` and `step` are the head's. `resumed` is False if the stream was not held."""

    url: str
    version: int
    step: int
    resumed: bool


def resume(
    url: Url, *, sign_key: StrPath | None = None, trust: Keys = (), storage_options: StorageOptions | None = None
) -> ResumeResult:
    """Lift the hold of a rollback, so that publishers go on from the restored version."""
    with opened_writer(url, storage_options, sign_key, trust) as writer:
        head = writer.stream.require_head()
        if is_held := writer.stream.is_held(head):
            writer.check_may_follow(head)
            writer.commit_resume(head)
        return ResumeResult(writer.stream.url, head.number, head.step, is_held)


def _warn_of_tags(stream: Stream) -> None:
    with contextlib.suppress(PulseError):  # the rollback is done, whatever happens here
        head = stream.require_head()
        for name, tag in stream.tags().tags.items():
            if stream.is_abandoned(stream.versions.get(tag.version), head):
                message = "the tag %s still names the abandoned version %d, so its workers are not ready; move it"
                log.warning(message, name, tag.version)


class _Head:
    """The publisher's base, where the target is an earlier version. Both are rebuilt from the stream, lane by lane."""

    def __init__(self, writer: StreamWriter, threads: Threads) -> None:
        self._writer, self._threads, self._is_usable = writer, threads, True

    def locked(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def receipt(self) -> None:
        return None

    def fingerprint(self, target: Version) -> Fingerprint:
        return target.fingerprint

    def outline(self, target: Version) -> None:
        return None

    def fetch(self, version: Version | None) -> bool:
        self._head = version
        return version is not None and self._is_usable

    def upload(self, target: Version, key: str, *, is_patch: bool) -> Upload:
        """A group of ranks can follow the result, and go on from it, only if it has their lanes."""
        head, names = self._head if is_patch else None, [lane.name for lane in target.lanes]
        if not names or (head and names != [lane.name for lane in head.lanes]):
            upload = self._between(head, target, key)
        else:
            lanes = {
                name: self._between(head and head.lane(name), target.lane(name) or target, lane_key(key, name))
                for name in names
            }
            upload = joined_upload(key, lanes, target.fingerprint)
        return upload._replace(restores=target.number, non_finite=target.non_finite)

    def keep(self, target: Version, version: Version) -> None:
        """Nothing comes after it."""

    def distrust(self, target: Version) -> None:
        self._is_usable = False

    def anchor_job(self, target: Version, version: Version, key: str) -> None:
        """An anchor that is due is left to the next push, so that a rollback is quick."""

    def _between(self, head: Version | None, target: Version, key: str) -> Upload:
        with self._rebuilt(target, None) as old, contextlib.ExitStack() as stack:
            try:
                base = stack.enter_context(self._rebuilt(head, old)) if head else None
            except DamagedError as error:
                log.warning("%s; the rollback sends the whole checkpoint", error)
                raise DecodeError(str(error)) from None
            return self._writer.upload_version(base, old, key, self._threads)

    @contextlib.contextmanager
    def _rebuilt(self, version: Version, seed: Checkpoint | None) -> Iterator[Checkpoint]:
        with staging.workspace() as folder:
            copy = PulledFolder(folder / "copy", self._threads, keep_previous=False)
            follower = Follower(self._writer.stream, copy, self._threads)
            with copy.locked():
                follower.commit(follower.stage_version(version, lambda: [seed] if seed else []))
            yield replace(copy.checkpoint() or NOTHING, expected=version.fingerprint)
