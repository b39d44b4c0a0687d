"""What it does to a tensor's values if the model holds it in another dtype than the checkpoint."""

import numpy as np
import torch

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import blocks_of
from pulse_cli.formats.errors import InputError
from pulse_cli.kernels import devices
from pulse_cli.weights.tensors import from_bits, torch_dtype


def as_tensor(words: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """Flat, and on the same memory if that is writable and has no gaps."""
    data = np.require(words, requirements=["C", "W"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(data).view(dtype) if data.size else torch.empty(0, dtype=dtype)


def as_words(tensor: torch.Tensor) -> np.ndarray:
    """Of a tensor on the host: flat and unsigned, and on the same memory if that has no gaps."""
    words = devices.bits_of(tensor).contiguous().numpy()
    return words.reshape(-1).view(f"<u{words.itemsize}")


def cast_words(words: np.ndarray, given: torch.dtype, dtype: torch.dtype) -> np.ndarray:
    return words if given == dtype else as_words(as_tensor(words, given).to(dtype)).reshape(words.shape)


def _kind(dtype: torch.dtype) -> object:
    if dtype.is_floating_point:
        return "float" if dtype.itemsize > 1 else dtype  # FP8 values mean nothing without their scales
    return dtype if dtype.is_complex or dtype == torch.bool else "integer"


def rounds(segment: Segment, dtype: torch.dtype) -> bool:
    """Whether the cast changes a value. Raises InputError if it would do worse than round it."""
    if (given := torch_dtype(segment.spec)) == dtype:
        return False
    if _kind(given) != _kind(dtype):
        raise refusal(segment, dtype, "that is another kind of number")
    if dtype.is_floating_point and dtype.itemsize > given.itemsize:
        return False
    is_rounded = False
    for block in blocks_of(segment.content):
        values = from_bits(block, segment.spec)
        cast = values.to(dtype)
        if dtype.is_floating_point:
            overflows = cast.isinf() & values.isfinite()
            is_rounded = is_rounded or bool(((cast.to(given) != values) & ~values.isnan()).any())
        else:
            overflows = cast.double() != values.double()
        if overflows.any():
            raise refusal(segment, dtype, f"its value {values.double()[overflows][0]:g} does not fit")
    return is_rounded


def refusal(segment: Segment, dtype: torch.dtype, why: str) -> InputError:
    return InputError(
        f"cannot load {segment.spec.name}, which is {segment.spec.dtype}, into a tensor of {dtype}",
        detail=why,
        hint="build the model in the dtype that is published",
    )
