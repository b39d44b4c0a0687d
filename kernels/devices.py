"""Work on torch tensors where they are: in the C kernels, in Triton, or else in plain torch."""

import functools
import importlib.util

import numpy as np
import torch

from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.loco_reference import Floats, Gate
from pulse_cli.kernels.scratch import Scratch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 19  # words whose cast stays in the cache until it is compared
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
        return _compact_on_cpu(source.numpy(), reference.numpy())
    new = source if source.dtype == reference.dtype else bf16_bits(source)
    indices = (new != reference).nonzero().flatten()
    return indices, new[indices]


def _compact_on_cpu(source: np.ndarray, reference: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    indices, values = [], []
    for start in range(0, len(source), _CHUNK):
        new, old = source[start : start + _CHUNK], reference[start : start + _CHUNK]
        if new.dtype != old.dtype:
            kernel().round_to_bf16(new.view(np.uint8), rounded := _cast.take(old.nbytes))
            new = rounded.view(old.dtype)
        found = kernel().differences(old.view(np.uint8), new.view(np.uint8), old.itemsize).astype(np.int64)
        values.append(new.take(found))
        indices.append(found + start)
    return torch.from_numpy(np.concatenate(indices)), torch.from_numpy(np.concatenate(values))


def scatter(target: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    """Write bits at flat indices. All three are on one device; the target may have any strides."""
    if not len(indices):
        return
    if target.is_contiguous() and uses_triton(target):
        from pulse_cli.kernels import triton_kernels

        with torch.cuda.device(target.get_device()):
            triton_kernels.scatter(target, indices, values)
    elif target.is_contiguous() and target.is_cpu:
        kernel().scatter(target.view(-1).numpy(), indices.numpy(), values.numpy())
    else:
        target.put_(indices, values)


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
