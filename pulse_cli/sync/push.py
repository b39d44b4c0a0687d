import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, replace

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.checkpoints.saves import SaveReader
from pulse_cli.folders.cache import cache_folder
from pulse_cli.folders.pulled_folder import Identity, PulledFolder
from pulse_cli.formats.errors import DamagedError, PulseError
from pulse_cli.formats.stream import StoredObject, Version
from pulse_cli.kernels.words import DecodeError
from pulse_cli.replicas.follower import fingerprint_in
from pulse_cli.replicas.publisher import Published, Writer
from pulse_cli.stores.placement import check_apart
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import opened_stream
from pulse_cli.sync.updating import identity_of, update
from pulse_cli.workers import Progress, Workers

log = logging.getLogger("pulse")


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


def push(
    checkpoint: StrPath,
    url: Url,
    *,
    step: int | None = None,
    anchor_every: int | None = None,
    rewind: bool = False,
    cast: str | None = None,
    keep: Globs = (),
    include: Globs = (),
    exclude: Globs = (),
    training_state: bool = False,
    allow_missing: bool = False,
    sign_key: StrPath | None = None,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> PushResult:
    """Publish a checkpoint as the next version of a stream, which the first push creates.

    Without a `step`, it is the head's plus one. `anchor_every=0` makes no anchor after the first.
    """
    workers = Workers(threads, progress)
    reading = SaveReader(cast, as_globs(keep), as_globs(include), as_globs(exclude), training_state, allow_missing)
    check_apart(checkpoint, url)
    target, left_out = reading.open(checkpoint)
    with opened_stream(url, storage_options) as stream:
        return push_checkpoint(Writer(stream, workers, anchor_every, sign_key), target, step, rewind, left_out)


def push_checkpoint(
    writer: Writer, target: Checkpoint, step: int | None, rewind: bool = False, left_out: Sequence[str] = ()
) -> PushResult:
    """The base of the next push is a copy in the cache, since trainers delete and overwrite theirs."""
    cache = _BaseCache(writer)
    with cache.destination.locked():
        try:
            with cache.filling_meanwhile(target):
                published = writer.publish(target, step, rewind, cache.base_for)
        except DecodeError:
            target.check_unchanged()
            cache.is_suspect = True
            published = writer.publish(target, step, rewind, cache.base_for)
        version = published.version
        if published.info:
            cache.remember(target, version)
        cache.is_suspect = not published.info
        anchor = writer.add_anchor(version, lambda: cache.base_for(version) or target)
    return push_result(writer, published, anchor, left_out)


def push_result(
    writer: Writer, published: Published, anchor: StoredObject | None, left_out: Sequence[str]
) -> PushResult:
    version, info = published.version, published.info
    return PushResult(
        url=writer.stream.url,
        version=version.number,
        step=version.step,
        digest=version.weights,
        pushed=info is not None,
        patch_bytes=version.patch.size if version.patch else None,
        anchor_bytes=anchor.size if anchor else None,
        target_bytes=version.size,
        density=version.changed / max(version.elements, 1),
        left_out=list(left_out),
        notes=info.notes if info else [],
    )


class _BaseCache:
    def __init__(self, writer: Writer) -> None:
        self._stream, self._workers = writer.stream, writer.workers
        self.destination = PulledFolder(cache_folder("bases", self._stream.store), self._workers, keep_previous=False)
        self.is_suspect = False
        self._filling: list[futures.Future[None]] = []

    def base_for(self, version: Version) -> Checkpoint | None:
        futures.wait(self._filling)  # another writer has made the first version
        try:
            update(self._stream, version, self.destination, self._workers, rehash=self.is_suspect)
        except DamagedError as error:
            log.warning("%s; this push sends the whole checkpoint", error)
            return None
        return self.destination.checkpoint()

    @contextlib.contextmanager
    def filling_meanwhile(self, target: Checkpoint) -> Iterator[None]:
        """A first push waits for the link, so its copy is written in that time. Later ones hurry to their commit."""
        if self._stream.versions.raw(1) is not None:
            yield
            return
        self._stream.check_is_free()
        self._stream.store.check_exclusive()
        has_failed = threading.Event()

        def stop_if_failed(*_: object) -> None:
            if has_failed.is_set():
                raise futures.CancelledError

        copy = PulledFolder(self.destination.path, Workers(self._workers.threads, stop_if_failed), keep_previous=False)
        with futures.ThreadPoolExecutor(1) as pool:
            self._filling = [pool.submit(copy.install, target, Identity("", 0, "", 0))]  # `remember` may try again
            try:
                yield
            except BaseException:
                has_failed.set()
                raise

    def remember(self, target: Checkpoint, version: Version) -> None:
        holding, fingerprint = self.destination.holding(), fingerprint_in(version)
        try:
            if holding and holding.fingerprint == fingerprint and self.destination.looks_intact(holding):
                self.destination.confirm(identity_of(version), fingerprint)
            else:
                self.destination.install(replace(target, expected=fingerprint), identity_of(version))
        except (DecodeError, PulseError, OSError) as error:  # the version is committed whatever happens here
            log.warning("no copy was kept as the next base (%s); it will be rebuilt from the stream", error)
