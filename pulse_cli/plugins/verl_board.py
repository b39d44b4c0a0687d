"""How the trainer tells its rollout workers what a sync has come to.

A step cannot name a version, since steps repeat after a resume, and the store shows nothing of one that was refused.
So the first actor rank keeps a small Ray actor. That dies with the rank, which ends every wait for it.
"""

import asyncio
import hashlib
from typing import Any, NamedTuple

import ray

from pulse_cli.formats.errors import ConflictError, PulseError


class Notice(NamedTuple):
    """A sync that has reached the store. `names` has the tensors in the trainer's order."""

    step: int | None
    version: int
    digest: str
    names: list[str]


class _Board:
    def __init__(self) -> None:
        self._outcome: asyncio.Future[Notice | str] | None = None

    async def begin(self) -> None:
        await self.post("the trainer has begun another sync")
        self._outcome = asyncio.get_running_loop().create_future()

    async def post(self, outcome: Notice | str) -> None:
        if self._outcome and not self._outcome.done():
            self._outcome.set_result(outcome)

    async def outcome(self) -> Notice | str:
        return await asyncio.shield(self._outcome) if self._outcome else "the trainer has not begun to sync"


def _name(url: str) -> str:
    """Ray shows it to everyone, and a URL may hold a credential."""
    return f"pulse-{hashlib.sha256(url.encode()).hexdigest()[:16]}"


class Announcer:
    def __init__(self, url: str) -> None:
        try:
            self._board = ray.remote(_Board).options(name=_name(url), num_cpus=0).remote()
        except ValueError:
            hint = "give each trainer a stream of its own"
            raise ConflictError("another trainer in this Ray namespace syncs through this stream", hint=hint) from None

    def begin(self) -> None:
        """From here on, workers wait for the next outcome."""
        ray.get(self._board.begin.remote())

    async def post(self, outcome: Notice | str) -> None:
        """Text says why there is no version."""
        await self._board.post.remote(outcome)


async def awaited_notice(url: str) -> Notice:
    """That of the sync under way, or else of the last one."""
    try:
        board: Any = await asyncio.to_thread(ray.get_actor, _name(url))
        outcome: Notice | str = await board.outcome.remote()
    except (ValueError, ray.exceptions.RayActorError):
        outcome = "the trainer is gone, or has not begun to sync"
    if isinstance(outcome, str):
        raise PulseError("there are no weights to load", detail=outcome)
    return outcome
