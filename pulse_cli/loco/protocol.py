"""The round protocol, as pure functions of records: when a round closes, and what becomes of each shard.

All that a trainer has computed is merged, buffered, pending, or reported as dropped, and only one of these.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple, Protocol

from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.loco import LONGEST_STAY, Buffer, Delivery, Round, Settings

LATE = "late"  # the reason for leaving out a trainer that has not delivered
SPOILT = "it was trained on from a shard that has diverged"


class History(Protocol):
    def head(self) -> Round:
        """The last round that is merged."""

    def between(self, first: int, last: int) -> Sequence[Round]:
        """With both ends."""


class Fate(Enum):
    """Of a shard. Only PENDING can still change, short of a rewind."""

    PENDING = "a round may still take it"
    MERGED = "it is merged"
    MISSED = "no round took it within the staleness"
    SUPERSEDED = "other weights of this trainer took its place"
    DIVERGED = "it has diverged"
    ABANDONED = "the run was rewound or restored to an earlier round"
    RESET = "the buffer was reset"


def fate_of(delivery: Delivery, history: History) -> Fate:
    is_given_up = delivery.base_number < history.head().rewound_at
    return Fate.ABANDONED if is_given_up else _fate_in_rounds(delivery, history)


def is_void(delivery: Delivery, history: History) -> bool:
    """Whether it was delivered ahead of a round that the run has given up, so that another must take its place."""
    return bool(delivery.ahead) and fate_of(delivery, history) is Fate.ABANDONED


def _fate_in_rounds(delivery: Delivery, history: History) -> Fate:
    """A store that was restored from a backup lacks the shard's base, or has another in its place."""
    head = history.head()
    if delivery.base_number > head.number:
        return Fate.ABANDONED
    first = min([delivery.base_number, *(number for number, _ in delivery.guessed)])
    rounds = history.between(first, min(delivery.last_round, head.number))
    if rounds[delivery.base_number - first].weights != delivery.base:
        return Fate.ABANDONED
    spoilers = {delivery.shard.key, *(key for _, key in delivery.guessed)}
    for merged in rounds:
        if not spoilers.isdisjoint(merged.diverged):
            return Fate.DIVERGED
        for taken in merged.contributors if merged.number >= delivery.round else ():
            if (taken.trainer, taken.round) == (delivery.trainer, delivery.round):
                return Fate.MERGED if taken.shard == delivery.shard else Fate.SUPERSEDED
    return Fate.PENDING if head.number < delivery.last_round else Fate.MISSED


def why_too_late(number: int, base: int, head: Round, settings: Settings) -> str | None:
    """If an update for this round, which was trained from round `base`, can no longer reach the model."""
    if base < head.rewound_at:
        return f"the run was rewound in round {head.rewound_at}, so this update is dropped"
    if head.number + 1 - number > min(settings.max_staleness, LONGEST_STAY):
        return "this update is too stale, and is dropped"
    return None


def stays_until(number: int, base: int, head: Round, settings: Settings) -> int | None:
    """The last round for a new shard. None lets it be coded against its round's weights, which is smaller."""
    is_portable = settings.send or not base == head.number == number - 1
    return number + min(settings.max_staleness, LONGEST_STAY) if is_portable else None


class Settlement(NamedTuple):
    """What a trainer's next push makes of its last."""

    keeps_buffer: bool = False
    pending: tuple[Delivery, ...] = ()
    returned: Delivery | None = None  # to the buffer
    dropped: tuple[tuple[Delivery, Fate], ...] = ()


def settle(last: Buffer | None, history: History, number: int, settings: Settings, *, reset: bool) -> Settlement:
    """For a push of round `number`. What `last` has of that round or later ones must never have been delivered."""
    if last is None:
        return Settlement()
    fates = {delivery: fate_of(delivery, history) for delivery in last.deliveries}
    newest = last.delivery
    if fates[newest] is Fate.PENDING and newest.round >= number:
        fates |= {one: Fate.SUPERSEDED for one, fate in fates.items() if fate is Fate.PENDING and one.round >= number}
        keeps_buffer = False  # it holds the rest of an update that the new weights may repeat
    else:
        keeps_buffer = not reset and not {Fate.DIVERGED, Fate.ABANDONED} & set(fates.values())

    returned = None
    if fates[newest] is Fate.MISSED and not newest.until and number - newest.round <= settings.max_staleness:
        if keeps_buffer:
            returned = newest
        elif reset:
            fates[newest] = Fate.RESET
    pending = tuple(delivery for delivery, fate in fates.items() if fate is Fate.PENDING)
    unmerged = [delivery for delivery in fates if _fate_in_rounds(delivery, history) is not Fate.MERGED]
    dropped = tuple((delivery, fates[delivery]) for delivery in unmerged if delivery not in (*pending, returned))
    return Settlement(keeps_buffer, pending, returned, dropped)


