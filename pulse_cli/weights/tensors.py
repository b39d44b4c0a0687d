"""A model's tensors under the names and dtypes of a checkpoint."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import read_into
from pulse_cli.checkpoints.names import saved_names
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import Spec, tensor

Weights = torch.nn.Module | Mapping[str, Any]
State = dict[str, torch.Tensor]

DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64, "BOOL": torch.bool},
    **{"U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64, "C64": torch.complex64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E5M2": torch.float8_e5m2, "F8_E5M2FNUZ": torch.float8_e5m2fnuz},
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# torchao's subclasses that only change how a layer computes, and the attribute that holds the weight itself.
_TRAINING_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "Int8MixedPrecisionTrainingLinearWeight": "_data",
    "BitNetTrainingLinearWeight": "_data",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
}

Gather = Callable[[torch.Tensor], torch.Tensor]
"""Gives the whole of a tensor that may be sharded."""


class Merge(NamedTuple):
    """How a tensor is made where an adapter adds to it, and from which tensors."""

    compute: Callable[[Gather], torch.Tensor]
    sources: State


class Named(NamedTuple):
    """A tensor as the model holds it, which may be only this rank's part. A tied one has several names."""

    names: list[str]
    tensor: torch.Tensor
    merge: Merge | None = None
    fetch: Callable[[], torch.Tensor] | None = None  # where it is offloaded, and `tensor` has no data
    is_frozen: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.tensor)

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.tensor, DTensor) or is_partitioned(self.tensor)

    @property
    def is_plain(self) -> bool:
        return not self.is_sharded and self.merge is None and self.fetch is None

    def whole(self, gather: Gather | None = None) -> torch.Tensor:
        """If it is sharded, every rank must ask for it."""
        if self.fetch:
            return self.fetch()
        gather = gather or gathered
        return self.merge.compute(gather) if self.merge else gather(self.tensor)


def shape_of(value: torch.Tensor) -> tuple[int, ...]:
    """Of the whole."""
    return tuple(getattr(value, "ds_shape", value.shape))


def spec_of(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Spec:
    return tensor(name, _NAMES[dtype], shape)


def named_tensors(weights: Weights, *, may_be_offloaded: bool = False) -> list[Named]:
    """Parameters and persistent buffers, each once."""
    if not isinstance(weights, torch.nn.Module | Mapping):
        raise InputError(f"weights must be a module or a state dict, not {type(weights).__name__}")
    if not isinstance(weights, torch.nn.Module):
        state = weights
    elif "deepspeed" in sys.modules and any(map(is_partitioned, weights.parameters())):
        state = weights.state_dict(keep_vars=True)  # only the parameters themselves know their other parts
    else:
        state = weights.state_dict()
    tensors = tensors_of(state, {})
    for named in tensors:
        if named.tensor.is_meta and not may_be_offloaded:
            raise unusable(named.names[0], named.tensor)
    return tensors


def unusable(name: str, value: torch.Tensor) -> InputError:
    return InputError(f"cannot use {name}", detail=f"it is {value.dtype}, {value.layout}, on {value.device}")


def tensors_of(state: Mapping[str, Any], computed: Mapping[str, Merge]) -> list[Named]:
    tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}  # not extra state
    saved = saved_names(tensors)
    found: dict[object, Named] = {}
    for name, value in tensors.items():
        if type(value).__name__ == "ShardedTensor":
            raise InputError(f"cannot use {name}", detail="it is a shard of FSDP1", hint="use FSDP2")
        if value.dtype not in _NAMES or value.layout != torch.strided:
            raise unusable(name, value)
        if not isinstance(value, DTensor) and not is_partitioned(value):  # that would be slow, or lose their parts
            value = local_part(value)
        found.setdefault(identity(value), Named([], value, computed.get(name))).names.append(saved[name])
    if not found:
        raise InputError("there are no tensors in this model or state dict")
    return list(found.values())


def identity(value: torch.Tensor) -> object:
    """Equal for a parameter, its entry in a state dict, and whatever is tied to it."""
    if is_partitioned(value):
        return id(value)
    own = attached_part(value)
    # By the storage object and not its address, which is 0 for every empty shard.
    return own.untyped_storage(), own.storage_offset(), own.stride(), value.shape, value.dtype


def is_partitioned(value: torch.Tensor) -> bool:
    """By DeepSpeed's ZeRO-3."""
    return hasattr(value, "ds_id")


def local_part(value: torch.Tensor) -> torch.Tensor:
    return attached_part(value).detach()


def attached_part(value: torch.Tensor) -> torch.Tensor:
    """Autograd may still know it. `to_local` takes several times as long, and each step asks this of every tensor."""
    own = value._local_tensor if isinstance(value, DTensor) else value
    inner = _TRAINING_WRAPPERS.get(type(own).__name__)
    return getattr(own, inner) if inner else own


def gathered(value: torch.Tensor) -> torch.Tensor:
    """One whole tensor. If it is sharded, every rank must ask for it."""
    if is_partitioned(value):
        return _from_partitions(value)
    value = value.detach()
    if isinstance(value, DTensor):
        if value.device.type != value.device_mesh.device_type and not value.is_meta:  # offloaded, where NCCL is not
            value = value.to(value.device_mesh.device_type)
        value = cast(DTensor, value).full_tensor()
    return attached_part(value)


def _from_partitions(weight: Any) -> torch.Tensor:
    """The parameter is left as it was found, since DeepSpeed keeps its own account of which are gathered."""
    from deepspeed import zero

    if weight.ds_status.name == "AVAILABLE":
        return torch.clone(weight.detach())
    if weight.ds_status.name == "NOT_AVAILABLE":
        with zero.GatheredParameters([weight]):
            return torch.clone(weight.detach())
    # It is being prefetched, and GatheredParameters would neither wait for it nor fetch it.
    own = weight.ds_tensor.detach().to(weight.device)
    if own.numel() != weight.ds_tensor.ds_numel or own.dtype != weight.dtype:  # it is on NVMe, or quantised
        raise InputError("ZeRO-3 is prefetching these weights", hint="call `engine.empty_partition_cache()` first")
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(weight.ds_process_group))]
    dist.all_gather(parts, own, weight.ds_process_group)
    return torch.cat(parts)[: weight.ds_numel].view(weight.ds_shape)


def torch_dtype(spec: Spec) -> torch.dtype:
    if spec.dtype not in DTYPES:
        raise InputError(f"torch has no dtype for {spec.name}, which is {spec.dtype}")
    return DTYPES[spec.dtype]


def from_bits(bits: np.ndarray, spec: Spec) -> torch.Tensor:
    """A flat tensor, on the same memory if that is writable."""
    dtype, bits = torch_dtype(spec), bits if bits.flags.writeable else bits.copy()  # torch has no read-only tensors
    return torch.from_numpy(bits.view(np.uint8)).view(dtype) if bits.size else torch.empty(0, dtype=dtype)


def to_tensor(segment: Segment) -> torch.Tensor:
    """A copy on the host."""
    read_into(segment.content, data := np.empty(segment.spec.size, np.uint8))
    return from_bits(data, segment.spec).view(segment.spec.shape)
