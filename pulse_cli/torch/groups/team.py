"""The ranks of a group, on gloo connections of their own, so that nothing here meets a collective of the training.

All messages go from one rank to another. A collective would leave some ranks waiting when one is killed.
"""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore

from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.kernels.words import DecodeError

T = TypeVar("T")
R = TypeVar("R")

LEADER = 0
IN_STEP = timedelta(minutes=30)  # for ranks that call together; it is torch's own limit for gloo
UNHURRIED = timedelta(days=7)  # for what waits on a store; a rank that dies is noticed by its connection

_OPENING = 1024  # bytes: two sizes, and as much of the message as fits, which for most is all
_OWN_FRAME = 1 << 14  # an array of this many bytes is sent from where it lies
_LARGEST_FRAME = 64 << 20
_UNUSED_TAG = 1 << 10


class RankLostError(PulseError):
    pass


class Team:
    """Every rank of the group must make it, and make its teams in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise InputError("group must be a process group of which this rank is a member")
        self.rank, self.size = group.rank(), group.size()
        self.is_leader = self.rank == LEADER
        self.sent_bytes = 0
        store = group.get_group_store()
        generation = (store.add("pulse/teams", 1) - 1) // self.size
        own_store = PrefixStore(f"pulse/{generation}", store)
        with _new_threads_wait_their_turn():
            self.gloo: Any = dist.ProcessGroupGloo(own_store, self.rank, self.size, IN_STEP)

    def abandon(self) -> None:
        """End every wait of this rank, and every wait for it. gloo closes all connections when a wait times out."""
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self.gloo.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    @contextlib.contextmanager
    def abandoned_on(self, failure: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except failure:
            self.abandon()
            raise


class Channel:
    """One thread of each rank uses it, and all make the same calls in the same order."""

    def __init__(self, team: Team, tag: int, timeout: timedelta) -> None:
        self.team, self._tag, self._timeout = team, tag, timeout

    def meet(self, call: str) -> None:
        """Returns once all ranks have come, and raises on all if they have come for different calls."""
        self.together(lambda: call, _check_are_the_same)

    def together(self, work: Callable[[], T], decide: Callable[[list[T]], Sequence[R]]) -> R:
        """All ranks work, and the leader decides an answer for each. If anything fails, all raise."""
        own, everyone = self._outcome(work), range(self.team.size)
        reports = self._transfer({LEADER: own}, everyone if self.team.is_leader else ())
        answers: dict[int, object] = {}
        if self.team.is_leader:
            results = [reports[rank] for rank in everyone]
            decided = next(filter(_is_failure, results), None) or self._outcome(lambda: decide(results))
            answers = dict.fromkeys(everyone, decided) if _is_failure(decided) else dict(enumerate(decided))
        answer = self._transfer(answers, [LEADER])[LEADER]
        result: R = _unless_failed(own if _is_failure(own) else answer)
        return result

    def agree(self, work: Callable[[], T]) -> T:
        """Each rank's own result, once all have succeeded."""
        results: list[T] = []
        self.together(lambda: results.append(work()), lambda nothing: nothing)
        return results[0]

    def on_any(self, work: Callable[[], bool]) -> bool:
        """Whether it gives True on any rank."""
        return self.together(work, lambda answers: [any(answers)] * len(answers))

    def gather(self, work: Callable[[], T]) -> list[T]:
        """All results for the leader, and none for the others."""
        return self.together(work, lambda results: [results] + [[]] * (len(results) - 1))

    def lead(self, work: Callable[[], T]) -> T:
        """Only the leader works, and all get its result or its failure."""
        answers = dict.fromkeys(range(self.team.size), self._outcome(work)) if self.team.is_leader else {}
        result: T = _unless_failed(self._transfer(answers, [LEADER])[LEADER])
        return result

    def hear(self) -> Any:
        """What a rank that is surely not the leader calls in place of `lead`."""
        return _unless_failed(self._transfer({}, [LEADER])[LEADER])

    def exchange(self, work: Callable[[], Mapping[int, T]]) -> dict[int, T]:
        """`work` gives what this rank has for any others. If it fails on one rank, all raise."""
        own, everyone = self._outcome(work), range(self.team.size)
        outgoing = {rank: own if _is_failure(own) else own.get(rank) for rank in everyone}
        incoming = self._transfer(outgoing, everyone)
        self.agree(lambda: [_unless_failed(message) for message in (own, *incoming.values())])
        return {rank: message for rank, message in incoming.items() if message is not None}

    def _outcome(self, work: Callable[[], object]) -> Any:
        try:
            return work()
        except Exception as error:
            return error
        except BaseException:  # an interrupt must not wait for the others
            self.team.abandon()
            raise

    def _transfer(self, outgoing: Mapping[int, object], sources: Iterable[int]) -> dict[int, Any]:
        """It goes on past a rank that is gone, whose message is then an error."""
        team, sending = self.team, []
        framed: dict[int, list[torch.Tensor]] = {}  # by identity, since the leader mostly tells all ranks the same
        try:
            for rank, message in outgoing.items():
                if rank == team.rank:
                    continue
                with contextlib.suppress(RuntimeError):
                    if id(message) not in framed:
                        framed[id(message)] = _frames(self.portable(message))
                    frames = framed[id(message)]
                    sending += [team.gloo.send([frame], rank, self._tag) for frame in frames]
                    team.sent_bytes += sum(frame.nbytes for frame in frames)
            incoming = {rank: outgoing[rank] if rank == team.rank else self._receive(rank) for rank in sources}
            for work in sending:
                with contextlib.suppress(RuntimeError):  # the next answer from that rank is missed
                    work.wait(self._timeout)
        except BaseException:
            team.abandon()
            raise
        return incoming

    def portable(self, message: object) -> object:
        if not isinstance(message, Exception) or isinstance(message, PulseError | OSError | DecodeError):
            return message
        return PulseError(f"rank {self.team.rank} failed", detail=repr(message))

    def _receive(self, rank: int) -> object:
        def received(size: int) -> np.ndarray:
            data = np.empty(size, np.uint8)
            for frame in _cut(data):
                self.team.gloo.recv([frame], rank, self._tag).wait(self._timeout)
            return data

        try:
            opening = received(_OPENING)
            size, count = opening[:16].view(np.int64).tolist()
            head = (opening if size <= _OPENING else np.concatenate([opening, received(size - _OPENING)]))[16:size]
            arrays = [received(size) for size in head[: 8 * count].view(np.int64).tolist()]
        except RuntimeError:
            return RankLostError(f"rank {rank} of the group is gone, or does not answer")
        return pickle.loads(head[8 * count :].data, buffers=[array.data for array in arrays])


class Standing(Generic[T]):
    """An exchange of messages that seldom change. They travel only if those of some rank have."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sent: Mapping[int, T] | None = None
        self._received: dict[int, T] = {}

    def exchange(self, outgoing: Mapping[int, T]) -> dict[int, T]:
        if self._channel.on_any(lambda: outgoing != self._sent):
            self._sent = None  # if it fails, all send again
            self._received = self._channel.exchange(lambda: outgoing)
            self._sent = outgoing
        return self._received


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


def _check_are_the_same(calls: list[str]) -> list[str]:
    for rank, call in enumerate(calls):
        if call != calls[LEADER]:
            raise InputError(
                f"rank {rank} of the group calls {call} while rank {LEADER} calls {calls[LEADER]}",
                hint="with a group, all its ranks must make the same calls in the same order",
            )
    return calls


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


def _is_failure(message: object) -> bool:
    return isinstance(message, Exception)


def _unless_failed(message: Any) -> Any:
    if isinstance(message, Exception):
        raise message
    return message
