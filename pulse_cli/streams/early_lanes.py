"""Lanes that a reader fetches while their version is still being uploaded.

Nothing here is trusted. The bytes only take the place of a download, and are checked against the record like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from pulse_cli.formats.records import seal
from pulse_cli.formats.stream import check_key, lane_key
from pulse_cli.stores.store import Store

_KEY = "versions/coming"


@dataclass(frozen=True)
class Coming:
    """The object that a group is uploading. Like `versions/latest`, it is only a hint."""

    KIND: ClassVar[str] = "Coming"

    key: str
    lanes: tuple[str, ...]

    def __post_init__(self) -> None:
        for name in self.lanes:
            check_key(lane_key(self.key, name))


def announce(store: Store, key: str, lanes: Sequence[str]) -> None:
    store.offer(_KEY, seal(Coming(key, tuple(sorted(lanes)))))
