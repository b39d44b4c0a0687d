"""Whatever yields weights."""

from collections.abc import Sequence

import torch

from pulse_cli.checkpoints.casting import is_kept
from pulse_cli.checkpoints.configs import parsed_config
from pulse_cli.checkpoints.sensitive import spared_names
from pulse_cli.weights.layouts import Layout
from pulse_cli.weights.pretrained import declared_fp32, own_config
from pulse_cli.weights.tensors import Weights, spec_of
from pulse_cli.weights.wrappers import transformers_model


def rounded_pieces(
    weights: Weights, layout: Layout, keep: Sequence[str] = (), lora: str = "merged", config: bytes = b""
) -> set[str]:
    """The first names of the pieces that a cast rounds. It spares what a cast of files does, and asks the model too."""
    model = transformers_model(weights) if lora == "merged" else None
    declared = declared_fp32(model, layout.tensors) if model else set()
    specs = [spec_of(name, piece.dtype, piece.shape) for piece in layout.pieces for name in piece.names]
    spared = spared_names(specs, parsed_config(config) or (own_config(weights) if lora == "merged" else {}))
    rounded = set()
    for group in layout.groups:
        held = [name for place in group.held.values() for name in layout.tensors[place].names]
        if any(name in declared or is_kept(name, keep) for name in held):
            continue
        for piece in group.pieces:
            if piece.dtype == torch.float32 and not any(name in spared or is_kept(name, keep) for name in piece.names):
                rounded.add(piece.names[0])
    return rounded
