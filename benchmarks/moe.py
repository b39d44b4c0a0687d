"""The torch API on a mixture of experts, which holds a few large tensors and saves thousands of small ones."""

import itertools
import shutil

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.utils import logging

from benchmarks import report
from benchmarks.timing import THREADS, race, scratch
from pulse_cli.torch import Publisher, Subscriber

CHANGED = 0.01


def _model(layers: int) -> torch.nn.Module:
    """Qwen3-MoE's 128 experts a layer. They are far smaller than real ones, so the work for each counts more."""
    sizes = {"hidden_size": 512, "moe_intermediate_size": 192, "num_attention_heads": 8, "vocab_size": 32000}
    config = Qwen3MoeConfig(num_experts=128, num_hidden_layers=layers, **sizes)
    model: torch.nn.Module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model


def _words(model: torch.nn.Module) -> list[torch.Tensor]:
    return [weight.detach().view(torch.int16).view(-1) for weight in model.parameters()]


def _simulate_step(model: torch.nn.Module) -> None:
    for words in _words(model):
        words[torch.randint(len(words), (int(CHANGED * len(words)),))] ^= 1


def measure(layers: int = 12) -> str:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    logging.disable_progress_bar()
    trainer, has_stepped = _model(layers), itertools.cycle([False, True])
    with scratch() as folder, Publisher(folder / "stream") as publisher:

        def settle() -> None:
            """One step for both rivals."""
            publisher.flush()
            shutil.rmtree(folder / "saved", ignore_errors=True)
            if not next(has_stepped):
                _simulate_step(trainer)

        publisher.publish(trainer)
        rivals = {
            "pulse": lambda: publisher.publish(trainer),
            "full": lambda: trainer.save_pretrained(folder / "saved"),
        }
        seconds = race(rivals, 9, settle)
        with safe_open(folder / "saved" / "model.safetensors", "pt") as file:
            tensors = len(file.keys())
        with Subscriber(folder / "stream") as subscriber:
            subscriber.sync(served := _model(layers))
    assert all(map(torch.equal, _words(served), _words(trainer)))

    size = sum(words.nbytes for words in _words(trainer))
    row = (
        f"{size / 1e9:.2f} GB in {tensors:,} saved tensors",
        f"{1000 * seconds['pulse']:.0f} ms",
        f"{1000 * seconds['full']:.0f} ms",
        f"**{seconds['pulse'] / seconds['full']:.2f}x**",
    )
    return report.table(["model", "`publish` blocks", "`save_pretrained`", "ratio"], [row])
