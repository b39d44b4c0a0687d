"""A model's tensors under the names and dtypes of a checkpoint."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import read_into
from pulse_cli.checkpoints.names import saved_names
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import Spec, tensor

Weights = torch.nn.Module | Mapping[str, Any]

DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64, "BOOL": torch.bool},
    **{"U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Named(NamedTuple):
    """A tensor that is tied has several names. It is saved under the first."""

    names: list[str]
    tensor: torch.Tensor

    @property
    def spec(self) -> Spec:
        return tensor(self.names[0], _NAMES[self.tensor.dtype], tuple(self.tensor.shape))


def named_tensors(weights: Weights) -> list[Named]:
    """Parameters and persistent buffers, each once."""
    state = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}  # not extra state
    saved = saved_names(tensors)
    found: dict[object, Named] = {}
    for name, value in tensors.items():
        if value.dtype not in _NAMES or value.is_meta or value.layout != torch.strided:
            raise InputError(f"cannot use {name}", detail=f"it is {value.dtype}, {value.layout}, on {value.device}")
        own = local_part(value.detach())
        # By the storage object and not its address, which is 0 for every empty shard.
        identity = own.untyped_storage(), own.storage_offset(), own.stride(), value.shape, value.dtype
        found.setdefault(identity, Named([], value.detach())).names.append(saved[name])
    if not found:
        raise InputError("there are no tensors in this model or state dict")
    return list(found.values())


def local_part(value: torch.Tensor) -> torch.Tensor:
    return value.to_local() if isinstance(value, DTensor) else value


def gathered(value: torch.Tensor) -> torch.Tensor:
    """One whole tensor. If it is sharded, every rank must ask for it."""
    return value.full_tensor() if isinstance(value, DTensor) else value


def torch_dtype(spec: Spec) -> torch.dtype:
    if spec.dtype not in DTYPES:
        raise InputError(f"torch has no dtype for {spec.name}, which is {spec.dtype}")
    return DTYPES[spec.dtype]


def from_bits(bits: np.ndarray, spec: Spec) -> torch.Tensor:
    """A flat tensor on the same memory."""
    dtype = torch_dtype(spec)
    return torch.from_numpy(bits.view(np.uint8)).view(dtype) if bits.size else torch.empty(0, dtype=dtype)


def to_tensor(segment: Segment) -> torch.Tensor:
    """A copy on the host."""
    read_into(segment.content, data := np.empty(segment.spec.size, np.uint8))
    return from_bits(data, segment.spec).view(segment.spec.shape)
