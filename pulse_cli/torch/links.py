"""The three ways in which the ranks of a team reach each other."""

import contextlib
import os
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from pulse_cli.formats.errors import InputError, PulseError

IN_STEP = timedelta(minutes=30)  # for ranks that call together; it is torch's own limit for gloo
UNHURRIED = timedelta(days=7)  # for what waits on a store; a rank that dies is noticed by its connection

_OPENING = 1024  # bytes: two sizes, and as much of the message as fits, which for most is all
_OWN_FRAME = 1 << 14  # an array of this many bytes is sent from where it lies
_LARGEST_FRAME = 64 << 20
_UNUSED_TAG = 1 << 10


class RankLostError(PulseError):
    pass


class Line(NamedTuple):
    """What one thread of each rank says to the others never meets what is said under another tag."""

    tag: int = 0
    timeout: timedelta = IN_STEP


class Link(Protocol):
    rank: int
    size: int

    def transfer(self, outgoing: Mapping[int, object], sources: Iterable[int], line: Line) -> dict[int, Any]:
        """All ranks call it together. It sends a message to some ranks, and gives those of `sources`."""

    def abandon(self) -> None:
        """End every wait of this rank, and every wait for it, where that can be done."""


class Solo(Link):
    rank, size = 0, 1

    def transfer(self, outgoing: Mapping[int, object], sources: Iterable[int], line: Line) -> dict[int, Any]:
        return {rank: outgoing[rank] for rank in sources}

    def abandon(self) -> None:
        """Nobody waits."""


class OwnConnections(Link):
    """Over gloo, so that nothing meets a collective of the training. Every rank must make its links in one order.

    All messages go from one rank to another. A collective would leave some ranks waiting when one is killed.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise InputError("group must be a process group of which this rank is a member")
        self.rank, self.size, self.sent_bytes = group.rank(), group.size(), 0
        store = distributed_c10d._get_process_group_store(group)  # the group's own method came only with torch 2.9
        generation = (store.add("pulse/teams", 1) - 1) // self.size
        with _new_threads_wait_their_turn():
            own_store = distributed_c10d.PrefixStore(f"pulse/{generation}", store)
            self._gloo: Any = dist.ProcessGroupGloo(own_store, self.rank, self.size, IN_STEP)

    def transfer(self, outgoing: Mapping[int, object], sources: Iterable[int], line: Line) -> dict[int, Any]:
        """It goes on past a rank that is gone, whose message is then an error."""
        sending = []
        framed: dict[int, list[torch.Tensor]] = {}  # by identity, since the leader mostly tells all ranks the same
        for rank, message in outgoing.items():
            if rank == self.rank:
                continue
            with contextlib.suppress(RuntimeError):
                if id(message) not in framed:
                    framed[id(message)] = _frames(message)
                sending += [self._gloo.send([frame], rank, line.tag) for frame in framed[id(message)]]
                self.sent_bytes += sum(frame.nbytes for frame in framed[id(message)])
        incoming = {rank: outgoing[rank] if rank == self.rank else self._receive(rank, line) for rank in sources}
        for work in sending:
            with contextlib.suppress(RuntimeError):  # the next answer from that rank is missed
                work.wait(line.timeout)
        return incoming

    def abandon(self) -> None:
        """gloo closes all connections when a wait times out."""
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _receive(self, rank: int, line: Line) -> object:
        def received(size: int) -> np.ndarray:
            data = np.empty(size, np.uint8)
            for frame in _cut(data):
                self._gloo.recv([frame], rank, line.tag).wait(line.timeout)
            return data

        try:
            opening = received(_OPENING)
            size, count = opening[:16].view(np.int64).tolist()
            head = (opening if size <= _OPENING else np.concatenate([opening, received(size - _OPENING)]))[16:size]
            arrays = [received(size) for size in head[: 8 * count].view(np.int64).tolist()]
        except RuntimeError:
            return RankLostError(f"rank {rank} of the group is gone, or does not answer")
        return pickle.loads(head[8 * count :].data, buffers=[array.data for array in arrays])


class Collectives(Link):
    """The caller's own group, over NCCL or gloo, for small messages on one line.

    It asks the group itself for ranks. The default group, if there is one, may be that of another job.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._group = group
        self.rank = dist.get_rank() if group is None else group.rank()
        self.size = dist.get_world_size() if group is None else group.size()
        # A bare backend, such as a ProcessGroupGloo, is unknown to the functions of torch.distributed.
        is_registered = group in distributed_c10d._world.pg_group_ranks
        self.global_ranks = dist.get_process_group_ranks(group) if is_registered else list(range(self.size))
        if group is None or is_registered:
            self._device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
        else:
            self._device = "cpu" if group.name() == "gloo" else "cuda"

    def transfer(self, outgoing: Mapping[int, object], sources: Iterable[int], line: Line) -> dict[int, Any]:
        own = pickle.dumps({rank: message for rank, message in outgoing.items() if rank != self.rank})
        sizes = self._summed(torch.tensor([len(own) * (rank == self.rank) for rank in range(self.size)])).tolist()
        places = [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
        data = bytearray(sum(sizes))
        data[places[self.rank]] = own
        everything = self._summed(torch.frombuffer(data, dtype=torch.uint8)).cpu().numpy()
        sent = {
            rank: outgoing if rank == self.rank else pickle.loads(everything[places[rank]].data) for rank in sources
        }
        return {rank: messages[self.rank] for rank, messages in sent.items()}

    def abandon(self) -> None:
        """The group is the caller's, and stays open."""

    def broadcast(self, tensor: torch.Tensor, source: int) -> torch.Tensor:
        dist.broadcast(tensor := tensor.to(self._device), group=self._group, group_src=source)
        return tensor

    def _summed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gathering has no form that takes a bare group. Each rank fills only its own places instead."""
        dist.all_reduce(tensor := tensor.to(self._device), group=self._group)
        return tensor


@contextlib.contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads that start in this block get their usual share of the CPU, but take it from no other when they wake.

    gloo's thread spins for as long as a sender holds a connection's lock. On busy cores, the thread that the message
    wakes would push the sender aside just then.
    """
    with contextlib.ExitStack() as restoring:
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # of this thread alone
                restoring.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _frames(message: object) -> list[torch.Tensor]:
    arrays: list[np.ndarray] = []

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if (data := buffer.raw()).nbytes < _OWN_FRAME or data.readonly:
            return True
        arrays.append(np.frombuffer(data, np.uint8))
        return False

    pickled = pickle.dumps(message, 5, buffer_callback=is_inline)
    sizes = np.array([16 + 8 * len(arrays) + len(pickled), len(arrays), *map(len, arrays)], np.int64)
    head = np.frombuffer(bytearray().join([sizes.data, pickled]).ljust(_OPENING), np.uint8)
    return [frame for data in (head[:_OPENING], head[_OPENING:], *arrays) for frame in _cut(data)]


def _cut(data: np.ndarray) -> list[torch.Tensor]:
    return [torch.from_numpy(data[start : start + _LARGEST_FRAME]) for start in range(0, len(data), _LARGEST_FRAME)]
