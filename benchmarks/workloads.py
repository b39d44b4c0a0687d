"""Real GRPO checkpoints, made once and kept under one folder."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from examples.simulated import save

if TYPE_CHECKING:
    from examples.grpo import Grpo

ROOT = Path(os.environ.get("PULSE_WORKLOADS", "workloads"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Training(NamedTuple):
    model: str
    lr: float
    seed: int
    saved: range


RUNS = {
    "lr-6e-6": Training(SMOL, 6e-6, 1, range(12, 33)),
    "lr-1e-6": Training(SMOL, 1e-6, 0, range(28, 33)),
    "distilgpt2": Training("distilbert/distilgpt2", 1e-5, 0, range(23, 25)),
    "lr-3e-5": Training(SMOL, 3e-5, 2, range(28, 33)),
}

PAIRS = {
    "sparse": ("lr-1e-6", 31, 32),
    "typical": ("lr-6e-6", 31, 32),
    "distilgpt2": ("distilgpt2", 23, 24),
    "dense": ("lr-6e-6", 24, 32),
    "densest": ("lr-6e-6", 12, 32),
}


def checkpoint(run: str, step: int) -> Path:
    if not (ROOT / run / "done").exists():
        _train(RUNS[run], ROOT / run)
    return ROOT / run / f"step-{step}"


def pair(name: str) -> tuple[Path, Path]:
    run, first, second = PAIRS[name]
    return checkpoint(run, first), checkpoint(run, second)


def _train(training: Training, folder: Path) -> None:
    from examples.grpo import Grpo

    trainer = Grpo(training.model, training.lr, training.seed)
    for step in range(1, training.saved.stop):
        print(f"{folder.name}, step {step}: reward {trainer.step():.2f}", flush=True)
        if step in training.saved:
            trainer.bf16_model().save_pretrained(folder / f"step-{step}")
            trainer.tokenizer.save_pretrained(folder / f"step-{step}")
            if training == RUNS["lr-6e-6"] and step > 30:
                _rounded_stochastically(trainer).save_pretrained(folder / f"stochastic-view-{step}")
    for step in (1, 2) if training == RUNS["lr-6e-6"] else ():  # it goes on without masters
        trainer.step()
        trainer.model.load_state_dict((rounded := _rounded_stochastically(trainer)).state_dict())
        rounded.save_pretrained(folder / f"stochastic-{step}")
    (folder / "done").touch()


def _rounded_stochastically(trainer: "Grpo") -> Any:
    import torch

    model = trainer.bf16_model()
    with torch.no_grad(), torch.random.fork_rng():  # the run itself goes on as it would
        for weight, master in zip(model.parameters(), trainer.model.parameters(), strict=True):
            bits = master.view(torch.int32)
            weight.copy_(((bits + torch.randint_like(bits, 1 << 16)) & (-1 << 16)).view(torch.float32))
    return model


def tensors(folder: Path) -> dict[str, np.ndarray]:
    """The bits of a BF16 checkpoint."""
    import torch
    from safetensors.torch import load_file

    loaded = load_file(folder / "model.safetensors")
    return {name: value.view(torch.uint16).numpy().ravel().copy() for name, value in loaded.items()}


def enlarged(times: int) -> tuple[Path, Path]:
    """The typical pair, repeated to a larger size. Each copy is rotated, so that no two blocks are alike."""
    sides = [ROOT / f"typical-x{times}" / side for side in ("base", "target")]
    for source, folder in zip(pair("typical"), sides, strict=True):
        if not folder.exists():
            draft, weights = folder.with_name("draft"), tensors(source)
            for copy in range(times):
                rotated = {f"{copy}.{name}": ("BF16", np.roll(bits, 1009 * copy)) for name, bits in weights.items()}
                save(draft / f"model-{copy + 1:05}-of-{times:05}.safetensors", rotated)
            draft.rename(folder)
    return sides[0], sides[1]
