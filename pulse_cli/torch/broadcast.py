"""Patches over a torch.distributed group, with no store between trainer and workers."""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.distributed as dist

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.patch import Patch
from pulse_cli.patches.chain import Chain
from pulse_cli.patches.encoding import Encoded, encode_patch
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE
from pulse_cli.patches.updates import folded
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.torch.capture import Capture
from pulse_cli.torch.host_copy import Finisher, HostCopy
from pulse_cli.torch.links import Collectives
from pulse_cli.torch.receiver import commit_everywhere
from pulse_cli.torch.team import Team
from pulse_cli.weights.loading import Loader
from pulse_cli.weights.source import Saving, Yielding
from pulse_cli.weights.tensors import Weights
from pulse_cli.weights.writes import Load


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
        mirror: str = "host",
    ) -> None:
        if bucket_bytes < 1:
            raise InputError("bucket_bytes must be 1 or more")
        self._group, self._src, self._bucket_bytes, self._threads = group, src, bucket_bytes, Threads(threads)
        saving = Saving(cast, as_globs(keep), lora)
        self._capture = Capture(Team.of(None), saving, self._threads.count, mirror)
        self._finisher, self._loader = Finisher(self._threads.count), Loader(self._threads.count)
        self._copy = HostCopy(self._threads, saving.keep if cast == "fp8" else None, needs_config=False)
        self._replica = self._copy.base  # what all ranks had after the last update

    def send(self, weights: Yielding) -> int:
        """Gives the bytes that were broadcast. The other ranks of a sharded trainer call it too, and get 0."""
        # `new_group` gives an integer to a rank that it leaves out.
        if isinstance(self._group, int) or (link := Collectives(self._group)).rank != self._source_in(link):
            self._capture.assist(weights)
            return 0
        team = Team(link, relayed=(PulseError,))
        base = self._replica.committed if self._all_hold_the_base(team) else None
        with contextlib.ExitStack() as stack:
            spool, encoded = team.agree(lambda: self._encoded(weights, base, stack))
            team.agree(lambda: self._transfer(link, spool, encoded.size))  # the receivers verify
        commit_everywhere(team, None)
        self._replica.committed = replace(self._copy.target, expected=encoded.manifest.target, last_check=None)
        self._copy.fold()
        return encoded.size

    def receive(self, model: Weights) -> int:
        """Update the model in place, once every receiver has verified. Gives the bytes that were broadcast."""
        team, replica = Team(link := Collectives(self._group), relayed=(PulseError,)), self._replica
        if link.rank == self._source_in(link):
            raise InputError("this rank is the source, and cannot receive", hint="give src the sender's rank")

        def planned(spool: io.BufferedRandom) -> tuple[int, Load]:
            size = self._transfer(link, spool)
            spool.flush()
            patch = Patch(lambda at, length: os.pread(spool.fileno(), length, at), size, "the broadcast")
            base = replica.committed
            replica.committed = replace(base, expected=None)  # if it is at fault, the next update is whole
            rebuild(base, Chain.of(patch), replica, self._threads)
            replica.committed = base
            return size, self._loader.plan(model, replica.staged or NOTHING, base.expected)

        self._all_hold_the_base(team)
        with contextlib.ExitStack() as stack:
            spool = team.agree(lambda: stack.enter_context(tempfile.TemporaryFile()))  # the sender encodes
            size, load = team.agree(lambda: planned(spool))
        commit_everywhere(team, load)
        replica.committed, replica.staged = folded(replica.staged or NOTHING), None
        return size

    def _source_in(self, link: Collectives) -> int:
        """verl and OpenRLHF register their groups with the ranks within them as the global ones."""
        if self._src not in link.global_ranks:
            raise InputError(f"src is {self._src}, which is no rank of this group")
        return link.global_ranks.index(self._src)

    def _all_hold_the_base(self, team: Team) -> bool:
        return team.together(lambda: self._replica.committed.expected, _whether_all_alike)

    def _encoded(
        self, weights: Yielding, base: Checkpoint | None, stack: contextlib.ExitStack
    ) -> tuple[io.BufferedRandom, Encoded]:
        try:
            captured = self._capture.take(weights, WEIGHTS_FILE)
            captured.saved.update(self._finisher.finish(captured).get(0, {}))
            self._copy.advance(captured.saved, {}, WEIGHTS_FILE)
        except BaseException:
            self._capture.reset()
            raise
        spool = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        encoded = encode_patch(base, self._copy.target, spool.write, self._threads)
        spool.seek(0)
        return spool, encoded

    def _transfer(self, link: Collectives, spool: io.BufferedRandom, size: int = 0) -> int:
        """From the source's spool, of `size` bytes, into the others'."""
        source = self._source_in(link)
        size, most = link.broadcast(torch.tensor([size, self._bucket_bytes]), source).tolist()
        is_source = link.rank == source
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
            bucket = link.broadcast(torch.frombuffer(data, dtype=torch.uint8), source)
            if not is_source:
                attempt(spool.write, bucket.cpu().numpy().data)
        if failures:
            raise failures[0]
        return int(size)


def _whether_all_alike(held: list[Fingerprint | None]) -> list[bool]:
    return [held[0] is not None and len(set(held)) == 1] * len(held)
