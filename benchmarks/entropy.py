"""The least that a coder which knows each base weight's exponent could send, with free tables and headers."""

import numpy as np

from benchmarks.peers import Tensors


def _bits(contexts: np.ndarray, symbols: np.ndarray) -> float:
    """n H(symbol | context), which is n H(both) - n H(context)."""

    def weight(values: np.ndarray) -> float:
        counts = np.bincount(values)
        return float((counts * np.log2(np.maximum(counts, 1))).sum())

    return weight(contexts) - weight(symbols.astype(np.int32) * 256 + contexts)


def limit_bytes(base: Tensors, target: Tensors) -> float:
    """Whether a weight changed is modelled for each tensor; its step's sign and two leading bits, over all."""
    bits, contexts, steps = 0.0, [], []
    for name, old in base.items():
        exponents, changed = (old >> 7).astype(np.uint8), old != target[name]
        bits += _bits(exponents, changed)
        before, after = (side[changed].view(np.int16).astype(np.int64) for side in (old, target[name]))
        contexts.append(exponents[changed])
        steps.append((after ^ (after >> 63 & 0x7FFF)) - (before ^ (before >> 63 & 0x7FFF)))
    step = np.concatenate(steps)
    trailing = np.maximum(np.frexp(abs(step))[1] - 2, 0)
    symbols = (trailing * 4 + (abs(step) >> trailing)) * 2 + (step > 0)
    return (bits + _bits(np.concatenate(contexts), symbols) + float(trailing.sum())) / 8
