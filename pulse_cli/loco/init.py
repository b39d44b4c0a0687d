"""Starts a run: its template, its first snapshot, and then the record that commits both."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Zeros, read_block
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.checkpoints.listing import Globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.formats.errors import ConflictError, InputError
from pulse_cli.formats.loco import TRAINER_DTYPES, Round, Settings, Start
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.records import seal
from pulse_cli.formats.stream import RUN_KEY, StoredObject
from pulse_cli.formats.wording import option
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import AsModel
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.loco.keys import public_keys, signer_from
from pulse_cli.loco.model import Model, statistics_in, untrained_floats, with_trained
from pulse_cli.loco.page_files import Page
from pulse_cli.loco.run import Run
from pulse_cli.loco.settings import check_suits_run, checked_settings, trainer_names
from pulse_cli.loco.snapshots import SnapshotWriter
from pulse_cli.loco.status import RunStatus, describe
from pulse_cli.loco.trained import Trained, open_trained
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.pools import Progress, Threads, all_of
from pulse_cli.saves.gate import Gate
from pulse_cli.staging import token
from pulse_cli.stores.objects import ObjectWriter, Uploads, discard, part_keys
from pulse_cli.stores.opening import check_apart, check_is_no_model, open_store
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, Stream

if TYPE_CHECKING:
    from pulse_cli.ledger.signing import Signer

log = logging.getLogger("pulse")

DEFAULT_VALUE_BITS = 0  # no mantissa bits reach the loss of 23, for a third of the bytes
_STALENESS = 4
_OF_THE_PAPER: dict[str, Any] = {"send": None, "outer_lr": 0.7, "overlap": 0, "one_download": False}
_OF_A_NEW_RUN: dict[str, Any] = {"send": 0.04, "outer_lr": 0.8, "overlap": 4, "one_download": True}


def loco_init(
    checkpoint: StrPath,
    url: Url,
    *,
    trainers: str | Iterable[str],
    outer_lr: float | None = None,
    momentum: float = 0.9,
    quorum: int | None = None,
    deadline: float = 600.0,
    gate: bool = True,
    gate_gain: float | None = None,
    value_bits: int | None = None,
    trainer_dtype: str = "fp32",
    max_staleness: int | None = None,
    snapshot_every: int = 10,
    send: float | None = None,
    lookahead: float | None = None,
    overlap: int | None = None,
    one_download: bool | None = None,
    average: Globs = (),
    open: bool = False,
    outlier_factor: float = 16.0,
    sign_key: StrPath | None = None,
    trainer_keys: Mapping[str, StrPath] | None = None,
    trust: Keys = (),
    as_model: bool = False,
    files: StrPath | None = None,
    model: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    allow_files: Globs = (),
    allow_secrets: Globs = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> RunStatus:
    """Start a run whose round 0 is this checkpoint. The same call again changes nothing.

    Without a `quorum`, a round needs all trainers. `send` is the share of the rounding gate. `send=0`, `gate_gain`
    or `value_bits` choose the paper's gate, and `gate=False` is plain DiLoCo. `average` names more tensors
    that no gradient moves.
    """
    if trainer_dtype not in TRAINER_DTYPES:
        raise InputError(f"a trainer's dtype cannot be {trainer_dtype}", hint="choose fp32 or bf16")
    names_the_papers_gate = not gate or gate_gain is not None or value_bits is not None
    if send and (not gate or gate_gain not in (None, 1) or value_bits is not None):
        others = f"{option('gate', False)}, {option('gate_gain')} or {option('value_bits')}"
        raise InputError(f"{option('send')} chooses the rounding gate, and cannot go with {others}")
    if not gate and gate_gain not in (None, 1):
        raise InputError(f"{option('gate_gain')} cannot go with {option('gate', False)}")
    given = {"outer_lr": outer_lr, "lookahead": lookahead, "overlap": overlap, "one_download": one_download}
    given["max_staleness"] = max_staleness
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if send is not None or names_the_papers_gate:
        chosen["send"] = send or None
    defaults = _OF_A_NEW_RUN if chosen.get("send", True) else _OF_THE_PAPER
    # One merge may close all overlapped rounds at once, and a trainer that missed the first must not lose its work.
    defaults = defaults | {"max_staleness": _STALENESS + (defaults | chosen)["overlap"]}
    settings = checked_settings(
        number=0, trainers=trainer_names(trainers), quorum=quorum, deadline=deadline, momentum=momentum,
        gate=gate, gate_gain=1.0 if gate_gain is None else gate_gain,
        value_bits=(DEFAULT_VALUE_BITS if gate else 23) if value_bits is None else value_bits,
        snapshot_every=snapshot_every, outlier_factor=outlier_factor,
        is_open=open, keys=tuple(sorted(public_keys(trainer_keys).items())),
        **defaults | chosen,
    )  # fmt: skip
    signer = signer_from(sign_key)
    check_suits_run(settings, is_signed=bool(signer), sets_lookahead=lookahead is not None)
    pool = Threads(threads, progress)
    check_apart(checkpoint, url)
    locate = Locator(storage_options, pool.count, url, trust=trust, sign_key=sign_key, progress=progress)
    with locate, open_store(url, storage_options) as store:
        file_gate = Gate(allow_files, allow_secrets)
        view = AsModel.of(as_model, files, model, locate)
        file_gate.check_files(initial := open_trained(locate(checkpoint), include, exclude, view, file_gate))
        template = with_trained(initial, lambda _, segment: Segment(segment.spec, Zeros(segment.spec.size)))
        averaged = statistics_in(template, average)
        if not Run.exists_in(store):
            _create(store, Trained(initial, Model(template, averaged), None), settings, trainer_dtype, signer, pool)
        start = (run := Run(store)).start
        digest = Trained(initial, Model(template, start.averaged), None).checked_digest(pool)
        # The run may have begun under other defaults.
        unsaid = {name: getattr(start.settings, name) for name in defaults if name not in chosen}
        found = start.round.weights, asdict(start.settings), start.trainer_dtype, start.signer
        is_same = found == (digest, asdict(settings) | unsaid, trainer_dtype, signer and signer.public_key)
        if not is_same or (average and averaged != start.averaged):
            raise ConflictError(f"{run.url} holds another run", hint="choose a new URL, or use `pulse loco-set`")
        return describe(run)


def _create(
    store: Store, weights: Trained, settings: Settings, trainer_dtype: str, signer: "Signer | None", threads: Threads
) -> None:
    weights.checked_digest(threads)  # before anything is stored
    if Stream(store).head():
        raise ConflictError(f"{store.url} holds a stream", hint="give the run a URL of its own")
    check_is_no_model(store)
    store.check_exclusive()
    _warn_of_odd_tensors(weights.model.template)
    model, id = weights.model, token()
    snapshot = SnapshotWriter(store, 0, id, model, is_signed=bool(signer))

    def upload(number: int) -> tuple[bytes, bytes]:
        page = Page.of(weights.page(number))
        snapshot.put("weights", number, page)
        threads.report("upload", 4 * sum(model.sizes[: number + 1]), 4 * sum(model.sizes))
        return page.digest, Page.of(np.zeros_like(page.values)).digest

    twins = _twins(weights, threads)
    of_weights, of_velocity = zip(*all_of(upload, range(len(model.pages)), 4), strict=True)
    digests = state_digest(of_weights), state_digest(of_velocity)
    first = Round(0, id, round(time.time(), 3), 0.0, 0.0, [], {}, *digests, 0, 0, page_hashes=snapshot.finish())
    template = _upload_template(store, model.template, id, threads)
    weights.checkpoint.check_unchanged()
    public_key = signer.public_key if signer else None
    start = Start(trainer_dtype, template, sum(model.sizes), twins, settings, first, public_key, model.averaged)
    if not store.create(RUN_KEY, seal(start, signer)):
        snapshot.discard()
        discard(store, part_keys(template))


def _upload_template(store: Store, template: Checkpoint, id: str, threads: Threads) -> StoredObject:
    with Uploads(store) as uploads:
        writer = ObjectWriter(uploads, f"snapshots/{0:010}-{id}-template.pulse")
        encode_patch(None, template, writer.write, threads.quietly())
        return writer.finish()


def _warn_of_odd_tensors(template: Checkpoint) -> None:
    for path, (spec, *_) in islice(untrained_floats(template), 1):
        log.warning("%s in %s (%s) and its likes will stay as they are", spec.name, path, spec.dtype)


def _twins(weights: Trained, threads: Threads) -> list[list[str]]:
    """Tensors with equal bytes. Constant ones, such as an adapter's zeros, are equal without being tied."""
    tensors, groups = weights.tensors, defaultdict(list)
    digests = scan(Checkpoint("", {"": list(tensors.values())}), threads.quietly(), "hash")
    for (name, segment), digest in zip(tensors.items(), digests, strict=True):
        groups[segment.spec.shape, digest].append(name)

    def varies(name: str) -> bool:
        start = read_block(tensors[name].content, 0, Scratch())
        return bool((start[4:] != start[:-4]).any())

    return [names for names in groups.values() if len(names) > 1 and varies(names[0])]
