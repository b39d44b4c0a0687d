"""Brings a destination to a version of a stream."""

import contextlib
import logging

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.listing import TRAINING_STATE, Selection
from pulse_cli.checkpoints.reading import StrPath, open_checkpoint
from pulse_cli.checkpoints.saves import as_folder
from pulse_cli.folders.pulled_folder import Identity, PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import SINGLE_FILE
from pulse_cli.formats.stream import Version
from pulse_cli.replicas.follower import Copy, Trip, fetch, fingerprint_in
from pulse_cli.streams.stream import Stream
from pulse_cli.workers import Workers

log = logging.getLogger("pulse")


def identity_of(version: Version) -> Identity:
    return Identity(version.stream, version.number, version.id, version.step)


def update(
    stream: Stream,
    target: Version,
    destination: PulledFolder,
    workers: Workers,
    *,
    seed: StrPath | None = None,
    in_place: bool = False,
    rehash: bool = True,
) -> Trip | None:
    """None if the destination holds the target already. The caller holds its lock.

    Without `rehash`, files that have kept their size and time of change count as intact.
    """
    holding, copies = destination.holding(), []
    is_believable = holding is not None and destination.looks_intact(holding)
    is_there = holding is not None and holding.identity.id == target.id
    if is_there and is_believable and not rehash:
        return None
    if current := destination.checkpoint():
        # A copy that is only a base needs no hashing: a right result will prove it.
        is_trusted = holding and is_believable and holding.files != target.files
        fingerprint = holding.fingerprint if holding and is_trusted else fingerprint_of(current, workers)
        if fingerprint == fingerprint_in(target):
            destination.confirm(identity_of(target), fingerprint)
            return None if is_there else Trip()
        copies.append(Copy(fingerprint, current))
    if holding and not (copies and copies[0].fingerprint == holding.fingerprint):
        log.warning("%s is damaged, and will be mended", destination.path)

    if seed is not None:
        copies.append(_seed(seed, workers))
    own = None
    if in_place and not current:
        with contextlib.suppress(InputError):
            copies.append(own := _seed(destination.path, workers))

    def consume(checkpoint: Checkpoint) -> None:
        if SINGLE_FILE in checkpoint.files:
            raise InputError(f"version {target.number} of {stream.url} is not a folder")
        if own and checkpoint.inputs == own.checkpoint.inputs:
            destination.links.check_no_other_model(checkpoint.files)
            raise _AdoptFirst(_adoptable(own.checkpoint, checkpoint))
        (destination.edit if in_place else destination.install)(checkpoint, identity_of(target))

    try:
        return fetch(stream, target, copies, consume, destination.downloads, workers)
    except _AdoptFirst as adoption:
        destination.adopt(adoption.paths)
        return update(stream, target, destination, workers, seed=seed, in_place=True) or Trip()


class _AdoptFirst(Exception):
    """Only the target's manifest tells which of the user's files an update in place may take over."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths


def _adoptable(own: Checkpoint, target: Checkpoint) -> list[str]:
    """Of the files that the target will overwrite, those that hold nothing but a version's bytes."""
    sources = own.files_that_feed(target)

    def is_equal(path: str) -> bool:
        old, new = own.files[path], target.files[path]
        return len(old) == len(new) == 1 and read_all(old[0].content) == read_all(new[0].content)

    return [path for path in target.files if path in sources or (path in own.files and is_equal(path))]


def _seed(path: StrPath, workers: Workers) -> Copy:
    checkpoint = as_folder(open_checkpoint(path, Selection(exclude=TRAINING_STATE)))
    return Copy(fingerprint_of(checkpoint, workers), checkpoint)
