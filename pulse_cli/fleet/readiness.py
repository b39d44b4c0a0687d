"""The one rule for whether a worker is ready. `status`, `workers` and /readyz only gather the facts for it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

DISK = "the disk"

Fault = Literal["behind", "abandoned", "failed", "unfit"]


@dataclass(frozen=True)
class Holding:
    """What a worker's disk, or one of its hooks, has."""

    holder: str
    number: int | None  # None unless it has a version of this stream
    lag: int | None  # None unless that is the wanted version, or an ancestor
    is_abandoned: bool = False
    error: str | None = None  # of a hook's last run
    defect: str | None = None  # what a look at the files, or a question to the server, has shown


class Wanted(NamedTuple):
    """The version that the lags count up to."""

    by: Literal["head", "tag", "disk"]
    number: int


class Objection(NamedTuple):
    fault: Fault
    reason: str


def objections(holdings: Iterable[Holding], wanted: Wanted, max_lag: int | None) -> Iterator[Objection]:
    """A worker is ready if there is none. Without a `max_lag`, any version will do that is not abandoned."""
    for held in holdings:
        if held.error:
            yield Objection("failed", f"{held.holder} failed: {held.error}")
        if held.is_abandoned:
            subject = "its tag names" if wanted.by == "disk" else f"{held.holder} has"
            yield Objection("abandoned", f"{subject} version {held.number}, which a rollback or a rewind has abandoned")
        if max_lag is not None and (held.lag is None or held.lag > max_lag):
            yield Objection("behind", f"{held.holder} {_how_far(held, wanted)}")
        if held.defect:
            yield Objection("unfit", held.defect)


def _how_far(held: Holding, wanted: Wanted) -> str:
    if held.number is None:
        return "has no version" if (held.holder, wanted.by) == (DISK, "disk") else "has no version of this stream"
    if wanted.by == "disk":
        return f"has version {held.number}, and the disk has version {wanted.number}"
    if held.lag is not None:
        return f"is {held.lag} version{'s' * (held.lag != 1)} behind"
    if wanted.by == "tag" and held.number > wanted.number:
        return f"has version {held.number}, and the tag is at version {wanted.number}"
    return f"has a version {held.number} that is not in the store; was that restored, or does it lag?"
