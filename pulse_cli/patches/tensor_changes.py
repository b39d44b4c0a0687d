"""What has changed in many tensors, on its way from a model, to another rank, or into a model."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal, safetensors_file
from pulse_cli.checkpoints.contents import Memory
from pulse_cli.formats.layout import Spec
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.updates import Updated

WEIGHTS_FILE, WEIGHTS_METADATA = "model.safetensors", b'{"format":"pt"}'

_WORTH_OWN_PACK = 1 << 16  # changes


class Changes(dict[Spec, Delta]):
    """For each tensor its new values, at rising indices that count elements. A tensor that is new is whole."""

    def then(self, later: "Changes") -> "Changes":
        """One in place of two in a row, which stay as they are. It takes at most the model and a bit a weight."""
        return Changes(
            {spec: self[spec].then(delta, spec.elements) if spec in self else delta for spec, delta in later.items()}
        )

    def over(self, previous: Checkpoint, side_files: Mapping[str, bytes], path: str = WEIGHTS_FILE) -> Checkpoint:
        """The checkpoint that they make of one in memory, which stays as it is."""
        below = {segment.spec: segment.content for segment in previous.files.get(path, [])}

        def segment(spec: Spec, delta: Delta) -> Segment:
            if not delta.needs_base or not spec.size:
                assert delta.values.nbytes == spec.size, spec
                return Segment(spec, Memory(delta.values.view(np.uint8)))
            content = below[spec]
            assert isinstance(content, Memory | Updated)
            return Segment(spec, content if delta.is_empty else Updated(content, delta))

        files = {name: [literal(data)] for name, data in side_files.items()}
        if self:
            files[path] = safetensors_file([segment(*item) for item in self.items()], WEIGHTS_METADATA)
        return Checkpoint("the model", dict(sorted(files.items())))

    def __reduce__(self) -> tuple[Any, ...]:
        """Small sparse deltas travel end to end, since pickling an array takes longer than copying one of them."""
        whole, alike = {}, dict[object, dict[Spec, Delta]]()
        for spec, delta in self.items():
            if delta.is_whole:
                whole[spec] = delta
            else:
                kind = delta.values.dtype, spec if len(delta.values) >= _WORTH_OWN_PACK else None
                alike.setdefault(kind, {})[spec] = delta
        return _unpacked, (whole, [_Pack.of(deltas) for deltas in alike.values()])


class _Pack(NamedTuple):
    counts: dict[Spec, int]
    indices: np.ndarray
    values: np.ndarray

    @classmethod
    def of(cls, deltas: dict[Spec, Delta]) -> "_Pack":
        indices, values, _ = Delta.joined(list(deltas.values()))
        if indices.max(initial=0) < 1 << 32:
            indices = indices.astype(np.uint32)
        return cls({spec: len(delta.values) for spec, delta in deltas.items()}, indices, values)


def _unpacked(whole: dict[Spec, Delta], packs: list[_Pack]) -> Changes:
    changes = Changes(whole)
    for counts, narrow, values in packs:
        indices, bounds = narrow.astype(np.int64), pairwise(accumulate(counts.values(), initial=0))
        for spec, (first, last) in zip(counts, bounds, strict=True):
            changes[spec] = Delta(indices[first:last], values[first:last])
    return changes
