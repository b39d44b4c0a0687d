"""Takes a model's weights out of the training loop. Only what changed leaves the device."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch

from pulse_cli.checkpoints.casting import is_kept
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, literal, safetensors_file
from pulse_cli.checkpoints.configs import parsed_config
from pulse_cli.checkpoints.contents import Memory
from pulse_cli.checkpoints.sensitive import spared_names
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.wording import option
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.updates import Updated
from pulse_cli.torch.conversions import Group, Piece
from pulse_cli.torch.layouts import Layout, Layouts, Part
from pulse_cli.torch.lora import check_lora
from pulse_cli.torch.mirrors import Mirrors, Source
from pulse_cli.torch.pretrained import declared_fp32, own_config
from pulse_cli.torch.splits import check_is_not_split
from pulse_cli.torch.tensors import Weights, spec_of, torch_dtype
from pulse_cli.torch.wrappers import gathers_on_rank_0, transformers_model

log = logging.getLogger("pulse")

WEIGHTS_FILE = "model.safetensors"

Captured = dict[Spec, Delta]
"""For each tensor, what changed since the capture before. A tensor that is new to it is whole."""


class Capture:
    """It keeps a mirror of what it last saw: beside each tensor, or on the host for a sharded one."""

    def __init__(
        self, cast: str | None, keep: Sequence[str], threads: int, lora: str = "merged", config: bytes = b""
    ) -> None:
        """`config` is a `config.json` that is sent with the weights, and so says what model a state dict is."""
        check_lora(lora, cast)
        self._cast, self._keep, self._lora, self._config = cast, keep, lora, config
        self._layouts = Layouts()
        self.groups: list[Group] = []  # a new list whenever the model's tensors, or its active adapter, change
        self.specs: dict[str, Spec] = {}  # of the pieces of those groups, as they are sent
        self._mirrors = Mirrors[tuple[Spec, ...]](threads)

    def reset(self) -> None:
        """The next capture will be whole. Call it whenever one is lost."""
        self._mirrors.reset()

    def take(self, weights: Weights) -> Captured:
        return self.changes(self.layout(weights).parts())

    def layout(self, weights: Weights, *, is_stage: bool = False) -> Layout:
        layout = self._layouts.for_saving(weights, self._lora, is_stage=is_stage)
        if layout.groups is not self.groups:
            self.specs, self.groups = self._planned(weights, layout), layout.groups
            if not is_stage:  # other stages may have what a pattern is for
                self._warn_of_idle_keep(layout)
        return layout

    def specs_of(self, pieces: Iterable[Piece]) -> tuple[Spec, ...]:
        """As they are sent. They must be of the last layout."""
        return tuple(self.specs[piece.names[0]] for piece in pieces)

    def changes(self, parts: Iterable[Part]) -> Captured:
        deltas = self._mirrors.catch_up(source for part in parts for source in self._sources(part))
        captured: Captured = {}
        for specs, delta in deltas.items():
            captured |= zip(specs, delta.split([spec.elements for spec in specs]), strict=True)
        return captured

    def assist(self, weights: Weights) -> None:
        """What the ranks that keep nothing do meanwhile."""
        if isinstance(weights, torch.nn.Module) and gathers_on_rank_0(weights):
            check_is_not_split(weights)
            weights.state_dict()
            return
        layout = self._layouts.for_saving(weights, self._lora)
        for group in layout.groups:
            for place in group.held.values():
                layout.tensors[place].whole()

    def _planned(self, weights: Weights, layout: Layout) -> dict[str, Spec]:
        rounded = rounded_pieces(weights, layout, self._keep, self._lora, self._config) if self._cast else set()
        return {
            name: spec_of(name, torch.bfloat16 if name in rounded else piece.dtype, piece.shape)
            for piece in layout.pieces
            for name in piece.names[:1]
        }

    def _warn_of_idle_keep(self, layout: Layout) -> None:
        names = [name for piece in layout.pieces for name in piece.names]
        if self._cast != "fp8":  # whose view is made of the saved tensors
            names += [name for named in layout.tensors for name in named.names]
        for glob in self._keep:
            if not any(is_kept(name, [glob]) for name in names):
                log.warning("%s matches no tensor that the model saves", option("keep", glob))

    def _sources(self, part: Part) -> Iterator[Source[tuple[Spec, ...]]]:
        """A part is compared in one go, unless `keep` names only some of its pieces."""
        whole = part.tensor.cpu() if any(named.is_sharded for named in part.held) else part.tensor
        specs = self.specs_of(part.pieces)
        if len({spec.dtype for spec in specs}) == 1:
            yield Source(specs, whole, torch_dtype(specs[0]), part.is_live)
        else:
            for piece, spec in zip(part.pieces, specs, strict=True):
                yield Source((spec,), piece.cut_from(whole), torch_dtype(spec), part.is_live)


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


def merged(earlier: Captured, later: Captured) -> Captured:
    """One capture in place of two in a row, which stay as they are. It takes at most the model and a bit a weight."""
    return {
        spec: earlier[spec].then(delta, spec.elements) if spec in earlier else delta for spec, delta in later.items()
    }


def with_captured(
    previous: Checkpoint, captured: Captured, side_files: Mapping[str, bytes], path: str = WEIGHTS_FILE
) -> Checkpoint:
    """The checkpoint of a capture, given that of the capture before."""
    below = {segment.spec: segment.content for segment in previous.files.get(path, [])}

    def segment(spec: Spec, delta: Delta) -> Segment:
        if not delta.needs_base or not spec.size:
            return Segment(spec, Memory(delta.values.view(np.uint8)))
        content = below[spec]
        assert isinstance(content, Memory | Updated)
        return Segment(spec, content if delta.is_empty else Updated(content, delta))

    files = {name: [literal(data)] for name, data in side_files.items()}
    if captured:
        files[path] = safetensors_file([segment(*item) for item in captured.items()], b'{"format":"pt"}')
    return Checkpoint("the model", dict(sorted(files.items())))
