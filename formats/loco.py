"""The records of a LoCo run and of a trainer's state. docs/loco-format.md specifies them."""

import re
from dataclasses import dataclass
from typing import ClassVar

from pulse_cli.formats.stream import StoredObject, check_key

TRAINER_DTYPES = {"fp32": "F32", "bf16": "BF16"}


def check_trainer(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII):
        raise ValueError(f"{name!r} cannot name a trainer: use up to 64 letters, digits, and . _ -")


@dataclass(frozen=True)
class Settings:
    """`number` counts the changes since the start. No `quorum` means all trainers."""

    KIND: ClassVar[str] = "Settings"
    number: int
    trainers: list[str]
    quorum: int | None
    deadline: float
    outer_lr: float
    momentum: float
    gate: bool
    gate_gain: float
    value_bits: int
    max_staleness: int
    snapshot_every: int

    def __post_init__(self) -> None:
        for name in self.trainers:
            check_trainer(name)
        rules = {
            "a run needs a trainer": self.trainers,
            "two trainers have the same name": len({name.lower() for name in self.trainers}) == len(self.trainers),
            f"the quorum must be from 1 to the number of trainers, {len(self.trainers)}": 1
            <= self.needed
            <= len(self.trainers),
            "the deadline cannot be negative": 0 <= self.deadline < 1e12,
            "the outer learning rate must be more than 0": 0 < self.outer_lr < 1e30,
            "the momentum must be from 0 to below 1": 0 <= self.momentum < 1,
            "the gate gain must be more than 0": 0 < self.gate_gain < 1e30,
            "the value bits must be from 0 to 23": 0 <= self.value_bits <= 23,
            "the staleness cannot be negative": self.max_staleness >= 0,
            "snapshots must come every 1 to 100 rounds": 1 <= self.snapshot_every <= 100,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def needed(self) -> int:
        return len(self.trainers) if self.quorum is None else self.quorum


@dataclass(frozen=True)
class Delivery:
    """A trainer's shard for a round. `base` is the digest of the weights that it was gated against."""

    KIND: ClassVar[str] = "Delivery"
    trainer: str
    round: int
    time: float
    base: str
    shard: StoredObject
    sent: int
    buffer_norm: float


@dataclass(frozen=True)
class Round:
    """The commit of an outer step. `weights` and `velocity` are the digests of the state after it."""

    KIND: ClassVar[str] = "Round"
    number: int
    id: str
    time: float
    outer_lr: float
    momentum: float
    contributors: list[Delivery]  # in the order in which their shards are added
    left_out: dict[str, str]  # with the reasons
    weights: str
    velocity: str
    snapshot_round: int  # the last round with a snapshot; it may be this one
    shard_bytes: int  # of all rounds up to here

    def __post_init__(self) -> None:
        check_key(self.id)
        if self.snapshot_round > self.number or bool(self.number) != bool(self.contributors):
            raise ValueError("a round's snapshot or contributors are not valid")

    @property
    def has_snapshot(self) -> bool:
        return self.snapshot_round == self.number


@dataclass(frozen=True)
class Start:
    """The commit of a run. `template` is an anchor of the model, with zeros for its trained tensors."""

    KIND: ClassVar[str] = "Start"
    trainer_dtype: str
    template: StoredObject
    elements: int
    twins: list[list[str]]  # tensors that were equal at the start, and so may be tied
    settings: Settings
    round: Round

    def __post_init__(self) -> None:
        if self.trainer_dtype not in TRAINER_DTYPES or self.round.number or not self.elements:
            raise ValueError("a run's dtype, round or size is not valid")


@dataclass(frozen=True)
class Buffer:
    """The commit of a trainer's state: its error feedback, and what it sent and still holds."""

    KIND: ClassVar[str] = "Buffer"
    number: int
    id: str
    run: str
    trained: str  # the digest of the checkpoint that was gated
    delivery: Delivery

    def __post_init__(self) -> None:
        check_key(self.id)
