"""Deletes what neither the last versions of a stream nor its tags need."""

import time
from collections.abc import Callable
from functools import cache, partial

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.stream import Horizon, Version
from pulse_cli.ledger.results import PruneResult, delete
from pulse_cli.stores import objects
from pulse_cli.streams.reports import expired_reports
from pulse_cli.streams.routes import anchor_places, contested, doomed
from pulse_cli.streams.stream import Stream

_IsAnchored = Callable[[Version], bool]


def prune_stream(stream: Stream, keep_last: int, grace: float, dry_run: bool) -> PruneResult:
    head = stream.require_head()
    sizes = stream.store.objects("objects")
    is_anchored = cache(partial(_has_sound_anchor, stream))  # many tags may share one anchor
    decide = partial(_next_horizon, stream, is_anchored, head.number - keep_last + 1, time.time() - grace)
    horizon = decide(stream.horizons.current()) if dry_run else stream.horizons.change(decide)
    rivalled = (number for number in contested(sizes) if horizon.keeps(number) and number <= head.number)
    winners = {place: key for number in rivalled for place, key in _winners(stream, number).items()}
    garbage = {key: sizes[key.partition("/")[2]] for key in doomed(sizes, horizon, winners)}
    garbage |= expired_reports(stream.store)
    return delete(stream.store, garbage, max(horizon.first_kept, 1), head.number, dry_run)


def _next_horizon(stream: Stream, is_anchored: _IsAnchored, needed: int, cutoff: float, old: Horizon) -> Horizon:
    """The tags are read after the old horizon. So a tag that is being written shows in them, or in its pins."""
    tags = stream.tags()
    pins = tuple(pin for pin in old.pins if pin.tags_number > tags.number)
    first_kept = _first_kept(stream, is_anchored, needed, cutoff, old)
    tagged = {*(tag.version for tag in tags.tags.values()), *(pin.version for pin in pins)}
    passed = sorted(number for number in tagged if number < first_kept and old.keeps(number))
    spared = tuple(_stretch_for(stream, is_anchored, number, old) for number in passed)
    return Horizon(old.number, first_kept, spared, pins)


def _first_kept(stream: Stream, is_anchored: _IsAnchored, needed: int, cutoff: float, old: Horizon) -> int:
    """The newest version that has a sound anchor, and after which lies all that must stay."""
    for version in anchor_places(stream.versions.get, needed, max(old.first_kept, 1) + 1):
        # A version that is younger than the grace period keeps the one before it, which may be in use.
        if version.time <= cutoff and is_anchored(version):
            return version.number
    return old.first_kept


def _stretch_for(stream: Stream, is_anchored: _IsAnchored, number: int, old: Horizon) -> tuple[int, int]:
    """From the last sound anchor up to this version."""
    if known := next((stretch for stretch in old.spared if stretch[1] == number), None):
        return known
    oldest = old.oldest_towards(number)
    places = anchor_places(stream.versions.get, number, oldest + 1)
    return next((version.number for version in places if is_anchored(version)), oldest), number


def _has_sound_anchor(stream: Stream, version: Version) -> bool:
    anchor = stream.anchor_of(version)
    return anchor is not None and objects.is_sound(stream.store, anchor)


def _winners(stream: Stream, number: int) -> dict[tuple[int, str], str]:
    try:
        version = stream.versions.get(number)
        anchor = stream.anchor_of(version)
    except DamagedError:
        return {}
    named = {"patch": version.patch, "anchor": anchor}
    return {(number, kind): stored.key for kind, stored in named.items() if stored}
