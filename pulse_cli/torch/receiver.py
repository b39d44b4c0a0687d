"""What is behind a Subscriber without a group: one process fetches and holds the whole checkpoint."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.pools import Threads
from pulse_cli.replicas.follower import Fetched, Follower
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.streams.stream import Stream
from pulse_cli.waiting import wait_for
from pulse_cli.weights.loading import Loader
from pulse_cli.weights.tensors import Weights
from pulse_cli.weights.views import seeds_in

log = logging.getLogger("pulse")


class Choice(NamedTuple):
    step: int | None
    number: int | None
    wait: float | None


class Arrival(NamedTuple):
    """A version that is ready. `news` has the tensors that differ from the committed ones."""

    fetched: Fetched
    news: Checkpoint
    commit: Callable[[], None]


class Receiver(Protocol):
    replica: MemoryReplica

    def receive(self, model: Weights | None, choice: Choice, needs_load: bool) -> Arrival:
        """Unless it `needs_load`, the model is not read if there is nothing new."""

    def close(self, has_failed: bool) -> None: ...


class LoneReceiver:
    def __init__(self, stream: Stream, threads: Threads, tag: str | None) -> None:
        self.replica = MemoryReplica("this subscriber", threads)
        self._follower, self._loader = Follower(stream, self.replica, threads, tag), Loader(threads.count)

    def receive(self, model: Weights | None, choice: Choice, needs_load: bool) -> Arrival:
        self.replica.fold()  # here, and not in the pause
        step, number, wait = choice
        choose = partial(self._follower.select, step, number, is_waiting=wait is not None)
        seeds = tuple if model is None or self.replica.receipt() else partial(seeds_in, model)
        fetched = wait_for(partial(self._follower.stage, choose, seeds), wait, interval=0.5)
        if seeds is not tuple and fetched.anchor:
            log.info("the model holds no recent version of the stream, so it starts from an anchor")
        news, load = self.replica.staged, None
        if model is not None and (news or needs_load):
            load = self._loader.plan(model, news or self.replica.committed)

        def commit() -> None:
            if load:
                load.commit()
            self._follower.commit(fetched)

        return Arrival(fetched, news or NOTHING, commit)

    def close(self, has_failed: bool) -> None:
        """Nobody waits for it."""
