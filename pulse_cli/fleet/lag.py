"""How far a copy is behind the head of a stream, or behind a tag."""

import contextlib
import time
from dataclasses import dataclass

from pulse_cli.fleet.readiness import Holding, Wanted
from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.stream import Identity, Version
from pulse_cli.streams.stream import Stream


@dataclass(frozen=True)
class Goal:
    """The version that a follower should have. `moved` is when its tag was put there."""

    stream: Stream
    head: Version
    version: Version
    moved: float | None = None

    @classmethod
    def of(cls, stream: Stream, head: Version, tag: str | None) -> "Goal":
        if tag is None:
            return cls(stream, head, head)
        version, moved = stream.tagged(tag, head)
        return cls(stream, head, version, moved)

    @property
    def wanted(self) -> Wanted:
        return Wanted("tag" if self.moved else "head", self.version.number)

    def holding(self, holder: str, held: Identity | None, error: str | None = None) -> Holding:
        number = held.number if held and held.origin == self.version.stream else None
        return Holding(holder, number, self.lag_of(held), self._has_abandoned(held), error)

    def lag_of(self, held: Identity | None) -> int | None:
        """None unless it is this version or an ancestor. Numbers alone prove nothing, since a restore reuses them."""
        if held is None or held.number > self.version.number:
            return None
        with contextlib.suppress(DamagedError):
            if self.stream.versions.get(held.number).id == held.id:
                return self.version.number - held.number
        return None

    def _has_abandoned(self, held: Identity | None) -> bool:
        """Then no lag is small enough, and no tag makes it right."""
        if not held or held.number >= self.head.run_start or self.lag_of(held) is None:
            return False
        with contextlib.suppress(DamagedError):
            return self.stream.is_abandoned(self.stream.versions.get(held.number), self.head)
        return True

    def behind_since(self, held: Identity | None) -> float | None:
        """When the first version that it lacks was published. None if it lacks none."""
        if held and held.id == self.version.id:
            return None
        if self.moved is None and held and self.lag_of(held):
            with contextlib.suppress(DamagedError):
                return self.stream.versions.get(held.number + 1).time
        return self.moved or self.version.time

    def seconds_of(self, held: Identity | None) -> float | None:
        return None if self.lag_of(held) is None else seconds_since(self.behind_since(held))


def seconds_since(moment: float | None) -> float:
    return 0.0 if moment is None else round(max(time.time() - moment, 0.0), 3)
