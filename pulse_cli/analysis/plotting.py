"""Draws the stats of a run. It needs the `plot` extra."""

import io
import math
from collections.abc import Iterable
from pathlib import Path

from pulse_cli import staging
from pulse_cli.analysis.figures import Stats
from pulse_cli.formats.errors import InputError

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    raise InputError("a plot needs matplotlib", hint="pip install 'pulse-delta[plot]'") from None


def check_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise InputError(f"cannot draw into {path}", hint="name a .png, .svg or .pdf file")


def draw(stats: Stats, path: Path) -> None:
    figure = Figure(figsize=(10, 10), layout="constrained")
    steps, layers, moved_steps, moved_layers, exponents, sizes = figure.subplots(3, 2).flat
    numbers = range(1, len(stats.steps) + 1)
    steps.plot(numbers, [100 * step.density for step in stats.steps], "o-", label="per step")
    steps.plot(numbers, [100 * step.cumulative_density for step in stats.steps], "o-", label="since the first")
    steps.set(xlabel="step", ylabel="changed, %", ylim=0)
    steps.locator_params("x", integer=True, min_n_ticks=1)
    steps.legend()

    layers.bar(range(len(stats.layers)), [100 * layer.density for layer in stats.layers])
    layers.set(xlabel="layer, in the order of the table", ylabel="changed per step, %")

    _draw_movement(stats, moved_steps, moved_layers)

    weights = sum(group.elements for group in stats.exponents)
    common = [group for group in stats.exponents if 100_000 * group.elements >= weights]
    at = [group.exponent for group in common]
    exponents.bar(at, [100 * group.elements / weights for group in common], color="0.8", label="of all weights")
    exponents.plot(at, [100 * group.density for group in common], "o-", label="changed per step")
    exponents.set(xlabel="exponent of the weight", ylabel="%")
    exponents.locator_params("x", integer=True, min_n_ticks=1)
    exponents.legend()

    sizes.bar([group.ulps for group in stats.step_sizes], [100 * group.share for group in stats.step_sizes])
    sizes.set(xlabel="ULPs moved", ylabel="of all changes, %")

    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    staging.replace_file(path, image.getvalue())


def _draw_movement(stats: Stats, steps: Axes, layers: Axes) -> None:
    panels = (
        (steps, stats.steps, range(1, len(stats.steps) + 1), "step"),
        (layers, stats.layers, range(len(stats.layers)), "layer, in the order of the table"),
    )
    for axes, rows, places, label in panels:
        axes.plot(places, _with_gaps(row.movement for row in rows), "o-", markersize=4, label="per step")
        axes.plot(
            places, _with_gaps(row.cumulative_movement for row in rows), "o-", markersize=4, label="since the first"
        )
        axes.set(xlabel=label, ylabel="moved, ‖change‖ / ‖weights‖", ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.ticklabel_format(axis="y", scilimits=(-2, 3))
        axes.legend()


def _with_gaps(values: Iterable[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]
