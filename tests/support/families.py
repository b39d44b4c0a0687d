"""Every causal and image-text architecture of transformers, made tiny by one rule for all their default configs."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_BOTH = {f"{name}-causal": kind for name, kind in CAUSAL.items() if IMAGE_TEXT.get(name, kind) != kind}
FAMILIES = CAUSAL | IMAGE_TEXT | _BOTH

_MOST_WEIGHTS, _VOCABULARY = 8_000_000, 160
_LAYERS = r"(.*_)?(n|num)_(.*_)?(layers?|blocks)|depth|(en|de)coder_layers|layers"
_SIZES = {  # the first that matches a setting's name
    r"unpadded_vocab_size": _VOCABULARY - 4,
    r".*vocab_size.*": _VOCABULARY,
    r"index_topk|.*(_kpool|window_size)": None,
    r"(.*_)?(n_groups?|topk_group|num_groups)": 1,
    r".*(per_tok(en)?|top_?k(_experts)?|_k)": 2,
    r".*shared_experts?": 1,
    r".*experts": 4,
    r"mamba_(n|num)_heads": 4,
    r".*(heads?|query_groups)(?<!d_head)(?<!dim_head)": 2,
    r"qk_head_dim": 32,
    r"rotary_dim": 8,
    r".*(head_dim|head_size|d_head|dim_head|d_kv|kv_channels|rank|state_size|d_state)": 16,
    r"mamba_d_ssm": 64,
    r".*(intermediate|ffn|d_ff|dff|inner|mlp_dim).*": 48,
    r".*(image_size|num_patches|position.*|_ctx|seq_len.*)": None,
    r".*(hidden.*|_dim|_size|_embd|_embed|width|channels|features)|d_model|dim": 32,
}
_UNSET = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
_UNSET |= {"n_shared_experts": 1, "n_group": 1, "topk_group": 1}


def _sections(*sizes):
    return {"text_config": {"rope_parameters": {"mrope_section": list(sizes)}}}


_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
_MENDED = {  # what the rule cannot know
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen2_5_omni_thinker", "paddleocr_vl"], _sections(2, 3, 3)),
    **dict.fromkeys(["glm4v", "glm46v", "glm_ocr", "glmga", "hy_v4_vl"], _sections(2, 3, 3)),
    "glm4v_moe": _sections(2, 1, 1),
    "ernie4_5_vl_moe": _sections(3, 3, 2),
    "gemma4_text": _GEMMA4_EXPERTS,
    "gpt_neo": {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "max_position_embeddings": 64},
    "falcon_h1": {"mamba_d_head": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "step3p7": {"text_config": {"sliding_window": 4}},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 64, "attention_head_dim": 32},
}


class DoesNotBuild(Exception):
    """The default config, shrunk, is no model, or the family needs a package that is not installed."""


def tiny(family, dtype=torch.float32):
    """With random values also where a new model has constants, so that no two tensors can be mixed up unseen."""
    try:
        kind = getattr(transformers, FAMILIES[family])
        config = kind.config_class.from_dict(_merged(_shrunk(kind.config_class().to_dict()), _MENDED.get(family, {})))
        with torch.device("meta"):
            outline = kind._from_config(config)
        if (weights := sum(value.numel() for value in [*outline.parameters(), *outline.buffers()])) > _MOST_WEIGHTS:
            raise ValueError(f"it still has {weights} weights")
        torch.manual_seed(0)
        return scrambled(kind._from_config(config, dtype=dtype).eval())
    except Exception as error:
        raise DoesNotBuild(f"{type(error).__name__}: {error}") from error


@torch.no_grad()
def scrambled(model, share=1.0):
    """A simulated step, which changes about this share of the weights."""
    for value in model.state_dict().values():
        if value.is_floating_point():
            value += (torch.rand(value.shape) < share) * torch.rand(value.shape) / 50
    return model


def _merged(settings, changes):
    inner = {name: _merged(settings.get(name) or {}, new) for name, new in changes.items() if isinstance(new, dict)}
    return settings | changes | inner


def _shrunk(settings):
    small = {name: _shrunk_value(name, value) for name, value in settings.items() if name != "per_layer_config"}
    counts = {name: n for name, n in settings.items() if type(n) is int and re.fullmatch(_LAYERS, name) and n > 2}
    for name, count in counts.items():
        lists = {key: value for key, value in small.items() if isinstance(value, list) and len(value) == count}
        kept = _one_layer_of_each_kind(count, lists.values())
        small |= {key: [value[layer] for layer in kept] for key, value in lists.items()}
        small |= {key: list(range(len(kept))) for key in lists if settings[key] == list(range(count))}
        small[name] = 0 if "shared" in name else len(kept)
    return small | {name: value for name, value in _UNSET.items() if settings.get(name, 0) is None}


def _one_layer_of_each_kind(count, lists):
    kinds = [values for values in lists if len(set(map(str, values))) < count]
    first_of_kind = {}
    for layer in range(count):
        first_of_kind.setdefault(str([values[layer] for values in kinds]), layer)
    return sorted(first_of_kind.values())[:4] if len(first_of_kind) > 1 else [0, 1]


def _shrunk_value(name, value):
    if isinstance(value, dict):
        return value if name in ("id2label", "label2id") else _shrunk(value)
    if isinstance(value, list | tuple):
        return [_shrunk_value(name, each) for each in value]
    if type(value) is not int or value < 0:
        return value
    if re.search(r"token_(id|index)|_ids?$", name):
        return value if value < _VOCABULARY else 100 + value % 53
    if name.startswith("first_k_dense") or name in ("num_dense_layers", "vision_feature_layer"):
        return min(value, 1)
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
    return value if size is None else min(value, size)
