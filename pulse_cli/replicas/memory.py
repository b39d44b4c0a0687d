"""A replica in the host's memory. A new version lies over the old one as deltas, until it is folded in."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from pulse_cli import staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.formats.stream import Version
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches.updates import folded, in_memory
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import NOTHING, Copy, Receipt


class MemoryReplica:
    keeps_downloads = False

    def __init__(self, label: str, threads: Threads) -> None:
        self.label, self._threads = label, threads
        self.committed = NOTHING
        self.staged: Checkpoint | None = None
        self.was_damaged = False
        self._receipt: Receipt | None = None
        self._readers: list[object] = []

    def locked(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def receipt(self) -> Receipt | None:
        return self._receipt

    def checkpoint(self) -> Checkpoint | None:
        return self.committed if self.committed.expected else None

    @contextlib.contextmanager
    def frozen(self) -> Iterator[Checkpoint]:
        self._readers.append(reader := object())
        try:
            yield self.committed
        finally:
            self._readers.remove(reader)

    def holds(self, version: Version) -> bool:
        self.staged = None
        return self.committed.expected == version.fingerprint

    def copies(self) -> list[Copy]:
        return [Copy(self.committed.expected, self.committed)] if self.committed.expected else []

    def distrust(self) -> None:
        if self.committed.expected:
            try:
                scan(self.committed, self._threads, "hash")
            except DecodeError:
                self.committed, self._receipt, self.was_damaged = NOTHING, None, True

    def downloads(self) -> AbstractContextManager[Path]:
        return staging.workspace()

    def stage(self, checkpoint: Checkpoint, /) -> None:
        self.staged = None  # frees its memory first
        self.staged = in_memory(checkpoint, self.committed, self._threads)

    def stage_published(self, checkpoint: Checkpoint, threads: Threads) -> None:
        self.staged = checkpoint

    def commit(self, receipt: Receipt) -> None:
        self.committed = replace(self.staged or self.committed, expected=receipt.fingerprint, last_check=None)
        self.staged, self._receipt = None, receipt

    def fold(self) -> None:
        """Write the deltas into the memory beneath, unless it is frozen. Any other view of it is then void."""
        if not self._readers:
            self.committed = folded(self.committed)
