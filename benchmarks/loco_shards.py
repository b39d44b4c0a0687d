"""Shard sizes on real GRPO: two trainers, H = 8, the default settings."""

from safetensors.torch import load_file

import pulse_cli
from benchmarks import report
from benchmarks.timing import scratch
from examples.grpo import Grpo
from pulse_cli.commands.text import size

ROUNDS, LOCAL_STEPS, LR = 4, 8, 1e-6


def measure() -> str:
    trainers, rows = {name: Grpo(lr=LR, seed=seed) for seed, name in enumerate("ab")}, []
    with scratch() as folder:
        run = folder / "run"
        trainers["a"].model.save_pretrained(folder / "a")
        pulse_cli.loco_init(folder / "a", run, trainers=list(trainers))
        for number in range(1, ROUNDS + 1):
            pulse_cli.loco_pull(run, folder / "pulled")
            pushes = []
            for name, trainer in trainers.items():
                trainer.model.load_state_dict(load_file(folder / "pulled/model.safetensors"), strict=False)
                for _ in range(LOCAL_STEPS):
                    trainer.step()
                trainer.model.save_pretrained(folder / name)
                pushes.append(
                    pulse_cli.loco_push(folder / name, run, trainer=name, round=number, state=folder / "state")
                )
            merged = pulse_cli.loco_merge(run)
            ratio, density = merged.dense_bytes / merged.shard_bytes, sum(push.density for push in pushes) / 2
            rows.append(
                [
                    number,
                    f"{density:.1%}",
                    size(merged.shard_bytes / 2),
                    f"**{ratio:.0f}x**",
                    size(merged.shard_bytes),
                    f"{ratio / 2:.0f}x",
                ]
            )
    return report.table(
        ["round", "weights sent", "shard", "against dense FP32", "download per trainer", "against dense FP32"], rows
    )
