"""A copy of each tensor as it was last seen, beside the tensor. Only what differs from it leaves the device."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch

from pulse_cli.kernels import devices
from pulse_cli.kernels.deltas import Delta
from pulse_cli.workers import call_all

K = TypeVar("K", bound=Hashable)


class Source(NamedTuple, Generic[K]):
    """`dtype` is the tensor's own, or BF16 for FP32. It is `live` if it is the model's memory, and no copy."""

    key: K
    tensor: torch.Tensor
    dtype: torch.dtype
    is_live: bool


class Mirrors(Generic[K]):
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._mirrors: dict[K, torch.Tensor] = {}

    def reset(self) -> None:
        """The next deltas will be whole. Call it whenever one is lost."""
        self._mirrors = {}

    def catch_up(self, sources: Iterable[Source[K]], *, lends: bool = False) -> dict[K, Delta]:
        """The deltas, on the host. If it `lends`, a whole one may be the mirror itself, until the next call."""
        deltas, on_host = dict[K, Delta](), {}
        for source in sources:
            bits = devices.bits_of(source.tensor).contiguous().view(-1)
            mirror = self._mirrors.get(source.key)
            is_live = source.is_live and source.tensor.is_contiguous()
            if mirror is None or mirror.device != bits.device or not len(bits):
                is_cast = source.dtype != source.tensor.dtype
                mirror = self._mirrors[source.key] = devices.bf16_bits(bits) if is_cast else bits.clone()
                finish: Callable[[], Delta] = partial(devices.whole_delta, mirror, lends=lends)
            else:
                finish = devices.prepared_catch_up(mirror, bits, lends=lends)
            if is_live and bits.is_cpu:
                on_host[source.key] = finish
            else:  # on the caller's stream, and with one temporary copy at a time
                deltas[source.key] = finish()
        deltas |= zip(on_host, call_all(list(on_host.values()), self._threads), strict=True)
        self._mirrors = {key: self._mirrors[key] for key in deltas}
        return deltas
