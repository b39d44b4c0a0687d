"""The BF16 weights on the host from which a sender makes each FP8 version."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pulse_cli.checkpoints.cast_notes import fp8_notes
from pulse_cli.checkpoints.casting import fp8_view
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.fp8 import SCALE_SUFFIX
from pulse_cli.patches.tensor_changes import WEIGHTS_FILE, Changes
from pulse_cli.patches.updates import folded, in_memory
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import NOTHING

log = logging.getLogger("pulse")


class Fp8Source:
    """It shares no memory with the versions that it gives, so it can fold each capture in at once."""

    def __init__(self, keep: Sequence[str], threads: Threads, *, needs_config: bool = True) -> None:
        self._keep, self._threads, self._needs_config = keep, threads, needs_config
        self._weights = NOTHING
        self._stale: set[str] = set()  # what has changed since the last version

    def version(
        self,
        previous: Checkpoint,
        captured: Changes,
        side_files: Mapping[str, bytes],
        path: str = WEIGHTS_FILE,
        quantised: Collection[str] | None = None,
    ) -> Checkpoint:
        """The FP8 view of a capture, as deltas over the version before. Only tensors that changed are quantised."""
        self._stale |= {spec.name for spec, delta in captured.items() if not (delta.needs_base and delta.is_empty)}
        self._weights = folded(captured.over(self._weights, side_files, path))
        view = fp8_view(self._weights, self._keep, quantised)
        if previous is NOTHING and quantised is None:
            for note in fp8_notes(view, self._needs_config):
                log.warning("%s", note)
        done = {segment.spec: segment for segment in previous.tensors().values()}

        def reused(segment: Segment) -> Segment:
            is_stale = self._stale & {segment.spec.name, segment.spec.name.removesuffix(SCALE_SUFFIX)}
            return segment if is_stale else done.get(segment.spec, segment)

        version = in_memory(view.mapped(reused), previous, self._threads)
        self._stale = set()
        return replace(version, label=view.label, view=view.view)
