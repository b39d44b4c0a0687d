"""The figures that `stats` gives."""

from dataclasses import dataclass

from pulse_cli.formats.stream import NonFinite


@dataclass(frozen=True)
class StepStats:
    """What is `cumulative` is against the first checkpoint. The times are those on the wire alone.

    `movement` is the norm of the change over the norm of the weights before it. It is None where no weights could
    be measured, or where they have moved away from zero.
    """

    base: str
    target: str
    density: float
    cumulative_density: float
    patch_bytes: int
    target_bytes: int
    ratio: float
    sync_seconds: float
    full_copy_seconds: float
    non_finite: NonFinite | None = None
    movement: float | None = None
    cumulative_movement: float | None = None


@dataclass(frozen=True)
class LayerStats:
    """`density` and `movement` are means over the steps. `cumulative_movement` is from the first to the last."""

    name: str
    elements: int
    density: float
    movement: float | None = None
    cumulative_movement: float | None = None


@dataclass(frozen=True)
class ExponentStats:
    exponent: int
    elements: int
    density: float


@dataclass(frozen=True)
class StepSizeStats:
    ulps: str
    share: float


@dataclass(frozen=True)
class Stats:
    """`exponents` and `step_sizes` are means over the steps. `bandwidth` is in bits a second."""

    bandwidth: float
    steps: list[StepStats]
    layers: list[LayerStats]
    exponents: list[ExponentStats]
    step_sizes: list[StepSizeStats]
    notes: list[str]
