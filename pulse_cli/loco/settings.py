"""Changes the trainers and the settings of a run."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pulse_cli.checkpoints.listing import as_globs
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.loco import Settings
from pulse_cli.loco.run import Run, opened_run
from pulse_cli.loco.status import RunStatus, describe
from pulse_cli.stores.urls import StorageOptions, Url

log = logging.getLogger("pulse")


def loco_set(
    url: Url,
    *,
    add: str | Iterable[str] = (),
    remove: str | Iterable[str] = (),
    quorum: int | None = None,
    deadline: float | None = None,
    outer_lr: float | None = None,
    momentum: float | None = None,
    gate_gain: float | None = None,
    value_bits: int | None = None,
    max_staleness: int | None = None,
    snapshot_every: int | None = None,
    storage_options: StorageOptions | None = None,
) -> RunStatus:
    """Change a run's settings, from the next round that is merged on. `quorum=0` means all trainers."""
    given: dict[str, Any] = {"quorum": quorum, "deadline": deadline, "outer_lr": outer_lr, "momentum": momentum}
    given |= {"gate_gain": gate_gain, "value_bits": value_bits}
    given |= {"max_staleness": max_staleness, "snapshot_every": snapshot_every}
    changes = {name: value for name, value in given.items() if value is not None}
    changes |= {"quorum": None} if quorum == 0 else {}
    joining, leaving = trainer_names(add), trainer_names(remove)
    if not (changes or joining or leaving):
        raise InputError("there is nothing to set", hint="`pulse loco-status` shows the settings")
    with opened_run(url, storage_options) as run:
        while True:
            old = run.settings()
            _check_known(run, old, leaving)
            trainers = [name for name in dict.fromkeys(old.trainers + joining) if name not in leaving]
            new = checked_settings(**vars(old) | changes | {"trainers": trainers})
            if new == old or run.changes.append(replace(new, number=old.number + 1)):
                for name in set(leaving).intersection(old.trainers):
                    log.warning(
                        "the buffer of %s, and any shard that is not merged yet, are dropped unless it rejoins", name
                    )
                return describe(run)


def _check_known(run: Run, settings: Settings, leaving: list[str]) -> None:
    """Removing a trainer again is no error, but a mistyped name is."""
    if strangers := set(leaving).difference(settings.trainers):
        history = [run.start.settings, *run.changes.get_all(range(1, settings.number + 1))]
        if strangers := strangers.difference(*(past.trainers for past in history)):
            raise InputError(f"{run.url} has no trainer {min(strangers)}")


def trainer_names(names: str | Iterable[str]) -> list[str]:
    return [name.strip() for given in as_globs(names) for name in given.split(",") if name.strip()]


def checked_settings(**fields: Any) -> Settings:
    try:
        return Settings(**fields)
    except ValueError as error:
        raise InputError(str(error)) from None
