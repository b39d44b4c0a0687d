"""What stochastic rounding does to the sparsity of a real run."""

import pulse_cli
from benchmarks import report
from benchmarks.workloads import checkpoint

_PAIRS = {
    "FP32 masters, saved as BF16 by rounding to nearest": ("step-31", "step-32"),
    "the same masters, rounded stochastically for each save": ("stochastic-view-31", "stochastic-view-32"),
    "no masters: the optimizer rounds each update stochastically": ("stochastic-1", "stochastic-2"),
}


def measure() -> str:
    rows, folder = [], checkpoint("lr-6e-6", 32).parent
    for title, names in _PAIRS.items():
        stats = pulse_cli.stats([folder / name / "model.safetensors" for name in names])
        is_named = any("stochastic" in note for note in stats.notes)
        (step,), one_ulp = stats.steps, stats.step_sizes[0].share
        rows.append([title, f"{step.density:.2%}", f"{one_ulp:.1%}", f"{step.ratio:.0f}x", "yes" if is_named else "no"])
    return report.table(["weights", "changed", "changes of one ULP", "checkpoint against patch", "`stats` warns"], rows)
