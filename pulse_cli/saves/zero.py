"""Reads DeepSpeed's saves. The FP32 masters lie in the optimizer's flat partitions, and the rest in the model's."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.checkpoints.pieces import Run, Shape, cut, joined
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import natural, typed
from pulse_cli.formats.layout import tensor
from pulse_cli.formats.pickles import Node
from pulse_cli.formats.torch_tensors import Keys, is_tensor, shape_of
from pulse_cli.saves.sharded import Saved, TorchFile, Whole, Wholes, reading

_MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_00_model_states\.pt")
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_FP32 = 4  # bytes


def of_deepspeed(files: Sequence[InputFile]) -> Saved:
    models, optimizers = _by_rank(files, _MODEL), _by_rank(files, _OPTIMIZER)
    if other := next((file for file in files if file not in (*models.values(), *optimizers.values())), None):
        hint = "convert it with DeepSpeed's ds_to_universal.py, or publish from the trainer"
        raise InputError(f"{other.shown} is of DeepSpeed's tensor, pipeline or expert parallelism", hint=hint)
    is_stage_3 = any(file.shown.name.startswith("zero_pp") for file in models.values())
    first = TorchFile(_all_ranks(models, 1, "model")[0])
    with reading(first.file.shown):
        if first.root.get("ds_autoep_layers") or first.root.get("autoep_layers"):
            raise ValueError("its experts are spread by AutoEP, which only ds_to_universal.py can join")
        held = {typed(name, str): node for name, node in first.root.get("module").items if is_tensor(node)}
        tensors: dict[str, Callable[[], Whole]] = {n: partial(first.whole, node, n) for n, node in held.items()}
        found = _partitioned(first, models, optimizers, is_stage_3) if optimizers or is_stage_3 else {}
        shared = first.root.get("shared_params") or Node("dict")
        found |= {typed(alias, str): found[name] for alias, name in shared.items if name in found}
        computed_in: dict[Keys, str] = {("module", name): tensors[name]().dtype for name in found.keys() & held.keys()}
    tensors |= {name: partial(found.__getitem__, name) for name in found}
    return Saved({("module", name): whole for name, whole in tensors.items()}, computed_in)


def _by_rank(files: Sequence[InputFile], pattern: re.Pattern[str]) -> dict[int, InputFile]:
    return {int(found[1] or 0): file for file in files if (found := pattern.fullmatch(file.shown.name))}


def _all_ranks(files: dict[int, InputFile], ranks: int, kind: str) -> list[InputFile]:
    if (missing := next((rank for rank in range(ranks) if rank not in files), None)) is not None:
        raise InputError(f"a rank is missing: this ZeRO save has no {kind} states of rank {missing}")
    return [files[rank] for rank in range(ranks)]


def _partitioned(
    first: TorchFile, models: dict[int, InputFile], optimizers: dict[int, InputFile], is_stage_3: bool
) -> Wholes:
    state = TorchFile(_all_ranks(optimizers, 1, "optimizer")[0]).root.get("optimizer_state_dict")
    count = state.get("partition_count")
    ranks = natural(max(count) if isinstance(count, list) else count)
    key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    flats = [_flat_groups(TorchFile(file), key) for file in _all_ranks(optimizers, ranks, "optimizer")]
    groups = [_shapes(group) for group in first.root.get("param_shapes")]
    if not is_stage_3:
        return dict(_cut_from_groups(groups, flats, state.get("param_alignment_paddings")))
    masters = dict(_cut_from_ranks([entry for group in groups for entry in group], list(map(joined, flats))))
    if frozen := _shapes(first.root.get("frozen_param_shapes") or Node("dict")):
        fragments = [_frozen_fragments(TorchFile(file)) for file in _all_ranks(models, ranks, "model")]
        for name, shape in frozen:
            masters[name] = _trimmed(fragments[0][name].dtype, shape, [own[name].run for own in fragments])
    return masters


def _shapes(group: Node) -> list[tuple[str, Shape]]:
    return [(typed(name, str), shape_of(shape)) for name, shape in group.items]


def _flat_groups(file: TorchFile, key: str) -> list[Run]:
    groups = [file.whole(node, key) for node in file.root.get("optimizer_state_dict").get(key)]
    if any(group.dtype != "F32" for group in groups):
        raise ValueError("its master weights are not FP32")
    return [group.run for group in groups]


def _frozen_fragments(file: TorchFile) -> Wholes:
    return {typed(name, str): file.whole(node, name) for name, node in file.root.get("frozen_param_fragments").items}


def _cut_from_groups(
    groups: list[list[tuple[str, Shape]]], flats: list[list[Run]], paddings: Any
) -> Iterator[tuple[str, Whole]]:
    """Stages 1 and 2: each group of parameters is one flat tensor, of which every rank has a run."""
    for number, (group, *runs) in enumerate(zip(groups, *flats, strict=True)):
        flat, offset = joined(runs), 0
        for (name, shape), padding in zip(group, paddings[number] if paddings else [0] * len(group), strict=True):
            yield name, Whole("F32", shape, cut(flat, offset, _FP32 * math.prod(shape)))
            offset += _FP32 * (math.prod(shape) + natural(padding))
        if abs(flat.size - offset) >= 2 * _FP32 * len(runs):  # DeepSpeed aligns a group to two values a rank
            raise ValueError("its partitions do not add up to its parameters")


def _cut_from_ranks(shapes: list[tuple[str, Shape]], flats: list[Run]) -> Iterator[tuple[str, Whole]]:
    """Stage 3: every rank has an equal share of each parameter, one after the other."""
    offset = 0
    for name, shape in shapes:
        share = _FP32 * -(-math.prod(shape) // len(flats))
        yield name, _trimmed("F32", shape, [cut(flat, offset, share) for flat in flats])
        offset += share
    if any(flat.size != offset for flat in flats):
        raise ValueError("its partitions do not add up to its parameters")


def _trimmed(dtype: str, shape: Shape, shares: list[Run]) -> Whole:
    return Whole(dtype, shape, cut(joined(shares), 0, tensor("", dtype, shape).size))
