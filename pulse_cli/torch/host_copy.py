"""The weights that a sender has captured, on the host. All of this runs beside the training, and never in it."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pulse_cli.checkpoints.cast_notes import fp8_notes
from pulse_cli.checkpoints.casting import fp8_view
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Memory
from pulse_cli.checkpoints.fp8 import SCALE_SUFFIX
from pulse_cli.formats.errors import PulseError
from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.patches.updates import folded, in_memory
from pulse_cli.pools import Threads
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.torch.capture import Captured
from pulse_cli.weights.shadows import Shadows
from pulse_cli.weights.tensors import from_bits

log = logging.getLogger("pulse")


def damage() -> PulseError:
    return PulseError("the host's copy of the weights is damaged", hint="publish again; check the host's memory")


class Finisher:
    """Merges adapters and rearranges sharded tensors, from copies of their inputs, and compares the results."""

    def __init__(self, threads: int) -> None:
        self._inputs, self._shadows = NOTHING, Shadows[str](threads)

    def finish(self, captured: Captured) -> dict[int, Changes]:
        """The changes to what this rank makes, by the ranks that own them."""
        if captured.is_whole:
            self._shadows.reset()
        self._inputs = folded(captured.inputs.over(self._inputs, {}))
        if not captured.plan.makes or not captured.recipe:
            return {}
        wholes = {}
        for name, (spec, content, _) in self._inputs.tensors().items():
            assert isinstance(content, Memory)
            wholes[name] = from_bits(content.data, spec).view(spec.shape)
        deltas = self._shadows.catch_up(
            captured.recipe([unit.name for unit in captured.plan.makes], wholes.__getitem__)
        )
        outgoing = defaultdict[int, Changes](Changes)
        for unit, owner in captured.plan.makes.items():
            for spec in unit.outputs:
                delta = deltas[spec.name]
                outgoing[owner][spec] = Delta.whole(delta.values.copy()) if delta.is_whole else delta
        return outgoing


class HostCopy:
    """The last published weights, and the newest as deltas over them.

    With `fp8_keep`, which may be empty, those are the FP8 view of BF16 weights that it holds as well.
    """

    def __init__(self, threads: Threads, fp8_keep: Sequence[str] | None, *, needs_config: bool = True) -> None:
        self.base = MemoryReplica("the published weights", threads)
        self._threads, self._fp8_keep, self._needs_config = threads, fp8_keep, needs_config
        self._latest = self._unquantised = NOTHING

    @property
    def target(self) -> Checkpoint:
        self._check_undamaged()
        return replace(self._latest, last_check=self._check_undamaged)

    def advance(
        self, changes: Changes, side_files: Mapping[str, bytes], path: str, quantised: Collection[str] | None = None
    ) -> None:
        """After damage the changes must be whole. A lane cannot tell from its own tensors which are `quantised`."""
        previous = NOTHING if self.base.was_damaged else self._latest
        if self._fp8_keep is None or not changes:
            self._latest = changes.over(previous, side_files, path)
        else:
            self._unquantised = folded(changes.over(self._unquantised, side_files, path))
            self._latest = self._requantised(fp8_view(self._unquantised, self._fp8_keep, quantised), previous, changes)
            for note in (
                fp8_notes(self._latest, self._needs_config) if previous is NOTHING and quantised is None else ()
            ):
                log.warning("%s", note)
        self.base.was_damaged = False

    def fold(self) -> None:
        """If the newest weights are the base now, the deltas are written into its memory."""
        if self.base.committed.files is self._latest.files:
            self.base.fold()
            self._latest = self.base.committed

    def _requantised(self, view: Checkpoint, previous: Checkpoint, changes: Changes) -> Checkpoint:
        """Only the tensors that have changed are quantised again."""
        stale = {spec.name for spec, delta in changes.items() if not (delta.needs_base and delta.is_empty)}
        done = {segment.spec: segment for segment in previous.tensors().values()}

        def reused(segment: Segment) -> Segment:
            is_stale = stale & {segment.spec.name, segment.spec.name.removesuffix(SCALE_SUFFIX)}
            return segment if is_stale else done.get(segment.spec, segment)

        return replace(in_memory(view.mapped(reused), previous, self._threads), label=view.label, view=view.view)

    def _check_undamaged(self) -> None:
        """Captures are deltas over the base's memory, so they share its damage."""
        if self.base.was_damaged:
            raise damage()
