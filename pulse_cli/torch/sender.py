"""What is behind a Publisher without a group: one rank captures the whole model, and uploads it."""

import contextlib
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import torch.distributed as dist

from pulse_cli.patches.tensor_changes import WEIGHTS_FILE
from pulse_cli.pools import Threads
from pulse_cli.replicas.bases import ReplicaBase
from pulse_cli.replicas.version_writer import Published, PushResult, Rewind, VersionWriter
from pulse_cli.streams.writer import StreamWriter
from pulse_cli.torch.capture import Capture
from pulse_cli.torch.host_copy import HostCopy
from pulse_cli.torch.outbox import Outbox, Parcel
from pulse_cli.weights.lora import ADAPTER_FILE, adapter_files
from pulse_cli.weights.side_files import with_own_config
from pulse_cli.weights.tensors import Weights


@dataclass(frozen=True)
class Settings:
    writer: StreamWriter
    threads: Threads
    files: dict[str, bytes]
    cast: str | None
    keep: tuple[str, ...]
    lora: str
    max_pending: int
    keep_going: bool
    base: str | None

    @property
    def path(self) -> str:
        return ADAPTER_FILE if self.lora == "adapter" else WEIGHTS_FILE

    @property
    def fp8_keep(self) -> tuple[str, ...] | None:
        return self.keep if self.cast == "fp8" else None

    def new_capture(self) -> Capture:
        return Capture(self.cast, self.keep, self.threads.count, self.lora, self.files.get("config.json", b""))

    def side_files(self, weights: Weights) -> dict[str, bytes]:
        if self.lora == "adapter":
            return adapter_files(weights) | self.files
        return with_own_config(weights, self.files, self.cast)


class Sender(Protocol):
    def publish(self, weights: Weights, step: int | None, rewind: Rewind) -> Future[PushResult] | None: ...

    def flush(self) -> None: ...

    def close(self, has_failed: bool) -> None:
        """`has_failed` says that the caller is on its way out with an error."""


class LoneSender:
    """Ranks other than `rank` only help to gather."""

    def __init__(self, settings: Settings, rank: int) -> None:
        self._settings, self._rank, self._capture = settings, rank, settings.new_capture()
        self._copy, self._files = HostCopy(settings.threads, settings.fp8_keep), dict[str, bytes]()
        self._described: object = None  # the layout that those files are for
        base = ReplicaBase(settings.writer, self._copy.base, settings.threads, settings.base)
        self._publisher = VersionWriter(settings.writer, base, settings.threads)
        self._outbox = Outbox(self._send, settings.max_pending, settings.keep_going)
        self.flush = self._outbox.flush

    def publish(self, weights: Weights, step: int | None, rewind: Rewind) -> Future[PushResult] | None:
        if dist.is_available() and dist.is_initialized() and dist.get_rank() != self._rank:
            self._capture.assist(weights)
            return None
        try:
            self._outbox.make_room()
        except Exception:
            self._capture.assist(weights)  # the other ranks are waiting for this one
            raise
        if self._copy.is_damaged:
            self._capture.reset()
        try:
            captured = self._capture.take(weights)
            if self._described is not self._capture.groups:
                self._files, self._described = self._settings.side_files(weights), self._capture.groups
            return self._outbox.put(Parcel(captured, step, rewind, self._files))
        except BaseException:
            self._capture.reset()
            raise

    def close(self, has_failed: bool) -> None:
        with self._publisher, contextlib.closing(self._outbox):
            self.flush()

    def _send(self, parcel: Parcel) -> Published:
        if parcel.captured is not None:
            captured, parcel.captured = parcel.captured, None
            self._copy.advance(captured, parcel.side_files or {}, self._settings.path)
            del captured
        published = self._publisher.publish(self._copy.target, parcel.step, parcel.rewind)
        self._copy.fold()
        return published
