"""Which weights the FP8 view quantises, and how its config tells a loader of the others.

A file does not say what kind of module a tensor belongs to. So only names that are known to be linear layers are
quantised: any other matrix costs bytes, but never gives a wrong model.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from pulse_cli.checkpoints.fp8 import FP8, SCALE_SUFFIX
from pulse_cli.checkpoints.sensitive import is_quantised
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.wording import option
from pulse_cli.kernels.fp8_reference import TILE, tile_count

# vLLM and SGLang join the layers of each row into one, which has one dtype.
_JOINED = ["q_proj k_proj v_proj", "gate_proj up_proj", "w1 w3", "q_a_proj kv_a_proj_with_mqa", "in_proj_qkv in_proj_z"]
_ALONE = [
    *("qkv_proj", "query_key_value", "q_b_proj", "kv_b_proj", "in_proj_qkvz", "o_proj"),
    *("gate_up_proj", "down_proj", "w2", "dense_h_to_4h", "dense_4h_to_h", "fc1", "fc2"),
]
_UNITS = {leaf: row for row in [*_JOINED, *_ALONE] for leaf in row.split()}

# Not `h.0`: those layers are Conv1D in GPT-2, and in Falcon of a class whose scales transformers drops.
_IN_A_LAYER = re.compile(r"(^|\.)layers\.\d+\.")
_EXPERTS = re.compile(r"(.*\.experts)\.")
_MIXTURE = re.compile(r"(.*moe)\.")
_TOWER = re.compile(r"(.*?(vision|visual|image|video|audio|speech|projector|connector|vqmodel|\bvit\b)[^.]*)\.")
# Routers; Zamba's block, whose weights are tied but not their scales; and HRM's, which are cut up as they load.
_NEVER = re.compile(r"\.(router|gate|shared_transf\w*|[HL]_module)\.")
_HEADS = {
    "biogpt": "output_projection",
    "gpt_neox_japanese": "embed_out",
    "modernbert-decoder": "decoder",
    "trocr": "output_projection",
    "whisper": "proj_out",
}


def is_block_fp8(specs: Collection[Spec]) -> bool:
    """Whether the weights are laid out as the view would make them."""
    shapes = {spec.name: spec.shape for spec in specs}
    narrow = [spec for spec in specs if spec.dtype.startswith("F8_")]
    return bool(narrow) and all(
        spec.dtype == FP8 and shapes.get(spec.name + SCALE_SUFFIX) == tuple(map(tile_count, spec.shape))
        for spec in narrow
    )


def to_quantise(specs: Collection[Spec], is_kept: Callable[[str], bool], label: str) -> set[str]:
    """The names among the tensors of a BF16 view. Raises InputError if it has no FP8 view."""
    for spec in specs:
        _check(spec, is_kept, label)
    projections = [spec for spec in specs if _is_projection(spec)]
    if not projections:
        raise InputError(
            f"cannot cast {label} to fp8: none of its tensors is known to be the weight of a linear layer",
            detail="those are matrices with names such as model.layers.0.mlp.up_proj.weight",
            hint=f"use {option('cast', 'bf16')}",
        )
    left = [spec for spec in projections if is_kept(spec.name) or spec.dtype != "BF16" or _would_be_misread(spec)]
    left += [spec for spec in specs if _is_matrix(spec) and not _is_projection(spec)]
    left_units = {_unit(spec) for spec in left}
    chosen = {spec.name for spec in projections if _unit(spec) not in left_units}
    if not chosen:
        raise InputError(f"cannot cast {label} to fp8: all its projections stay in BF16", hint=f"see {option('keep')}")
    return chosen


def quantization_config(specs: Collection[Spec], chosen: Collection[str], model_type: str) -> dict[str, Any]:
    """A loader takes every linear layer for FP8 unless it is listed, and vLLM wants its name in full."""
    left = {_HEADS.get(model_type, "lm_head")}  # a tied one is not saved
    for spec in specs:
        if spec.name in chosen or not _is_matrix(spec):
            continue
        if tower := _TOWER.match(spec.name):  # engines rename the layers within it
            left.add(tower[1])
        if "projector" in spec.name:  # transformers' name for it, to which it does not always map the list
            left.add("multi_modal_projector")
        if experts := _experts_of(spec):
            left |= {experts, experts.replace(".moe.", ".mlp.")}  # Step saves as `moe` what is held as `mlp`
        elif spec.name.endswith(".weight"):
            left.add(spec.name.removesuffix(".weight"))
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [TILE, TILE],
        "modules_to_not_convert": sorted(left),
    }


def has_partial_tiles(spec: Spec) -> bool:
    return any(length % TILE for length in spec.shape)


def is_named_as_projection(name: str) -> bool:
    module, _, leaf = name.rpartition(".")
    is_linear = module.rpartition(".")[2] in _UNITS or module.endswith(".linear_attn.out_proj")
    return leaf == "weight" and is_linear and _is_in_the_language_model(name) and not _NEVER.search(name)


def _is_in_the_language_model(name: str) -> bool:
    return bool(_IN_A_LAYER.search(name)) and not _TOWER.match(name)


def _is_matrix(spec: Spec) -> bool:
    return len(spec.shape) >= 2


def _is_projection(spec: Spec) -> bool:
    return len(spec.shape) == 2 and spec.size > 0 and is_named_as_projection(spec.name)


def _experts_of(spec: Spec) -> str | None:
    """The module in which a loader holds an expert's weight. Granite saves it under another name."""
    if experts := _EXPERTS.match(spec.name):
        return experts[1]
    mixture = _MIXTURE.match(spec.name)
    return f"{mixture[1]}.experts" if mixture and len(spec.shape) == 3 else None


def _unit(spec: Spec) -> str:
    """The same for all weights that a loader holds as one."""
    if experts := _experts_of(spec):
        return experts
    parent, _, leaf = spec.name.removesuffix(".weight").rpartition(".")
    return f"{parent}.{_UNITS.get(leaf, leaf)}"


def _would_be_misread(spec: Spec) -> bool:
    """When transformers dequantises, it divides a side evenly among the scales: 192 rows as 96 and 96, in silence."""
    divides = all(length % tile_count(length) == 0 for length in spec.shape)
    return divides and any(length > TILE and length % TILE for length in spec.shape)


def _check(spec: Spec, is_kept: Callable[[str], bool], label: str) -> None:
    refusal = f"cannot cast {label} to fp8: {spec.name}"
    is_weight = spec.name.endswith(("weight", "weight_packed", "_blocks")) or spec.dtype.startswith("F8_")
    if is_weight and is_quantised(spec):
        raise InputError(f"{refusal} is quantised already, in another layout", hint=f"leave out {option('cast')}")
    if is_kept(spec.name):
        return
    if _is_projection(spec) and spec.dtype not in ("BF16", "F32"):
        raise InputError(f"{refusal} is {spec.dtype}", hint="save the model in BF16 or FP32")
    if len(spec.shape) == 3 and _experts_of(spec) and _is_in_the_language_model(spec.name):
        glob = "*.experts.*" if _EXPERTS.match(spec.name) else "*moe.*"
        raise InputError(
            f"{refusal} holds all the experts of a layer, and loaders differ in how they tile that",
            hint=f"save each expert apart, or leave them unquantised: give {option('keep')} {glob!r}",
        )
