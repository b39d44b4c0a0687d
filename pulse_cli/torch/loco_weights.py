"""A trainer's weights for LoCo, where they lie in memory."""

import torch

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, safetensors_file
from pulse_cli.formats.loco import Start
from pulse_cli.kernels import devices
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Floats
from pulse_cli.loco.gate import PageGate
from pulse_cli.loco.model import Model
from pulse_cli.loco.trained import Trained
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE
from pulse_cli.weights.tensors import Named, spec_of
from pulse_cli.weights.views import TensorContent


class TrainedInMemory(Trained):
    """Weights on a GPU are gated there."""

    def __init__(self, tensors: list[Named], model: Model, start: Start) -> None:
        segments = []
        for named in tensors:
            names = [name for name in named.names if name in model.specs] or named.names[:1]
            segments += [
                Segment(spec_of(name, named.tensor.dtype, named.shape), TensorContent(named.tensor)) for name in names
            ]
        for device in {named.tensor.device for named in tensors if named.tensor.is_cuda}:
            torch.cuda.synchronize(device)  # other threads are about to read them
        checkpoint = Checkpoint("the model", {WEIGHTS_FILE: safetensors_file(segments)})
        super().__init__(checkpoint, model, start)

    def _split(self, number: int, gate: PageGate, start: Floats, trained: Floats, buffer: Floats) -> Delta | None:
        parts = []
        for piece in self.model.pages[number]:
            content = self.tensors[piece.name].content
            assert isinstance(content, TensorContent)
            parts.append(content.flat[piece.start : piece.start + piece.weights])
        if not all(part.is_cuda for part in parts):
            return super()._split(number, gate, start, trained, buffer)
        return devices.gate(gate.settings, start, parts, buffer)
