"""Patches over a torch.distributed group, with no store between trainer and workers."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import torch.distributed as dist

from pulse_cli.checkpoints.casting import check_cast
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.patch import Patch
from pulse_cli.patches.chain import Chain
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.patches.updates import folded
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.torch.capture import Capture, with_captured
from pulse_cli.torch.fp8_source import Fp8Source
from pulse_cli.torch.loading import Loader
from pulse_cli.torch.tensors import Weights
from pulse_cli.workers import Workers


class Broadcaster:
    """Rank `src` calls `send`, and every other rank of the group calls `receive`.

    The first update is whole, and so is any that finds a rank without the last one. If any rank
    fails, the others raise PulseError and no model changes. Each rank keeps a copy of the weights on the host.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        src: int = 0,
        *,
        bucket_bytes: int = 32 << 20,
        cast: str | None = "bf16",
        keep: Globs = (),
        threads: int | None = None,
    ) -> None:
        check_cast(cast, as_globs(keep))
        if bucket_bytes < 1:
            raise InputError("bucket_bytes must be 1 or more")
        self._group, self._src, self._bucket_bytes, self._workers = group, src, bucket_bytes, Workers(threads)
        self._capture = Capture(cast, as_globs(keep), self._workers.threads)
        fp8 = Fp8Source(as_globs(keep), self._workers, needs_config=False)
        self._next = fp8.version if cast == "fp8" else with_captured
        self._loader = Loader(self._workers.threads)
        self._base = self._latest = NOTHING

    def send(self, weights: Weights) -> int:
        """Gives the bytes that were broadcast. The other ranks of a sharded trainer call it too, and get 0."""
        if dist.get_rank() != self._src:
            self._capture.assist(weights)
            return 0
        base = self._base if self._all_hold_the_base() else None
        with contextlib.ExitStack() as stack:
            with self._all_or_none():
                try:
                    self._latest = self._next(self._latest, self._capture.take(weights), {})
                except BaseException:
                    self._capture.reset()
                    raise
                spool = stack.enter_context(tempfile.TemporaryFile())
                encoded = encode_patch(base, self._latest, spool.write, self._workers)
                spool.seek(0)
            with self._all_or_none():  # the receivers verify
                self._transfer(spool, encoded.size)
        self._latest = folded(self._latest)
        self._base = replace(self._latest, expected=encoded.manifest.target)
        return encoded.size

    def receive(self, model: Weights) -> int:
        """Update the model in place, once every receiver has verified. Gives the bytes that were broadcast."""
        self._all_hold_the_base()
        with contextlib.ExitStack() as stack:
            with self._all_or_none():  # the sender encodes
                spool = stack.enter_context(tempfile.TemporaryFile())
            with self._all_or_none():
                size, replica = self._transfer(spool), MemoryReplica("the last broadcast", self._workers)
                spool.flush()
                replica.committed, self._base = self._base, NOTHING  # if it is at fault, the next update is whole
                patch = Patch(lambda at, length: os.pread(spool.fileno(), length, at), size, "the broadcast")
                rebuild(replica.committed, Chain.of(patch), replica, self._workers)
                self._base, received = replica.committed, replica.staged or NOTHING
                load = self._loader.plan(model, received)
        load.commit()
        self._base = folded(received)
        return size

    def _tensor(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, device="cpu" if "cpu:" in dist.get_backend_config(self._group) else "cuda")

    def _all_equal(self, value: int) -> bool:
        dist.all_reduce(extremes := self._tensor([value, -value]), dist.ReduceOp.MAX, self._group)
        return bool(extremes[0] == -extremes[1])

    def _all_hold_the_base(self) -> bool:
        mark = int(self._base.expected.files[:15], 16) if self._base.expected else 0
        return self._all_equal(mark) and mark != 0

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._all_equal(1)
            raise
        if not self._all_equal(0):
            raise PulseError("another rank failed, so no model was changed")

    def _transfer(self, spool: io.BufferedRandom, size: int = 0) -> int:
        """From the source's spool, of `size` bytes, into the others'."""
        dist.broadcast(sizes := self._tensor([size, self._bucket_bytes]), self._src, self._group)
        (size, most), is_source = sizes.tolist(), dist.get_rank() == self._src
        failures: list[OSError] = []  # a rank whose disk fails stays to the last bucket, or the others would wait

        def attempt(operation: Callable[[memoryview], object], data: memoryview) -> None:
            try:
                if not failures:
                    operation(data)
            except OSError as error:
                failures.append(error)

        for start in range(0, size, most):
            data = bytearray(min(most, size - start))
            if is_source:
                attempt(spool.readinto, memoryview(data))
            dist.broadcast(bucket := torch.frombuffer(data, dtype=torch.uint8).to(sizes.device), self._src, self._group)
            if not is_source:
                attempt(spool.write, bucket.cpu().numpy().data)
        if failures:
            raise failures[0]
        return int(size)
