"""Work on torch tensors where they are: in the C kernels, in Triton, or else in plain torch."""

import functools
import importlib.util
from collections.abc import Callable

import numpy as np
import torch

from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.loco_reference import Floats, Gate
from pulse_cli.kernels.scratch import Scratch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 20  # words whose cast stays in the cache until it is compared
_cast = Scratch()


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
        found = _compact_arrays(source.numpy(), reference.numpy())
        return torch.from_numpy(found[0]), torch.from_numpy(found[1])
    new = source if source.dtype == reference.dtype else bf16_bits(source)
    indices = (new != reference).nonzero().flatten()
    return indices, new[indices]


def _compact_arrays(
    source: np.ndarray, reference: np.ndarray, *, catch_up: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """`compact` on the CPU. With `catch_up` the reference gets the changes, while it is in the cache."""
    indices, values = [], []
    for start in range(0, len(source), _CHUNK):
        new, old = source[start : start + _CHUNK], reference[start : start + _CHUNK]
        if new.dtype != old.dtype:
            kernel().round_to_bf16(new.view(np.uint8), rounded := _cast.take(old.nbytes))
            new = rounded.view(old.dtype)
        found = kernel().changes(old, new, start, catch_up)
        indices.append(found[0])
        values.append(found[1])
    return (indices[0], values[0]) if len(indices) == 1 else (np.concatenate(indices), np.concatenate(values))


def prepared_catch_up(mirror: torch.Tensor, source: torch.Tensor) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
    """A call that brings a mirror up to date with its source, and gives what `compact` gives, on the host."""
    if source.is_cpu and source.element_size() <= 4:
        return functools.partial(_compact_arrays, source.numpy(), mirror.numpy(), catch_up=True)
    return functools.partial(_catch_up_on_device, mirror, source)


def _catch_up_on_device(mirror: torch.Tensor, source: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    indices, values = compact(source, mirror)
    prepared_scatter(mirror, indices, values)()
    return indices.cpu().numpy(), values.cpu().numpy()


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
