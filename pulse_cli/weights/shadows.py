"""A copy of each tensor as it was last seen, beside the tensor. Only what differs from it leaves the device."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch

from pulse_cli.kernels import devices
from pulse_cli.kernels.deltas import Delta
from pulse_cli.pools import call_all

K = TypeVar("K", bound=Hashable)

_HOST_BUCKET = 1 << 18  # words, which stay in the cache until they are compared
_SMALL_ON_HOST = 1 << 16  # words whose copy into a bucket takes less time than a comparison of their own


class Watched(NamedTuple, Generic[K]):
    """`dtype` is the tensor's own, or BF16 for FP32. It is `live` if it is the model's memory, and no copy."""

    key: K
    tensor: torch.Tensor
    dtype: torch.dtype
    is_live: bool


class _Bucket(Generic[K]):
    """Tensors of one device and dtype, which are compared end to end and share one mirror."""

    def __init__(self, is_cast: bool) -> None:
        self.is_cast, self.words = is_cast, 0
        self.sizes: dict[K, int] = {}
        self._bits: list[torch.Tensor] = []

    def add(self, key: K, bits: torch.Tensor) -> None:
        self.sizes[key] = bits.numel()
        self.words += self.sizes[key]
        self._bits.append(bits)

    def take(self) -> torch.Tensor:
        bits, self._bits = self._bits, []
        return bits[0] if len(bits) == 1 else torch.cat(bits)


class _Shadow(NamedTuple, Generic[K]):
    layout: list[tuple[K, int]]
    bits: torch.Tensor


class Shadows(Generic[K]):
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._mirrors: dict[K, _Shadow[K]] = {}

    def reset(self) -> None:
        """The next deltas will be whole. Call it whenever one is lost."""
        self._mirrors = {}

    def catch_up(self, sources: Iterable[Watched[K]], *, lends: bool = False) -> dict[K, Delta]:
        """The deltas, on the host. If it `lends`, a whole one may be the mirror itself, until the next call."""
        deltas, on_host = dict[K, Delta](), {}
        for bucket, can_wait in _buckets(sources):
            if can_wait:
                (key,) = bucket.sizes
                on_host[key] = self._prepared(bucket, lends)
            else:  # on the caller's stream, and with one temporary copy at a time
                delta = self._prepared(bucket, lends)()
                deltas |= zip(bucket.sizes, delta.split(list(bucket.sizes.values())), strict=True)
        deltas |= zip(on_host, call_all(list(on_host.values()), self._threads), strict=True)
        self._mirrors = {key: self._mirrors[key] for key in deltas}
        return deltas

    def _prepared(self, bucket: _Bucket[K], lends: bool) -> Callable[[], Delta]:
        bits, layout = bucket.take(), list(bucket.sizes.items())
        mirror = self._mirrors.get(next(iter(bucket.sizes)))
        if mirror and mirror.layout == layout and mirror.bits.device == bits.device and bucket.words:
            return devices.prepared_catch_up(mirror.bits, bits, lends=lends)
        mirror = _Shadow(layout, devices.bf16_bits(bits) if bucket.is_cast else bits.clone())
        self._mirrors |= dict.fromkeys(bucket.sizes, mirror)
        return partial(devices.whole_delta, mirror.bits, lends=lends)


def _buckets(sources: Iterable[Watched[K]]) -> Iterator[tuple[_Bucket[K], bool]]:
    """Each with whether it can wait for a thread. A large tensor is alone in its bucket."""
    filling: dict[Hashable, _Bucket[K]] = {}
    for source in sources:
        bits = devices.bits_of(source.tensor).ravel()
        is_cast = source.dtype != source.tensor.dtype
        words, is_on_host = bits.numel(), devices.is_on_host(bits)
        if words > (_SMALL_ON_HOST if is_on_host else devices.BUCKET // 2):
            alone: _Bucket[K] = _Bucket(is_cast)
            alone.add(source.key, bits)
            yield alone, is_on_host and source.is_live and source.tensor.is_contiguous()
            continue
        kind = bits.device, bits.dtype, is_cast
        if kind in filling and filling[kind].words + words > (_HOST_BUCKET if is_on_host else devices.BUCKET):
            yield filling.pop(kind), False
        if kind not in filling:
            filling[kind] = _Bucket(is_cast)
        # A copy that was gathered or converted for us may not outlast the next source.
        filling[kind].add(source.key, bits if source.is_live else bits.clone())
    for bucket in filling.values():
        yield bucket, False
