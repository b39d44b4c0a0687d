import atexit
import contextlib
import ctypes
import logging
import os
import sys
import threading
import weakref
from concurrent.futures import Future
from functools import partial
from typing import Self

import torch.distributed as dist

from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.fleet.workers import Demand, Fleet
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.pools import Threads
from pulse_cli.replicas.version_writer import PushResult, Rewind
from pulse_cli.saves.gate import Gate
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.meta import Meta
from pulse_cli.streams.public_bases import check_is_public
from pulse_cli.streams.stream import opened_stream
from pulse_cli.streams.writer import StreamWriter
from pulse_cli.torch.sender import Sender, Settings
from pulse_cli.weights.side_files import SideFiles, read_side_files
from pulse_cli.weights.source import Saving, Yielding
from pulse_cli.weights.wrappers import policy_in

log = logging.getLogger("pulse")

_awaited: set["Publisher"] = set()  # by other ranks or by the exit code, so each lasts even if it is dropped


class Publisher:
    """Publishes a model from memory, as `pulse push` does from disk.

    It takes a module, a state dict, or any iterator of names and tensors. It keeps two copies of the published
    weights on the host, and nothing on the device. `mirror="device"` moves one of them there, which is faster.
    With `cast="fp8"` those are BF16, and the host also holds the FP8 view, which the sender's thread makes.
    Under torch.distributed every rank may call it, and with sharded weights must; only `rank` uploads.
    With a `group`, all its ranks must make, call and close it, and each keeps and uploads only its share.

    With `keep_going`, training never waits for the store or fails with it. The newest weights are
    published when it is back, and only `flush` and `close` raise if they cannot be.
    With `base`, such as hf://org/model, a new stream starts from that model, and gets no first anchor.
    With `max_lag`, each `publish` ends with `wait_until_served`. `workers` and `timeout` are the defaults of that.
    """

    def __init__(
        self,
        url: Url,
        *,
        files: SideFiles = (),
        cast: str | None = "bf16",
        keep: Globs = (),
        lora: str = "merged",
        allow_files: Globs = (),
        allow_secrets: Globs = (),
        allow_missing: bool = False,
        allow_nan: bool = False,
        refuse_nan: bool = False,
        anchor_every: int | None = None,
        sign_key: StrPath | None = None,
        max_pending: int = 2,
        keep_going: bool = False,
        rank: int = 0,
        group: dist.ProcessGroup | None = None,
        storage_options: StorageOptions | None = None,
        threads: int | None = None,
        base: str | None = None,
        mirror: str = "host",
        max_lag: int | None = None,
        workers: int = 1,
        ignore_silent: bool = False,
        timeout: float = 1800.0,
    ) -> None:
        _check_wait(workers, max_lag or 0, timeout)
        self._max_lag, self._workers, self._ignores_silent, self._timeout = max_lag, workers, ignore_silent, timeout
        if max_pending < 1:
            raise InputError("max_pending must be 1 or more")
        if group is not None and rank != 0:
            raise InputError("give a rank or a group, not both", hint="in a group, every rank uploads")
        check_is_public(base)
        gate = Gate(allow_files, allow_secrets, False, allow_missing, allow_nan, refuse_nan)
        given, pool = read_side_files(files, gate), Threads(threads)
        saving = Saving(cast, as_globs(keep), lora, given.get("config.json", b""))
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(opened_stream(url, storage_options))
            writer = StreamWriter(stream, anchor_every, sign_key, gate)
            settings = Settings(writer, pool, saving, given, mirror, max_pending, keep_going, base)
            self._sender = Sender(settings, group, rank)
            self._resources = stack.pop_all()
        self._lock, self._is_closed = threading.Lock(), False
        self._process, self._is_in_group = os.getpid(), group is not None
        self._last_upload: Future[PushResult] | None = None
        if self._is_in_group:
            _awaited.add(self)
        # `atexit` would be too late: by then thread pools refuse the work of an upload.
        getattr(threading, "_register_atexit", atexit.register)(_close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            self._close(has_failed=failure is not None)
        except Exception as error:
            if failure is None:
                raise
            log.warning("the last upload failed too: %s", error)

    def publish(
        self, weights: Yielding, step: int | None = None, *, rewind: bool = False, meta: Meta | None = None
    ) -> Future[PushResult] | None:
        """Returns once the weights are captured, and waits first if `max_pending` uploads are under way.

        An earlier upload's failure is raised here, before anything is captured: call again to go on.
        Without a group, ranks that do not upload get None.
        `meta` is stored with the version, as by `push`. In a group, only the first rank's counts.
        """
        upload = self._publish(weights, step, Rewind.asked(rewind), meta)
        self._keep_within_lag(step)
        return upload

    def wait_until_served(
        self, step: int | None = None, *, workers: int | None = None, max_lag: int = 0, timeout: float | None = None
    ) -> Fleet:
        """Returns once at least `workers` workers follow the head, and all that do serve `step`, by default the last.

        With `max_lag`, they may be that many steps before it. It first waits for the upload, and raises its failure.
        After `timeout` seconds it raises TimedOutError. The ranks of a group all call it, and end alike.
        """
        workers, timeout = self._workers if workers is None else workers, self._timeout if timeout is None else timeout
        _check_wait(workers, max_lag, timeout)
        self._check_is_open()
        if self._sender.only_assists:
            hint = "give the publisher a group, or let the other ranks wait at a barrier"
            raise InputError("only the rank that uploads can wait for the workers", hint=hint)
        demand = Demand(None, step, workers, self._ignores_silent, steps_behind=max_lag, ignores_tagged=True)
        with self._lock:
            return self._sender.wait_until_served(demand, timeout)

    def _keep_within_lag(self, step: int | None) -> None:
        """A rank that only assists is held back by its next collective."""
        if self._max_lag is not None and not self._sender.only_assists:
            self.wait_until_served(step, max_lag=self._max_lag)

    def _wait_for_commit(self) -> PushResult:
        with self._lock:
            return self._sender.wait_for_commit()

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise InputError("this publisher is closed")

    def _publish(
        self, weights: Yielding, step: int | None, rewind: Rewind, meta: Meta | None = None
    ) -> Future[PushResult] | None:
        self._check_is_open()
        with self._lock:
            upload = self._sender.publish(policy_in(weights), step, rewind, meta)
            if upload and not self._is_in_group:
                self._last_upload = upload
                _awaited.add(self)
                upload.add_done_callback(partial(_release, weakref.ref(self)))
            return upload

    def flush(self) -> None:
        """Wait for all uploads, and raise the first that failed."""
        with self._lock:
            self._sender.flush()

    def close(self) -> None:
        self._close(has_failed=False)

    def _close(self, *, has_failed: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        _awaited.discard(self)
        with self._lock, self._resources:
            self._sender.close(has_failed)


def _check_wait(workers: int, max_lag: int, timeout: float) -> None:
    if workers < 1:
        raise InputError("workers must be 1 or more")
    if max_lag < 0 or not timeout >= 0:
        raise InputError("max_lag and timeout cannot be negative")


def _release(reference: "weakref.ref[Publisher]", upload: Future[PushResult]) -> None:
    if (publisher := reference()) and publisher._last_upload is upload and not upload.exception():
        _awaited.discard(publisher)


def _close_at_exit() -> None:
    """A fork, such as a data loader's worker, has no sending thread, and leaves its parent's publishers alone."""
    for publisher in [publisher for publisher in _awaited if publisher._process == os.getpid()]:
        try:
            publisher._close(has_failed=hasattr(sys, "last_value"))
        except Exception as error:
            log.error("the last upload failed: %s", error)
            _exit_with(error.exit_code if isinstance(error, PulseError) else 1)


def _exit_with(code: int) -> None:
    """Python has chosen its exit code by now. C's own handler runs last, once the script's files are flushed."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(code), None)
