"""Deletes what neither the last versions of a stream nor its tags need."""

import time
from functools import partial

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.stream import Horizon, Version
from pulse_cli.stores import objects
from pulse_cli.stores.results import PruneResult, delete
from pulse_cli.streams.reports import expired_reports
from pulse_cli.streams.routes import contested, doomed
from pulse_cli.streams.stream import Stream


def prune_stream(stream: Stream, keep_last: int, grace: float, dry_run: bool) -> PruneResult:
    head = stream.require_head()
    sizes = stream.store.objects("objects")
    decide = partial(_next_horizon, stream, head, keep_last, grace)
    horizon = decide(stream.horizons.current()) if dry_run else stream.horizons.change(decide)
    rivalled = (number for number in contested(sizes) if horizon.keeps(number) and number <= head.number)
    winners = {place: key for number in rivalled for place, key in _winners(stream, number).items()}
    garbage = {key: sizes[key.partition("/")[2]] for key in doomed(sizes, horizon, winners)}
    garbage |= expired_reports(stream.store)
    return delete(stream.store, garbage, max(horizon.first_kept, 1), head.number, dry_run)


def _next_horizon(stream: Stream, head: Version, keep_last: int, grace: float, old: Horizon) -> Horizon:
    """The tags are read after the old horizon. So a tag that is being written shows in them, or in its pins."""
    tags = stream.tags()
    pins = tuple(pin for pin in old.pins if pin.tags_number > tags.number)
    first_kept = _first_kept(stream, head, keep_last, grace, old)
    tagged = {*(tag.version for tag in tags.tags.values()), *(pin.version for pin in pins)}
    passed = sorted(number for number in tagged if number < first_kept and old.keeps(number))
    return Horizon(old.number, first_kept, tuple(_stretch_for(stream, number, old) for number in passed), pins)


def _first_kept(stream: Stream, head: Version, keep_last: int, grace: float, old: Horizon) -> int:
    """The newest version that has a sound anchor, and after which lies all that must stay."""
    cutoff = time.time() - grace
    for version in stream.history(head, old.first_kept):
        # A version that is younger than the grace period keeps the one before it, which may be in use.
        may_be_first = version.number <= head.number - keep_last + 1 and version.time <= cutoff
        if may_be_first and version.number > max(old.first_kept, 1) and _has_sound_anchor(stream, version):
            return version.number
    return old.first_kept


def _stretch_for(stream: Stream, number: int, old: Horizon) -> tuple[int, int]:
    """From the last sound anchor up to this version."""
    if known := next((stretch for stretch in old.spared if stretch[1] == number), None):
        return known
    oldest = old.oldest_towards(number)
    history = stream.history(stream.versions.get(number), oldest)
    return next((v.number for v in history if v.number > oldest and _has_sound_anchor(stream, v)), oldest), number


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
