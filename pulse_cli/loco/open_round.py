"""Who has delivered the open round, and whether it may close. Only small records are read."""

import time
from dataclasses import dataclass, field

from pulse_cli.formats.errors import DamagedError, PulseError
from pulse_cli.formats.loco import Delivery, Round, Settings
from pulse_cli.loco.run import Run
from pulse_cli.workers import all_of


@dataclass
class OpenRound:
    base: Round
    settings: Settings
    delivered: dict[str, Delivery] = field(default_factory=dict)
    refused: dict[str, PulseError] = field(default_factory=dict)

    @property
    def number(self) -> int:
        return self.base.number + 1

    @property
    def awaited(self) -> list[str]:
        return [name for name in self.settings.trainers if name not in self.delivered and name not in self.refused]

    @property
    def deadline(self) -> float | None:
        """It runs from the first delivery, so an idle run does not spend it."""
        first = min((delivery.time for delivery in self.delivered.values()), default=None)
        return None if first is None else first + self.settings.deadline

    @property
    def left_out(self) -> dict[str, str]:
        """With the reasons, if the round closes now."""
        return dict.fromkeys(self.awaited, "late") | {name: str(reason) for name, reason in self.refused.items()}

    def may_close(self) -> bool:
        is_overdue = self.deadline is not None and (not self.settings.deadline or time.time() >= self.deadline)
        return len(self.delivered) >= self.settings.needed and (not self.awaited or is_overdue)

    def refuse(self, trainer: str, reason: PulseError) -> None:
        self.delivered.pop(trainer, None)
        self.refused[trainer] = reason

    def check_can_close(self) -> None:
        """Raises if waiting cannot help, because the rest cannot make a quorum."""
        if len(self.settings.trainers) - len(self.refused) < self.settings.needed:
            raise type(next(iter(self.refused.values())))(
                f"round {self.number} has no quorum of {self.settings.needed}",
                detail="\n".join(f"{name} is refused: {reason}" for name, reason in self.refused.items()),
                hint="push again, or lower the quorum or remove the trainer with `pulse loco-set`",
            )


def read_open_round(run: Run) -> OpenRound:
    open_round = OpenRound(run.head(), run.settings())
    trainers = open_round.settings.trainers

    def look(trainer: str) -> Delivery | DamagedError | None:
        try:
            return run.delivery(open_round.number, trainer)
        except DamagedError as error:
            return error

    for trainer, found in zip(trainers, all_of(look, trainers, 16), strict=True):
        if isinstance(found, Delivery):
            open_round.delivered[trainer] = found
        elif found:
            open_round.refuse(trainer, found)
    return open_round
