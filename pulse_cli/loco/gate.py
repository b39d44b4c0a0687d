"""The two gates, one page at a time. Each leaves in the buffer what it does not send."""

import numpy as np
from numpy.typing import NDArray

from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import SIZE_BINS, Floats, Gate, Gated, Grid, Halves
from pulse_cli.kernels.scratch import Scratch

_STRETCH = 1 << 18  # weights whose dense results stay in the processor's cache
_BINS_IN_USE = range((127 - 100) << 7, (127 + 100) << 7)  # from 2^-100 to 2^100, where a step has an inverse


class PageGate:
    def __init__(self, settings: Gate | Grid) -> None:
        self.settings = settings
        self._sent, self._marks = Scratch(), Scratch()
        self._zeros = np.zeros(4 * _STRETCH, np.uint8)

    def split(self, start: Floats, trained: Floats, buffer: Floats) -> Delta | None:
        """The values that the paper's gate sends, or a grid's steps. None if an update is not finite."""
        pieces = []
        for first in range(0, len(start), _STRETCH):
            stretch = slice(first, first + _STRETCH)
            if (piece := self._split(start[stretch], trained[stretch], buffer[stretch])) is None:
                return None
            pieces.append(Delta(piece.indices + np.uint32(first), piece.values))
        return Delta.joined(pieces)

    def _split(self, start: Floats, trained: Floats, buffer: Floats) -> Delta | None:
        room = self._sent.take(start.nbytes)
        if isinstance(self.settings, Grid):
            if not kernel().round_to_grid(self.settings, start, trained, buffer, steps := room.view(np.int32)):
                return None
            found = kernel().differences(self._zeros[: len(room)], room, 4)
            return Delta(found, steps.take(found))
        before, after = self._marks.take(start.nbytes).view(np.uint16).reshape(2, -1)
        if not kernel().gate(self.settings, start, trained, buffer, out := Gated(room.view(np.float32), before, after)):
            return None
        found = kernel().differences(before.view(np.uint8), after.view(np.uint8), 2)
        return Delta(found, out.sent.take(found))


def sizes_of_update(start: Floats, trained: Floats, buffer: Floats) -> NDArray[np.uint32]:
    """A histogram, which pages add up to that of the model."""
    kernel().count_sizes(start, trained, buffer, counts := np.zeros(SIZE_BINS, np.uint32))
    return counts


def grid_for(counts: NDArray[np.int64], share: float, of: float | None = None) -> Grid:
    """Its step is twice the size that this share of the weights exceeds: `of` so many, or of those that move."""
    at_least = counts[::-1].cumsum()[::-1][_BINS_IN_USE.start : _BINS_IN_USE.stop]
    # Sending nothing is never the nearest, or equal updates would wait for ever. Of equal bins, the highest is taken.
    misses = np.where(at_least > 0, abs(at_least - share * (at_least[0] if of is None else of)), np.inf)
    chosen = _BINS_IN_USE[::-1][int(misses[::-1].argmin())]
    return grid_of(float(2 * np.uint32(chosen << 16).view(np.float32)))


def grid_of(step: float) -> Grid:
    inverse = np.nextafter(np.float32(1) / np.float32(step), np.float32(np.inf))  # upwards, so that half a step is sent
    return Grid(step, float(inverse))


def visible_bits(theta: Floats, scratch: Scratch) -> Halves:
    """bf16(theta)."""
    out = scratch.take(2 * len(theta))
    kernel().round_to_bf16(theta.view(np.uint8), out)
    return out.view(np.uint16)
