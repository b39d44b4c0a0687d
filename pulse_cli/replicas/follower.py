"""Brings a replica to a version of a stream, and plans again when a part of the way is broken."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.formats.errors import DamagedError, InputError, WrongBaseError
from pulse_cli.formats.layout import Read
from pulse_cli.formats.stream import PART_BYTES, StoredObject, Version
from pulse_cli.formats.wording import option
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches.chain import Chain
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import NOTHING, Copy, Receipt, Replica
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.objects import BrokenObjectError
from pulse_cli.streams.objects import patch_in
from pulse_cli.streams.public_bases import open_base
from pulse_cli.streams.routes import Route, cheapest_route
from pulse_cli.streams.stream import PrunedError, Stream, pruned_error
from pulse_cli.waiting import NotYetError

log = logging.getLogger("pulse")

_ANCESTORS = 128  # that a receipt names; further back, the versions' times decide


Seeds = Callable[[], Iterable[Checkpoint]]
"""Gives other checkpoints that a route may start from. It is called only if a route is needed."""


@dataclass
class Fetched:
    """A version that is ready for its commit, and what it took to get it."""

    version: Version
    receipt: Receipt
    is_news: bool = True
    anchor: int | None = None
    base: str | None = None
    patches: int = 0
    downloaded_bytes: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    passed: list[Version] = field(default_factory=list)  # those that the route led through

    def take(self, route: Route, downloaded_bytes: int) -> None:
        self.passed = [version for _, version in route.hops] or [self.version]
        self.anchor = self.passed[0].number if route.starts_with_anchor else None
        self.base = route.base.url if route.base else None
        self.patches = len(route.hops) - route.starts_with_anchor
        self.downloaded_bytes = downloaded_bytes

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + time.monotonic() - start


class Follower:
    """The caller holds the replica's lock from `stage` to `commit`."""

    def __init__(self, stream: Stream, replica: Replica, threads: Threads, tag: str | None = None) -> None:
        """With a `tag`, it follows that in place of the head."""
        self._stream, self._replica, self._threads, self._tag = stream, replica, threads, tag

    def stage(self, choose: Callable[[], Version], seeds: Seeds = tuple) -> Fetched:
        """Stage the version that `choose` gives, which is usually by `select`."""
        while True:
            target = choose()
            try:
                return self.stage_version(target, seeds)
            except PrunedError:  # the head may have been pruned while we were on our way
                if choose() == target:
                    raise

    def begin(self, target: Version) -> Fetched:
        """What there is to say before anything is fetched."""
        held = self._replica.receipt()
        is_news = held is None or held.identity.id != target.id
        return Fetched(target, Receipt.of(target, _ancestors([target], held)), is_news)

    def stage_version(self, target: Version, seeds: Seeds = tuple, early: Mapping[str, bytes] | None = None) -> Fetched:
        """`early` has parts of its patch that are here already."""
        fetched = self.begin(target)
        if self._replica.holds(target):
            return fetched
        held, fetched.is_news = self._replica.receipt(), True
        with self._replica.downloads() as folder:
            downloads = Downloads(self._stream.store, folder, self._threads.report)
            if early and target.patch:
                downloads.adopt(target.patch, early)
            route = self._stage_by_any_route(fetched, downloads, seeds)
            self._drop(downloads, but=[])
        fetched.take(route, downloads.bytes_fetched)
        fetched.receipt = Receipt.of(target, _ancestors(fetched.passed, held))
        return fetched

    def plan(self, target: Version, seeds: Seeds = tuple) -> Fetched:
        """What `stage_version` would take if nothing on the way is broken. It downloads and writes nothing."""
        fetched = self.begin(target)
        if self._replica.holds(target):
            return fetched
        fetched.is_news = True
        first_kept = self._stream.horizons.current().oldest_towards(target.number)
        route = self._route(fetched, self._copies(target, seeds), {}, first_kept)
        with self._replica.downloads() as folder:
            downloads = Downloads(self._stream.store, folder, self._threads.report)
            fetched.take(route, downloads.bytes_missing([stored for stored, _ in route.hops]))
        return fetched

    def commit(self, fetched: Fetched) -> None:
        with fetched.timing("apply") if "apply" in fetched.seconds else contextlib.nullcontext():
            self._replica.commit(fetched.receipt)

    def select(self, step: int | None, number: int | None, *, is_waiting: bool) -> Version:
        held = self._replica.receipt()
        known = held.identity.number if held else None
        target = self._stream.select(step=step, number=number, tag=self._tag, known=known, is_waiting=is_waiting)
        is_head = step is None and number is None and self._tag is None
        if held and is_head and held.comes_after(target):
            raise NotYetError(
                f"{self._stream.url} is at version {target.number}, behind {self._replica.label}",
                hint=f"a mirror or a cache may lag; {option('version', target.number)} goes back on purpose",
            )
        if held and is_head and held.is_displaced_by(target):
            log.warning(
                "%s has another history than %s; going from version %d to its version %d, as after a restore",
                *(self._stream.url, self._replica.label, held.identity.number, target.number),
            )
        return target

    def _copies(self, target: Version, seeds: Seeds) -> list[Copy]:
        return [*self._replica.copies(), *(self._as_copy(seed, target) for seed in seeds())]

    def _route(
        self,
        fetched: Fetched,
        copies: list[Copy],
        broken: dict[str, DamagedError],
        first_kept: int,
        kept: Downloads | None = None,
    ) -> Route:
        """It adds the records of anchors to what is `broken`."""
        stream, target = self._stream, fetched.version
        missing = (lambda stored: kept.bytes_missing([stored])) if kept else None

        def anchor_of(version: Version) -> StoredObject | None:
            try:
                return stream.anchor_of(version) if version.number >= first_kept else None
            except DamagedError as error:
                broken[stream.anchors.key(version.number)] = error
                return None

        with fetched.timing("plan"):
            history = stream.history(target, first_kept - 1)
            route = cheapest_route(history, anchor_of, [copy.fingerprint for copy in copies], broken, missing)
        if route is None:
            raise _no_route(stream, target, list(broken.values()))
        return route

    def _stage_by_any_route(self, fetched: Fetched, downloads: Downloads, seeds: Seeds) -> Route:
        stream, target, first_kept = self._stream, fetched.version, 1
        copies, broken = self._copies(target, seeds), dict[str, DamagedError]()
        kept = downloads if self._replica.keeps_downloads and not downloads.is_empty else None
        while True:
            route = self._route(fetched, copies, broken, first_kept, kept)
            if route.start is not None:
                base = copies[route.start].checkpoint
            else:
                with fetched.timing("download") if route.base else contextlib.nullcontext():
                    base = open_base(route.base) if route.base else NOTHING
            try:
                self._travel(route, base, fetched, downloads)
                return route
            except BrokenObjectError as error:
                broken |= {stored.key: error for stored, _ in route.hops if error.spoils(stored)}
                first_kept = stream.horizons.current().oldest_towards(target.number)
                log.warning("%s; looking for another route", error)
            except (WrongBaseError, DecodeError) as error:
                if route.base:
                    hint = "delete it from the hub's cache, and pull again"
                    message = f"{route.base.url} is not the model that {stream.url} was started from"
                    raise DamagedError(message, detail=str(error), hint=hint) from None
                if route.start is None:
                    raise DamagedError(f"the patches of {stream.url} do not fit together", detail=str(error)) from None
                damaged = copies.pop(route.start).checkpoint
                log.warning("%s is damaged or incomplete; looking for another route", damaged.label)

    def _as_copy(self, seed: Checkpoint, target: Version) -> Copy:
        copy = Copy.of(seed, self._threads)
        if seed.is_tensors_only and copy.fingerprint.weights == target.weights:  # its files do not matter
            return Copy(target.fingerprint, seed)
        return copy

    def _drop(self, downloads: Downloads, but: list[StoredObject]) -> None:
        if not self._replica.keeps_downloads:
            downloads.keep_only(but)

    def _travel(self, route: Route, base: Checkpoint, fetched: Fetched, downloads: Downloads) -> None:
        self._drop(downloads, but=[stored for stored, _ in route.hops])
        with fetched.timing("download"):
            if route.starts_with_anchor and self._stage_as_it_arrives(route, downloads):
                return
            chain = self._chain(route, downloads.fetch([stored for stored, _ in route.hops]))
        with fetched.timing("apply"):
            if chain:
                rebuild(base, chain, self._replica, self._threads)
            else:
                self._replica.stage(replace(base, expected=fetched.version.fingerprint))

    def _stage_as_it_arrives(self, route: Route, downloads: Downloads) -> bool:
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
            arriving = self._chain(route, list(map(transfer.reader, objects)), checksum=False).over(NOTHING)
            self._replica.stage(replace(arriving, last_check=transfer.check))
            return True
        return False

    def _chain(self, route: Route, readers: list[Read], *, checksum: bool = True) -> Chain:
        opener = partial(patch_in, self._stream.store, checksum=checksum)
        return Chain([partial(opener, *hop, read) for hop, read in zip(route.hops, readers, strict=True)])


def _ancestors(versions: list[Version], held: Receipt | None) -> list[str]:
    """Those of the last of some versions in a row, as far as they are known without a request."""
    if held and held.identity.id == versions[-1].id:
        return held.ancestors
    ids = [version.parent for version in reversed(versions) if version.parent]
    if held and held.identity.id == versions[0].parent:
        ids += held.ancestors
    return ids[:_ANCESTORS]


def _no_route(stream: Stream, target: Version, faults: list[DamagedError]) -> InputError | DamagedError:
    if not (horizon := stream.horizons.current()).keeps(target.number):
        return pruned_error(stream, target, horizon)
    return DamagedError(
        f"version {target.number} of {stream.url} cannot be rebuilt",
        detail=str(faults[0]) if faults else "a record before it is damaged, missing or not trusted",
        hint=f"`pulse verify` lists the damage; a push with {option('anchor_every', 1)} gives readers a new start",
    )
