"""The records of a stream. docs/stream-format.md specifies them."""

import bisect
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import itemgetter
from typing import ClassVar

from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.paths import check_paths
from pulse_cli.formats.wording import some_of

PART_BYTES = 16 << 20
RUN_KEY = "run.json"  # where it exists, the URL holds a LoCo run and no stream
KEY_PREFIX = "ed25519:"  # of a public key as text


def check_key(key: str) -> None:
    """A record may only name what lies in its own stream or run."""
    if not re.fullmatch(r"([\w-][\w.-]*/)*[\w-][\w.-]*", key, re.ASCII):
        raise ValueError(f"{key!r} is not a valid key")


def is_name(name: str) -> bool:
    """Of a tag or a worker."""
    return bool(re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", name, re.ASCII))


@dataclass(frozen=True)
class Identity:
    """Which version of which stream, or which round of which run."""

    origin: str
    number: int
    id: str
    step: int


@dataclass(frozen=True)
class StoredObject:
    """Bytes kept in parts of PART_BYTES. `sha256` is the hash of the parts' hashes, in order.

    With `lanes` it has no parts of its own, and stands for theirs, end to end. Its hash is then that of theirs.
    """

    key: str
    size: int
    sha256: str
    lanes: tuple["StoredObject", ...] = ()

    def __post_init__(self) -> None:
        check_key(self.key)
        if not 0 < self.size <= 1 << 44 or not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise ValueError("an object's size or hash is not valid")
        if self.lanes and (self.size, self.sha256) != _totals(self.lanes):
            raise ValueError("an object's lanes do not add up to it")
        if any(lane.lanes or not lane.key.startswith(lane_key(self.key, "")) for lane in self.lanes):
            raise ValueError("a lane is not one of its object's")

    @classmethod
    def joined(cls, key: str, lanes: Sequence["StoredObject"]) -> "StoredObject":
        return cls(key, *_totals(lanes), tuple(lanes))

    @property
    def members(self) -> tuple["StoredObject", ...]:
        """The objects that are in the store for it."""
        return self.lanes or (self,)

    def lane(self, name: str) -> "StoredObject | None":
        key = lane_key(self.key, name)
        return next((lane for lane in self.lanes if lane.key == key), None)

    def parts(self) -> list[tuple[str, int]]:
        if self.lanes:
            return [part for lane in self.lanes for part in lane.parts()]
        starts = range(0, self.size, PART_BYTES)
        return [(part_key(self.key, start // PART_BYTES), min(PART_BYTES, self.size - start)) for start in starts]


def _totals(lanes: Sequence[StoredObject]) -> tuple[int, str]:
    hashes = b"".join(bytes.fromhex(lane.sha256) for lane in lanes)
    return sum(lane.size for lane in lanes), hashlib.sha256(hashes).hexdigest()


def lane_key(key: str, name: str) -> str:
    return f"{key}.lane-{name}"


def part_key(key: str, number: int) -> str:
    return f"{key}.{number}" if number else key


@dataclass(frozen=True)
class NonFinite:
    """Values that are NaN or infinite, and were not so in the base. `names` has the first of their `tensors`."""

    values: int
    tensors: int
    names: tuple[str, ...]

    def __str__(self) -> str:
        count = f"{self.values:,} value{'' if self.values == 1 else 's'}"
        return f"new NaN or infinity in {some_of(self.names, self.tensors)} ({count})"


@dataclass(frozen=True)
class Lane:
    """Some of a version's files, with the digests of a checkpoint of those alone."""

    name: str  # stays for as long as it holds the same tensors
    weights: str
    files: str


@dataclass(frozen=True)
class PublicBase:
    """A model on the hub, at one commit. `weights` are its digest, and that of the view which the patch reads."""

    url: str
    paths: tuple[str, ...]
    weights: tuple[str, ...]

    def __post_init__(self) -> None:
        check_paths(self.paths)
        if not re.fullmatch(r"hf://[\w./-]+@[0-9a-f]{40}(/.*)?", self.url) or not self.paths:
            raise ValueError("a base is not pinned to a commit on the hub")


@dataclass(frozen=True)
class Version:
    KIND: ClassVar[str] = "Version"
    stream: str
    number: int
    id: str
    parent: str | None
    step: int
    run_start: int  # steps never fall from this version up to here; a rewind starts a new stretch
    time: float
    weights: str
    files: str
    size: int
    elements: int
    changed: int
    patch: StoredObject | None
    anchor: StoredObject | None  # where the version cannot be had without one
    anchor_due: bool  # an Anchor record follows, unless the writer dies
    chain_length: int  # patches since the last anchor, this one included
    chain_bytes: int
    non_finite: NonFinite | None = None
    lanes: tuple[Lane, ...] = ()
    base: PublicBase | None = None  # what the patch of version 1 applies to
    restores: int | None = None  # the earlier version that a rollback has published again
    last_rollback: int = 0  # the last version up to here that is one
    names: str | None = None  # a digest of its paths and tensors' specs, which spares the next writer a look at them
    meta: dict[str, str] = field(default_factory=dict, hash=False)  # the publisher's own notes

    def __post_init__(self) -> None:
        if not 1 <= self.run_start <= self.number or not (self.patch or self.anchor):
            raise ValueError("a version's stretch or objects are not valid")

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.weights, self.files)

    def lane(self, name: str) -> "LaneVersion | None":
        if (lane := next((lane for lane in self.lanes if lane.name == name), None)) is None:
            return None
        patch, anchor = (stored and stored.lane(name) for stored in (self.patch, self.anchor))
        if not patch and not anchor:
            return None
        own = replace(self, weights=lane.weights, files=lane.files, patch=patch, anchor=anchor, lanes=(lane,))
        return LaneVersion(**vars(own))

    def share_of(self, stored: StoredObject) -> StoredObject | None:
        """As much of an object as a reader of this version needs."""
        return stored

    def alike(self, other: "Version") -> "Version | None":
        """As much of another version."""
        return other


class LaneVersion(Version):
    """One lane of a version, which a reader follows as if it were a stream of its own. It is never stored."""

    def share_of(self, stored: StoredObject) -> StoredObject | None:
        return stored.lane(self.lanes[0].name)

    def alike(self, other: Version) -> Version | None:
        return other.lane(self.lanes[0].name)


@dataclass(frozen=True)
class Anchor:
    KIND: ClassVar[str] = "Anchor"
    stream: str
    number: int
    version_id: str
    object: StoredObject


@dataclass(frozen=True)
class Resume:
    """Lifts the hold of the rollback that is the version of this number."""

    KIND: ClassVar[str] = "Resume"

    stream: str
    number: int
    version_id: str
    time: float


@dataclass(frozen=True)
class Handover:
    """A change of the signing key. The old key signs the record, and so vouches for the new one.

    `acceptance` is the new key's signature of `terms`, by which it vouches for the records so far.
    """

    KIND: ClassVar[str] = "Handover"

    stream: str
    number: int
    old_key: str | None  # None if it was lost
    new_key: str
    last_version: int
    last_tags: int
    acceptance: str = ""

    def __post_init__(self) -> None:
        if not all(key.startswith(KEY_PREFIX) for key in (self.new_key, self.old_key or KEY_PREFIX)):
            raise ValueError("a key is not valid")  # anything else would be taken for the name of a key's file

    @property
    def terms(self) -> bytes:
        return f"handover {self.stream} {self.old_key} {self.last_version} {self.last_tags}".encode()


@dataclass(frozen=True)
class Tag:
    version: int
    id: str
    time: float  # of its last move


@dataclass(frozen=True)
class Tags:
    """All the tags of a stream, after the change with this number."""

    KIND: ClassVar[str] = "Tags"
    stream: str
    number: int
    tags: dict[str, Tag]


@dataclass(frozen=True)
class Pin:
    """A version that the Tags record of this number may name. It holds until that record is written."""

    version: int
    tags_number: int


Stretch = tuple[int, int]
"""The first and the last of some versions in a row, of which the first has an anchor."""


@dataclass(frozen=True)
class ThinHistory:
    """Stretches that stay for the versions whose steps are multiples of `every`. `last` is the newest of those."""

    every: int
    stretches: tuple[Stretch, ...] = ()  # one may go on past `last`, towards the next such version
    last: int = 0

    def __post_init__(self) -> None:
        are_apart = all(earlier[1] < later[0] for earlier, later in pairwise(self.stretches))
        if self.every < 1 or not are_apart or any(first > last for first, last in self.stretches):
            raise ValueError("a thin history is not valid")

    def holds(self, number: int) -> bool:
        place = bisect.bisect_right(self.stretches, number, key=itemgetter(0))
        return place > 0 and number <= self.stretches[place - 1][1]


@dataclass(frozen=True)
class Horizon:
    """Objects of versions, or rounds, before `first_kept` may be gone, unless they lie in one of the `stretches`."""

    KIND: ClassVar[str] = "Horizon"
    number: int
    first_kept: int
    spared: tuple[Stretch, ...] = ()  # each from an anchor to a tagged version
    pins: tuple[Pin, ...] = ()
    thin: ThinHistory | None = None

    @property
    def stretches(self) -> tuple[Stretch, ...]:
        return self.spared + self.thin.stretches if self.thin else self.spared

    @property
    def oldest_kept(self) -> int:
        return max(min([self.first_kept, *(first for first, _ in self.stretches)]), 1)

    def keeps(self, number: int) -> bool:
        if number >= self.first_kept or (self.thin and self.thin.holds(number)):
            return True
        return any(first <= number <= last for first, last in self.spared)

    def keeps_anchor(self, number: int) -> bool:
        """Of an `Anchor` record. In the thin history, only those stay with which a stretch starts."""
        if self.thin and self.thin.holds(number):
            return any(first == number for first, _ in self.stretches)
        return self.keeps(number)

    def oldest_towards(self, number: int) -> int:
        """The oldest version from which all are kept up to this one. It is later than this one if that is gone."""
        oldest = number if self.keeps(number) and number < self.first_kept else self.first_kept
        for first, last in sorted(self.stretches, key=lambda stretch: stretch[1], reverse=True):
            if first < oldest <= last + 1:
                oldest = first
        return max(oldest, 1)


@dataclass(frozen=True)
class HookReport:
    name: str
    succeeded: Identity | None
    error: str | None


@dataclass(frozen=True)
class Report:
    """What a worker says of itself. It says so again within `heartbeat` seconds."""

    KIND: ClassVar[str] = "Report"
    time: float
    heartbeat: float
    held: Identity | None = None
    tag: str | None = None
    hooks: tuple[HookReport, ...] = ()
    problem: str | None = None
    has_left: bool = False  # it was told to stop, so its silence means nothing