def has_missed(trainer: str, merged: Round, settings: Settings) -> bool:
    """Whether that round closed with no sign of this trainer's own shard for it."""
    if trainer in merged.left_out:
        return merged.left_out[trainer] == LATE
    rounds = [taken.round for taken in merged.contributors if taken.trainer == trainer]
    return merged.number not in rounds if rounds else trainer not in settings.trainers


@dataclass
class OpenRound:
    """`shards` has those for this round, and the late ones that it may take. Times are by one clock."""

    base: Round
    settings: Settings
    shards: list[Delivery] = field(default_factory=list)
    heard: set[str] = field(default_factory=set)  # since `base` was merged
    started: float | None = None  # when the first delivery was complete
    now: float = 0.0
    refused: dict[tuple[str, int], PulseError] = field(default_factory=dict)  # by trainer and round
    diverged: list[Delivery] = field(default_factory=list)

    @property
    def number(self) -> int:
        return self.base.number + 1

    @property
    def delivered(self) -> list[str]:
        """A late shard does not count, or it could close a round for which nobody has trained."""
        return [delivery.trainer for delivery in self.shards if delivery.round == self.number]

    @property
    def members(self) -> list[str]:
        """The named trainers, and in an open run those others who are at work."""
        seen = {*self.heard, *(delivery.trainer for delivery in [*self.shards, *self.base.contributors])}
        guests = [name for name in sorted(seen) if self.settings.admits(name) and not self.is_absent(name)]
        return list(dict.fromkeys([*self.settings.trainers, *guests]))

    @property
    def missing(self) -> list[str]:
        done = {*self.delivered, *self.refused_on_time}
        return [name for name in self.members if name not in done]

    @property
    def refused_on_time(self) -> dict[str, PulseError]:
        return {name: reason for (name, number), reason in self.refused.items() if number == self.number}

    @property
    def needed(self) -> int:
        """Where all are needed, one who has diverged is excused. A quorum that was chosen holds."""
        excused = sum(delivery.round == self.number for delivery in self.diverged)
        return max(self.settings.needed - excused, 1) if self.settings.quorum is None else self.settings.needed

    @property
    def has_quorum(self) -> bool:
        return len(self.delivered) >= self.needed

    @property
    def waiting_for(self) -> list[str]:
        return [name for name in self.missing if not (self.has_quorum and self.is_absent(name))]

    @property
    def deadline(self) -> float | None:
        """It runs from the first delivery, so an idle run does not spend it."""
        return None if self.started is None else self.started + self.settings.deadline

    @property
    def is_past_deadline(self) -> bool:
        return self.deadline is not None and (not self.settings.deadline or self.now >= self.deadline)

    @property
    def is_overdue(self) -> bool:
        return self.is_past_deadline and not self.has_quorum

    @property
    def reasons(self) -> dict[str, str]:
        """For each trainer that has a shard refused."""
        return {
            name: str(reason) if number == self.number else f"its late shard of round {number}: {reason}"
            for (name, number), reason in sorted(self.refused.items(), key=lambda item: item[0])
        }

    @property
    def left_out(self) -> dict[str, str]:
        """With the reasons, if the round closes now."""
        contributors = {delivery.trainer for delivery in self.shards}
        return {name: LATE for name in self.missing if name not in contributors} | self.reasons

    def is_absent(self, trainer: str) -> bool:
        is_back = trainer in self.heard or trainer in self.delivered
        return not is_back and has_missed(trainer, self.base, self.settings)

    def may_close(self) -> bool:
        return self.has_quorum and (not self.waiting_for or self.is_past_deadline)

    def can_ever_close(self) -> bool:
        hopes_for_guests = self.settings.is_open and (bool(self.delivered) or not self.diverged)
        return hopes_for_guests or len(self.delivered) + len(self.missing) >= self.needed

    def refuse(self, trainer: str, number: int, reason: PulseError) -> None:
        self.shards = [delivery for delivery in self.shards if (delivery.trainer, delivery.round) != (trainer, number)]
        self.refused[trainer, number] = reason

    def refuse_as_diverged(self, delivery: Delivery, reason: PulseError) -> None:
        if delivery in self.diverged:
            return
        self.refuse(delivery.trainer, delivery.round, reason)
        self.diverged.append(delivery)
        for later in [one for one in self.shards if (delivery.round, delivery.shard.key) in one.guessed]:
            self.refuse_as_diverged(later, PulseError(SPOILT))
