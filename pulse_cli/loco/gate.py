"""The gate, one page at a time."""

from typing import NamedTuple

import numpy as np

from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Floats, Gate, Gated, Halves
from pulse_cli.kernels.scratch import Scratch

_STRETCH = 1 << 18  # weights whose dense results stay in the processor's cache


class Sent(NamedTuple):
    visible: Halves  # bf16(theta), valid until this thread's next page
    delta: Delta


class PageGate:
    def __init__(self, settings: Gate) -> None:
        self.settings = settings
        self.visible, self._sent, self._after = Scratch(), Scratch(), Scratch()

    def split(self, theta: Floats, trained: Floats, buffer: Floats) -> Sent | None:
        """What is not sent goes into `buffer`. None if an update is not finite."""
        visible, pieces = self.visible.take(theta.nbytes // 2).view(np.uint16), []
        for start in range(0, len(theta), _STRETCH):
            stretch = slice(start, start + _STRETCH)
            before = visible[stretch]
            after = self._after.take(before.nbytes).view(np.uint16)
            out = Gated(self._sent.take(2 * before.nbytes).view(np.float32), before, after)
            if not kernel().gate(self.settings, theta[stretch], trained[stretch], buffer[stretch], out):
                return None
            found = kernel().differences(before.view(np.uint8), after.view(np.uint8), 2)
            pieces.append(Delta(found + np.uint32(start), out.sent.take(found)))
        return Sent(visible, Delta.joined(pieces))


def visible_bits(theta: Floats, scratch: Scratch) -> Halves:
    """bf16(theta)."""
    out = scratch.take(2 * len(theta))
    kernel().round_to_bf16(theta.view(np.uint8), out)
    return out.view(np.uint16)
