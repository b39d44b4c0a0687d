"""What a step of real GRPO with LoRA costs: merged into the model, and as the adapter alone."""

import copy
import itertools
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from transformers import AutoModelForCausalLM

from benchmarks.report import table
from benchmarks.timing import THREADS, race, scratch
from benchmarks.workloads import ROOT, SMOL
from examples.grpo import Grpo
from pulse_cli.torch import Publisher

RANK, LR, STEPS = 16, 1e-5, 12
FOLDER = ROOT / "lora"

WAYS: dict[str, dict[str, Any]] = {
    "merged, in BF16": {},
    "the adapter, in BF16": {"lora": "adapter"},
    "the adapter, in FP32": {"lora": "adapter", "cast": None},
}


class LoraGrpo(Grpo):
    def __init__(self) -> None:
        super().__init__(SMOL, LR)
        self.model = get_peft_model(self.model, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, LR, weight_decay=0.0, fused=True)
        self._policy = copy.deepcopy(self.model)


def adapter(step: int) -> str:
    if not (FOLDER / "done").exists():
        trainer = LoraGrpo()
        for number in range(1, STEPS + 1):
            print(f"lora, step {number}: reward {trainer.step():.2f}", flush=True)
            trainer.model.save_pretrained(FOLDER / f"step-{number}")
        (FOLDER / "done").touch()
    return str(FOLDER / f"step-{step}")


def _blocked(model: PeftModel) -> str:
    """The trainer's own model cannot be unloaded, so the other way gets a copy, which is not timed."""
    torch.set_num_threads(THREADS)
    adapters = itertools.cycle([load_peft_weights(adapter(step)) for step in (STEPS - 1, STEPS)])
    copies: list[PeftModel] = []
    with scratch() as folder, Publisher(folder / "stream", threads=THREADS) as publisher:

        def settle() -> None:
            publisher.flush()
            shutil.rmtree(folder / "saved", ignore_errors=True)
            copies[:] = [copy.deepcopy(model)]

        def publish() -> None:
            publisher.publish(model)

        def save() -> None:
            copies[0].merge_and_unload().save_pretrained(folder / "saved")

        publish()
        rounds = []
        for _ in range(7):
            set_peft_model_state_dict(model, next(adapters))
            rounds.append(race({"pulse": publish, "other": save}, 1, settle))
    own, other = (statistics.median(seconds[name] for seconds in rounds) for name in ("pulse", "other"))
    row = f"{1000 * own:.0f} ms", f"{1000 * other:.0f} ms", f"**{own / other:.2f}x**"
    return table(["a merged `publish` blocks", "`merge_and_unload` and `save_pretrained`", "ratio"], [row])


def measure() -> str:
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16), adapter(STEPS))
    rows = []
    for way, options in WAYS.items():
        with tempfile.TemporaryDirectory() as folder, Publisher(Path(folder) / "stream", **options) as publisher:
            for step in (STEPS - 1, STEPS):
                set_peft_model_state_dict(model, load_peft_weights(adapter(step)))
                future = publisher.publish(model, step)
            assert future is not None
            pushed = future.result()
        whole, patch = pushed.target_bytes, pushed.patch_bytes or pushed.target_bytes
        rows.append(
            [way, f"{whole / 1e6:.1f} MB", f"{pushed.density:.2%}", f"{patch / 1e6:.2f} MB", f"{whole / patch:.1f}x"]
        )
    return f"{table(['published', 'whole', 'changed', 'patch', 'ratio'], rows)}\n\n{_blocked(model)}"
