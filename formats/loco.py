"""The records of a LoCo run and of a trainer's state. docs/loco-format.md specifies them."""

import re
from dataclasses import dataclass
from typing import ClassVar

from pulse_cli.formats.stream import StoredObject, check_key

TRAINER_DTYPES = {"fp32": "F32", "bf16": "BF16"}
LONGEST_STAY = 100  # rounds for which a late shard is looked for, whatever the staleness
MOST_OVERLAP = 64


def is_trainer_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name, re.ASCII))


def check_trainer(name: str) -> None:
    if not is_trainer_name(name):
        raise ValueError(f"{name!r} cannot name a trainer: use up to 64 letters, digits, and . _ -")


@dataclass(frozen=True)
class Settings:
    """`number` counts the changes since the start. No `quorum` means all who are named in `trainers`."""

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
    outlier_factor: float = 16.0
    send: float | None = None  # with it, the rounding gate takes the place of the paper's
    lookahead: float = 3.0
    is_open: bool = False
    removed: tuple[str, ...] = ()  # from an open run
    keys: tuple[tuple[str, str], ...] = ()  # trainers, and their public keys
    overlap: int = 0  # how many of a trainer's rounds may be unmerged when it starts the next
    one_download: bool = False

    def __post_init__(self) -> None:
        for name in [*self.trainers, *self.removed]:
            check_trainer(name)
        is_reachable = self.needed >= 1 and (self.is_open or self.needed <= len(self.trainers))
        rules = {
            "a run needs a trainer": self.trainers or self.is_open,
            "two trainers have the same name": len({name.lower() for name in self.trainers}) == len(self.trainers),
            f"the quorum must be from 1 to the number of trainers, {len(self.trainers)}": is_reachable,
            "the deadline cannot be negative": 0 <= self.deadline < 1e12,
            "the outer learning rate must be more than 0": 0 < self.outer_lr < 1e30,
            "the momentum must be from 0 to below 1": 0 <= self.momentum < 1,
            "the gate gain must be more than 0": 0 < self.gate_gain < 1e30,
            "the value bits must be from 0 to 23": 0 <= self.value_bits <= 23,
            "the staleness cannot be negative": self.max_staleness >= 0,
            "snapshots must come every 1 to 100 rounds": 1 <= self.snapshot_every <= 100,
            "the outlier factor must be more than 1, or 0": not self.outlier_factor or 1 < self.outlier_factor < 1e30,
            "the share to send must be more than 0% and at most 100%": self.send is None or 0 < self.send <= 1,
            "the lookahead must be from 0 to 100": 0 <= self.lookahead <= 100,
            f"the overlap must be from 0 to {MOST_OVERLAP}": 0 <= self.overlap <= MOST_OVERLAP,
            "overlapped rounds need the rounding gate": self.send or not self.overlap,
            "one download needs the rounding gate": self.send or not self.one_download,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)

    @property
    def needed(self) -> int:
        return max(len(self.trainers), 1) if self.quorum is None else self.quorum

    @property
    def lookahead_in_use(self) -> float:
        return self.lookahead if self.send else 0.0

    def admits(self, name: str) -> bool:
        return name in self.trainers or (self.is_open and name not in self.removed)


@dataclass(frozen=True)
class Delivery:
    """A trainer's shard for a round. `base` is the digest of the weights after round `base_number`."""

    KIND: ClassVar[str] = "Delivery"
    trainer: str
    round: int
    time: float
    base: str
    shard: StoredObject
    sent: int
    buffer_norm: float
    norm: float | None = None  # of what is sent
    until: int | None = None  # the last round that may take it, if it decodes without its round's weights
    ahead: int = 0  # how many rounds before its own were still unmerged at the push
    guessed: tuple[tuple[int, str], ...] = ()  # the rounds and keys of the trainer's shards that its start rested on

    def __post_init__(self) -> None:
        if not self.ahead < self.round <= self.last_round <= self.round + LONGEST_STAY:
            raise ValueError("a delivery's rounds are not valid")

    @property
    def base_number(self) -> int:
        return self.round - 1 - self.ahead

    @property
    def last_round(self) -> int:
        return self.until or self.round


@dataclass(frozen=True)
class Size:
    """Of an update or of weights: the Euclidean norm, and the largest magnitude."""

    norm: float
    peak: float


@dataclass(frozen=True)
class Merged:
    """The one shard that everyone steps by. `carry` is the digest of what stays in the merge's buffer."""

    shard: StoredObject
    step: float
    sent: int
    carry: str
    carry_norm: float

    def __post_init__(self) -> None:
        if not 0 < self.step < 1e38:
            raise ValueError("a merged shard's step is not valid")


@dataclass(frozen=True)
class Round:
    """The commit of an outer step, or of a rewind. `weights` and `velocity` are the digests of the state after it."""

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
    settings: int = 0  # the number of those in force
    sizes: tuple[Size, ...] = ()  # of the contributors' shards, as the merge measured them
    diverged: tuple[str, ...] = ()  # the keys of shards that no round will take
    rewound_to: int | None = None  # if this round is a rewind
    rewound_at: int = 0  # the last rewind up to here
    page_hashes: StoredObject | None = None  # of its snapshot, in a signed run
    merged: Merged | None = None
    download_bytes: int | None = None  # of all rounds up to here; None where they equal `shard_bytes`

    def __post_init__(self) -> None:
        check_key(self.id)
        is_a_step = self.number > self.rewound_at
        if not self.rewound_at <= self.snapshot_round <= self.number or is_a_step != bool(self.contributors):
            raise ValueError("a round's snapshot or contributors are not valid")

    @property
    def has_snapshot(self) -> bool:
        return self.snapshot_round == self.number

    @property
    def downloads(self) -> list[StoredObject]:
        """What it takes to repeat the outer step."""
        return [self.merged.shard] if self.merged else [delivery.shard for delivery in self.contributors]

    @property
    def downloaded_so_far(self) -> int:
        return self.shard_bytes if self.download_bytes is None else self.download_bytes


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
    signer: str | None = None  # the public key of the merge
    averaged: tuple[str, ...] = ()  # tensors that no gradient moves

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
    pending: tuple[Delivery, ...] = ()  # earlier ones, which a round may still take

    def __post_init__(self) -> None:
        check_key(self.id)

    @property
    def deliveries(self) -> tuple[Delivery, ...]:
        return (*self.pending, self.delivery)


@dataclass(frozen=True)
class Handout:
    """Where a trainer starts `round`: at the weights `ahead` rounds before the round before, with an outer step
    for each of its own shards of the `guessed` rounds, less `lookahead` times a buffer.
    """

    KIND: ClassVar[str] = "Handout"
    round: int
    base_id: str
    buffer_id: str | None = None
    lookahead: float = 0.0
    ahead: int = 0
    guessed: tuple[int, ...] = ()
    outer_lr: float = 0.0  # of those steps
    momentum: float = 0.0

    @property
    def base_number(self) -> int:
        return self.round - 1 - self.ahead
