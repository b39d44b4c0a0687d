"""Copies a stream byte for byte, so that its signatures hold at the mirror."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

from pulse_cli.formats.errors import ConflictError, DamagedError
from pulse_cli.formats.stream import Horizon, StoredObject, Tags, ThinHistory, Version
from pulse_cli.ledger.ledger import Ledger, R
from pulse_cli.pools import Pool, Progress, all_of, in_order
from pulse_cli.stores.objects import is_present, is_sound, read_through
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.routes import anchor_places
from pulse_cli.streams.stream import Keys, Stream, opened_stream
from pulse_cli.streams.tags import with_pins
from pulse_cli.streams.thinning import across_gap
from pulse_cli.waiting import NotYetError, poll

log = logging.getLogger("pulse")

_VERSIONS_AT_ONCE = 4  # each holds up to four parts in memory
_RECORDS_AT_ONCE = 16


@dataclass(frozen=True)
class MirrorResult:
    """`version` and `step` are those of the head that the mirror now has."""

    url: str
    mirror_url: str
    version: int
    step: int
    copied_versions: int
    copied_bytes: int
    tags_changed: bool = False


def mirror(
    url: Url,
    mirror_url: Url,
    *,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
    mirror_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> MirrorResult:
    """Copy what the mirror lacks. `storage_options` are for the source, and `mirror_options` for the mirror."""
    with opened_stream(url, storage_options, trust) as source, opened_stream(mirror_url, mirror_options) as copy:
        return _Relay(source, copy, progress).sync()


def follow_mirror(
    url: Url,
    mirror_url: Url,
    *,
    interval: float = 2.0,
    stop: threading.Event | None = None,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
    mirror_options: StorageOptions | None = None,
    progress: Progress | None = None,
) -> Iterator[MirrorResult]:
    """Mirror until `stop` is set, through outages, and yield whenever something was copied."""
    with opened_stream(url, storage_options, trust) as source, opened_stream(mirror_url, mirror_options) as copy:
        relay = _Relay(source, copy, progress)
        yield from poll(relay.news, interval, stop)


class _AheadError(ConflictError, NotYetError):
    """Somebody has pushed to the mirror; or, which a relay outlives, its source lags."""


def _without(lost: list[int], horizon: Horizon) -> Horizon:
    whole = [(first, last) for first, last in horizon.spared if not any(first <= number <= last for number in lost)]
    return replace(horizon, spared=tuple(whole))


class _Relay:
    def __init__(self, source: Stream, copy: Stream, progress: Progress | None) -> None:
        self._source, self._copy, self._progress = source, copy, progress
        self._known: int | None = None
        self._tags: Tags | None = None  # as the mirror has them, with all that they need
        self._awaited: dict[int, Version] = {}  # versions at the mirror whose anchors may still come
        self._handovers = 0  # that the mirror is known to have
        self._has_spared = False
        self._passes_since_tags = 0
        self._copied_sizes: list[int] = []
        self._lock = threading.Lock()
        self._done = self._total = 0  # bytes of the objects that this pass has begun

    def news(self) -> MirrorResult | None:
        result = self.sync()
        return result if result.copied_bytes or result.tags_changed else None

    def sync(self) -> MirrorResult:
        self._copied_sizes, self._done, self._total = [], 0, 0
        with contextlib.closing(Pool(2)) as pool:
            mirrored, tagging = pool.submit(partial(self._copy.head, self._known)), pool.submit(self._source.tags)
            head, last, tags = self._source.require_head(self._known), mirrored.result(), tagging.result()
        shared = min(last.number, head.number) if last else 0
        if shared and self._source.versions.raw(shared) != self._copy.versions.raw(shared):
            raise self._diverged()
        if not last:
            self._copy.check_is_free()
            self._known, self._tags, self._handovers = None, None, 0  # it may have been deleted meanwhile
        elif last.number > head.number:
            raise _AheadError(f"{self._copy.url} is at version {last.number}, ahead of {self._source.url}")
        self._copy_handovers()
        have = shared if shared in (0, self._known) else self._copy.versions.last_before_gap(shared)
        had, first_kept = have, self._source.horizons.first_kept() if have < head.number else 0
        while have < head.number:
            try:
                self._extend(have, head.number, first_kept)
                break
            except DamagedError as error:  # or pruned meanwhile, or signed by an older key
                head = self._source.require_head()
                self._copy_handovers()
                have = self._copy.versions.last_before_gap(self._copy.versions.last_number() or 0)
                if (first_kept := self._next_anchored(max(have + 1, first_kept), head)) == 0:
                    raise
                log.warning("%s; going on from version %d", error, first_kept)
        self._copy_resumes(head)
        self._await_anchors(head)
        self._known = head.number
        tags_changed = self._copy_tags(tags, head)
        self._add_late_anchors()
        copied = head.number - had, sum(self._copied_sizes), tags_changed
        return MirrorResult(self._source.url, self._copy.url, head.number, head.step, *copied)

    def _next_anchored(self, stuck: int, head: Version) -> int:
        """The first later version that needs none before it, and from which the head follows; or 0."""
        later = self._source.history(head, max(stuck + 1, self._source.horizons.first_kept()))
        return min((v.number for v in later if v.number > stuck and self._source.anchor_of(v)), default=0)

    def _extend(self, have: int, head: int, first_kept: int) -> None:
        """Objects are copied side by side. Records follow in order, since readers count on there being no gaps."""
        numbers = range(max(have + 1, first_kept), head + 1)
        if have and first_kept > have + 1:
            self._copy.versions.hint(have)  # from there, a reader's search ends at the gap

        def copy_objects(number: int) -> Version:
            version = self._source.versions.get(number)
            self._copy_commit(version)
            if number < head or number == first_kept:  # otherwise followers need not wait for the anchor
                self._add_anchor(version)
            return version

        with contextlib.closing(Pool(1)) as pool, in_order(copy_objects, numbers, _VERSIONS_AT_ONCE) as versions:
            probed = pool.submit(self._copy.store.check_exclusive)
            for version in versions:
                probed.result()
                self._copy_version(version.number)
                if version.number == head != first_kept:
                    self._add_anchor(version)
        if first_kept > have + 1:
            # Pruned versions keep their records. Readers see nothing new until the lowest is there.
            thin = self._copy_thin_history(have, first_kept)
            self._copy.horizons.change(partial(across_gap, self._copy, have, first_kept, thin))
            self._tags = None
            all_of(self._copy_version, range(first_kept - 1, have + 1, -1), _RECORDS_AT_ONCE)
            self._copy_version(have + 1)
        self._copy.versions.hint(head)

    def _copy_thin_history(self, have: int, first_kept: int) -> ThinHistory | None:
        """What the source keeps in a gap. Gives as much of it as the mirror now has the objects for."""
        if not (thin := self._source.horizons.current().thin):
            return None
        copied, own_first_kept = [], self._copy.horizons.first_kept()
        for first, end in thin.stretches:
            last = min(end, first_kept - 1)
            if not (numbers := range(max(first, have + 1), last + 1)):
                continue
            try:
                all_of(self._copy_commit, self._source.versions.get_all(numbers), _VERSIONS_AT_ONCE)
                if first >= own_first_kept:
                    self._add_anchor(self._source.versions.get(first))
                copied.append((first, last))
            except DamagedError as error:
                log.warning("%s; the mirror goes without versions %d to %d", error, first, last)
        return ThinHistory(thin.every, tuple(copied), min(thin.last, first_kept - 1))

    def _copy_handovers(self) -> None:
        """After the source's head and tags were read, and before they are copied: readers need these to trust them."""
        while self._copy_if_new(self._source.handovers, self._copy.handovers, self._handovers + 1):
            self._copy.handovers.hint(self._handovers + 1)
            self._handovers += 1

    def _copy_resumes(self, head: Version) -> None:
        """A resume comes while its rollback is the head, so a relay looks back only as far as its last head."""
        rollback = head.last_rollback
        try:
            while rollback >= (self._known or 1):
                if self._source.resumes.find(rollback):
                    self._copy_if_new(self._source.resumes, self._copy.resumes, rollback)
                rollback = self._copy.versions.get(rollback - 1).last_rollback
        except DamagedError as error:  # or signed by a key that is not trusted
            log.warning("%s; the mirror gets no resume up to version %d", error, rollback)

    def _copy_if_new(self, source: Ledger[R], copy: Ledger[R], number: int) -> bool:
        """Whether the source has the record."""
        if (data := source.raw(number)) is not None and copy.raw(number) != data:
            self._copy_record(source.key(number), data)
            self._copied_sizes.append(len(data))
        return data is not None

    def _copy_tags(self, tags: Tags, head: Version) -> bool:
        """Whether the mirror's tags have changed. They come last, after all that they need."""
        tagged = sorted({tag.version for tag in tags.tags.values()})
        if not tags.number or max(tagged, default=0) > head.number:
            return False
        if tags == self._tags:
            self._passes_since_tags += 1
            # A prune that began earlier may still be deleting, so a relay looks again, ever more rarely.
            if self._has_spared and self._passes_since_tags.bit_count() == 1:
                self._keep(tagged)
            return False
        source, copy = self._source.tag_ledger, self._copy.tag_ledger
        last = self._copy.tags().number
        if last and source.raw(last) != copy.raw(last):
            raise ConflictError(f"{self._copy.url} has tags of its own", hint="set tags on the source of a mirror")
        have = copy.last_before_gap(last)
        if have < tags.number:
            self._copy.horizons.change(lambda old: with_pins(old, tagged, tags.number, written=have))
        self._keep(tagged)
        for number in range(tags.number, have, -1):  # from the highest down, so that readers see only the last
            self._copy_record(source.key(number), source.raw(number))
        copy.hint(tags.number)
        self._tags, self._passes_since_tags = tags, 0
        return have < tags.number

    def _keep(self, tagged: list[int]) -> None:
        """A prune of the mirror may have deleted a stretch that was brought back after it had decided."""
        horizon = self._copy.horizons.current()
        numbers = sorted({number for first, last in horizon.spared for number in range(first, last + 1)})
        are_there = all_of(self._has_objects, numbers, _RECORDS_AT_ONCE)
        if lost := [number for number, is_there in zip(numbers, are_there, strict=True) if not is_there]:
            horizon = self._copy.horizons.change(partial(_without, lost))
        for number in reversed(tagged):  # a later version's chain often holds the earlier ones
            if not horizon.keeps(number):
                horizon = self._bring_back(number)
        self._has_spared = bool(horizon.spared)

    def _has_objects(self, number: int) -> bool:
        version = self._copy.versions.get(number)
        named = filter(None, (version.patch, self._copy.anchor_of(version)))
        return all(is_present(self._copy.store, stored) for stored in named)

    def _bring_back(self, number: int) -> Horizon:
        """A tagged version that the mirror has pruned, or has never had."""
        oldest = self._source.horizons.current().oldest_towards(number)
        for version in self._source.history(self._source.versions.get(number), oldest):
            self._copy_commit(version)
            if version.anchor or self._add_anchor(version):
                break
            if version.anchor_due:
                self._awaited[version.number] = version
        return self._copy.horizons.change(lambda old: replace(old, spared=(*old.spared, (version.number, number))))

    def _copy_commit(self, version: Version) -> None:
        for stored in dict.fromkeys(filter(None, (version.patch, version.anchor))):
            self._copy_object(stored)

    def _copy_version(self, number: int) -> None:
        self._copy_record(self._source.versions.key(number), self._source.versions.raw(number))

    def _await_anchors(self, head: Version) -> None:
        """An anchor may come many versions after its own. A relay looks through each version once."""
        if head.number == self._known:
            return
        horizon = self._copy.horizons.current()
        for version in anchor_places(self._copy.versions.get, head.number, self._known or horizon.oldest_kept):
            if version.anchor_due:
                self._awaited[version.number] = version
        kept = [version for number, version in self._awaited.items() if horizon.keeps_anchor(number)]
        records = all_of(self._copy.anchors.raw, [version.number for version in kept], _RECORDS_AT_ONCE)
        self._awaited = {version.number: version for version, record in zip(kept, records, strict=True) if not record}

    def _add_late_anchors(self) -> None:
        numbers = list(self._awaited)
        records = all_of(self._source.anchors.raw, numbers, _RECORDS_AT_ONCE)
        for number in compress(numbers, records):
            if all(stream.horizons.current().keeps_anchor(number) for stream in (self._source, self._copy)):
                try:
                    self._add_anchor(self._awaited[number])
                except DamagedError as error:  # or pruned meanwhile; the patches lead there all the same
                    log.warning("%s; the mirror goes without that anchor", error)
            del self._awaited[number]

    def _add_anchor(self, version: Version) -> bool:
        """Whether the source had one to add."""
        if not version.anchor_due or not (anchor := self._source.anchor_of(version)):
            return False
        self._copy_object(anchor)
        self._copy_record(self._source.anchors.key(version.number), self._source.anchors.raw(version.number))
        return True

    def _copy_object(self, stored: StoredObject) -> None:
        def put(key: str, data: bytes) -> None:
            self._copy.store.put(key, data)
            self._report(done=len(data))

        # Parts go up before the whole is verified. Another relay's good copy must not be overwritten by them.
        if not is_sound(self._copy.store, stored):
            self._report(begun=stored.size)
            read_through(self._source.store, stored, put)
            self._copied_sizes.append(stored.size)

    def _report(self, done: int = 0, begun: int = 0) -> None:
        with self._lock:
            self._done, self._total = self._done + done, self._total + begun
            if self._progress:
                self._progress("copy", self._done, self._total)

    def _copy_record(self, key: str, data: bytes | None) -> None:
        if data is None or not self._copy.store.create(key, data):
            raise self._diverged()

    def _diverged(self) -> ConflictError:
        return ConflictError(
            f"{self._copy.url} holds another history than {self._source.url}", hint="mirror to a new URL"
        )
