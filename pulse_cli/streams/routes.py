"""Decisions about a stream, as pure functions: the cheapest route, when to anchor, what to delete."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.stream import Horizon, PublicBase, StoredObject, Version
from pulse_cli.stores.objects import DRAFT_SUFFIX, PART_SUFFIX

LONGEST_CHAIN = 100
_ANCHOR_SHARE = 0.68  # of a BF16 checkpoint's size
_LANE_SUFFIX = r"(?:\.lane-(?:files|[0-9a-f]{16}))?"
_OBJECT_NAME = re.compile(r"(\d{10})-(patch|anchor)-([0-9a-f]{16})\.pulse" + _LANE_SUFFIX + PART_SUFFIX + DRAFT_SUFFIX)


class Route(NamedTuple):
    """Objects to apply in order, with the version that each gives, to local copy number `start`.

    Without that, they apply to a public `base`, or to nothing.
    """

    start: int | None
    hops: list[tuple[StoredObject, Version]]
    base: PublicBase | None = None

    @property
    def starts_with_anchor(self) -> bool:
        return self.start is None and self.base is None


def cheapest_route(
    history: Iterable[Version],
    anchor_of: Callable[[Version], StoredObject | None],
    held: Sequence[Fingerprint],
    broken: Collection[str] = (),
    missing: Callable[[StoredObject], int] | None = None,
) -> Route | None:
    """`history` runs from the target backwards, and is read only as far as a cheaper route may lie.

    Where objects are kept, `missing` gives the bytes of one that are still to be downloaded.
    """
    best: Route | None = None
    cost, least = missing or (lambda stored: stored.size), 0
    hops: list[tuple[StoredObject, Version]] = []
    spent = 0
    for version in history:
        patch = version.patch if version.patch and version.patch.key not in broken else None
        if not hops and (same := _place(held, lambda copy: copy.files == version.files)) is not None:  # noqa: B023
            return Route(same, [])
        start = _place(held, lambda copy: copy.weights == version.weights)  # noqa: B023
        if start is not None and hops:
            return Route(start, hops[::-1])
        if start is not None and patch:  # the weights are there, and the patch tells how to file them
            return Route(start, [(patch, version)])

        if version.base and patch:
            digests = version.base.weights
            start = _place(held, lambda copy: copy.weights in digests)  # noqa: B023
            if start is not None or best is None:
                return Route(start, [(patch, version), *hops[::-1]], version.base if start is None else None)

        anchor = anchor_of(version)
        if anchor and anchor.key not in broken and (best is None or spent + cost(anchor) < least):
            best, least = Route(None, [(anchor, version), *hops[::-1]]), spent + cost(anchor)
        if not patch or (best and spent + cost(patch) >= least):
            break
        hops.append((patch, version))
        spent += cost(patch)
        if best and not held and not missing:  # an older anchor is about as large, and further away
            break
    return best


def _place(held: Sequence[Fingerprint], fits: Callable[[Fingerprint], bool]) -> int | None:
    return next((place for place, copy in enumerate(held) if fits(copy)), None)


def is_anchor_due(chain_length: int, chain_bytes: int, checkpoint_bytes: int, every: int | None) -> bool:
    """By default: once the chain costs a joiner as much as the anchor before it, or gets long."""
    if every is not None:
        return 0 < every <= chain_length
    return chain_length >= LONGEST_CHAIN or chain_bytes >= _ANCHOR_SHARE * checkpoint_bytes


def anchor_places(version_at: Callable[[int], Version], newest: int, oldest: int) -> Iterator[Version]:
    """The versions that have an anchor or are due one, from the newest down. The chains between them are not read.

    A version that follows a missing anchor is due one itself, so the chain of any other hides no such version.
    """
    number = newest
    while number >= max(oldest, 1):
        try:
            version = version_at(number)
        except DamagedError:
            number -= 1
            continue
        if version.anchor or version.anchor_due:
            yield version
            number -= 1
        else:
            number -= max(version.chain_length, 1)


def abandoned_among(versions: Sequence[Version]) -> set[int]:
    """Those that are not on the way to the last one. They are in order, and include every rewind between them."""
    abandoned, later = set(), versions[-1]
    for version in reversed(versions[:-1]):
        if later.restores:
            leads_there = version.number <= later.restores
        else:  # the same step may come again with more files
            leads_there = version.step < later.step or version.weights == later.weights
        if leads_there:
            later = version
        else:
            abandoned.add(version.number)
    return abandoned


def object_key(number: int, kind: str, token: str) -> str:
    return f"objects/{number:010}-{kind}-{token}.pulse"


def contested(names: Iterable[str]) -> set[int]:
    """The versions for which more than one writer, or attempt, has left objects of one kind."""
    tokens: dict[tuple[int, str], set[str]] = {}
    for match in filter(None, map(_OBJECT_NAME.fullmatch, names)):
        tokens.setdefault((int(match[1]), match[2]), set()).add(match[3] + ("~" if ".tmp-" in match[0] else ""))
    return {number for (number, _), found in tokens.items() if len(found) > 1}


def anchored_among(names: Iterable[str]) -> set[int]:
    return {int(match[1]) for match in filter(None, map(_OBJECT_NAME.fullmatch, names)) if match[2] == "anchor"}


def doomed(names: Iterable[str], horizon: Horizon, winners: Mapping[tuple[int, str], str]) -> list[str]:
    """The objects before the horizon, and those that lost to the key that a record names, or to an empty one.

    Any other object may belong to a push that is still under way.
    """
    keys = []
    for match in filter(None, map(_OBJECT_NAME.fullmatch, names)):
        number, kind = int(match[1]), match[2]
        winner = winners.get((number, kind))
        has_lost = winner is not None and (winner != object_key(number, kind, match[3]) or ".tmp-" in match[0])
        if not horizon.keeps(number) or has_lost:
            keys.append(f"objects/{match[0]}")
    return sorted(keys)
