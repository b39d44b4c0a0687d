from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.output import reporting
from pulse_cli.commands.text import duration, percent, size, table, times
from pulse_cli.stores.urls import is_url

if TYPE_CHECKING:
    from pulse_cli import Stats


def stats(
    context: Context,
    sources: Annotated[
        list[str], Argument(metavar="CHECKPOINT|URL", help="Two or more checkpoints in order, or a stream.")
    ],
    plot: Annotated[
        str | None, Option(metavar="FILE.png", help="Also draw the figures. It needs the plot extra.")
    ] = None,
    bandwidth: Annotated[str, Option(metavar="RATE", help="The speed of the link for the times.")] = "1Gbit",
    last: Annotated[int, Option(min=1, metavar="N", help="Use only a stream's last N patches.")] = 8,
    cast: o.CastTo = None,
    keep: o.Keep = None,
    as_model: o.AsModel = False,
    files: o.Files = None,
    model: o.Model = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    allow_missing: o.AllowMissing = False,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Show what changes per step, how far it moves, and what pulse would save.

    \b
    Example:
      pulse stats ckpt/step-40 ckpt/step-41 ckpt/step-42 --bandwidth 200Mbit
    """
    with reporting(as_json, quiet) as output:
        if len(sources) > 1:
            o.warn_if_given(context, "on checkpoints", "last")
            o.warn_without_version(context, *sources, files)
            if not any(map(is_url, sources)):
                o.warn_if_given(context, "on checkpoints", "storage_option")
        else:
            o.warn_if_given(context, "on a stream", "cast", "keep", "include", "exclude", "allow_missing")
            o.warn_if_given(context, "on a stream", "as_model", "files", "model")
        result = pulse_cli.stats(
            sources,
            plot=plot,
            bandwidth=o.bits_per_second(bandwidth),
            last=last,
            cast=cast,
            keep=keep or (),
            as_model=as_model,
            files=files,
            model=model,
            include=include or (),
            exclude=exclude or (),
            allow_missing=allow_missing,
            trust=trust or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: _lines(result, bandwidth))
        output.notes(result.notes)


def _lines(result: "Stats", bandwidth: str) -> list[str]:
    steps = [
        (
            s.target,
            percent(s.density),
            percent(s.cumulative_density),
            _distance(s.movement),
            _distance(s.cumulative_movement),
            size(s.patch_bytes),
            times(s.ratio),
            duration(s.sync_seconds),
            duration(s.full_copy_seconds),
        )
        for s in result.steps
    ]
    layers = [
        (g.name, f"{g.elements:,}", percent(g.density), _distance(g.movement), _distance(g.cumulative_movement))
        for g in result.layers
    ]
    weights = sum(group.elements for group in result.exponents) or 1
    exponents = [
        (f"2^{group.exponent}", percent(group.elements / weights), percent(group.density))
        for group in result.exponents
        if 1000 * group.elements >= weights
    ]
    moved = ("moved", "since first")
    tables = [
        table(("step", "changed", "since first", *moved, "patch", "ratio", f"at {bandwidth}", "full copy"), steps),
        table(("layer", "weights", "changed", *moved), layers),
        table(("magnitude", "of weights", "changed"), exponents),
        table(("ULPs moved", "of changes"), [(group.ulps, percent(group.share)) for group in result.step_sizes]),
    ]
    marks = [f"{step.target}: {step.non_finite}" for step in result.steps if step.non_finite]
    lines = [line for lines in tables if len(lines) > 1 for line in [*lines, ""]]
    return [*lines, *marks] if marks else lines[:-1]


def _distance(movement: float | None) -> str:
    if movement is None:
        return "-"
    return f"{movement:.2e}" if movement else "0"
