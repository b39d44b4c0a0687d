"""Work on torch tensors where they are: in the C kernels, in Triton, or else in plain torch."""

import functools
import importlib.util
from collections.abc import Callable, Iterator

import numpy as np
import torch

from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta, is_worth_indices
from pulse_cli.kernels.loco_reference import Floats, Gate
from pulse_cli.kernels.scratch import Scratch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 20  # words whose cast stays in the cache until it is compared
_cast = Scratch()  # a chunk of BF16, within one call


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and _has_triton()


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
    if len(source) and uses_triton(source):
        from pulse_cli.kernels import triton_kernels

        with torch.cuda.device(source.get_device()):
            return triton_kernels.compact(source, reference)
    if len(source) and source.is_cpu and source.element_size() <= 4:
        found = Delta.joined(list(_changes_by_chunk(source.numpy(), reference.numpy(), catch_up=False)))
        return torch.from_numpy(found.indices), torch.from_numpy(found.values)
    new = source if source.dtype == reference.dtype else bf16_bits(source)
    indices = (new != reference).nonzero().flatten()
    return indices, new[indices]


def _changes_by_chunk(source: np.ndarray, reference: np.ndarray, *, catch_up: bool) -> Iterator[Delta]:
    """`compact` on the CPU. With `catch_up` the reference gets the changes, while it is in the cache."""
    for start in range(0, len(source), _CHUNK):
        new, old = source[start : start + _CHUNK], reference[start : start + _CHUNK]
        if new.dtype != old.dtype:
            kernel().round_to_bf16(new.view(np.uint8), rounded := _cast.take(old.nbytes))
            new = rounded.view(old.dtype)
        yield Delta(*kernel().changes(old, new, start, catch_up))


def whole_delta(bits: torch.Tensor, *, lends: bool = False) -> Delta:
    """On the host: a copy, unless it `lends` the memory."""
    return Delta.whole(bits.to("cpu", copy=not lends).numpy())


def prepared_catch_up(mirror: torch.Tensor, source: torch.Tensor, *, lends: bool = False) -> Callable[[], Delta]:
    """A call that brings a mirror up to date with its source, and gives the delta, on the host."""
    if source.is_cpu and source.element_size() <= 4:
        return functools.partial(_catch_up_on_host, mirror.numpy(), source.numpy(), lends)
    return functools.partial(_catch_up_on_device, mirror, source)


def _catch_up_on_host(mirror: np.ndarray, source: np.ndarray, lends: bool) -> Delta:
    pieces, count = [], 0
    for piece in _changes_by_chunk(source, mirror, catch_up=True):
        pieces.append(piece)
        count += len(piece.values)
        if not is_worth_indices(count, len(mirror), mirror.itemsize):
            pieces.clear()
    return Delta.joined(pieces) if pieces else Delta.whole(mirror if lends else mirror.copy())


def _catch_up_on_device(mirror: torch.Tensor, source: torch.Tensor) -> Delta:
    indices, values = compact(source, mirror)
    prepared_scatter(mirror, indices, values)()
    if is_worth_indices(len(indices), len(mirror), mirror.element_size()):
        return Delta(indices.cpu().numpy(), values.cpu().numpy())
    return whole_delta(mirror)


def prepared_scatter(target: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> Callable[[], object]:
    """A call that writes bits at flat indices. All three are on one device; the target may have any strides.

    On the CPU, torch's own bookkeeping takes as long as the writes, so it is done ahead.
    """
    if target.is_contiguous() and target.is_cpu:
        return functools.partial(kernel().scatter, target.numpy().reshape(-1), indices.numpy(), values.numpy())
    return functools.partial(_scatter_on_device, target, indices, values)


@torch.inference_mode()  # which may write to tensors made in it and outside it alike
def _scatter_on_device(target: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    if len(indices) and target.is_contiguous() and uses_triton(target):
        from pulse_cli.kernels import triton_kernels

        with torch.cuda.device(target.get_device()):
            triton_kernels.scatter(target, indices, values)
    else:
        shaped = target[None]
        shaped[torch.unravel_index(indices, shaped.shape)] = values  # `put_` has no deterministic mode


def gate(
    settings: Gate, theta: Floats, trained: list[torch.Tensor], buffer: Floats
) -> tuple[np.ndarray, Floats] | None:
    """Gate weights on the GPU that holds them. Gives the indices and values to send; None if not finite."""
    from pulse_cli.kernels import triton_kernels

    device = trained[0].device
    with torch.cuda.device(trained[0].get_device()):
        weights = torch.cat([part.to(device, torch.float32) for part in trained])
        kept = torch.tensor(buffer, device=device)
        if (sent := triton_kernels.gate(settings, torch.tensor(theta, device=device), weights, kept)) is None:
            return None
        indices, values = triton_kernels.compact(bits_of(sent), torch.zeros_like(bits_of(sent)))
    buffer[:] = kept.cpu().numpy()
    return indices.cpu().numpy(), values.cpu().numpy().view(np.float32)
