"""Chooses the thin history of a stream: which old versions stay for their steps, and the stretches that rebuild them.

Anchors are most of a stream's bytes. So where the patches from one kept version to the next cost less than an
anchor, the stretch goes on through them, and the anchors on the way go.
"""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, cached_property, partial

from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.records import open_envelope
from pulse_cli.formats.stream import Horizon, Stretch, ThinHistory, Version
from pulse_cli.formats.wording import option
from pulse_cli.pools import all_of
from pulse_cli.stores import objects
from pulse_cli.stores.backend import REQUESTS_AT_ONCE
from pulse_cli.streams.routes import LONGEST_CHAIN, anchor_places
from pulse_cli.streams.stream import Stream

IsAnchored = Callable[[Version], bool]

# These bound what a pull of a kept version takes, and what one damaged patch can cost.
_MOST_PATCHES = 5 * LONGEST_CHAIN
_MOST_ANCHORS_WORTH = 3


def has_sound_anchor(stream: Stream, version: Version) -> bool:
    anchor = stream.anchor_of(version)
    return anchor is not None and objects.is_sound(stream.store, anchor)


def _joined(stretches: Iterable[Stretch]) -> tuple[Stretch, ...]:
    """In order, with those that overlap as one."""
    result: list[Stretch] = []
    for first, last in sorted(stretches):
        if result and first <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], last)
        else:
            result.append((first, last))
    return tuple(result)


def across_gap(mirror: Stream, have: int, first_kept: int, copied: ThinHistory | None, old: Horizon) -> Horizon:
    """The horizon of a mirror that leaps from version `have` to `first_kept`, and has `copied` what lies between.

    It takes over its source's choice of steps, unless it has one of its own.
    """
    thin = old.thin or (ThinHistory(copied.every) if copied else None)
    if thin and have:
        thinning = Thinning(mirror, mirror.versions.get(have), old, cache(partial(has_sound_anchor, mirror)))
        thin = thinning.extended(thin, have + 1)
    if thin and copied:
        # One that starts before the mirror's own horizon starts at the anchor there.
        added = [(max(first, old.first_kept), last) for first, last in copied.stretches if last >= old.first_kept]
        thin = ThinHistory(thin.every, _joined([*thin.stretches, *added]), max(thin.last, copied.last))
    return replace(old, first_kept=max(old.first_kept, first_kept), thin=thin)


class Thinning:
    """One move of the horizon from `old`. It reads the records that the horizon passes, and none from before."""

    def __init__(self, stream: Stream, head: Version, old: Horizon, is_anchored: IsAnchored) -> None:
        self._stream, self._head, self._old, self._is_anchored = stream, head, old, is_anchored
        self._version = cache(stream.versions.get)
        self._checked_to: dict[int, int] = {}  # by the start of a stretch, how far it is known to be sound

    def extended(self, thin: ThinHistory, first_kept: int) -> ThinHistory:
        """With the versions that are there before `first_kept`, and have one of its steps."""
        numbers = range(max(thin.last + 1, self._old.oldest_kept), first_kept)
        passed = self._read(filter(self._old.keeps, numbers))
        wanted = [version for version in passed if version.step % thin.every == 0 and not self._is_replaced(version)]
        stretches = [(first, min(last, thin.last)) for first, last in thin.stretches if first <= thin.last]
        for version in wanted:
            stretches.append(self._stretch_to(version.number, stretches[-1] if stretches else None))
        # The way to the next kept version stays open, or each prune would cost the thin history an anchor.
        if stretches and self._is_worth_going_on(stretches[-1], first_kept):
            stretches.append((stretches[-1][0], first_kept - 1))
        return ThinHistory(thin.every, _joined(stretches), wanted[-1].number if wanted else thin.last)

    def check_keeps_any(self, every: int, first_kept: int) -> None:
        """Steps such as 99, 199 and 299 would all go, from a user who has asked to keep some."""
        steps = [version.step for version in self._read(range(max(self._old.first_kept, 1), first_kept))]
        if steps and max(steps) - min(steps) >= every and all(step % every for step in steps if step):
            raise InputError(
                f"{option('keep_every', every)} would keep none of the steps from {min(steps)} to {max(steps)}",
                detail=f"no version of {self._stream.url} has a multiple of {every} as its step there",
                hint="`pulse log` shows the steps, and `pulse tag` keeps any version",
            )

    def _read(self, numbers: Iterable[int]) -> list[Version]:
        """Side by side, and without those that are damaged."""

        def read(number: int) -> Version | None:
            with contextlib.suppress(DamagedError):
                return self._version(number)
            return None

        return list(filter(None, all_of(read, numbers, REQUESTS_AT_ONCE)))

    def _is_replaced(self, version: Version) -> bool:
        """Whether it was abandoned, and its step now names a later version. In doubt it was not."""
        with contextlib.suppress(DamagedError, InputError):
            is_abandoned = self._stream.is_abandoned(version, self._head)
            return is_abandoned and self._stream.select(step=version.step).number > version.number
        return False

    def _stretch_to(self, number: int, previous: Stretch | None) -> Stretch:
        """The previous stretch made longer, or a new one from the last sound anchor."""
        oldest = self._old.oldest_towards(number)
        if previous and oldest > previous[0]:  # something between them is gone
            previous = None
        for place in anchor_places(self._version, number, previous[1] + 1 if previous else oldest + 1):
            if previous and self._is_worth_going_on(previous, place.number) and self._leads(previous[0], place.number):
                break
            if self._old.keeps_anchor(place.number) and self._is_anchored(place):
                return place.number, number
        return previous[0] if previous else oldest, number

    def _is_worth_going_on(self, stretch: Stretch, number: int) -> bool:
        """Whether the patches from there to a version cost less than its anchor, and leave the stretch short enough."""
        first, last = stretch
        if not last < number <= first + _MOST_PATCHES or self._old.oldest_towards(number) > first:
            return False
        with contextlib.suppress(DamagedError):
            if anchor := self._stream.anchor_of(self._version(number)):
                is_cheaper = self._patch_bytes(last, number) < anchor.size
                return is_cheaper and self._patch_bytes(first, number) <= _MOST_ANCHORS_WORTH * anchor.size
        return False

    def _patch_bytes(self, start: int, end: int) -> int:
        patches = (self._version(number).patch for number in range(start + 1, end + 1))
        return sum(patch.size for patch in patches if patch)

    def _leads(self, first: int, number: int) -> bool:
        """Whether all from an anchor to this version is sound. It is read, since the version's own anchor is to go."""
        with contextlib.suppress(DamagedError):
            unchecked = range(self._checked_to.get(first, first) + 1, number + 1)
            if self._is_anchored(self._version(first)) and all(all_of(self._follows, unchecked, objects.TRANSFERS)):
                self._checked_to[first] = number
                return True
        return False

    def _follows(self, number: int) -> bool:
        """Whether every reader can come to a version by its patch. One who trusts only a new key cannot."""
        version, parent = self._version(number), self._version(number - 1)
        if version.anchor or not version.patch or version.parent != parent.id:
            return False
        if parent.number in self._last_of_keys or self._is_signed(number) != self._is_signed(parent.number):
            return False
        return objects.is_sound(self._stream.store, version.patch)

    def _is_signed(self, number: int) -> bool:
        return bool(open_envelope(self._stream.versions.raw(number) or b"", self._stream.url).signature)

    @cached_property
    def _last_of_keys(self) -> set[int]:
        ledger = self._stream.handovers
        return {handover.last_version for handover in ledger.get_all(range(1, (ledger.last_number() or 0) + 1))}
