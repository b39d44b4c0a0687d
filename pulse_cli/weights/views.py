"""A model's tensors as a checkpoint, read where they lie."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from pulse_cli.checkpoints.casting import rounded
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, safetensors_file
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import BLOCK
from pulse_cli.kernels.words import Bytes
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE
from pulse_cli.weights.layouts import Layout, Layouts
from pulse_cli.weights.loading import Fit
from pulse_cli.weights.source import rounded_pieces
from pulse_cli.weights.tensors import Named, Weights, spec_of
from pulse_cli.weights.wants import Want


class TensorContent:
    def __init__(self, value: torch.Tensor) -> None:
        self.flat, self.size = value.detach().contiguous().view(-1), value.nbytes

    def block(self, index: int, buffer: Bytes) -> Bytes:
        return self.flat.view(torch.uint8)[index * BLOCK : (index + 1) * BLOCK].cpu().numpy()


def seeds_in(weights: Weights) -> list[Checkpoint]:
    """The model as it would be saved, and its BF16 views where they differ. A sharded one gives none.

    One view is the cast's. The other has no FP32 at all, as a model that was trained in BF16 throughout.
    """
    held = weights.parameters() if isinstance(weights, torch.nn.Module) else weights.values()
    if all(map(_is_at_hand, held)):
        with contextlib.suppress(InputError):
            return _views(weights, Layouts().for_saving(weights, "merged"))
    return []


def _views(weights: Weights, layout: Layout) -> list[Checkpoint]:
    for device in {named.tensor.device for named in layout.tensors if named.tensor.is_cuda}:
        torch.cuda.synchronize(device)  # other threads are about to read them
    tensors = [
        Segment(spec_of(piece.names[0], piece.dtype, piece.shape), TensorContent(piece.cut_from(part.tensor)))
        for part in layout.parts()
        for piece in part.pieces
    ]
    all_fp32 = {segment.spec.name for segment in tensors if segment.spec.dtype == "F32"}
    seeds = []
    for names in dict.fromkeys(map(frozenset, [set[str](), rounded_pieces(weights, layout), all_fp32])):
        view = [rounded(segment) if segment.spec.name in names else segment for segment in tensors]
        seeds.append(Checkpoint("the model", {WEIGHTS_FILE: safetensors_file(view)}, is_tensors_only=True))
    return seeds if tensors else []


def wanted_tensors(fit: Fit) -> dict[Want, Callable[[], torch.Tensor]]:
    """How to read what this rank holds now of each want, where that needs no other rank."""

    def read(alone: Layout, name: str) -> torch.Tensor:
        return next(p.cut_from(part.tensor) for part in alone.parts() for p in part.pieces if p.names[0] == name)

    wants, found = {want.spec: want for want in fit.needs.wants}, dict[Want, Callable[[], torch.Tensor]]()
    for group, sources in zip(fit.needs.groups, fit.needs.sources, strict=True):
        if all(fit.layout.tensors[place].is_plain for place in group.held.values()):
            for piece, specs in zip(group.pieces, sources, strict=True):
                reader = partial(read, replace(fit.layout, groups=[group]), piece.names[0])
                found |= {wants[spec]: reader for spec in specs if spec.shape == piece.shape}
    return found


def _is_at_hand(value: object) -> bool:
    """The ranks of a sharded model would have to gather it together."""
    return not (isinstance(value, torch.Tensor) and (value.is_meta or Named([], value).is_sharded))
