"""The records of a stream. docs/stream-format.md specifies them."""

import re
from dataclasses import dataclass
from typing import ClassVar

from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.wording import some_of

PART_BYTES = 16 << 20
RUN_KEY = "run.json"  # where it exists, the URL holds a LoCo run and no stream


def check_key(key: str) -> None:
    """A record may only name what lies in its own stream or run."""
    if not re.fullmatch(r"([\w-][\w.-]*/)*[\w-][\w.-]*", key, re.ASCII):
        raise ValueError(f"{key!r} is not a valid key")


@dataclass(frozen=True)
class StoredObject:
    """Bytes kept in parts of PART_BYTES. `sha256` is the hash of the parts' hashes, in order."""

    key: str
    size: int
    sha256: str

    def __post_init__(self) -> None:
        check_key(self.key)
        if not 0 < self.size <= 1 << 44 or not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise ValueError("an object's size or hash is not valid")

    def parts(self) -> list[tuple[str, int]]:
        starts = range(0, self.size, PART_BYTES)
        return [(part_key(self.key, start // PART_BYTES), min(PART_BYTES, self.size - start)) for start in starts]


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
class Version:
    KIND: ClassVar[str] = "Version"
    stream: str
    number: int
    id: str
    parent: str | None
    step: int
    run_start: int  # steps rise from this version up to here; a rewind starts a new stretch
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

    def __post_init__(self) -> None:
        if not 1 <= self.run_start <= self.number or not (self.patch or self.anchor):
            raise ValueError("a version's stretch or objects are not valid")

    @property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.weights, self.files)


@dataclass(frozen=True)
class Anchor:
    KIND: ClassVar[str] = "Anchor"
    stream: str
    number: int
    version_id: str
    object: StoredObject


@dataclass(frozen=True)
class Horizon:
    """Objects of versions, or rounds, before `first_kept` may be gone."""

    KIND: ClassVar[str] = "Horizon"
    number: int
    first_kept: int
