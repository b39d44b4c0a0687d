"""Megatron-Bridge on the CPU. It lies in a folder of its own, where neither verl nor vLLM finds it."""

import importlib
import sys
from pathlib import Path
from unittest import mock

import torch

_ABSENT = [
    *("transformer_engine", "transformer_engine.pytorch", "modelopt", "modelopt.torch", "modelopt.torch.distill"),
    *("modelopt.torch.distill.plugins", "modelopt.torch.distill.plugins.megatron"),
]


def _import_bridge():
    """Megatron settles for its own layers first. The bridge then imports GPU packages that it does not use here."""
    sys.path.append(str(Path(sys.prefix, "megatron")))
    importlib.import_module("megatron.core.models.gpt.gpt_layer_specs")
    sys.modules.update({name: mock.MagicMock() for name in _ABSENT})
    importlib.import_module("megatron.bridge")


def _group_experts(chunks):
    """The bridge exports experts only as Transformer Engine names them, with one `weightN` each in a shared layer."""
    for layer in chunks[0].decoder.layers:
        experts = layer.mlp.experts
        for name in ("linear_fc1", "linear_fc2"):
            linears = [getattr(expert, name) for expert in experts.local_experts]
            for number, linear in enumerate(linears):
                linears[0].register_parameter(f"weight{number}", linear.weight)
            del linears[0].weight
            setattr(experts, name, linears[0])
        del experts.local_experts
    return chunks


def load(folder, **sizes):
    """The bridge, and this rank's part of the model in a Hugging Face folder."""
    if "megatron.bridge" not in sys.modules:
        _import_bridge()
    from megatron.bridge import AutoBridge
    from megatron.bridge.models.gpt_provider import local_layer_spec
    from megatron.core import parallel_state

    torch.cuda.current_device, torch.cuda.Stream = lambda: "cpu", torch.cpu.Stream
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)
    bridge = AutoBridge.from_hf_pretrained(folder)
    provider = bridge.to_megatron_provider()
    unfused = {"moe_grouped_gemm": False, "moe_permute_fusion": False, "gradient_accumulation_fusion": False}
    dtypes = {"bf16": True, "params_dtype": torch.bfloat16, "pipeline_dtype": torch.bfloat16}
    vars(provider).update(sizes | unfused | dtypes, transformer_layer_spec=local_layer_spec, persist_layer_norm=False)
    provider.register_pre_wrap_hook(_group_experts, prepend=True)
    provider.finalize()
    return bridge, provider.provide_distributed_model(wrap_with_ddp=False, use_cpu_initialization=True)
