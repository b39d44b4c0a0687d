"""What it does to a tensor's values if the model holds it in another dtype than the checkpoint."""

import torch

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import blocks_of
from pulse_cli.formats.errors import InputError
from pulse_cli.weights.tensors import from_bits, torch_dtype


def _kind(dtype: torch.dtype) -> object:
    if dtype.is_floating_point:
        return "float" if dtype.itemsize > 1 else dtype  # FP8 values mean nothing without their scales
    return dtype if dtype.is_complex or dtype == torch.bool else "integer"


def rounds(segment: Segment, dtype: torch.dtype) -> bool:
    """Whether the cast changes a value. Raises InputError if it would do worse than round it."""
    if (given := torch_dtype(segment.spec)) == dtype:
        return False
    if _kind(given) != _kind(dtype):
        raise _refusal(segment, dtype, "that is another kind of number")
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
            raise _refusal(segment, dtype, f"its value {values.double()[overflows][0]:g} does not fit")
    return is_rounded


def _refusal(segment: Segment, dtype: torch.dtype, why: str) -> InputError:
    return InputError(
        f"cannot load {segment.spec.name}, which is {segment.spec.dtype}, into a tensor of {dtype}",
        detail=why,
        hint="build the model in the dtype that is published",
    )
