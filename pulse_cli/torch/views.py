"""A model's tensors as a checkpoint, read where they lie."""

import contextlib

import torch

from pulse_cli.checkpoints.casting import rounded
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, safetensors_file
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels.words import Bytes
from pulse_cli.torch.capture import WEIGHTS_FILE
from pulse_cli.torch.layouts import Layouts
from pulse_cli.torch.tensors import Named, Weights, spec_of


class TensorContent:
    def __init__(self, value: torch.Tensor) -> None:
        self.flat, self.size = value.detach().contiguous().view(-1), value.nbytes

    def block(self, index: int, buffer: Bytes) -> Bytes:
        return self.flat.view(torch.uint8)[index * BLOCK : (index + 1) * BLOCK].cpu().numpy()


def seeds_in(weights: Weights) -> list[Checkpoint]:
    """The model as it would be saved, and its BF16 view if that differs. A sharded one gives none."""
    tensors = _saved_tensors(weights)
    views = [tensors] if tensors else []
    if any(segment.spec.dtype == "F32" for segment in tensors):
        views.append([rounded(segment) if segment.spec.dtype == "F32" else segment for segment in tensors])
    return [Checkpoint("the model", {WEIGHTS_FILE: safetensors_file(view)}, is_tensors_only=True) for view in views]


def _saved_tensors(weights: Weights) -> list[Segment]:
    held = weights.parameters() if isinstance(weights, torch.nn.Module) else weights.values()
    if not all(map(_is_at_hand, held)):
        return []
    with contextlib.suppress(InputError):
        layout = Layouts().for_saving(weights, "merged")
        for device in {named.tensor.device for named in layout.tensors if named.tensor.is_cuda}:
            torch.cuda.synchronize(device)  # other threads are about to read them
        return [
            Segment(spec_of(piece.names[0], piece.dtype, piece.shape), TensorContent(piece.cut_from(part.tensor)))
            for part in layout.parts()
            for piece in part.pieces
        ]
    return []


def _is_at_hand(value: object) -> bool:
    """The ranks of a sharded model would have to gather it together."""
    return not (isinstance(value, torch.Tensor) and (value.is_meta or Named([], value).is_sharded))
