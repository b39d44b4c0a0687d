"""Draws the stats of a run. It needs the `plot` extra."""

import io
from pathlib import Path

from pulse_cli import staging
from pulse_cli.analysis.figures import Stats
from pulse_cli.formats.errors import InputError

try:
    from matplotlib.figure import Figure
except ImportError:
    raise InputError("a plot needs matplotlib", hint="pip install 'pulse-delta[plot]'") from None


def check_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or path.is_dir():
        raise InputError(f"cannot draw into {path}", hint="name a .png, .svg or .pdf file")


def draw(stats: Stats, path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    steps, layers, exponents, sizes = (figure.add_subplot(2, 2, place) for place in (1, 2, 3, 4))
    numbers = range(1, len(stats.steps) + 1)
    steps.plot(numbers, [100 * step.density for step in stats.steps], "o-", label="per step")
    steps.plot(numbers, [100 * step.cumulative_density for step in stats.steps], "o-", label="since the first")
    steps.set(xlabel="step", ylabel="changed, %", ylim=0)
    steps.locator_params("x", integer=True)
    steps.legend()

    layers.bar(range(len(stats.layers)), [100 * layer.density for layer in stats.layers])
    layers.set(xlabel="layer, in the order of the table", ylabel="changed per step, %")

    weights = sum(group.elements for group in stats.exponents)
    common = [group for group in stats.exponents if 100_000 * group.elements >= weights]
    at = [group.exponent for group in common]
    exponents.bar(at, [100 * group.elements / weights for group in common], color="0.8", label="of all weights")
    exponents.plot(at, [100 * group.density for group in common], "o-", label="changed per step")
    exponents.set(xlabel="exponent of the weight", ylabel="%")
    exponents.legend()

    sizes.bar([group.ulps for group in stats.step_sizes], [100 * group.share for group in stats.step_sizes])
    sizes.set(xlabel="ULPs moved", ylabel="of all changes, %")

    figure.savefig(image := io.BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    staging.replace_file(path, image.getvalue())
