"""Takes a model's weights out of the training loop. Only what changed leaves the device."""

import logging
from collections.abc import Iterable, Iterator, Sequence

import torch

from pulse_cli.checkpoints.casting import is_kept
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.wording import option
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.weights.conversions import Group, SavedTensor
from pulse_cli.weights.layouts import Layout, Layouts, Part
from pulse_cli.weights.lora import check_lora
from pulse_cli.weights.shadows import Shadows, Watched
from pulse_cli.weights.source import rounded_pieces
from pulse_cli.weights.splits import check_is_not_split
from pulse_cli.weights.tensors import Weights, spec_of, torch_dtype
from pulse_cli.weights.wrappers import gathers_on_rank_0

log = logging.getLogger("pulse")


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
        self._mirrors = Shadows[tuple[Spec, ...]](threads)

    def reset(self) -> None:
        """The next capture will be whole. Call it whenever one is lost."""
        self._mirrors.reset()

    def take(self, weights: Weights) -> Changes:
        return self.changes(self.layout(weights).parts())

    def layout(self, weights: Weights, *, is_stage: bool = False) -> Layout:
        layout = self._layouts.for_saving(weights, self._lora, is_stage=is_stage)
        if layout.groups is not self.groups:
            self.specs, self.groups = self._planned(weights, layout), layout.groups
            if not is_stage:  # other stages may have what a pattern is for
                self._warn_of_idle_keep(layout)
        return layout

    def specs_of(self, pieces: Iterable[SavedTensor]) -> tuple[Spec, ...]:
        """As they are sent. They must be of the last layout."""
        return tuple(self.specs[piece.names[0]] for piece in pieces)

    def changes(self, parts: Iterable[Part]) -> Changes:
        deltas = self._mirrors.catch_up(source for part in parts for source in self._sources(part))
        captured = Changes()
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

    def _sources(self, part: Part) -> Iterator[Watched[tuple[Spec, ...]]]:
        """A part is compared in one go, unless `keep` names only some of its pieces."""
        whole = part.tensor.cpu() if any(named.is_sharded for named in part.held) else part.tensor
        specs = self.specs_of(part.pieces)
        if len({spec.dtype for spec in specs}) == 1:
            yield Watched(specs, whole, torch_dtype(specs[0]), part.is_live)
        else:
            for piece, spec in zip(part.pieces, specs, strict=True):
                yield Watched((spec,), piece.cut_from(whole), torch_dtype(spec), part.is_live)
