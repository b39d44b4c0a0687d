"""Starts a run, and changes its settings."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Zeros, read_block
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, InputError
from pulse_cli.formats.loco import TRAINER_DTYPES, Round, Settings, Start
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.records import seal
from pulse_cli.formats.stream import RUN_KEY, StoredObject
from pulse_cli.formats.wording import option
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.loco.model import Model, trained_tensors, with_trained
from pulse_cli.loco.run import Run, opened_run
from pulse_cli.loco.shelf import Page, Shelf
from pulse_cli.loco.status import RunStatus, describe
from pulse_cli.loco.trained import Trained, open_trained
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.staging import token
from pulse_cli.stores.objects import ObjectWriter, Uploads, discard, part_keys
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.placement import check_apart, check_is_no_model
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Stream
from pulse_cli.workers import Progress, Workers, all_of

log = logging.getLogger("pulse")

DEFAULT_VALUE_BITS = 0  # docs/loco.md has the experiment
_buffer = Scratch()


def loco_init(
    checkpoint: StrPath,
    url: Url,
    *,
    trainers: str | Iterable[str],
    outer_lr: float = 0.7,
    momentum: float = 0.9,
    quorum: int | None = None,
    deadline: float = 600.0,
    gate: bool = True,
    gate_gain: float = 1.0,
    value_bits: int | None = None,
    trainer_dtype: str = "fp32",
    max_staleness: int = 4,
    snapshot_every: int = 10,
    include: Globs = (),
    exclude: Globs = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> RunStatus:
    """Start a run whose round 0 is this checkpoint. The same call again changes nothing.

    Without a `quorum`, a round needs all trainers. `gate=False` is plain DiLoCo.
    """
    if trainer_dtype not in TRAINER_DTYPES:
        raise InputError(f"a trainer's dtype cannot be {trainer_dtype}", hint="choose fp32 or bf16")
    if value_bits is None:
        value_bits = DEFAULT_VALUE_BITS if gate else 23
    settings = _settings(
        {"number": 0, "trainers": _names(trainers), "quorum": quorum, "deadline": deadline, "gate": gate}
        | {"outer_lr": outer_lr, "momentum": momentum, "gate_gain": gate_gain, "value_bits": value_bits}
        | {"max_staleness": max_staleness, "snapshot_every": snapshot_every}
    )
    if not gate and gate_gain != 1:
        raise InputError(f"{option('gate_gain')} cannot go with {option('gate', False)}")
    workers = Workers(threads, progress)
    check_apart(checkpoint, url)
    initial = open_trained(checkpoint, include, exclude)
    template = with_trained(initial, lambda _, segment: Segment(segment.spec, Zeros(segment.spec.size)))
    weights = Trained(Model(template), trained_tensors(initial), initial)
    digest = weights.checked_digest(workers)

    with open_store(url, storage_options) as store:
        if not Run.exists_in(store):
            _create(store, weights, settings, trainer_dtype, workers)
        run = Run(store)
        if (run.start.round.weights, run.start.settings, run.start.trainer_dtype) != (digest, settings, trainer_dtype):
            raise ConflictError(f"{run.url} holds another run", hint="choose a new URL, or use `pulse loco-set`")
        return describe(run)


def _create(store: Store, weights: Trained, settings: Settings, trainer_dtype: str, workers: Workers) -> None:
    if Stream(store).head():
        raise ConflictError(f"{store.url} holds a stream", hint="give the run a URL of its own")
    check_is_no_model(store)
    store.check_exclusive()
    _warn_of_odd_tensors(weights.model.template)
    model, id = weights.model, token()
    shelf = Shelf(store, "snapshots", 0, id)

    def upload(number: int) -> tuple[bytes, bytes]:
        shelf.put("weights", number, model.pages[number], page := Page.of(weights.page(number)))
        workers.report("upload", 4 * sum(model.sizes[: number + 1]), 4 * sum(model.sizes))
        return page.digest, Page.of(np.zeros_like(page.values)).digest

    twins = _twins(weights, workers)
    digests = map(state_digest, zip(*all_of(upload, range(len(model.pages)), 4), strict=True))
    first = Round(0, id, round(time.time(), 3), 0.0, 0.0, [], {}, next(digests), next(digests), 0, 0)
    template = _upload_template(store, model.template, id, workers)
    weights.checkpoint.check_unchanged()
    if not store.create(RUN_KEY, seal(Start(trainer_dtype, template, sum(model.sizes), twins, settings, first))):
        discard(store, shelf.keys + part_keys(template))


def _upload_template(store: Store, template: Checkpoint, id: str, workers: Workers) -> StoredObject:
    with Uploads(store) as uploads:
        writer = ObjectWriter(uploads, f"snapshots/{0:010}-{id}-template.pulse")
        encode_patch(None, template, writer.write, workers.quietly())
        return writer.finish()


def _warn_of_odd_tensors(template: Checkpoint) -> None:
    if statistic := next((name for name in template.tensors() if name.endswith("running_var")), None):
        log.warning("%s takes the outer step as a weight does, and may turn negative; freeze such layers", statistic)
    trained = {id(segment) for segment in trained_tensors(template).values()}
    for path, segment in template.segments():
        if segment.spec.dtype.startswith(("F", "BF", "C")) and segment.spec.size and id(segment) not in trained:
            log.warning(
                "%s in %s (%s) and its likes will stay as they are", segment.spec.name, path, segment.spec.dtype
            )
            return


def _twins(weights: Trained, workers: Workers) -> list[list[str]]:
    """Tensors with equal bytes. Constant ones, such as an adapter's zeros, are equal without being tied."""
    tensors, groups = weights.tensors, defaultdict(list)
    digests = scan(Checkpoint("", {"": list(tensors.values())}), workers.quietly(), "hash")
    for (name, segment), digest in zip(tensors.items(), digests, strict=True):
        groups[segment.spec.shape, digest].append(name)

    def varies(name: str) -> bool:
        start = read_block(tensors[name].content, 0, _buffer)
        return bool((start[4:] != start[:-4]).any())

    return [names for names in groups.values() if len(names) > 1 and varies(names[0])]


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
    joining, leaving = _names(add), _names(remove)
    if not (changes or joining or leaving):
        raise InputError("there is nothing to set", hint="`pulse loco-status` shows the settings")
    with opened_run(url, storage_options) as run:
        while True:
            old = run.settings()
            _check_known(run, old, leaving)
            trainers = [name for name in dict.fromkeys(old.trainers + joining) if name not in leaving]
            new = _settings(vars(old) | changes | {"trainers": trainers})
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


def _names(names: str | Iterable[str]) -> list[str]:
    return [name.strip() for given in as_globs(names) for name in given.split(",") if name.strip()]


def _settings(fields: dict[str, Any]) -> Settings:
    try:
        return Settings(**fields)
    except ValueError as error:
        raise InputError(str(error)) from None
