"""A run with no flags on all three tasks, beside other outer rates and more seeds of the peers."""

import numpy as np

from benchmarks import report
from benchmarks.loco_arms import curve, diloco, sparse_loco, through_pulse
from benchmarks.loco_curves import with_range
from benchmarks.loco_tasks import Addition, Classifier, LanguageModel

_RATES = (0.7, 1, 1.4)
_ARMS = {
    "no flags": through_pulse(),
    **{f"outer rate {rate:g}": through_pulse(outer_lr=rate) for rate in _RATES},
    "DiLoCo": diloco,
    "SparseLoCo at 16": sparse_loco(16, 113),
}
_OURS = {"no flags": (0, 1), "outer rate 0.7": (0,), "outer rate 1.4": (0,)}
_TASKS = {
    "Classifier, loss": (Classifier, {"no flags": (0, 1), "outer rate 1.4": (0, 1)}),
    "Language model, loss": (LanguageModel, _OURS | {"SparseLoCo at 16": (1,)}),
    "GRPO, reward": (Addition, _OURS | {"outer rate 1": (0,), "DiLoCo": (0, 1)}),
}


def measure() -> str:
    rows = []
    for title, (kind, seeds_by_arm) in _TASKS.items():
        for name, seeds in seeds_by_arm.items():
            own = np.array([curve(kind, name, _ARMS[name], seed) for seed in seeds])
            first, *_, last = np.split(own[..., 0], 4, axis=1)
            _, up, down, dense = own.sum((0, 1))
            scores = map(with_range, (first, last, own[..., 0]))
            rows.append([title, name, len(seeds), *scores, f"{dense / up:.0f}x", f"{dense / down:.0f}x"])
    return report.table(["task", "arm", "seeds", "first quarter", "last quarter", "all rounds", "up", "down"], rows)
