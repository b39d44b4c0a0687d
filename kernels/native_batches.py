"""The batches of the C kernels, which hash with the XXH3 inside the xxhash package."""

import ctypes
import functools
import struct
import sys
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import xxhash

from pulse_cli.kernels import _native
from pulse_cli.kernels.batches import Batches, Coding, Encoding, FilePlace, Recipe, Scanned
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import BYTE, Bytes, as_bytes

_WRITE_SLACK = 8
_FULL_BYTES, _FULL_CHANGES = 8 << 20, 1 << 20  # a call that has made this much stops
_WRITTEN_AT_ONCE = 2 << 20
_NOWHERE = -1, 0
_HASH_FUNCTIONS = ("createState", "freeState", "128bits_reset", "128bits_update", "128bits_digest", "64bits_digest")


class NativeBatches(Batches):
    def __init__(self, isa: int, hash_library: bytes) -> None:
        self._isa, self._hash = isa, hash_library
        self._first, self._second, self._output = Scratch(), Scratch(), Scratch()
        self._values, self._replaced = Scratch(), Scratch()

    def scan(
        self, recipes: Sequence[Recipe], *, keep: bool, list_changes: bool, is_edit: bool = False
    ) -> Scanned | None:
        sizes, words = [origin[2] for origin, _, _ in recipes], recipes[0][1]
        ends = list(accumulate(sizes))
        taken = min(bisect_left(ends, _FULL_BYTES) + 1, len(ends)) if keep else len(ends)
        total, largest = ends[taken - 1], max(sizes)
        room = total // words.width if list_changes else 0
        if not keep:
            room = min(room, largest // words.width + _FULL_CHANGES)
        data, spare = self._first.take(total if keep else largest), self._second.take(largest if room else 0)
        positions, values = self._output.take(4 * room), self._values.take(room * words.width)
        replaced = self._replaced.take(len(values) if keep else 0)
        buffers = data, spare, positions, values, replaced
        digests, count, is_dense, result = _native.scan_batch(
            self._isa, self._hash, tuple(recipes[:taken]), keep, is_edit, _NOWHERE, *buffers
        )
        if not digests:
            return None
        size = ends[len(digests) - 1]
        data = data[: size if keep or is_dense else 0]
        if not list_changes:
            return Scanned(digests, size, data, None, None, None)
        changes = Delta(positions.view(np.uint32)[:count], values.view(words.unsigned)[:count])
        old = replaced.view(words.unsigned)[:count] if keep else None
        return Scanned(digests, size, data, changes, old, result if is_edit else None)

    def write(self, recipes: Sequence[Recipe], place: FilePlace) -> list[bytes]:
        sizes = [origin[2] for origin, _, _ in recipes]
        data = self._first.take(max(min(sum(sizes), _WRITTEN_AT_ONCE), *sizes))
        unused = data[:0]
        return _native.scan_batch(
            self._isa, self._hash, tuple(recipes), False, False, place, data, unused, unused, unused, unused
        )[0]

    def edit(self, place: FilePlace, size: int, changes: Delta) -> bool:
        return _native.edit_file(place, size, changes.values.itemsize, changes.indices, changes.values)

    def encode(self, codings: Sequence[Coding]) -> tuple[list[Encoding], tuple[Bytes, Bytes] | None]:
        sizes = [coding[0][0][2] for coding in codings]
        base, target = self._first.take(max(sizes)), self._second.take(max(sizes))
        payloads = self._output.take(min(sum(sizes), _FULL_BYTES + max(sizes)) + _WRITE_SLACK)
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
    scanned = NativeBatches(0, library).scan(recipes, keep=False, list_changes=True, is_edit=True)
    blocks = [sample[:size] for size in sizes]
    expected = list(map(xxhash.xxh3_128_digest, blocks)), xxhash.xxh3_64_intdigest(b"".join(blocks)[8:])
    return library if scanned and (scanned.digests, scanned.result) == expected else None
