"""Lanes that a reader fetches while their version is still being uploaded.

Nothing here is trusted. The bytes only take the place of a download, and are checked against the record like any other.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.records import seal, unseal
from pulse_cli.formats.stream import PART_BYTES, check_key, lane_key, part_key
from pulse_cli.pools import Pool, all_of
from pulse_cli.stores.objects import TRANSFERS
from pulse_cli.stores.store import Store
from pulse_cli.streams.stream import Stream

_KEY = "versions/coming"
_PAUSE = 0.1  # seconds between two looks for the lanes
_LONGEST_SILENCE = 60  # seconds, after which the writer is taken to have died


@dataclass(frozen=True)
class Coming:
    """The patch that a group is uploading. Like `versions/latest`, it is only a hint."""

    KIND: ClassVar[str] = "Coming"

    parent: str  # the id of the version that it applies to
    key: str
    lanes: tuple[str, ...]

    def __post_init__(self) -> None:
        for name in self.lanes:
            check_key(lane_key(self.key, name))


def announce(store: Store, coming: Coming) -> None:
    store.offer(_KEY, seal(coming))


def coming_after(stream: Stream, held: str) -> Coming | None:
    """For a reader that holds the head, whose id is `held`."""
    if not (head := stream.seen_head) or head.id != held or not head.lanes:
        return None
    with contextlib.suppress(PulseError):
        stream.store.check_can_list()  # a web server's cache might remember that a lane was missing
        if (data := stream.store.get(_KEY)) and (coming := unseal(data, Coming, _KEY)).parent == held:
            return coming
    return None


@contextlib.contextmanager
def fetching_early(store: Store, key: str, lanes: Sequence[str], parts: dict[str, bytes]) -> Iterator[None]:
    """Adds to `parts`, by their keys, as they appear. The block's end waits for those that are on their way."""
    is_over, unfinished = threading.Event(), {lane_key(key, name): 0 for name in lanes}

    def fetch_next(lane: str) -> bool:
        key = part_key(lane, unfinished[lane])
        if is_over.is_set() or (data := store.get(key, PART_BYTES)) is None:
            return False
        parts[key] = data
        unfinished[lane] += 1
        if len(data) < PART_BYTES:
            del unfinished[lane]
        return True

    def fetch_all() -> None:
        last_news = time.monotonic()
        while unfinished and time.monotonic() - last_news < _LONGEST_SILENCE:
            if any(all_of(fetch_next, list(unfinished), TRANSFERS)):
                last_news = time.monotonic()
            elif is_over.wait(_PAUSE):
                return

    pool = Pool(1, "pulse-early")
    pool.submit(fetch_all)  # if it fails, the ordinary download says why
    try:
        yield
    finally:
        is_over.set()
        pool.close()
