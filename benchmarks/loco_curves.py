"""Held-out loss by round and by bytes, for DiLoCo, both gates and SparseLoCo, on two tasks."""

from collections.abc import Callable, Sequence

import numpy as np

from benchmarks import report
from benchmarks.loco_arms import Arm, curve, diloco, in_step, sparse_loco
from benchmarks.loco_tasks import Classifier, LanguageModel, Task

SEEDS = (0, 1, 2)
SHARE, DEFAULT_RATE = 0.04, 0.7
RECOMMENDED = f"send {SHARE:.0%}"
ARMS = {"DiLoCo": diloco, RECOMMENDED: in_step(SHARE), "send 1.8%": in_step(0.018), "the paper's gate": in_step(0)}

Seeds = Sequence[int]
Curves = dict[str, np.ndarray]
"""By arm: seeds, rounds, and the columns of a point."""


def _ratio(curves: np.ndarray) -> float:
    return float(curves[..., 3].sum() / curves[..., 1].sum())


def _loss_after_the_first_quarter(points: np.ndarray) -> float:
    return float(points[len(points) // 4 :, 0].mean())


def _tuned(kind: Callable[[int], Task], name: str, arm_at: Callable[[float], Arm], rate: float, seeds: Seeds) -> Curves:
    """The outer rate is doubled or halved on the first seed until both neighbours are worse."""

    def run(rate: float, seed: int = 0) -> np.ndarray:
        return curve(kind, name if rate == DEFAULT_RATE else f"{name} at {rate:g}", arm_at(rate), seed)

    for factor in (2, 0.5):
        while _loss_after_the_first_quarter(run(rate * factor)) < _loss_after_the_first_quarter(run(rate)):
            rate *= factor
    return {f"{name}, tuned to an outer rate of {rate:g}": np.array([run(rate, seed) for seed in seeds])}


def curves_of(kind: Callable[[int], Task], seeds_by_arm: dict[str, Seeds]) -> Curves:
    curves = {
        name: np.array([curve(kind, name, ARMS[name], seed) for seed in seeds]) for name, seeds in seeds_by_arm.items()
    }
    seeds, ratio = seeds_by_arm[RECOMMENDED], _ratio(curves[RECOMMENDED])
    curves |= _tuned(kind, RECOMMENDED, lambda rate: in_step(SHARE, rate), DEFAULT_RATE, seeds)
    return curves | _tuned(kind, "SparseLoCo", lambda rate: sparse_loco(rate, ratio), 8, seeds)


def with_range(scores: np.ndarray) -> str:
    by_seed = scores.mean(1)
    spread = f" ({by_seed.min():.3f} to {by_seed.max():.3f})" if len(by_seed) > 1 else ""
    return f"{by_seed.mean():.3f}{spread}"


def _table(title: str, curves: Curves) -> str:
    rows = [
        [
            name,
            len(own),
            *map(with_range, np.split(own[..., 0], 4, axis=1)),
            f"{_ratio(own):.{int(_ratio(own) < 10)}f}x",
        ]
        for name, own in curves.items()
    ]
    return report.table([title, "seeds", "first quarter", "second", "third", "last", "against dense FP32"], rows)


def measure() -> str:
    tasks = {
        "Classifier": curves_of(Classifier, dict.fromkeys(ARMS, SEEDS[:1]) | {"DiLoCo": SEEDS, RECOMMENDED: SEEDS}),
        "Language model": curves_of(LanguageModel, {"DiLoCo": SEEDS[:2], RECOMMENDED: [0], "send 1.8%": [0]}),
    }
    drawing = report.figure(2)
    for axes, (title, curves) in zip(drawing.subplots(1, 2), tasks.items(), strict=True):
        for name, own in curves.items():
            losses, rounds = own[..., 0], np.arange(1, own.shape[1] + 1)
            axes.plot(rounds, losses.mean(0), label=f"{name}, {_ratio(own):.0f}x")
            axes.fill_between(rounds, losses.min(0), losses.max(0), alpha=0.15)
        axes.set(title=title, xlabel="round", ylabel="held-out loss")
        axes.legend(fontsize="x-small")
    tables = [_table(title, curves) for title, curves in tasks.items()]
    return "\n\n".join([*tables, report.picture(drawing, "loco", "Held-out loss by round")])
