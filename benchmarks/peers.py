"""Our own versions of the codecs that other systems use: per tensor, threaded, and with the same digests."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import xxhash
import zstandard

from benchmarks.timing import THREADS

Tensors = dict[str, np.ndarray]
Coded = list[tuple[bytes, bytes]]


class Peer(NamedTuple):
    pack: Callable[[np.ndarray, np.ndarray], bytes]
    unpack: Callable[[np.ndarray, bytes], np.ndarray]

    def encode(self, base: Tensors, target: Tensors) -> Coded:
        def one(name: str) -> tuple[bytes, bytes]:
            return self.pack(base[name], target[name]), xxhash.xxh3_128_digest(target[name])

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(one, base))

    def decode(self, base: Tensors, coded: Coded) -> None:
        def one(old: np.ndarray, item: tuple[bytes, bytes]) -> bool:
            return xxhash.xxh3_128_digest(self.unpack(old, item[0])) == item[1]

        with ThreadPoolExecutor(THREADS) as pool:
            assert all(pool.map(one, base.values(), coded))


def _squeeze(*arrays: np.ndarray) -> bytes:
    return zstandard.ZstdCompressor(level=1).compress(arrays[0].data if len(arrays) == 1 else b"".join(arrays))


def _pack_gaps(old: np.ndarray, new: np.ndarray) -> bytes:
    where = np.flatnonzero(old != new)
    gaps = np.diff(where, prepend=0)
    gaps = gaps.astype(np.uint16 if gaps.max(initial=0) < 2**16 else np.uint32)
    return bytes([gaps.itemsize]) + _squeeze(gaps, new[where])


def _unpack_gaps(old: np.ndarray, data: bytes) -> np.ndarray:
    return _placed(old, zstandard.decompress(data[1:]), data[0], np.cumsum)


def _pack_indices(old: np.ndarray, new: np.ndarray) -> bytes:
    where = np.flatnonzero(old != new)
    return where.astype(np.int32).tobytes() + new[where].tobytes()


def _placed(old: np.ndarray, data: bytes, width: int, to_indices: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    count, new = len(data) // (width + 2), old.copy()
    new[to_indices(np.frombuffer(data, f"<u{width}", count))] = np.frombuffer(data, np.uint16, count, count * width)
    return new


XOR = Peer(
    lambda old, new: _squeeze(old ^ new), lambda old, data: old ^ np.frombuffer(zstandard.decompress(data), np.uint16)
)
OURS = {
    "XOR + zstd-1": XOR,
    "gaps + zstd-1": Peer(_pack_gaps, _unpack_gaps),
    "index + value": Peer(_pack_indices, lambda old, data: _placed(old, data, 4, np.asarray)),
}
