"""What a user should hear about a cast of files."""

import logging
from collections.abc import Iterator, Sequence

from pulse_cli.checkpoints.casting import cast, is_kept
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.fp8 import FP8
from pulse_cli.checkpoints.projections import has_partial_tiles, is_named_as_projection
from pulse_cli.formats.layout import Spec
from pulse_cli.formats.wording import option

log = logging.getLogger("pulse")


class NotedCast:
    """A cast that gives each of its notes once, however many checkpoints it meets."""

    def __init__(self, dtype: str | None, keep: Sequence[str]) -> None:
        self._dtype, self._keep, self._said = dtype, keep, set[str]()

    def views(self, *checkpoints: Checkpoint) -> list[Checkpoint]:
        """An option does nothing only if that holds for all that are given together."""
        views = [cast(checkpoint, self._dtype, self._keep) for checkpoint in checkpoints]
        if self._dtype:
            before, after = _specs(checkpoints), _specs(views)
            for note in [*self._idle_options(before, after), *fp8_notes(views[-1])]:
                if note not in self._said:
                    self._said.add(note)
                    log.warning("%s", note)
        return views

    def _idle_options(self, before: set[Spec], after: set[Spec]) -> Iterator[str]:
        def is_castable(spec: Spec) -> bool:
            is_projection = self._dtype == "fp8" and spec.dtype == "BF16" and is_named_as_projection(spec.name)
            return spec.dtype == "F32" or is_projection or (self._dtype == "fp8" and len(spec.shape) == 3)

        if before == after:
            why = "the weights are in FP8 already" if self._dtype == "fp8" else "there is no FP32 tensor to round"
            yield f"{option('cast', self._dtype)} does nothing: {why}"
        for glob in self._keep:
            if not (matched := [spec for spec in before if is_kept(spec.name, [glob])]):
                yield f"{option('keep', glob)} matches no tensor"
            elif not any(map(is_castable, matched)):
                yield f"{option('keep', glob)} does nothing: the cast changes none of the tensors that it matches"


def fp8_notes(view: Checkpoint, needs_config: bool = True) -> Iterator[str]:
    if not view.view:
        return
    if needs_config and "config.json" not in view.files:
        yield "there is no config.json, so nothing tells a loader that these weights are FP8"
    if partial := sorted(spec.name for spec in _specs([view]) if spec.dtype == FP8 and has_partial_tiles(spec)):
        yield (
            f"{len(partial)} FP8 weights do not fill their tiles of 128 by 128, first {partial[0]}, and a loader may"
            f" refuse them; {option('keep')} leaves them unquantised"
        )


def _specs(checkpoints: Sequence[Checkpoint]) -> set[Spec]:
    return {segment.spec for checkpoint in checkpoints for segment in checkpoint.tensors().values()}
