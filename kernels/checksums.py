"""A digest of a torch tensor's bits, taken where it lies. It is never stored, and catches accidents, not forgeries."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from pulse_cli.kernels import devices

_PIECE = 1 << 24  # bytes; a device needs up to four times as many for its temporaries
_WORTH_THREADS = 1 << 22  # bytes
_STEP, _FIRST, _SECOND = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85  # odd, so nothing is lost


class Pending(NamedTuple):
    """Bits that are yet to be written at rising flat indices, which lie beside them and also `on_host`."""

    on_host: np.ndarray
    indices: torch.Tensor
    values: torch.Tensor


def checksums(tensors: Sequence[torch.Tensor], threads: int, pending: Sequence[Pending | None] = ()) -> list[int]:
    """Tensors of one shape and the same bits agree, whatever their strides, if both or neither are on the host.

    A tensor on a device may have something `pending`, and then gets the digest that it will have.
    """
    pending = pending or [None] * len(tensors)
    places: dict[torch.device | None, list[int]] = {}
    for place, tensor in enumerate(tensors):
        places.setdefault(None if devices.is_on_host(tensor) else tensor.device, []).append(place)
    on_host = places.pop(None, [])
    running = [torch.stack([_on_device(tensors[place], pending[place]) for place in own]) for own in places.values()]
    found = dict(zip(on_host, _all_on_host([tensors[place] for place in on_host], threads), strict=True))
    for own, sums in zip(places.values(), running, strict=True):
        found.update(zip(own, sums.cpu().tolist(), strict=True))
    return [found[place] for place in range(len(tensors))]


def _all_on_host(tensors: list[torch.Tensor], threads: int) -> list[int]:
    if threads < 2 or sum(tensor.nbytes for tensor in tensors) < _WORTH_THREADS:
        return list(map(_on_host, tensors))
    with ThreadPoolExecutor(threads, "pulse-checksums") as pool:
        return list(pool.map(_on_host, tensors))


def _on_host(tensor: torch.Tensor) -> int:
    digest, bits = xxhash.xxh3_64(), devices.bits_of(tensor)
    for piece in [bits] if bits.is_contiguous() else _pieces(bits):
        digest.update(piece.contiguous().numpy().data)  # it lets go of the GIL
    return digest.intdigest()


def _on_device(tensor: torch.Tensor, pending: Pending | None) -> torch.Tensor:
    """The sum of a one-to-one mix of each word with its place. So one changed word always shows."""
    total, start = torch.zeros((), dtype=torch.int64, device=tensor.device), 1
    pieces = _pieces(devices.bits_of(tensor))
    for piece in _as_they_will_be(pieces, pending) if pending else pieces:
        words = _long_words(piece)
        mixed = torch.arange(start, start + len(words), device=words.device).mul_(_STEP).bitwise_xor_(words)
        for factor in (_FIRST, _SECOND):
            mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF)).mul_(factor)
        total += mixed.bitwise_xor_((mixed >> 32).bitwise_and_(0xFFFFFFFF)).sum()
        start += len(words)
    return total


def _pieces(bits: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of bounded size, in order. Where they are cut depends on the shape alone."""
    if bits.nbytes > _PIECE:
        rows = _PIECE // bits[0].nbytes
        for part in torch.split(bits, rows) if rows else bits:
            yield from _pieces(part)
    elif bits.nbytes:
        yield bits


def _as_they_will_be(pieces: Iterator[torch.Tensor], pending: Pending) -> Iterator[torch.Tensor]:
    start = 0
    for piece in pieces:
        own = slice(*pending.on_host.searchsorted((start, start + piece.numel())).tolist())
        copy = piece.clone(memory_format=torch.contiguous_format)
        copy.view(-1)[pending.indices[own] - start] = pending.values[own]
        start += piece.numel()
        yield copy


def _long_words(piece: torch.Tensor) -> torch.Tensor:
    """Eight bytes each, which is a quarter of the work for BF16."""
    if piece.is_contiguous() and not piece.nbytes % 8 and not piece.storage_offset() * piece.element_size() % 8:
        return piece.as_strided([piece.numel()], [1]).view(torch.int64)
    padded = piece.new_zeros(-(-piece.nbytes // 8), dtype=torch.int64)
    padded.view(piece.dtype)[: piece.numel()].view(piece.shape).copy_(piece)
    return padded
