"""Buffers that each thread reuses, because fresh pages cost more than the work done in them."""

import threading

import numpy as np

from pulse_cli.kernels.words import Bytes


class Scratch(threading.local):
    """A workspace: one buffer for each worker thread, valid until that thread's next `take`.

    A pass makes its own. One that outlives a pass never carries data from one call to another.
    """

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def take(self, size: int) -> Bytes:
        if len(self._buffer) < size:
            spare = np.empty(size + 64, np.uint8)
            self._buffer = spare[-spare.ctypes.data % 64 :]  # vector loads favour whole cache lines
        return self._buffer[:size]
