"""The NaN and infinity that a patch brings, found while it is encoded."""

import threading
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pulse_cli.formats.layout import Spec
from pulse_cli.kernels.non_finite import count_new, has_nan
from pulse_cli.kernels.words import Bytes

if TYPE_CHECKING:  # `diff` starts without the records of streams
    from pulse_cli.formats.stream import NonFinite

_MOST_NAMES = 16  # a diverged model has them in every tensor, and a record stays small


class NonFiniteSearch:
    """What it finds `may_be_masks` while it is all infinities that have no base, or are in a first version."""

    def __init__(self, *, is_first: bool = False) -> None:
        self.may_be_masks, self._is_first = True, is_first
        self._counts, self._lock = Counter[str](), threading.Lock()

    def visit(self, spec: Spec, base: Bytes | None, target: Bytes) -> None:
        """One changed block, on any thread."""
        if count := count_new(base, target, spec.dtype):
            may_be_mask = (base is None or self._is_first) and not has_nan(target, spec.dtype)
            with self._lock:
                self.may_be_masks &= may_be_mask
                self._counts[spec.name] += count

    def result(self) -> "NonFinite | None":
        from pulse_cli.formats.stream import NonFinite

        if not self._counts:
            return None
        return NonFinite(self._counts.total(), len(self._counts), tuple(sorted(self._counts)[:_MOST_NAMES]))


def added_up(findings: Sequence["NonFinite"]) -> "NonFinite | None":
    """Those of several lanes."""
    from pulse_cli.formats.stream import NonFinite

    if not findings:
        return None
    names = sorted(name for found in findings for name in found.names)[:_MOST_NAMES]
    return NonFinite(sum(found.values for found in findings), sum(found.tensors for found in findings), tuple(names))
