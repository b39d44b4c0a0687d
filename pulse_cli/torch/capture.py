"""Takes a model's weights out of the training loop. Only what changed leaves the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from pulse_cli.checkpoints.casting import is_kept
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal, safetensors_file
from pulse_cli.checkpoints.contents import Memory
from pulse_cli.formats.layout import Spec, tensor
from pulse_cli.kernels import devices
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.updates import Updated
from pulse_cli.torch.tensors import Named, Weights, gathered, named_tensors
from pulse_cli.workers import call_all

WEIGHTS_FILE = "model.safetensors"

Captured = dict[Spec, Delta]
"""For each tensor, what changed since the capture before. A tensor that is new to it is whole."""


class Capture:
    """It keeps a mirror of what it last saw: beside each tensor, or on the host for a sharded one."""

    def __init__(self, cast: str | None, keep: Sequence[str], threads: int) -> None:
        self._cast, self._keep, self._threads = cast, keep, threads
        self._mirrors: dict[Spec, torch.Tensor] = {}

    def reset(self) -> None:
        """The next capture will be whole. Call it whenever one is lost."""
        self._mirrors = {}

    def take(self, weights: Weights) -> Captured:
        captured, on_host = {}, {}
        for named in named_tensors(weights):
            spec, finish = self._start(named)
            if named.tensor.is_cpu and named.tensor.is_contiguous() and not isinstance(named.tensor, DTensor):
                on_host[spec] = finish
            else:  # on the caller's stream, and with one temporary copy at a time
                captured[spec] = finish()
        captured |= zip(on_host, call_all(list(on_host.values()), self._threads), strict=True)
        self._mirrors = {spec: self._mirrors[spec] for spec in captured}
        return captured

    @staticmethod
    def assist(weights: Weights) -> None:
        """What the ranks that keep nothing do meanwhile."""
        for named in named_tensors(weights):
            gathered(named.tensor)

    def _start(self, named: Named) -> tuple[Spec, Callable[[], Delta]]:
        spec, whole = named.spec, gathered(named.tensor)
        is_cast = self._cast and spec.dtype == "F32" and not any(is_kept(name, self._keep) for name in named.names)
        spec = tensor(spec.name, "BF16", spec.shape) if is_cast else spec
        source = devices.bits_of(whole.cpu() if isinstance(named.tensor, DTensor) else whole).contiguous().view(-1)

        mirror = self._mirrors.get(spec)
        if mirror is None or mirror.device != source.device or not spec.size:
            mirror = self._mirrors[spec] = devices.bf16_bits(source) if is_cast else source.clone()
            return spec, partial(devices.whole_delta, mirror)
        return spec, devices.prepared_catch_up(mirror, source)


def merged(earlier: Captured, later: Captured) -> Captured:
    """One capture in place of two in a row, which stay as they are. It takes at most the model and a bit a weight."""
    return {
        spec: earlier[spec].then(delta, spec.elements) if spec in earlier else delta for spec, delta in later.items()
    }


def with_captured(previous: Checkpoint, captured: Captured, side_files: Mapping[str, bytes]) -> Checkpoint:
    """The checkpoint of a capture, given that of the capture before."""
    below = {segment.spec: segment.content for segment in previous.files.get(WEIGHTS_FILE, [])}

    def segment(spec: Spec, delta: Delta) -> Segment:
        if not delta.needs_base or not spec.size:
            return Segment(spec, Memory(delta.values.view(np.uint8)))
        content = below[spec]
        assert isinstance(content, Memory | Updated)
        return Segment(spec, content if delta.is_empty else Updated(content, delta))

    files = {name: [literal(data)] for name, data in side_files.items()}
    files[WEIGHTS_FILE] = safetensors_file([segment(*item) for item in captured.items()], b'{"format":"pt"}')
    return Checkpoint("the model", dict(sorted(files.items())))
