"""The weights that a sender has captured, on the host: the last published ones, and the newest as deltas over them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.formats.errors import PulseError
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.pools import Threads
from pulse_cli.replicas.memory import MemoryReplica
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.torch.fp8_source import Fp8Source


class HostCopy:
    """With `fp8_keep`, which may be empty, it holds the FP8 view of what it is given."""

    def __init__(self, threads: Threads, fp8_keep: Sequence[str] | None) -> None:
        self.base = MemoryReplica("the published weights", threads)
        self._fp8 = None if fp8_keep is None else Fp8Source(fp8_keep, threads)
        self._latest = NOTHING

    @property
    def is_damaged(self) -> bool:
        """Then only a whole capture helps."""
        return self.base.was_damaged

    @property
    def target(self) -> Checkpoint:
        self._check_undamaged()
        return replace(self._latest, last_check=self._check_undamaged)

    def advance(
        self, captured: Changes, side_files: Mapping[str, bytes], path: str, quantised: Collection[str] | None = None
    ) -> None:
        """`quantised` is for a lane, which cannot tell from its own tensors which those are."""
        if self.is_damaged and any(delta.needs_base for spec, delta in captured.items() if spec.size):
            return
        previous = NOTHING if self.is_damaged else self._latest
        try:
            if self._fp8 and captured:
                self._latest = self._fp8.version(previous, captured, side_files, path, quantised)
            else:
                self._latest = captured.over(previous, side_files, path)
        except BaseException:  # the next capture builds on this one
            self.base.was_damaged = True
            raise
        self.base.was_damaged = False

    def fold(self) -> None:
        """If the newest weights are the base now, the deltas are written into its memory."""
        if self.base.committed.files is self._latest.files:
            self.base.fold()
            self._latest = self.base.committed

    def _check_undamaged(self) -> None:
        """Captures are deltas over the base's memory, so they share its damage."""
        if self.is_damaged:
            raise PulseError("the host's copy of the weights is damaged", hint="publish again; check the host's memory")
