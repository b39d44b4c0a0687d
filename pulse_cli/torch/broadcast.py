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
from pulse_cli.pools import Threads
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.torch.capture import Capture
from pulse_cli.torch.fp8_source import Fp8Source
from pulse_cli.weights.loading import Loader
from pulse_cli.weights.tensors import Weights


class Broadcaster:
    """Rank `src` calls `send`, and every other rank of the group calls `receive`.

    `src` is a global rank. In a group that joins separate jobs, and so has none, it is the rank within the group.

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
        lora: str = "merged",
        threads: int | None = None,
    ) -> None:
        check_cast(cast, as_globs(keep))
        if bucket_bytes < 1:
            raise InputError("bucket_bytes must be 1 or more")
        self._group, self._bucket_bytes, self._threads = _Group(group, src), bucket_bytes, Threads(threads)
        self._capture = Capture(cast, as_globs(keep), self._threads.count, lora)
        fp8 = Fp8Source(as_globs(keep), self._threads, needs_config=False)
        self._next = fp8.version if cast == "fp8" else lambda before, changes, files: changes.over(before, files)
        self._loader = Loader(self._threads.count)
        self._base = self._latest = NOTHING

    def send(self, weights: Weights) -> int:
        """Gives the bytes that were broadcast. The other ranks of a sharded trainer call it too, and get 0."""
        if not self._group.is_source:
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
                encoded = encode_patch(base, self._latest, spool.write, self._threads)
                spool.seek(0)
            with self._all_or_none():  # the receivers verify
                self._transfer(spool, encoded.size)
        self._latest = folded(self._latest)
        self._base = replace(self._latest, expected=encoded.manifest.target)
        return encoded.size

    def receive(self, model: Weights) -> int:
        """Update the model in place, once every receiver has verified. Gives the bytes that were broadcast."""
        if self._group.is_source:
            raise InputError("this rank is the source, and cannot receive", hint="give src the sender's rank")
        self._all_hold_the_base()
        with contextlib.ExitStack() as stack:
            with self._all_or_none():  # the sender encodes
                spool = stack.enter_context(tempfile.TemporaryFile())
            with self._all_or_none():
                size, replica = self._transfer(spool), MemoryReplica("the last broadcast", self._threads)
                spool.flush()
                replica.committed, self._base = self._base, NOTHING  # if it is at fault, the next update is whole
                patch = Patch(lambda at, length: os.pread(spool.fileno(), length, at), size, "the broadcast")
                rebuild(replica.committed, Chain.of(patch), replica, self._threads)
                self._base, received = replica.committed, replica.staged or NOTHING
                load = self._loader.plan(model, received)
        load.commit()
        self._base = folded(received)
        return size

    def _all_hold_the_base(self) -> bool:
        mark = int(self._base.expected.files[:15], 16) if self._base.expected else 0
        return self._group.all_equal(mark) and mark != 0

    @contextlib.contextmanager
    def _all_or_none(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._group.all_equal(1)
            raise
        if not self._group.all_equal(0):
            raise PulseError("another rank failed, so no model was changed")

    def _transfer(self, spool: io.BufferedRandom, size: int = 0) -> int:
        """From the source's spool, of `size` bytes, into the others'."""
        size, most = self._group.broadcast(torch.tensor([size, self._bucket_bytes])).tolist()
        is_source = self._group.is_source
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
            bucket = self._group.broadcast(torch.frombuffer(data, dtype=torch.uint8))
            if not is_source:
                attempt(spool.write, bucket.cpu().numpy().data)
        if failures:
            raise failures[0]
        return int(size)


class _Group:
    """It asks the group itself for ranks. The default group, if there is one, may be that of another job."""

    def __init__(self, group: dist.ProcessGroup | None, src: int) -> None:
        self._group, self._src = group, src

    @property
    def is_source(self) -> bool:
        if isinstance(self._group, int):  # what `new_group` gives to a rank that it leaves out
            return False
        return self._source() == (dist.get_rank() if self._group is None else self._group.rank())

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        dist.broadcast(tensor := tensor.to(self._device()), group=self._group, group_src=self._source())
        return tensor

    def all_equal(self, value: int) -> bool:
        dist.all_reduce(
            extremes := torch.tensor([value, -value], device=self._device()), dist.ReduceOp.MAX, self._group
        )
        return bool(extremes[0] == -extremes[1])

    def _source(self) -> int:
        """As a rank within the group. verl and OpenRLHF register their groups with these as the global ranks."""
        if self._group is not None and self._is_registered():
            ranks = dist.get_process_group_ranks(self._group)
        else:
            ranks = list(range(dist.get_world_size() if self._group is None else self._group.size()))
        if self._src not in ranks:
            raise InputError(f"src is {self._src}, which is no rank of this group")
        return ranks.index(self._src)

    def _device(self) -> str:
        if self._group is None or self._is_registered():
            return "cpu" if "cpu:" in dist.get_backend_config(self._group) else "cuda"
        return "cpu" if self._group.name() == "gloo" else "cuda"

    def _is_registered(self) -> bool:
        """A bare backend, such as a ProcessGroupGloo, is unknown to the functions of torch.distributed."""
        return self._group in dist.distributed_c10d._world.pg_group_ranks
