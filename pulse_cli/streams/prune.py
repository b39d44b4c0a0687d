"""Deletes what neither the last versions of a stream, nor its tags, nor its thin history need."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.stream import Horizon, Stretch, ThinHistory
from pulse_cli.ledger.results import PruneResult, delete
from pulse_cli.streams.reports import expired_reports
from pulse_cli.streams.routes import anchor_places, anchored_among, contested, doomed
from pulse_cli.streams.stream import Stream
from pulse_cli.streams.thinning import IsAnchored, Thinning, has_sound_anchor


def prune_stream(
    stream: Stream, keep_last: int, grace: float, dry_run: bool, *, keep_every: int | None, drop_thin: bool
) -> PruneResult:
    head = stream.require_head()
    sizes = stream.store.objects("objects")
    is_anchored = cache(partial(has_sound_anchor, stream))  # many tags may share one anchor
    needed, cutoff = head.number - keep_last + 1, time.time() - grace

    def decide(old: Horizon) -> Horizon:
        new = _next_horizon(stream, is_anchored, needed, cutoff, old)
        thinning = Thinning(stream, head, old, is_anchored)
        thin = None if drop_thin else old.thin
        if keep_every and (thin is None or thin.every != keep_every):
            thinning.check_keeps_any(keep_every, new.first_kept)
            thin = replace(thin, every=keep_every) if thin else ThinHistory(keep_every)
        if thin and (thin, new.first_kept) != (old.thin, old.first_kept):
            thin = thinning.extended(thin, new.first_kept)
        return replace(new, thin=thin)

    horizon = decide(stream.horizons.current()) if dry_run else stream.horizons.change(decide)
    return _delete_beyond(horizon, stream, head.number, sizes, dry_run)


def _delete_beyond(horizon: Horizon, stream: Stream, head: int, sizes: dict[str, int], dry_run: bool) -> PruneResult:
    rivalled = (number for number in contested(sizes) if horizon.keeps(number) and number <= head)
    winners = {place: key for number in rivalled for place, key in _winners(stream, number).items()}
    winners |= {(number, "anchor"): "" for number in _passed_over(stream, horizon, anchored_among(sizes))}
    garbage = {key: sizes[key.partition("/")[2]] for key in doomed(sizes, horizon, winners)}
    older = doomed(sizes, Horizon(0, horizon.first_kept), {})
    spared_bytes = sum(sizes[key.partition("/")[2]] for key in older if key not in garbage)
    garbage |= expired_reports(stream.store)
    records = _idle_anchor_records(stream, horizon)
    result = delete(stream.store, garbage, max(horizon.first_kept, 1), head, dry_run, records)
    return replace(result, keep_every=horizon.thin.every if horizon.thin else None, spared_bytes=spared_bytes)


def _passed_over(stream: Stream, horizon: Horizon, anchored: Iterable[int]) -> list[int]:
    """The kept versions that do without their anchors. One that is part of a commit is also its patch, and stays."""
    numbers = []
    for number in anchored:
        with contextlib.suppress(DamagedError):
            if horizon.keeps(number) and not horizon.keeps_anchor(number) and not stream.versions.get(number).anchor:
                numbers.append(number)
    return numbers


def _idle_anchor_records(stream: Stream, horizon: Horizon) -> dict[str, int]:
    if not horizon.thin:
        return {}
    sizes = {f"anchors/{name}": size for name, size in stream.store.objects("anchors").items()}
    keys = {stream.anchors.key(n): n for first, last in horizon.thin.stretches for n in range(first + 1, last + 1)}
    return {key: size for key, size in sizes.items() if key in keys and not horizon.keeps_anchor(keys[key])}


def _next_horizon(stream: Stream, is_anchored: IsAnchored, needed: int, cutoff: float, old: Horizon) -> Horizon:
    """The tags are read after the old horizon. So a tag that is being written shows in them, or in its pins."""
    tags = stream.tags()
    pins = tuple(pin for pin in old.pins if pin.tags_number > tags.number)
    first_kept = _first_kept(stream, is_anchored, needed, cutoff, old)
    tagged = {*(tag.version for tag in tags.tags.values()), *(pin.version for pin in pins)}
    passed = sorted(number for number in tagged if number < first_kept and old.keeps(number))
    spared = tuple(_stretch_for(stream, is_anchored, number, old) for number in passed)
    return Horizon(old.number, first_kept, spared, pins)


def _first_kept(stream: Stream, is_anchored: IsAnchored, needed: int, cutoff: float, old: Horizon) -> int:
    """The newest version that has a sound anchor, and after which lies all that must stay."""
    for version in anchor_places(stream.versions.get, needed, max(old.first_kept, 1) + 1):
        # A version that is younger than the grace period keeps the one before it, which may be in use.
        if version.time <= cutoff and is_anchored(version):
            return version.number
    return old.first_kept


def _stretch_for(stream: Stream, is_anchored: IsAnchored, number: int, old: Horizon) -> Stretch:
    """From the last sound anchor up to this version."""
    if known := next((stretch for stretch in old.spared if stretch[1] == number), None):
        return known
    oldest = old.oldest_towards(number)
    places = anchor_places(stream.versions.get, number, oldest + 1)
    starts = (place.number for place in places if old.keeps_anchor(place.number) and is_anchored(place))
    return next(starts, oldest), number


def _winners(stream: Stream, number: int) -> dict[tuple[int, str], str]:
    try:
        version = stream.versions.get(number)
        anchor = stream.anchor_of(version)
    except DamagedError:
        return {}
    named = {"patch": version.patch, "anchor": anchor}
    return {(number, kind): stored.key for kind, stored in named.items() if stored}
