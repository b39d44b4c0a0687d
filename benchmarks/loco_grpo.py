"""Reward and bytes by round on real GRPO, for DiLoCo and both gates."""

from benchmarks import report
from benchmarks.loco_arms import curve
from benchmarks.loco_curves import ARMS, RECOMMENDED
from benchmarks.loco_tasks import Addition
from pulse_cli.commands.text import size, times

_SHOWN = ("DiLoCo", "the paper's gate", RECOMMENDED)


def _cells(reward: float, shard_bytes: float, _: float, dense_bytes: float) -> list[str]:
    return [f"{reward:.2f}", f"{size(shard_bytes)}, {times(dense_bytes / shard_bytes)}"]


def measure() -> str:
    curves = [curve(Addition, name, ARMS[name], 0) for name in _SHOWN]
    rows = [
        [number, *(cell for point in points for cell in _cells(*point))]
        for number, points in enumerate(zip(*curves, strict=True), 1)
    ]
    rows.append(["mean", *(cell for own in curves for cell in _cells(*own.mean(0)))])
    return report.table(["round", *(head for name in _SHOWN for head in (f"{name}: reward", "shard"))], rows)
