"""Work on torch tensors where they are: in the C kernels, in Triton, or else in plain torch."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

import numpy as np
import torch

from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta, is_worth_indices
from pulse_cli.kernels.scratch import Scratch

T = TypeVar("T")
Shadow = np.ndarray | torch.Tensor
"""Flat bits as they were last seen: on the host, or on their source's device."""
CallAll = Callable[[Sequence[Callable[[], Delta]]], list[Delta]]

BUCKET = 1 << 26  # words that a device compares in one go; it bounds the temporary memory
PINNED_BUCKET = 1 << 24  # words that go to the host in one copy
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 20  # words whose cast stays in the cache until it is compared
_cast = Scratch()  # a chunk of BF16, within one call
_triton_failures: dict[torch.device, str] = {}


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and _has_triton()


def _launch(name: str, plain: Callable[..., T], where: torch.Tensor, *arguments: object) -> T:
    """Call a function of `triton_kernels`, or its twin in plain torch on a device where Triton has ever failed."""
    if uses_triton(where) and where.device not in _triton_failures:
        try:
            with torch.cuda.device(where.get_device()):
                return cast(T, getattr(importlib.import_module("pulse_cli.kernels.triton_kernels"), name)(*arguments))
        except torch.cuda.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's tools fail with errors of every type, and before a kernel writes
            cause = f"{type(error).__name__}: {error}"
            _triton_failures.setdefault(where.device, cause)
            if next(iter(_triton_failures.copy().values())) is cause:  # the first, also among threads
                logging.getLogger("pulse").warning("Triton cannot run here, so pulse uses plain torch: %s", cause)
    return plain(*arguments)


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, so that NaN equals itself and -0 differs from 0."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def bf16_bits(floats: torch.Tensor) -> torch.Tensor:
    """Of FP32 bits. torch's NaN differs from device to device, and ours does not."""
    values = floats.view(torch.float32)
    return bits_of(values.bfloat16()).masked_fill_(values.isnan(), -1)


