"""The paper's finding, by `pulse stats`: the smaller the learning rate, the fewer weights change."""

import pulse_cli
from benchmarks import report
from benchmarks.workloads import RUNS, SMOL, checkpoint


def measure() -> str:
    rows = []
    for lr, name in sorted((training.lr, name) for name, training in RUNS.items() if training.model == SMOL):
        plot = report.DOCS / "plots/stats.png" if name == "lr-6e-6" else None
        stats = pulse_cli.stats([checkpoint(name, step) for step in range(28, 33)], plot=plot)
        density, ratio = (sum(getattr(step, field) for step in stats.steps) / 4 for field in ("density", "ratio"))
        rows.append(
            [
                f"{lr:.0e}",
                f"{density:.2%}",
                f"{stats.steps[-1].cumulative_density:.2%}",
                f"{stats.step_sizes[0].share:.0%}",
                f"{ratio:.0f}x",
            ]
        )
    heads = ["learning rate", "changed per step", "over 4 steps", "changes of one ULP", "checkpoint against patch"]
    return report.table(heads, rows) + "\n\n![The plot of pulse stats at a learning rate of 6e-6](plots/stats.png)"
