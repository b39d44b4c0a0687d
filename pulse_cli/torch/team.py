"""Ranks that agree: what fails on one is raised on all. A lone process is a team of one."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.kernels.words import DecodeError
from pulse_cli.torch.links import UNHURRIED, Line, Link, OwnConnections, Solo

T = TypeVar("T")
R = TypeVar("R")

LEADER = 0
_RELAYED = PulseError, OSError, DecodeError


class Team:
    """One thread of each rank uses it, and all make the same calls in the same order."""

    def __init__(self, link: Link, line: Line | None = None, relayed: tuple[type[Exception], ...] = _RELAYED) -> None:
        """Other ranks get an error that is not `relayed` as a PulseError."""
        self.link, self._line, self._relayed = link, line or Line(), relayed
        self.rank, self.size, self.is_leader = link.rank, link.size, link.rank == LEADER
        self.abandon = link.abandon

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Team":
        return cls(Solo() if group is None else OwnConnections(group))

    def on_line(self, tag: int) -> "Team":
        """The same ranks, for another thread or for what waits on a store. Its waits have no limit to speak of."""
        return Team(self.link, Line(tag, UNHURRIED), self._relayed)

    @contextlib.contextmanager
    def abandoned_on(self, failure: type[BaseException]) -> Iterator[None]:
        try:
            yield
        except failure:
            self.abandon()
            raise

    def meet(self, call: str) -> None:
        """Returns once all ranks have come, and raises on all if they have come for different calls."""
        self.together(lambda: call, _check_are_the_same)

    def together(self, work: Callable[[], T], decide: Callable[[list[T]], Sequence[R]]) -> R:
        """All ranks work, and the leader decides an answer for each. If anything fails, all raise."""
        own, everyone = self._outcome(work), range(self.size)
        reports = self._transfer({LEADER: own}, everyone if self.is_leader else ())
        answers: dict[int, object] = {}
        if self.is_leader:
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
        answers = dict.fromkeys(range(self.size), self._outcome(work)) if self.is_leader else {}
        result: T = _unless_failed(self._transfer(answers, [LEADER])[LEADER])
        return result

    def hear(self) -> Any:
        """What a rank that is surely not the leader calls in place of `lead`."""
        return _unless_failed(self._transfer({}, [LEADER])[LEADER])

    def exchange(self, work: Callable[[], Mapping[int, T]]) -> dict[int, T]:
        """`work` gives what this rank has for any others. If it fails on one rank, all raise."""
        own, everyone = self._outcome(work), range(self.size)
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
            self.abandon()
            raise

    def _transfer(self, outgoing: Mapping[int, object], sources: Iterable[int]) -> dict[int, Any]:
        messages = {
            rank: message if rank == self.rank else self.portable(message) for rank, message in outgoing.items()
        }
        with self.abandoned_on(BaseException):
            return self.link.transfer(messages, sources, self._line)

    def portable(self, message: object) -> object:
        if not isinstance(message, Exception) or isinstance(message, self._relayed):
            return message
        return PulseError(f"rank {self.rank} failed", detail=repr(message))


class CachedExchange(Generic[T]):
    """An exchange of messages that seldom change. They travel only if those of some rank have."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._sent: Mapping[int, T] | None = None
        self._received: dict[int, T] = {}

    def exchange(self, outgoing: Mapping[int, T]) -> dict[int, T]:
        if self._team.on_any(lambda: outgoing != self._sent):
            self._sent = None  # if it fails, all send again
            self._received = self._team.exchange(lambda: outgoing)
            self._sent = outgoing
        return self._received


def _check_are_the_same(calls: list[str]) -> list[str]:
    for rank, call in enumerate(calls):
        if call != calls[LEADER]:
            raise InputError(
                f"rank {rank} of the group calls {call} while rank {LEADER} calls {calls[LEADER]}",
                hint="with a group, all its ranks must make the same calls in the same order",
            )
    return calls


def _is_failure(message: object) -> bool:
    return isinstance(message, Exception)


def _unless_failed(message: Any) -> Any:
    if isinstance(message, Exception):
        raise message
    return message
