"""A copy of each tensor as it was last seen, against which the next step finds its changes."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from pulse_cli.kernels import devices
from pulse_cli.kernels.checksums import checksums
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
    is_frozen: bool = False

    @property
    def is_cast(self) -> bool:
        return self.dtype != self.tensor.dtype


class _Bucket(Generic[K]):
    """Tensors of one device and dtype, which are compared end to end and share one shadow."""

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
    kind: object  # of the source: equal if its words mean the same, and lie in the same place
    bits: devices.Shadow


class Shadows(Generic[K]):
    """They lie on the host, or else `on_device` beside their tensors. A frozen tensor gets only a digest."""

    def __init__(self, threads: int, *, on_device: bool = False) -> None:
        self._threads, self._on_device = threads, on_device
        self._shadows: dict[K, _Shadow[K]] = {}
        self._digests: dict[K, int] = {}
        self._thawed: set[K] = set()  # frozen ones that have changed all the same, as an average of weights does

    def reset(self) -> None:
        """The next deltas will be whole. Call it whenever one is lost."""
        self._shadows, self._digests = {}, {}

    def catch_up(self, tensors: Iterable[Watched[K]]) -> dict[K, Delta]:
        """The deltas, on the host. A whole one may be the shadow itself, and so lasts only until the next call."""
        deltas, on_host = dict[K, Delta](), {}
        # Only what this call renews is kept. Anything older would say that a tensor is as it once was.
        shadows, digests, self._shadows, self._digests = self._shadows, self._digests, {}, {}
        for bucket, can_wait in self._buckets(self._unfrozen(tensors, digests, deltas)):
            if can_wait:
                (key,) = bucket.sizes
                on_host[key] = self._prepared(bucket, shadows)
            else:  # on the caller's stream, and with one temporary copy at a time
                delta = self._prepared(bucket, shadows)()
                deltas |= zip(bucket.sizes, delta.split(list(bucket.sizes.values())), strict=True)
        deltas |= zip(on_host, call_all(list(on_host.values()), self._threads), strict=True)
        return deltas

    def wholes(self) -> dict[K, Delta]:
        """All that the last call has seen, but for frozen tensors."""
        deltas: dict[K, Delta] = {}
        for key, shadow in self._shadows.items():
            if key not in deltas:
                keys, sizes = zip(*shadow.layout, strict=True)
                deltas |= zip(keys, devices.whole_delta(shadow.bits).split(sizes), strict=True)
        return deltas

    def is_lent(self, key: K) -> bool:
        """Whether a whole delta under this key is memory that the next call changes."""
        return key in self._shadows

    def _unfrozen(
        self, tensors: Iterable[Watched[K]], known: dict[K, int], deltas: dict[K, Delta]
    ) -> Iterator[Watched[K]]:
        """The frozen ones go straight into `deltas`. Those that are live share one wait for their digests."""
        live = []
        for watched in tensors:
            if not watched.is_frozen or watched.key in self._thawed:
                yield watched
            elif watched.is_live:
                live.append(watched)
            else:
                yield from self._changed_among([watched], known, deltas)
        yield from self._changed_among(live, known, deltas)

    def _changed_among(
        self, frozen: list[Watched[K]], known: dict[K, int], deltas: dict[K, Delta]
    ) -> Iterator[Watched[K]]:
        for watched, digest in zip(frozen, checksums([one.tensor for one in frozen], self._threads), strict=True):
            before, self._digests[watched.key] = known.get(watched.key), digest
            if before is None:
                bits = devices.bits_of(watched.tensor).ravel()
                deltas[watched.key] = Delta.whole(devices.host_copy_of(bits, watched.is_cast))
            elif before == digest:
                deltas[watched.key] = Delta(np.empty(0, np.int64), np.empty(0, f"i{watched.dtype.itemsize}"))
            else:
                self._thawed.add(watched.key)
                yield watched._replace(is_live=False)

    def _prepared(self, bucket: _Bucket[K], known: dict[K, _Shadow[K]]) -> Callable[[], Delta]:
        bits, layout = bucket.take(), list(bucket.sizes.items())
        is_beside = self._on_device and not devices.is_on_host(bits)
        kind = bits.dtype, bucket.is_cast, bits.device if is_beside else None
        shadow = [known.pop(key, None) for key in bucket.sizes][0]  # noqa: RUF015 - all must be let go
        if shadow and (shadow.layout, shadow.kind) == (layout, kind) and bucket.words:
            self._shadows |= dict.fromkeys(bucket.sizes, shadow)
            return devices.prepared_catch_up(shadow.bits, bits, partial(call_all, threads=self._threads))
        shadow = _Shadow(layout, kind, (devices.copy_of if is_beside else devices.host_copy_of)(bits, bucket.is_cast))
        self._shadows |= dict.fromkeys(bucket.sizes, shadow)
        return partial(devices.whole_delta, shadow.bits)

    def _buckets(self, tensors: Iterable[Watched[K]]) -> Iterator[tuple[_Bucket[K], bool]]:
        """Each with whether it can wait for a thread. A large tensor is alone in its bucket."""
        filling: dict[Hashable, _Bucket[K]] = {}
        device_bucket = devices.BUCKET if self._on_device else devices.PINNED_BUCKET
        for watched in tensors:
            bits = devices.bits_of(watched.tensor).ravel()
            words, is_on_host = bits.numel(), devices.is_on_host(bits)
            if words > (_SMALL_ON_HOST if is_on_host else device_bucket // 2):
                alone: _Bucket[K] = _Bucket(watched.is_cast)
                alone.add(watched.key, bits)
                yield alone, is_on_host and watched.is_live and watched.tensor.is_contiguous()
                continue
            kind = bits.device, bits.dtype, watched.is_cast
            if kind in filling and filling[kind].words + words > (_HOST_BUCKET if is_on_host else device_bucket):
                yield filling.pop(kind), False
            if kind not in filling:
                filling[kind] = _Bucket(watched.is_cast)
            # A copy that was gathered or converted for us may not outlast the next tensor.
            filling[kind].add(watched.key, bits if watched.is_live else bits.clone())
        for bucket in filling.values():
            yield bucket, False
