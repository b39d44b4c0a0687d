"""Patches in a row. A manifest takes about a kilobyte for each tensor, so only one is open at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.formats.patch import Patch
from pulse_cli.patches.views import patched


class Link(NamedTuple):
    """What is remembered of a patch that has been open."""

    label: str
    changes_anything: bool


class Chain:
    """`links` and `removed` grow as patches are opened, and are complete once each has been."""

    def __init__(self, openers: Sequence[Callable[[], Patch]]) -> None:
        self._openers = openers
        self._open: dict[int, Patch] = {}
        self.links: dict[int, Link] = {}
        self.removed: set[str] = set()

    @classmethod
    def of(cls, patch: Patch) -> "Chain":
        return cls([lambda: patch])

    def __len__(self) -> int:
        return len(self._openers)

    def open(self, number: int) -> Patch:
        """Raises whatever the patch's opener does. Keep no reference to it while the next is opened."""
        if number not in self._open:
            self._open.clear()
            patch = self._open[number] = self._openers[number]()
            manifest = patch.manifest
            is_news = manifest.base != manifest.target.weights or any(e.changed for _, e in manifest.entries())
            self.links[number] = Link(patch.label, is_news)
            self.removed.update(manifest.removed)
        return self._open[number]

    def over(self, base: Checkpoint, first: int = 0) -> Checkpoint:
        """The last target, by way of the patches from `first` on. Raises WrongBaseError."""
        for number in range(first, len(self)):
            base = patched(base, self.open(number))
        return base
