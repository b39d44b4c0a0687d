"""Our own versions of the codecs of other systems, with the same digests. A `Peer` is per tensor, and threaded."""

import io
from collections.abc import Callable, Iterable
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


def _narrowed(gaps: np.ndarray) -> np.ndarray:
    return gaps.astype(np.uint16 if gaps.max(initial=0) < 2**16 else np.uint32)


def _pack_gaps(old: np.ndarray, new: np.ndarray) -> bytes:
    where = np.flatnonzero(old != new)
    gaps = _narrowed(np.diff(where, prepend=0))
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


class GapsAndXor:
    """NeMo-RL's scheme: the gaps less one, and then the XOR of each changed weight, of all tensors in one frame."""

    def encode(self, base: Tensors, target: Tensors) -> Coded:
        shapes, gaps, flips = [], [], []
        for name, old in base.items():
            where = np.flatnonzero(old != target[name])
            gaps.append(_narrowed(np.diff(where, prepend=-1) - 1))
            flips.append(old[where] ^ target[name][where])
            shapes.append((len(where), gaps[-1].itemsize))
        return [(_squeeze(np.array(shapes, np.uint32), *gaps, *flips), _digest_of_all(target.values()))]

    def decode(self, base: Tensors, coded: Coded) -> None:
        ((frame, digest),) = coded
        data = io.BytesIO(zstandard.decompress(frame))
        shapes = np.frombuffer(data.read(8 * len(base)), np.uint32).reshape(-1, 2).tolist()
        all_gaps = [np.frombuffer(data.read(count * width), f"<u{width}") for count, width in shapes]
        rebuilt = [old.copy() for old in base.values()]
        for new, gaps in zip(rebuilt, all_gaps, strict=True):
            where = np.cumsum(gaps.astype(np.int64) + 1) - 1
            new[where] ^= np.frombuffer(data.read(2 * len(where)), np.uint16)
        assert _digest_of_all(rebuilt) == digest


def _digest_of_all(tensors: Iterable[np.ndarray]) -> bytes:
    return xxhash.xxh3_128_digest(b"".join(map(xxhash.xxh3_128_digest, tensors)))


XOR = Peer(
    lambda old, new: _squeeze(old ^ new), lambda old, data: old ^ np.frombuffer(zstandard.decompress(data), np.uint16)
)
OURS = {
    "NeMo-RL": GapsAndXor(),
    "XOR + zstd-1": XOR,
    "gaps + zstd-1": Peer(_pack_gaps, _unpack_gaps),
    "index + value": Peer(_pack_indices, lambda old, data: _placed(old, data, 4, np.asarray)),
}
