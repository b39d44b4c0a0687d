"""Simulated runs of tiny models with random weights, as transformers and PEFT would save them."""

import json

import torch
from safetensors.torch import save_file

WIDTH, VOCABULARY, LAYERS, EXPERTS, RANK = 256, 512, 2, 4, 8

_CONFIG = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rope_theta": 10_000.0,
    "dtype": "bfloat16",
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "tie_word_embeddings": False,
}
_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_SCHEME = {
    "targets": ["Linear"],
    "weights": _E4M3 | {"strategy": "channel", "dynamic": False},
    "input_activations": _E4M3 | {"strategy": "token", "dynamic": True},
}
_FP8 = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": _SCHEME},
    "ignore": ["lm_head"],
}
_MOE = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
CONFIGS = {
    "dense": _CONFIG,
    "tied": _CONFIG | {"tie_word_embeddings": True},
    "moe": _CONFIG | _MOE | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"},
    "fp8": _CONFIG | {"quantization_config": _FP8},
}


def run_of(family, folder, count=5):
    """From one step to the next, one weight in a hundred changes."""
    generator = torch.Generator().manual_seed(0)
    shapes = _adapter_shapes() if family == "adapter" else _shapes(family)
    weights = {name: _random(shape, generator) for name, shape in shapes.items()}
    for step in range(count):
        for weight in weights.values():
            is_changed = torch.rand(weight.shape, generator=generator) < 0.01
            weight[is_changed] = _random(weight.shape, generator)[is_changed]
        (path := folder / f"step-{step}").mkdir(parents=True)
        if family == "adapter":
            config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 16, "target_modules": ["q_proj", "o_proj"]}
            (path / "adapter_config.json").write_text(json.dumps(config))
            save_file(weights, path / "adapter_model.safetensors")
        else:
            (path / "config.json").write_text(json.dumps(CONFIGS[family]))
            save_file(_in_fp8(weights) if family == "fp8" else weights, path / "model.safetensors")
    return sorted(folder.iterdir())


def _random(shape, generator):
    return (0.05 * torch.randn(shape, generator=generator) + (len(shape) == 1)).bfloat16()


def _shapes(family):
    square, wide, tall = (WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)
    layer = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    layer |= {f"self_attn.{part}_proj": square if part in "qo" else (WIDTH // 2, WIDTH) for part in "qkvo"}
    if family == "moe":
        layer["block_sparse_moe.gate"] = (EXPERTS, WIDTH)
        for expert in range(EXPERTS):
            layer |= {f"block_sparse_moe.experts.{expert}.w{n}": wide if n == 2 else tall for n in (1, 2, 3)}
    else:
        layer |= {"mlp.gate_proj": tall, "mlp.up_proj": tall, "mlp.down_proj": wide}
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    return shapes if family == "tied" else shapes | {"lm_head.weight": (VOCABULARY, WIDTH)}


def _adapter_shapes():
    modules = [f"base_model.model.model.layers.{n}.self_attn.{part}_proj" for n in range(LAYERS) for part in "qo"]
    halves = {"lora_A": (RANK, WIDTH), "lora_B": (WIDTH, RANK)}
    return {f"{module}.{half}.weight": shape for module in modules for half, shape in halves.items()}


def _in_fp8(weights):
    """With a scale for each row. The CPU back end lacks a kernel for one per tensor, and needs AMX for blocks."""
    quantized = dict(weights)
    for name in (name for name in weights if name.endswith("_proj.weight")):
        scale = weights[name].float().abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        quantized[name] = (weights[name].float() / scale).to(torch.float8_e4m3fn)
        quantized[f"{name}_scale"] = scale
    return quantized