def compact(source: torch.Tensor, reference: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rising indices at which flat bits differ, and the source's values there.

    An int32 source against an int16 reference is cast from FP32 to BF16 on the way.
    """
    if not len(source):
        return _compact_in_torch(source, reference)
    if is_on_host(source):
        found = Delta.joined([call() for call in _comparisons(source.numpy(), reference.numpy(), 0, catch_up=False)])
        return torch.from_numpy(found.indices), torch.from_numpy(found.values)
    return _launch("compact", _compact_in_torch, source, source, reference)


def _compact_in_torch(source: torch.Tensor, reference: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    new = source if source.dtype == reference.dtype else bf16_bits(source)
    indices = (new != reference).nonzero().flatten()
    return indices, new[indices]


def _changes_in_chunk(new: np.ndarray, old: np.ndarray, start: int, catch_up: bool) -> Delta:
    """With `catch_up` the old words get the changes, while they are in the cache."""
    if new.dtype != old.dtype:
        kernel().round_to_bf16(new.view(np.uint8), rounded := _cast.take(old.nbytes))
        new = rounded.view(old.dtype)
    if old.itemsize <= 4:
        return Delta(*kernel().changes(old, new, start, catch_up))
    found = np.flatnonzero(old != new)
    if catch_up:
        old[found] = new[found]
    return Delta(found + start, new[found])


def _comparisons(new: np.ndarray, reference: np.ndarray, start: int, *, catch_up: bool) -> list[Callable[[], Delta]]:
    """A call for each chunk of words that lie `start` words into their reference."""
    chunks = [(at + start, new[at : at + _CHUNK]) for at in range(0, len(new), _CHUNK)]
    return [
        functools.partial(_changes_in_chunk, own, reference[at : at + len(own)], at, catch_up) for at, own in chunks
    ]


def _through_pinned_memory(source: torch.Tensor, is_cast: bool) -> Iterator[tuple[int, np.ndarray]]:
    """Flat bits on a device, a bucket at a time on the host. Each comes with its start, and lasts until the next."""
    dtype = torch.int16 if is_cast else source.dtype
    pinned = torch.empty(min(len(source), PINNED_BUCKET), dtype=dtype, pin_memory=source.is_cuda)
    for start in range(0, len(source), PINNED_BUCKET):
        bucket = source[start : start + PINNED_BUCKET]
        yield start, pinned[: len(bucket)].copy_(bf16_bits(bucket) if is_cast else bucket).numpy()


def copy_of(source: torch.Tensor, is_cast: bool) -> torch.Tensor:
    return bf16_bits(source) if is_cast else source.clone()


def host_copy_of(source: torch.Tensor, is_cast: bool) -> np.ndarray:
    if is_on_host(source):
        return copy_of(source, is_cast).numpy()
    copy = torch.empty(len(source), dtype=torch.int16 if is_cast else source.dtype).numpy()
    for start, bucket in _through_pinned_memory(source, is_cast):
        copy[start : start + len(bucket)] = bucket
    return copy


def whole_delta(shadow: Shadow) -> Delta:
    """On the host, where it is the shadow's own memory if that lies there."""
    return Delta.whole(shadow if isinstance(shadow, np.ndarray) else shadow.to("cpu", copy=True).numpy())


def prepared_catch_up(shadow: Shadow, source: torch.Tensor, side_by_side: CallAll) -> Callable[[], Delta]:
    """A call that brings a shadow up to date with its source, and gives the delta as `whole_delta` would."""
    if not isinstance(shadow, np.ndarray):
        return functools.partial(_catch_up_on_device, shadow, source)
    if is_on_host(source):
        pieces = (compare() for compare in _comparisons(source.numpy(), shadow, 0, catch_up=True))
    else:
        buckets = _through_pinned_memory(source, source.element_size() != shadow.itemsize)
        calls = (_comparisons(bucket, shadow, start, catch_up=True) for start, bucket in buckets)
        pieces = (piece for own in calls for piece in side_by_side(own))
    return functools.partial(_smaller_form, pieces, shadow)


def _smaller_form(pieces: Iterable[Delta], shadow: np.ndarray) -> Delta:
    kept, count = [], 0
    for piece in pieces:
        kept.append(piece)
        count += len(piece.values)
        if not is_worth_indices(count, len(shadow), shadow.itemsize):
            kept.clear()
    return Delta.joined(kept) if kept else whole_delta(shadow)


def _catch_up_on_device(shadow: torch.Tensor, source: torch.Tensor) -> Delta:
    """The host waits twice for a bucket: for the number of its changes, and for the changes."""
    pieces, count = [], 0
    for start in range(0, len(source), BUCKET):
        old = shadow[start : start + BUCKET]
        indices, values = compact(source[start : start + BUCKET], old)
        prepared_scatter(old, indices, values)()
        count += len(indices)
        if is_worth_indices(count, len(shadow), shadow.element_size()):
            pieces.append(_sparse_delta(indices.add_(start), values))
        else:
            pieces.clear()
        del indices, values  # before the next bucket's are made
    return Delta.joined(pieces) if pieces else whole_delta(shadow)


def _sparse_delta(indices: torch.Tensor, values: torch.Tensor) -> Delta:
    """On the host, by one copy."""
    packed = torch.cat([indices.view(values.dtype), values] if len(values) else [values]).cpu().numpy()
    cut = len(packed) - len(values)
    return Delta(packed[:cut].view(np.int64), packed[cut:].copy())


def prepared_scatter(target: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> Callable[[], object]:
    """A call that writes bits at flat indices. All three are on one device; the target may have any strides.

    On the CPU, torch's own bookkeeping takes as long as the writes, so it is done ahead.
    """
    if target.is_contiguous() and is_on_host(target):
        return functools.partial(kernel().scatter, target.numpy().reshape(-1), indices.numpy(), values.numpy())
    return functools.partial(_scatter_on_device, target, indices, values)


@torch.inference_mode()  # which may write to tensors made in it and outside it alike
def _scatter_on_device(target: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    if not target.is_contiguous():
        shaped = target[None]
        shaped[torch.unravel_index(indices, shaped.shape)] = values  # `put_` has no deterministic mode
    elif len(indices):
        _launch("scatter", _scatter_in_torch, target, target, indices, values)


def _scatter_in_torch(target: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    target.view(-1)[indices] = values
