"""The FP32 tensors that a cast spares, as names, dtypes and the config's model types tell them.

The tables say what transformers 5.27 keeps in FP32 when it loads a model in BF16. They are written out so that the
bytes of a cast do not depend on what is installed, and tests/torch/test_families.py holds them against the models.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pulse_cli.formats.layout import Spec

_QUANTISED = ("F8_", "F6_", "F4", "I8", "U8", "I32")
_SCALE = re.compile(r"(weight|input|_proj|\b[qkv])_(global_)?scale(_inv|_2)?$|absmax$|quant_map$|\.SCB$")

# A word stands for whole parts of a name, and `*` for any text within a part. Both saved and held names are given.
BIASES = "e_score_correction_bias expert_bias router_bias balancing_biases"
_ROUTERS = f"{BIASES} gate.weight"
_OF_ANY_MODEL = f"{BIASES} A_log dt_bias sinks attn_sink attn_hc ffn_hc hc_*"
_OF_ANY_ROUTER = "gate.weight gate.bias gate.wg router.weight router.bias"

_BY_TYPES = {
    "afmoe kolibri1 kolibri1_1 lfm2_moe zaya": BIASES,
    "axk1 axk2 beam deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe": _ROUTERS,
    "glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hy_v3 mimo_v2_flash minicpm5_moe nemotron_h": _ROUTERS,
    "solar_open unlimited_ocr": _ROUTERS,
    "apertus1p5": "vision_tokenizer audio_tokenizer",
    "bailing_hybrid": f"{_ROUTERS} *conv1d A_log dt_bias",
    "deepseek_v4": f"{BIASES} gate.bias *norm attn_hc ffn_hc hc_* sinks attn_sink position_bias ape",
    "dots3_note": f"{_ROUTERS} gate_weight",
    "ergo": f"{BIASES} gate.linear gate_kernel *norm *_residual *_residual_gate embed_tokens tok_embeddings",
    "ernie4_5_vl_moe": f"{_ROUTERS} gate.weight_1",
    "evolla": "inv_freq",
    "flint": "gate.weight sinks softmax_offset",
    "glm5_next": f"{_ROUTERS} *conv1d A_log dt_bias *_hc.base *_hc.scale hc_*_base hc_*_scale",
    "hunyuan_v1_moe": "gate.wg",
    "hy_v4 hy_v4_vl": f"{BIASES} mlp.gate fn base scale hc_* weights_proj k_norm sinks learnable_sink_param lm_head",
    "inkling inkling_mm_model": f"{BIASES} gate.bias gate.global_scale *_sconv",
    "inkling2 inkling2_loop": (
        f"{_ROUTERS} gate.bias *_sconv.weight *sconv.conv1d post_*_convolution attn_res *_input.query *_queries"
        " message_gate_proj forget_gate_proj"
    ),
    "kimi_linear": f"{_ROUTERS} dt_bias",
    "mistral_large4": "gate.weight rotary_emb lerope",
    "muse_spark": f"{BIASES} mlp.gate *_residual_gate",
    "olmo_hybrid zamba": "A_log",
    "openai_privacy_filter": "sinks",
    "voxtral": "embed_positions",
    "xlnet": "rel_attn.q rel_attn.k rel_attn.v rel_attn.o rel_attn.r r_*_bias seg_embed mask_emb",
    # These have tensors that are named as those of `_OF_ANY_MODEL`, and hold them in BF16.
    "bamba falcon_h1 falcon_mamba granitemoehybrid jamba lara_mini mamba mamba2 zamba2": "",
    "qwen3_5 qwen3_5_moe qwen3_next qwen4 qwen4_exp qwen4_moe gpt_oss granite_swa granitemoe_swa": "",
    "laguna longcat_flash minimax_m2 minimax_m3_vl step3p5": "",
}
# What a model asks of FP16 alone counts where its trainer holds the rest in half precision.
_BESIDE_HALVES_BY_TYPES = {
    "afmoe gpt_oss": "*norm",
    "axk2 deepseek_v32 glm_moe_dsa mistral_large4": "indexer.weights_proj",
    "blip-2": "query_tokens qformer",
    "deepseek_v4": "compressor.*kv* compressor.*gate* indexer.kv_proj indexer.gate_proj weights_proj",
    "inkling2_loop": "*_message_gate.down_proj",
    "instructblip instructblipvideo": "query_tokens",
    "longcat_flash": "classifier.weight",
    "mt5 pop2piano t5 udop umt5": "wo",
    "rwkv": "time_decay time_first",
}


def is_quantised(spec: Spec) -> bool:
    return spec.dtype.startswith(_QUANTISED)


def spared_names(specs: Iterable[Spec], config: Mapping[str, Any]) -> set[str]:
    """Among all the tensors of one model. `config` is empty if it has none."""
    specs = list(specs)
    names = {spec.name for spec in specs if spec.dtype == "F32"}
    types = _model_types(config)
    if rows := _rows(_BY_TYPES, types):
        spared = _matching(names, *rows)
    else:
        spared = _matching(names, _OF_ANY_MODEL, "" if types else _OF_ANY_ROUTER)
        spared |= names & {name.rpartition(".")[0] + ".weight" for name in _matching(spared, BIASES)}
    if any(spec.dtype in ("BF16", "F16") for spec in specs):
        spared |= _matching(names, *_rows(_BESIDE_HALVES_BY_TYPES, types))
        if config.get("quantization_config"):  # a weight or bias in FP32 is a trainer's doing, and the rest is not
            spared |= {name for name in names if not name.endswith((".weight", ".bias", "_proj"))}
    return spared | scale_names(names, specs) | _matching(names, "_extra_state")


def _model_types(config: Mapping[str, Any]) -> set[str]:
    """Its own and those of its parts. A language model alone is saved as `TYPE_text`."""
    types, configs = set[str](), [config]
    while configs:
        inner = configs.pop()
        configs += [value for value in inner.values() if isinstance(value, dict)]
        if (name := inner.get("model_type")) and isinstance(name, str):
            types.add(name.removesuffix("_text"))
    return types


def _rows(table: dict[str, str], types: set[str]) -> list[str]:
    return [words for listed, words in table.items() if not types.isdisjoint(listed.split())]


def _matching(names: set[str], *rows: str) -> set[str]:
    if not (words := " ".join(rows).split()):
        return set()
    choices = "|".join(re.escape(word).replace(r"\*", r"\w*") for word in words)
    pattern = re.compile(rf"\.({choices})\.")
    return {name for name in names if pattern.search(f".{name}.")}


def scale_names(names: set[str], specs: list[Spec]) -> set[str]:
    """Those with a scale's name, and any that speaks of a scale beside a quantised tensor."""
    quantised = {spec.name.rpartition(".")[0] for spec in specs if is_quantised(spec)}

    def is_scale(name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        return bool(_SCALE.search(name)) or (module in quantised and "scale" in leaf)

    return set(filter(is_scale, names))
