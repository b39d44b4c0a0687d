import tempfile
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


def tiny_dense(seed=0, dtype=torch.float32):
    """It has biases and a head of its own, and sizes that no number of ranks divides."""
    from transformers import AutoModelForCausalLM, Qwen2Config

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(Qwen2Config(vocab_size=101, num_key_value_heads=2, **sizes), dtype=dtype)


KINDS = {"dense": tiny_dense, "tied": tiny_llama, "moe": tiny_moe}


def check_is_the_model(save, stream, cast="bf16", **options):
    """The save gives the tensors that a Publisher has sent to `stream`, in a folder that loads with their logits."""
    from transformers import AutoModelForCausalLM

    import pulse_cli

    with tempfile.TemporaryDirectory(dir=".") as folder:
        pushed = pulse_cli.push(save, f"{folder}/stream", as_model=True, cast=cast, **options)
        pulse_cli.pull(f"{folder}/stream", f"{folder}/ours")
        assert pushed.digest == pulse_cli.pull(stream, f"{folder}/theirs").digest, save
        assert saved_bits(f"{folder}/ours") == saved_bits(f"{folder}/theirs")
        ours, problems = AutoModelForCausalLM.from_pretrained(f"{folder}/ours", output_loading_info=True)
        assert not any(problems.values())
        assert logits(ours) == logits(AutoModelForCausalLM.from_pretrained(f"{folder}/theirs"))
    return pushed
