"""Tells a shard that has diverged from one that is merely large."""

import math
import operator
import statistics
from collections.abc import Iterable, Sequence
from functools import reduce

import numpy as np

from pulse_cli.formats.loco import Round, Size
from pulse_cli.kernels.loco_reference import Floats

RECENT_ROUNDS = 5

# Shares of the weights' own size. The paper's gate may hold back this much for many rounds, and then send it at once.
_HARMLESS = {"norm": 2.0**-7, "peak": 2.0**-6}
_NOUNS = {"norm": "its norm", "peak": "its largest value"}


def size_of(values: Floats) -> Size:
    """The values must be finite."""
    peak = float(max(values.max(initial=0), -values.min(initial=0)))
    precision = np.float32 if 1e-12 < peak < 1e12 else np.float64  # the slow one where squares could leave FP32
    return Size(math.sqrt(np.einsum("i,i", values, values, dtype=precision)), peak)


def joined(sizes: Iterable[Size]) -> Size:
    """Of the parts of one whole."""
    parts = [Size(0.0, 0.0), *sizes]
    squares = reduce(operator.add, (part.norm**2 for part in parts))  # `sum` rounds differently from Python 3.12 on
    return Size(math.sqrt(squares), max(part.peak for part in parts))


def why_diverged(own: Size, peers: Sequence[Size], recent: Sequence[Round], weights: Size, factor: float) -> str | None:
    """None for a shard that may be merged."""
    for measure, noun in _NOUNS.items():
        value, of_weights = getattr(own, measure), getattr(weights, measure)
        if not factor or value <= _HARMLESS[measure] * of_weights:
            continue
        of_peers = [getattr(peer, measure) for peer in peers]
        of_rounds = [max((getattr(size, measure) for size in merged.sizes), default=0) for merged in recent]
        for whose, usual in _yardsticks(of_peers, of_rounds, of_weights).items():
            if value > factor * usual:
                return f"{noun}, {value:.3g}, is {value / usual:.3g} times that of {whose}"
    return None


def _yardsticks(of_peers: list[float], of_rounds: list[float], of_weights: float) -> dict[str, float]:
    """What has sent nothing says nothing. One peer alone may just be idle, so the run's past overrules it."""
    of_peers, of_rounds = list(filter(None, of_peers)), list(filter(None, of_rounds))
    found = {}
    if len(of_peers) >= (2 if of_rounds else 1):
        found["its peers"] = statistics.median_high(of_peers)
    if of_rounds:
        found["the last rounds"] = statistics.median_high(of_rounds)
    elif of_weights:
        found["the weights themselves"] = of_weights
    return found
