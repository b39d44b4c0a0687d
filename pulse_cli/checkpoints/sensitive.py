"""FP32 tensors that a model needs in full precision, as far as names and dtypes can tell."""

import re
from collections.abc import Iterable

from pulse_cli.formats.layout import Spec

_QUANTISED = ("F8_", "F6_", "F4", "I8", "U8", "I32")
_SCALE = re.compile(r"(weight|input|_proj|\b[qkv])_(global_)?scale(_inv|_2)?$|absmax$|quant_map$|\.SCB$")
_DECLARED = re.compile(r"(^|\.)(e_score_correction_bias|expert_bias|A_log|dt_bias|sinks|(attn_|ffn_)hc\.\w+|hc_\w+)$")
_ROUTER_BIASES = (".e_score_correction_bias", ".expert_bias")


def is_quantised(spec: Spec) -> bool:
    return spec.dtype.startswith(_QUANTISED)


def likely_declared(specs: Iterable[Spec]) -> set[str]:
    """Those under names that models keep in FP32, and the weights of the routers whose biases are among them."""
    names = {spec.name for spec in specs if spec.dtype == "F32"}
    routers = {name.rpartition(".")[0] + ".weight" for name in names if name.endswith(_ROUTER_BIASES)}
    return {name for name in names if _DECLARED.search(name) or name in routers}


def quantisation_scales(specs: Iterable[Spec]) -> set[str]:
    """Those with a scale's name, and any that speaks of a scale beside a quantised tensor."""
    specs = list(specs)
    quantised = {spec.name.rpartition(".")[0] for spec in specs if is_quantised(spec)}

    def is_scale(name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        return bool(_SCALE.search(name)) or (module in quantised and "scale" in leaf)

    return {spec.name for spec in specs if spec.dtype == "F32" and is_scale(spec.name)}
