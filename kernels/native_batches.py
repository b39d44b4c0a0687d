"""The batches of the C kernels, which hash with the XXH3 inside the xxhash package."""

import ctypes
import functools
import struct
import sys
from collections.abc import Sequence

import numpy as np
import xxhash

from pulse_cli.kernels import _native
from pulse_cli.kernels.batches import Batches, Coding, Encoding, Recipe, Scanned
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import BYTE, Bytes, as_bytes

_WRITE_SLACK = 8
_HASH_FUNCTIONS = ("createState", "freeState", "128bits_reset", "128bits_update", "128bits_digest")


class NativeBatches(Batches):
    def __init__(self, isa: int, hash_library: bytes) -> None:
        self._isa, self._hash = isa, hash_library
        self._first, self._second, self._output, self._values = Scratch(), Scratch(), Scratch(), Scratch()

    def scan(self, recipes: Sequence[Recipe], *, keep: bool, list_changes: bool) -> Scanned | None:
        sizes = [origin[2] for origin, _, _ in recipes]
        data = self._first.take(sum(sizes) if keep else max(sizes))
        spare = self._second.take(max(sizes) if list_changes else 0)
        words, listed = recipes[0][1], len(data) if list_changes else 0
        positions, values = self._output.take(4 * listed // words.width), self._values.take(2 * listed)
        digests, count = _native.scan_batch(self._isa, self._hash, tuple(recipes), keep, data, spare, positions, values)
        if len(digests) < len(recipes):
            return None
        if not list_changes:
            return Scanned(digests, data, None, None)
        new, old = values.view(words.unsigned).reshape(2, -1)[:, :count]
        return Scanned(digests, data, Delta(positions.view(np.uint32)[:count], new), old)

    def encode(self, codings: Sequence[Coding]) -> tuple[list[Encoding], tuple[Bytes, Bytes] | None]:
        sizes = [coding[0][0][2] for coding in codings]
        base, target = self._first.take(max(sizes)), self._second.take(max(sizes))
        payloads = self._output.take(sum(sizes) + _WRITE_SLACK)
        done, needs_look = _native.encode_batch(self._isa, self._hash, tuple(codings), base, target, payloads)
        size = sizes[len(done) - 1]
        return done, (base[:size], target[:size]) if needs_look else None


@functools.cache
def hash_library() -> bytes | None:
    """The addresses of XXH3. The package does not promise to export it, so it must first give the same digests."""
    package = ctypes.CDLL(sys.modules[xxhash.xxh3_128_digest.__module__].__file__)
    addresses = []
    for name in _HASH_FUNCTIONS:
        function = getattr(package, f"XXH3_{name}_dispatch", None) or getattr(package, f"XXH3_{name}", None)
        if not function:
            return None
        addresses.append(ctypes.cast(function, ctypes.c_void_p).value)
    library = struct.pack("P" * len(addresses), *addresses)
    sample = bytes(range(251)) * 9
    sizes = [3, 8, 16, 128, 240, len(sample)]  # XXH3 has other code for each
    recipes = [((as_bytes(sample), 0, size, False), BYTE, ()) for size in sizes]
    scanned = NativeBatches(0, library).scan(recipes, keep=False, list_changes=False)
    return library if scanned and scanned.digests == [xxhash.xxh3_128_digest(sample[:size]) for size in sizes] else None
