"""The NumPy kernel: the contract of every back end, and the fallback where no compiler exists."""

import numpy as np

from pulse_cli.kernels import sparse_reference
from pulse_cli.kernels.words import Bytes, Positions, WordFormat


class Kernel:
    """Work on one block. Every subclass gives the same bytes as this class."""

    name = "numpy"

    def encode(
        self, base: Bytes, target: Bytes, words: WordFormat, *, with_steps: bool = True
    ) -> tuple[bytes | None, int]:
        """The payload and the number of changed words.

        Without steps the payload holds positions alone. It is empty when nothing changed, and
        None when it would be larger than the block.
        """
        payload, changes = sparse_reference.encode(base, target, words, with_steps)
        return (payload if len(payload) <= len(base) else None), changes

    def decode(self, base: Bytes, payload: bytes, words: WordFormat, out: Bytes) -> None:
        """Write the target to `out`, which may be `base`. Raises DecodeError."""
        sparse_reference.decode(base, payload, words, out)

    def positions(self, base: Bytes, payload: bytes, words: WordFormat) -> Positions:
        """The rising positions in a payload without steps. Raises DecodeError."""
        positions, _ = sparse_reference.read_changes(base, payload, words, with_steps=False)
        return np.sort(positions).astype(np.uint32)

    def differences(self, base: Bytes, target: Bytes, width: int) -> Positions:
        """The rising positions of the words that differ."""
        return np.flatnonzero(base.view(f"<u{width}") != target.view(f"<u{width}")).astype(np.uint32)

    def split_planes(self, data: Bytes, width: int, planes: Bytes) -> None:
        """Rotate each word left by one bit, and gather all first bytes, then all second bytes..."""
        words = data.view(f"<u{width}")
        rotated = (words << 1) | (words >> (8 * width - 1))
        planes.reshape(width, -1)[:] = rotated.view(np.uint8).reshape(-1, width).T

    def join_planes(self, planes: Bytes, width: int, out: Bytes) -> None:
        out.reshape(-1, width)[:] = planes.reshape(width, -1).T
        rotated = out.view(f"<u{width}")
        rotated[:] = (rotated >> 1) | (rotated << (8 * width - 1))

    def round_to_bf16(self, floats: Bytes, out: Bytes) -> None:
        """To nearest, ties to even; every NaN becomes 0xFFFF, as in torch on x86-64."""
        bits = floats.view("<u4")
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        out.view("<u2")[:] = np.where((bits & 0x7FFFFFFF) > 0x7F800000, 0xFFFF, rounded)
