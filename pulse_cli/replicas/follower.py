"""Gets from local copies to a version of a stream, and plans again when a part of the way is broken."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError, InputError, WrongBaseError
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.stream import PART_BYTES, StoredObject, Version
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.patches.views import chained
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.objects import BrokenObjectError
from pulse_cli.streams.routes import Route, cheapest_route
from pulse_cli.streams.stream import Stream
from pulse_cli.workers import Workers

log = logging.getLogger("pulse")


class PrunedError(InputError):
    """A version is older than all that the stream keeps."""


class Copy(NamedTuple):
    """A checkpoint at hand, and what it is believed to be."""

    fingerprint: Fingerprint
    checkpoint: Checkpoint


@dataclass
class Trip:
    anchor: int | None = None
    patches: int = 0
    downloaded_bytes: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + time.monotonic() - start


def fingerprint_in(version: Version) -> Fingerprint:
    return Fingerprint(version.weights, version.files)


def fetch(
    stream: Stream,
    target: Version,
    copies: Sequence[Copy],
    consume: Callable[[Checkpoint], object],
    folder: Path,
    workers: Workers,
) -> Trip:
    """Hand the target to `consume`, under the terms of `rebuild`. Downloads go to `folder`."""
    trip, downloads = Trip(), Downloads(stream.store, folder, workers.report)
    usable, first_kept = list(copies), 1
    broken: dict[str, DamagedError] = {}

    def anchor_of(version: Version) -> StoredObject | None:
        try:
            return stream.anchor_of(version) if version.number >= first_kept else None
        except DamagedError as error:
            broken[stream.anchors.key(version.number)] = error
            return None

    while True:
        with trip.timing("plan"):
            history = stream.history(target, first_kept - 1)
            route = cheapest_route(history, anchor_of, [copy.fingerprint for copy in usable], broken)
        if route is None:
            raise _no_route(stream, target, list(broken.values()))
        try:
            downloads.keep_only(stored for stored, _ in route.hops)
            with trip.timing("download"):
                is_done = route.start is None and _consume_as_it_arrives(route, consume, downloads, target)
                patches = [] if is_done else _download(stream, route, downloads)
            if not is_done:
                with trip.timing("apply"):
                    base = Checkpoint("nothing") if route.start is None else usable[route.start].checkpoint
                    _travel(base, patches, target, consume, workers)
        except BrokenObjectError as error:
            broken[error.key], first_kept = error, max(stream.horizons.first_kept(), 1)
            log.warning("%s; looking for another route", error)
        except (WrongBaseError, DecodeError) as error:
            if route.start is None:
                raise DamagedError(f"the patches of {stream.url} do not fit together", detail=str(error)) from None
            log.warning(
                "%s is damaged or incomplete; looking for another route", usable.pop(route.start).checkpoint.label
            )
        else:
            trip.anchor = route.hops[0][1].number if route.start is None else None
            trip.patches, trip.downloaded_bytes = (len(route.hops) - (route.start is None), downloads.bytes_fetched)
            downloads.keep_only([])
            return trip


def _consume_as_it_arrives(
    route: Route, consume: Callable[[Checkpoint], object], downloads: Downloads, target: Version
) -> bool:
    """Writing a large anchor takes as long as a fast link does, so the two overlap.

    False if anything is amiss; the slow way then resumes the download, and finds the cause.
    """
    objects = [stored for stored, _ in route.hops]
    if objects[0].size <= PART_BYTES:
        return False
    with (
        contextlib.suppress(DamagedError, InputError, WrongBaseError, DecodeError),
        downloads.started(objects) as transfer,
    ):
        patches = [Patch(transfer.reader(stored), stored.size, stored.key, checksum=False) for stored in objects]
        arriving = chained(Checkpoint("nothing"), patches)
        if arriving.expected == fingerprint_in(target):
            consume(replace(arriving, last_check=transfer.check))
            return True
    return False


def _download(stream: Stream, route: Route, downloads: Downloads) -> list[Patch]:
    objects = [stored for stored, _ in route.hops]
    patches = []
    for (stored, version), read in zip(route.hops, downloads.fetch(objects), strict=True):
        try:
            patches.append(Patch(read, stored.size, stream.store.label(stored.key)))
        except DamagedError:
            raise BrokenObjectError(stream.store, stored, "is malformed") from None
        if patches[-1].manifest.target != fingerprint_in(version):
            raise BrokenObjectError(stream.store, stored, "is not what its record says")
    return patches


def _travel(
    base: Checkpoint, patches: list[Patch], target: Version, consume: Callable[[Checkpoint], object], workers: Workers
) -> None:
    if patches:
        rebuild(base, patches, consume, workers)
    else:
        consume(replace(base, expected=fingerprint_in(target)))


def _no_route(stream: Stream, target: Version, faults: list[DamagedError]) -> InputError | DamagedError:
    if target.number < (first_kept := stream.horizons.first_kept()):
        return PrunedError(f"version {target.number} of {stream.url} was pruned", detail=f"the oldest is {first_kept}")
    return DamagedError(
        f"version {target.number} of {stream.url} cannot be rebuilt",
        detail=str(faults[0]) if faults else "a record before it is damaged, missing or not trusted",
        hint="`pulse verify` lists the damage; `pulse push --anchor-every 1` gives readers a new start",
    )
