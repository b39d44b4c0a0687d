"""Changes the trainers and the settings of a run."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pulse_cli.checkpoints.listing import as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.loco import Settings
from pulse_cli.formats.wording import option
from pulse_cli.loco.keys import public_keys
from pulse_cli.loco.open_round import last_buffers
from pulse_cli.loco.rewind import check_can_rewind, rewind
from pulse_cli.loco.run import Run, opened_run
from pulse_cli.loco.status import RunStatus, describe
from pulse_cli.pools import Progress, Threads
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys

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
    send: float | None = None,
    lookahead: float | None = None,
    overlap: int | None = None,
    one_download: bool | None = None,
    open: bool | None = None,
    outlier_factor: float | None = None,
    rewind_to: int | None = None,
    trainer_keys: Mapping[str, StrPath] | None = None,
    sign_key: StrPath | None = None,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> RunStatus:
    """Change a run's settings, from the next round that is merged on.

    `quorum=0` means all trainers, and `send=0` the paper's gate. `rewind_to` makes the weights and momentum
    of an earlier round those of a new one.
    """
    given: dict[str, Any] = {"quorum": quorum, "deadline": deadline, "outer_lr": outer_lr, "momentum": momentum}
    given |= {"gate_gain": gate_gain, "value_bits": value_bits, "send": send, "lookahead": lookahead}
    given |= {"max_staleness": max_staleness, "snapshot_every": snapshot_every}
    given |= {"is_open": open, "outlier_factor": outlier_factor, "overlap": overlap, "one_download": one_download}
    changes = {name: value for name, value in given.items() if value is not None}
    changes |= {name: None for name in ("quorum", "send") if changes.get(name) == 0}
    changes = ({"overlap": 0, "one_download": False} if send == 0 else {}) | changes
    joining, leaving, keys = trainer_names(add), trainer_names(remove), public_keys(trainer_keys)
    if not (changes or joining or leaving or keys) and rewind_to is None:
        raise InputError("there is nothing to set", hint="`pulse loco-status` shows the settings")
    with opened_run(url, storage_options, trust) as run:
        sign = run.keys.for_merge(sign_key)
        if rewind_to is not None:
            check_can_rewind(run, rewind_to)
        members = list(last_buffers(run)) if open is False else []
        while True:
            old = run.settings()
            _check_known(run, old, leaving)
            new = _changed(old, changes, joining, leaving, keys)
            check_suits_run(new, is_signed=bool(sign), sets_lookahead=lookahead is not None)
            is_done = new == old or run.changes.append(replace(new, number=old.number + 1), sign)
            run.refresh()
            if is_done:
                break
        for name in (name for name in dict.fromkeys(members + leaving) if old.admits(name) and not new.admits(name)):
            log.warning("the buffer of %s, and any shard that is not merged yet, are dropped unless it rejoins", name)
        if rewind_to is not None:
            rewind(run, rewind_to, sign, Threads(threads, progress))
        return describe(run)


def _changed(
    old: Settings, changes: dict[str, Any], joining: list[str], leaving: list[str], keys: dict[str, str]
) -> Settings:
    trainers = [name for name in dict.fromkeys(old.trainers + joining) if name not in leaving]
    is_open = changes.get("is_open", old.is_open)
    removed = sorted({*old.removed, *(leaving if is_open else ())}.difference(trainers))
    keys = {name: key for name, key in old.keys if name not in leaving} | keys
    members = {"trainers": trainers, "removed": tuple(removed), "keys": tuple(sorted(keys.items()))}
    return checked_settings(**vars(old) | changes | members)


def check_suits_run(settings: Settings, *, is_signed: bool, sets_lookahead: bool) -> None:
    if sets_lookahead and not settings.send:
        raise InputError(f"{option('lookahead')} is for the rounding gate", hint=f"{option('send')} chooses that")
    if settings.keys and not is_signed:
        hint = f"a run is signed from its start, by {option('sign_key')} of `loco-init`"
        raise InputError(f"{option('trainer_keys')} is for a signed run", hint=hint)
    if settings.is_open and is_signed:
        raise InputError("a signed run cannot be open", detail="it takes only the trainers whose keys it knows")
    if stranger := next((name for name, _ in settings.keys if name not in settings.trainers), None):
        raise InputError(f"there is a key for {stranger}, which is not a trainer of the run")


def _check_known(run: Run, settings: Settings, leaving: list[str]) -> None:
    """Removing a trainer again is no error, but a mistyped name is."""
    if strangers := set(leaving).difference(settings.trainers):
        history = [run.start.settings, *run.changes.get_all(range(1, settings.number + 1))]
        guests = last_buffers(run)
        if strangers := strangers.difference(guests, *(past.trainers for past in history)):
            raise InputError(f"{run.url} has no trainer {min(strangers)}")


def trainer_names(names: str | Iterable[str]) -> list[str]:
    return [name.strip() for given in as_globs(names) for name in given.split(",") if name.strip()]


def checked_settings(**fields: Any) -> Settings:
    try:
        return Settings(**fields)
    except ValueError as error:
        raise InputError(str(error)) from None
