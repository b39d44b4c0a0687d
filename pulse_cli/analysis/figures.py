"""The figures that `stats` gives."""

from dataclasses import dataclass

from pulse_cli.formats.stream import NonFinite


@dataclass(frozen=True)
class StepStats:
    """`cumulative_density` is against the first checkpoint. The times are those on the wire alone."""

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


@dataclass(frozen=True)
class LayerStats:
    name: str
    elements: int
    density: float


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
    """`layers`, `exponents` and `step_sizes` are means over the steps. `bandwidth` is in bits a second."""

    bandwidth: float
    steps: list[StepStats]
    layers: list[LayerStats]
    exponents: list[ExponentStats]
    step_sizes: list[StepSizeStats]
    notes: list[str]
