"""A public model on the hub that a stream starts from, in place of a first anchor."""

import logging
from dataclasses import replace

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.reading import open_checkpoint, open_files
from pulse_cli.formats.errors import InputError, SetupError
from pulse_cli.formats.stream import PublicBase
from pulse_cli.formats.wording import option
from pulse_cli.patches.rebuilding import seen_as
from pulse_cli.pools import Threads
from pulse_cli.saves.gate import Gate
from pulse_cli.stores.urls import is_url, scheme_of

log = logging.getLogger("pulse")


def check_is_public(base: str | None) -> None:
    if base is not None and not (is_url(base) and scheme_of(base) == "hf"):
        detail = "every worker must be able to get it"
        raise SetupError(f"{option('base')} must be a model on the hub", detail=detail, hint="write hf://org/model")


def pin_base(base: str, target: Checkpoint, gate: Gate, threads: Threads) -> tuple[PublicBase, Checkpoint]:
    """The model as the hub now has it, and the view of it that has the target's types."""
    from pulse_cli.stores.hub import on_hub

    try:
        if not (folder := on_hub(base)).is_dir():
            raise InputError(f"{folder} is no folder of a model")
        model = open_checkpoint(folder)
    except InputError as error:
        raise SetupError(error.message, detail=error.detail, hint=error.hint) from None
    fingerprint = fingerprint_of(model, threads)
    view = seen_as(model, [segment.spec for segment in target.tensors().values()], target.view)
    gate.check_tensors(target, lambda: view)
    digests = dict.fromkeys([fingerprint.weights, fingerprint_of(view, threads).weights])
    return PublicBase(str(folder), tuple(model.files), tuple(digests)), view


def open_base(base: PublicBase) -> Checkpoint:
    """From the hub's cache, or else from the hub. It is taken on trust, since a right result will prove it."""
    from pulse_cli.stores.hub import pinned_on_hub

    log.info("starting from %s", base.url)
    return open_files(pinned_on_hub(base.url, base.paths), list(base.paths))


def share_of_base(model: Checkpoint, lane: Checkpoint, view: str | None) -> Checkpoint:
    """What a lane's patch may read of the model, so that each of its tensors is hashed for one lane alone."""
    specs = [segment.spec for segment in lane.tensors().values()]
    names = {name for spec in specs for name in (spec.name, spec.name.partition(".")[2])}  # the hub's may lack a prefix
    files = {}
    for path, segments in model.files.items():
        if not specs and path in lane.files:  # the lane of the side files
            files[path] = segments
        elif own := [segment for segment in segments if segment.spec.is_tensor and segment.spec.name in names]:
            files[path] = own
    return replace(seen_as(replace(model, files=files), specs, view), view=view)
