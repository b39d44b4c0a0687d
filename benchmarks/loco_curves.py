"""Held-out loss by round for DiLoCo, the paper's algorithm and our settings, through the product.

Two trainers fine-tune a small pretrained encoder to name the tens digit of the larger of two numbers.
The examples are generated, and a fifth of their labels are random, so the loss has a floor to flatten at.
"""

import copy
import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from transformers import AutoModel, AutoTokenizer

import pulse_cli
from benchmarks import report
from benchmarks.timing import scratch
from benchmarks.workloads import ROOT

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS, LOCAL_STEPS, BATCH, LR, SEEDS = 40, 8, 16, 5e-6, (0, 1, 2)
ARMS: dict[str, dict[str, Any]] = {
    "DiLoCo": {"gate": False},
    "gain 1, 23 bits": {"value_bits": 23},
    "gain 1, 0 bits": {"value_bits": 0},
    "gain 7, 0 bits": {"value_bits": 0, "gate_gain": 7.0},
    "gain 16, 0 bits": {"value_bits": 0, "gate_gain": 16.0},
}

Example = tuple[str, int]


class Task:
    def __init__(self) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        draws = random.Random(0)
        examples = [
            (f"{a} or {b}", draws.randrange(8) if draws.random() < 0.2 else max(a, b) // 10 - 1)
            for a in range(10, 90)
            for b in range(10, 90)
        ]
        draws.shuffle(examples)
        self.held_out, self.training = examples[:256], examples[256:]

    def loss(self, model: torch.nn.Module, examples: list[Example]) -> torch.Tensor:
        """Eight of the encoder's own outputs are the logits, so every weight is pretrained."""
        texts, labels = zip(*examples, strict=True)
        logits = 4 * model(**self._tokenizer(list(texts), return_tensors="pt")).last_hidden_state.mean(1)[:, :8]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(labels))


def curve(settings: dict[str, Any], seed: int) -> Iterator[tuple[float, int, int]]:
    """After each round: the held-out loss, and one trainer's bytes as a shard and as dense FP32."""
    task, draws = Task(), random.Random(seed)
    shared = AutoModel.from_pretrained(MODEL, add_pooling_layer=False).eval()
    models = {name: copy.deepcopy(shared) for name in "ab"}
    optimizers = {name: torch.optim.AdamW(models[name].parameters(), LR, weight_decay=0, fused=True) for name in models}
    with scratch() as folder:
        run, pulled = folder / "run", folder / "pulled"
        saved = {name: folder / f"{name}.safetensors" for name in [*models, "model"]}
        save_model(shared, str(saved["model"]))
        pulse_cli.loco_init(saved.pop("model"), run, trainers=list(models), **settings)
        for number in range(1, ROUNDS + 1):
            for name, model in models.items():
                model.load_state_dict(shared.state_dict())
                for _ in range(LOCAL_STEPS):
                    task.loss(model, draws.sample(task.training, BATCH)).backward()
                    optimizers[name].step()
                    optimizers[name].zero_grad()
                save_model(model, str(saved[name]))
            merged = pulse_cli.loco_merge(run, saved, round=number)
            pulse_cli.prune(run, keep_last=1, grace=0)
            pulse_cli.loco_pull(run, pulled)
            load_model(shared, pulled / "model.safetensors")
            with torch.no_grad():
                yield float(task.loss(shared, task.held_out)), merged.shard_bytes // 2, merged.dense_bytes // 2


def measure() -> str:
    """The curves take most of an hour, so they are kept with the workloads."""
    if not (kept := ROOT / "loco_curves.json").exists():
        kept.write_text(
            json.dumps({arm: [list(curve(settings, seed)) for seed in SEEDS] for arm, settings in ARMS.items()})
        )
    drawing, rows = report.figure(2), []
    by_round, by_bytes = drawing.subplots(1, 2, sharey=True)
    for arm, curves in json.loads(kept.read_text()).items():
        loss, shard, dense = np.moveaxis(np.array(curves), 2, 0)
        for axes, along in ((by_round, np.arange(1, ROUNDS + 1)), (by_bytes, shard.mean(0).cumsum() / 1e6)):
            axes.plot(along, loss.mean(0), label=arm)
            axes.fill_between(along, loss.min(0), loss.max(0), alpha=0.15)
        spans = [loss[:, first : first + 10].mean(1) for first in (0, 10, ROUNDS - 10)]
        rows.append(
            [
                arm,
                *(f"{s.mean():.3f} ({s.min():.3f} to {s.max():.3f})" for s in spans),
                f"{dense.sum() / shard.sum():.1f}x",
            ]
        )
    by_round.set(xlabel="round", ylabel="held-out loss")
    by_bytes.set(xlabel="MB sent by one trainer", xscale="log")
    by_round.legend()
    heads = ["arm", "loss, rounds 1 to 10", "rounds 11 to 20", f"rounds {ROUNDS - 9} to {ROUNDS}", "against dense FP32"]
    return report.table(heads, rows) + "\n\n" + report.picture(drawing, "loco", "Held-out loss by round and by bytes")
