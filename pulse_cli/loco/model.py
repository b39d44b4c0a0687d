"""Which tensors of a checkpoint are trained, and how they map to the pages of a run."""

import posixpath
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pulse_cli.checkpoints.casting import retyped
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, is_safetensors
from pulse_cli.checkpoints.contents import Content, copy_block
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import BLOCK
from pulse_cli.formats.pages import Piece, paginate
from pulse_cli.formats.wording import option
from pulse_cli.kernels.loco_reference import Floats, widened
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.patches.matching import unwrapped

TRAINED_DTYPES = ("F32", "BF16", "F16")

_halves = Scratch()


def _name(path: str, segment: Segment) -> str:
    """Subfolders may hold models of their own, whose tensors share names."""
    folder, name = posixpath.dirname(path), unwrapped(segment.spec.name)
    return f"{folder}/{name}" if folder else name


def _is_trained(segment: Segment) -> bool:
    return segment.spec.dtype in TRAINED_DTYPES and segment.spec.size > 0


def trained_tensors(checkpoint: Checkpoint) -> dict[str, Segment]:
    """The float tensors of the safetensors files, by file and then by name."""
    tensors: dict[str, Segment] = {}
    for path, segments in checkpoint.files.items():
        if not is_safetensors(segments):
            continue
        for segment in sorted(filter(_is_trained, segments), key=lambda segment: segment.spec.name):
            if (name := _name(path, segment)) in tensors:
                raise InputError(f"{checkpoint.label} holds {name} twice", hint=f"try {option('exclude', path)}")
            tensors[name] = segment
    if not tensors:
        raise InputError(f"{checkpoint.label} has no FP32, BF16 or FP16 tensors in safetensors files")
    return tensors


def with_trained(checkpoint: Checkpoint, change: Callable[[str, Segment], Segment]) -> Checkpoint:
    """The checkpoint with others in place of its trained tensors."""
    names = {id(segment): name for name, segment in trained_tensors(checkpoint).items()}
    changed = retyped(
        checkpoint, lambda segment: change(names[id(segment)], segment) if id(segment) in names else segment
    )
    return replace(changed, expected=None)


class Model:
    """The trained tensors of a run."""

    def __init__(self, template: Checkpoint) -> None:
        self.template = template
        self.specs = {name: segment.spec._replace(name=name) for name, segment in trained_tensors(template).items()}
        self.pages = paginate(self.specs.values())
        self.sizes = [page[-1].place.stop for page in self.pages]


def read_page(tensors: dict[str, Segment], pieces: list[Piece], scratch: Scratch) -> Floats:
    """A page of a checkpoint's weights, as FP32."""
    page = scratch.take(4 * pieces[-1].place.stop).view(np.float32)
    for piece in pieces:
        spec, content, _ = tensors[piece.name]
        if spec.dtype == "F32":
            _read(content, piece.start, page[piece.place])
        else:
            _read(content, piece.start, halves := _halves.take(2 * piece.weights).view(np.float16))
            page[piece.place] = halves if spec.dtype == "F16" else widened(halves.view(np.uint16))
    return page


def _read(content: Content, start: int, out: np.ndarray) -> None:
    first, data = start * out.itemsize // BLOCK, out.view(np.uint8)
    for number, offset in enumerate(range(0, len(data), BLOCK), first):
        copy_block(content, number, data[offset : offset + BLOCK])
