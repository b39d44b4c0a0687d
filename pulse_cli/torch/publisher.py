import atexit
import contextlib
import logging
import threading
import weakref
from concurrent.futures import Future
from dataclasses import replace
from typing import Self

import torch.distributed as dist

from pulse_cli.checkpoints.casting import check_cast
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.replicas import publisher
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.publisher import Published, PushResult
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import opened_stream
from pulse_cli.streams.writer import StreamWriter
from pulse_cli.torch.capture import WEIGHTS_FILE, Capture, with_captured
from pulse_cli.torch.fp8_source import Fp8Source
from pulse_cli.torch.lora import ADAPTER_FILE, adapter_files
from pulse_cli.torch.outbox import Outbox, Parcel
from pulse_cli.torch.side_files import SideFiles, read_side_files, with_own_config
from pulse_cli.torch.tensors import Weights
from pulse_cli.workers import Workers

log = logging.getLogger("pulse")


class Publisher:
    """Publishes a model from memory, as `pulse push` does from disk.

    It keeps two copies of the published weights: one beside the model, and one on the host.
    With `cast="fp8"` those are BF16, and the host also holds the FP8 view, which the sender's thread makes.
    Under torch.distributed every rank may call it, and with sharded weights must; only `rank` uploads.

    With `keep_going`, training never waits for the store or fails with it. The newest weights are
    published when it is back, and only `flush` and `close` raise if they cannot be.
    """

    def __init__(
        self,
        url: Url,
        *,
        files: SideFiles = (),
        cast: str | None = "bf16",
        keep: Globs = (),
        lora: str = "merged",
        refuse_nan: bool = False,
        anchor_every: int | None = None,
        sign_key: StrPath | None = None,
        max_pending: int = 2,
        keep_going: bool = False,
        rank: int = 0,
        storage_options: StorageOptions | None = None,
        threads: int | None = None,
    ) -> None:
        check_cast(cast, as_globs(keep))
        if max_pending < 1:
            raise InputError("max_pending must be 1 or more")
        self._cast, self._rank, self._lora = cast, rank, lora
        self._path = ADAPTER_FILE if lora == "adapter" else WEIGHTS_FILE
        self._given, self._files = read_side_files(files), dict[str, bytes]()
        workers = Workers(threads)
        self._capture = Capture(cast, as_globs(keep), workers.threads, lora)
        self._fp8 = Fp8Source(as_globs(keep), workers) if cast == "fp8" else None
        self._base, self._latest = MemoryReplica("the published weights", workers), NOTHING  # the last capture
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(opened_stream(url, storage_options))
            writer = StreamWriter(stream, anchor_every, sign_key, refuse_nan)
            self._publisher = stack.enter_context(publisher.Publisher(writer, self._base, workers))
            self._outbox = stack.enter_context(contextlib.closing(Outbox(self._send, max_pending, keep_going)))
            self._resources = stack.pop_all()
        self._lock, self._is_closed = threading.Lock(), False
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
            self._capture.assist(weights)
            return None
        with self._lock:
            try:
                self._outbox.make_room()
            except Exception:
                self._capture.assist(weights)  # the other ranks are waiting for this one
                self._recover_from_damage()
                raise
            try:
                captured = self._capture.take(weights)
                self._files = self._files or self._side_files(weights)
                return self._outbox.put(Parcel(captured, step, rewind))
            except BaseException:
                self._capture.reset()
                raise

    def flush(self) -> None:
        """Wait for all uploads, and raise the first that failed."""
        with self._lock:
            try:
                self._outbox.flush()
            finally:
                self._recover_from_damage()

    def close(self) -> None:
        self._is_closed = True
        with self._resources:
            self.flush()

    def _side_files(self, weights: Weights) -> dict[str, bytes]:
        if self._lora == "adapter":
            return adapter_files(weights) | self._given
        return with_own_config(weights, self._given, self._cast)

    def _send(self, parcel: Parcel) -> Published:
        if parcel.captured is not None:
            if self._fp8:
                self._latest = self._fp8.version(self._latest, parcel.captured, self._files)
            else:
                self._latest = with_captured(self._latest, parcel.captured, self._files, self._path)
            parcel.captured = None
        target = replace(self._latest, last_check=self._check_undamaged)
        published = self._publisher.publish(target, parcel.step, parcel.rewind)
        if self._base.committed.files is target.files:
            self._base.fold()
            self._latest = self._base.committed
        return published

    def _check_undamaged(self) -> None:
        """Captures are deltas over the base's memory, so they share its damage."""
        if self._base.was_damaged:
            raise PulseError("the host's copy of the weights is damaged", hint="publish again; check the host's memory")

    def _recover_from_damage(self) -> None:
        if self._base.was_damaged:
            with contextlib.suppress(PulseError):
                self._outbox.flush()
            self._capture.reset()
            self._base.was_damaged = False


def _flush_at_exit(reference: "weakref.ref[Publisher]") -> None:
    try:
        if publisher := reference():
            publisher.flush()
    except Exception as error:
        log.warning("the last upload failed: %s", error)
