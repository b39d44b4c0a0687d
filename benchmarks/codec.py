"""Encoding and decoding in memory, digests included, against XOR + zstd-1 + XXH3."""

import io
import os
from functools import partial
from unittest import mock

import numpy as np

from benchmarks import report
from benchmarks.peers import XOR, Tensors
from benchmarks.timing import THREADS, race
from benchmarks.workloads import PAIRS, pair, tensors
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Memory
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.formats.layout import tensor
from pulse_cli.formats.patch import Patch
from pulse_cli.kernels.choice import available, kernel
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.patches.views import patched
from pulse_cli.pools import Threads


def _checkpoint(weights: Tensors) -> Checkpoint:
    return Checkpoint(
        "", {"": [Segment(tensor(n, "BF16", b.shape), Memory(b.view(np.uint8))) for n, b in weights.items()]}
    )


def _row(name: str, kernel_name: str) -> list[str]:
    old, new = map(tensors, pair(name))
    base, target, workers = _checkpoint(old), _checkpoint(new), Threads(THREADS)

    def encode() -> bytes:
        encode_patch(base, target, (out := io.BytesIO()).write, workers)
        return out.getvalue()

    def decode(data: bytes) -> None:
        scan(patched(base, Patch(lambda at, size: data[at : at + size], len(data), "")), workers, "")

    with mock.patch.dict(os.environ, PULSE_KERNEL=kernel_name):
        rivals = {"encode": encode, "xor encode": partial(XOR.encode, old, new)}
        rivals |= {"decode": partial(decode, encode()), "xor decode": partial(XOR.decode, old, XOR.encode(old, new))}
        seconds = race(rivals, 15)
    rates = {what: base.size / spent / 1e9 for what, spent in seconds.items()}
    cells = [
        (f"{rates[w]:.1f}", f"{rates[f'xor {w}']:.1f}", f"**{rates[w] / rates[f'xor {w}']:.2f}x**")
        for w in ("encode", "decode")
    ]
    return [name, kernel_name, *cells[0], *cells[1]]


def measure() -> str:
    rows = [_row(name, kernel().name) for name in PAIRS]
    rows += [_row("typical", name) for name in reversed(available()) if name not in ("numpy", kernel().name)]
    return report.table(["pair", "kernel", "encode, GB/s", "XOR", "ratio", "decode, GB/s", "XOR", "ratio"], rows)
