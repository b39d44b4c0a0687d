import atexit
import logging
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Self

import torch.distributed as dist

from pulse_cli.checkpoints.casting import check_cast
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.stream import Version
from pulse_cli.patches.updates import folded
from pulse_cli.replicas.follower import fingerprint_in
from pulse_cli.replicas.publisher import Writer
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Stream
from pulse_cli.sync.push import PushResult, push_result
from pulse_cli.torch.capture import Capture, Captured, with_captured
from pulse_cli.torch.hosting import NOTHING, host
from pulse_cli.torch.side_files import SideFiles, read_side_files, with_own_config
from pulse_cli.torch.tensors import Weights
from pulse_cli.workers import Workers

log = logging.getLogger("pulse")


class Publisher:
    """Publishes a model from memory, as `pulse push` does from disk.

    It keeps two copies of the published weights: one beside the model, and one on the host.
    Under torch.distributed every rank may call it, and with sharded weights must; only `rank` uploads.
    """

    def __init__(
        self,
        url: Url,
        *,
        files: SideFiles = (),
        cast: str | None = "bf16",
        keep: Globs = (),
        anchor_every: int | None = None,
        sign_key: StrPath | None = None,
        max_pending: int = 2,
        rank: int = 0,
        storage_options: StorageOptions | None = None,
        threads: int | None = None,
    ) -> None:
        check_cast(cast, as_globs(keep))
        if max_pending < 1:
            raise InputError("max_pending must be 1 or more")
        self._cast, self._rank, self._max_pending = cast, rank, max_pending
        self._given, self._files = read_side_files(files), dict[str, bytes]()
        self._store, workers = open_store(url, storage_options), Workers(threads)
        self._writer = Writer(Stream(self._store), workers, anchor_every, sign_key)
        self._capture = Capture(cast, as_globs(keep), workers.threads)
        self._uploader = ThreadPoolExecutor(1, "pulse-publish")
        self._pending: deque[Future[PushResult]] = deque()
        self._lock, self._is_closed = threading.Lock(), False
        self._base = self._latest = NOTHING  # as last committed, and as last captured
        # `atexit` would be too late: by then thread pools refuse the work of an upload.
        getattr(threading, "_register_atexit", atexit.register)(_flush_at_exit, weakref.ref(self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            self.close()
        except Exception as error:
            if failure is None:
                raise
            log.warning("the last upload failed too: %s", error)

    def publish(self, weights: Weights, step: int | None = None, *, rewind: bool = False) -> Future[PushResult] | None:
        """Returns once the weights are captured, and waits first if `max_pending` uploads are under way.

        An earlier upload's failure is raised here, before anything is captured: call again to go on.
        Ranks that do not upload get None.
        """
        if self._is_closed:
            raise InputError("this publisher is closed")
        if dist.is_available() and dist.is_initialized() and dist.get_rank() != self._rank:
            Capture.assist(weights)
            return None
        with self._lock:
            try:
                self._reap(self._max_pending - 1)
            except Exception:
                Capture.assist(weights)  # the other ranks are waiting for this one
                raise
            try:
                captured = self._capture.take(weights)
                self._files = self._files or with_own_config(weights, self._given, self._cast)
                future = Future[PushResult]()
                future.set_running_or_notify_cancel()  # later captures build on it, so it cannot be cancelled
                self._uploader.submit(self._settle, future, captured, step, rewind)
                self._pending.append(future)
            except BaseException:
                self._capture.reset()
                raise
            return future

    def flush(self) -> None:
        """Wait for all uploads, and raise the first that failed."""
        with self._lock:
            self._reap(0)

    def close(self) -> None:
        self._is_closed = True
        with self._store, self._uploader:
            self.flush()

    def _reap(self, left: int) -> None:
        while self._pending and (len(self._pending) > left or self._pending[0].done()):
            self._pending[0].exception()  # it stays in the queue if the wait is interrupted
            self._pending.popleft().result()

    def _settle(self, future: Future[PushResult], captured: Captured, step: int | None, rewind: bool) -> None:
        try:
            future.set_result(self._upload(captured, step, rewind))
        except Exception as error:
            future.set_exception(error)

    def _upload(self, captured: Captured, step: int | None, rewind: bool) -> PushResult:
        self._latest = with_captured(self._latest, captured, self._files)
        published = self._writer.publish(self._latest, step, rewind, self._base_for)
        version = published.version
        self._base, self._latest = NOTHING, folded(self._latest)
        if published.info or fingerprint_of(self._latest, self._writer.workers) == fingerprint_in(version):
            self._base = replace(self._latest, expected=fingerprint_in(version))
        anchor = self._writer.add_anchor(version, lambda: self._base_for(version) or self._latest)
        return push_result(self._writer, published, anchor, ())

    def _base_for(self, version: Version) -> Checkpoint | None:
        """After a restart, or another writer's push, the base comes from the stream."""
        if self._base.expected == fingerprint_in(version):
            return self._base
        try:
            return host(self._writer.stream, version, self._base, self._writer.workers)[0]
        except DamagedError as error:
            log.warning("%s; this version is sent whole", error)
            return None


def _flush_at_exit(reference: "weakref.ref[Publisher]") -> None:
    try:
        if publisher := reference():
            publisher.flush()
    except Exception as error:
        log.warning("the last upload failed: %s", error)
