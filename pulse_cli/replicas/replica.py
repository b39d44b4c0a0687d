"""A replica is a verified copy of a version, on disk or in memory."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, Self

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.stream import Identity, Version
from pulse_cli.pools import Threads

NOTHING = Checkpoint("nothing")


@dataclass(frozen=True)
class Receipt:
    """What a replica was last verified to be."""

    KIND: ClassVar[str] = "Holding"

    identity: Identity
    weights: str
    files: str
    stamps: dict[str, str]  # size and time of change of each file on disk, to notice damage without reading
    time: float = 0.0  # of the push
    ancestors: list[str] = field(default_factory=list)  # the ids of the versions before, from the parent back
    elements: int = 0  # as the version counts them

    @classmethod
    def of(cls, version: Version, ancestors: list[str] | None = None) -> Self:
        identity = Identity(version.stream, version.number, version.id, version.step)
        return cls(identity, version.weights, version.files, {}, version.time, ancestors or [], version.elements)

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.weights, self.files)

    def comes_after(self, version: Version) -> bool:
        """A store that lags shows an ancestor. One that was restored, and pushed to again, shows a stranger."""
        distance = self.identity.number - version.number
        if version.stream != self.identity.origin or distance <= 0:
            return False
        if distance <= len(self.ancestors):
            return self.ancestors[distance - 1] == version.id
        return version.time <= self.time

    def is_displaced_by(self, version: Version) -> bool:
        """Whether it is another version of the same stream, and yet no later one."""
        own = self.identity
        return version.stream == own.origin and version.number <= own.number and version.id != own.id


class Copy(NamedTuple):
    """A checkpoint at hand, and what it is believed to be."""

    fingerprint: Fingerprint
    checkpoint: Checkpoint

    @classmethod
    def of(cls, checkpoint: Checkpoint, threads: Threads) -> "Copy":
        return cls(checkpoint.expected or fingerprint_of(checkpoint, threads), checkpoint)


class Replica(Protocol):
    label: str
    keeps_downloads: bool = False  # so that a route over objects that it has costs nothing

    def locked(self) -> AbstractContextManager[None]:
        """Keeps other writers out. Staging and committing need it."""

    def receipt(self) -> Receipt | None: ...

    def checkpoint(self) -> Checkpoint | None:
        """What is committed."""

    def frozen(self) -> AbstractContextManager[Checkpoint]:
        """What is committed, in a view that later commits leave as it is."""

    def holds(self, version: Version) -> bool:
        """Whether the bytes are this version's already. If so, a commit needs nothing staged."""

    def copies(self) -> list[Copy]:
        """After `holds` has said no: all that a route may start from."""

    def distrust(self) -> None:
        """What is committed must prove itself before it is used again."""

    def downloads(self) -> AbstractContextManager[Path]:
        """A folder for objects on their way."""

    def stage(self, checkpoint: Checkpoint, /) -> None:
        """Read and verify it, in place of whatever was staged. Nothing shows yet. Raises DecodeError."""

    def stage_published(self, checkpoint: Checkpoint, threads: Threads) -> None:
        """The same for a checkpoint that its publisher hashes anyway."""

    def commit(self, receipt: Receipt) -> None:
        """Make what is staged visible, as this version."""
