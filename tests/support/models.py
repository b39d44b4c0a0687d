from pathlib import Path

import torch

TORCH_ALIGNMENT = 64


def tiny_llama(seed=0, dtype=torch.float32, vocabulary=300):
    """A real architecture with tied embeddings, and random weights."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=vocabulary, tie_word_embeddings=True, **sizes), dtype=dtype
    )


@torch.no_grad()
def nudge(model):
    """A simulated step of RL's size."""
    for weight in model.parameters():
        weight += 3e-7 * torch.randn_like(weight)
    return model


def bits(model, cast=False):
    state = model.state_dict() if isinstance(model, torch.nn.Module) else model
    values = {
        name: value.bfloat16() if cast and value.dtype == torch.float32 else value for name, value in state.items()
    }
    return {
        name: value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
        for name, value in values.items()
    }


def tiny_moe(seed=0, dtype=torch.float32):
    """It holds its experts fused, and saves them one by one."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "moe_intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = Qwen3MoeConfig(vocab_size=300, num_experts=8, num_experts_per_tok=2, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype)


@torch.no_grad()
def aligned_forward(model, **inputs):
    """`from_pretrained` maps weights at their offsets in the file, and BLAS orders its sums by their alignment."""
    held = dict(model.named_parameters()) | dict(model.named_buffers())
    copies = {
        name: value.clone().requires_grad_(value.requires_grad)  # matmul chooses its path by this flag too
        for name, value in held.items()
        if value.data_ptr() % TORCH_ALIGNMENT
    }
    return torch.func.functional_call(model.eval(), copies, kwargs=inputs)


def logits(model):
    return bits({"logits": aligned_forward(model, input_ids=torch.arange(3, 35)[None]).logits})


def saved_bits(folder):
    """The dtype, shape and bytes of each tensor in a folder's safetensors files."""
    from safetensors.torch import load_file

    state = {name: value for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()}
    assert state
    return {name: (state[name].dtype, state[name].shape, data) for name, data in bits(state).items()}


def capturing(cast="bf16", **saving):
    """A call that gives what has changed in some weights since the call before."""
    from pulse_cli.torch.capture import Capture
    from pulse_cli.torch.team import Team
    from pulse_cli.weights.source import Saving

    capture = Capture(Team.of(None), Saving(cast, **saving), 1)
    return lambda weights: capture.take(weights, "model.safetensors").saved
