"""What a service tells the outside. Without metrics or a report, it only remembers the last fault."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from pulse_cli.formats.errors import PulseError
from pulse_cli.stores.urls import redacted
from pulse_cli.waiting import NotYetError

if TYPE_CHECKING:
    from pulse_cli.fleet.metrics import Metrics, WhyNotReady

T = TypeVar("T")


class Monitor:
    def __init__(self) -> None:
        self.metrics: Metrics | None = None
        self.problem: str | None = None

    @contextlib.contextmanager
    def serving(self, address: str | None, why_not_ready: "WhyNotReady") -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if address is not None:
                from pulse_cli.fleet.metrics import serving

                self.metrics = stack.enter_context(serving(address, why_not_ready))
            yield

    def attempt(self, work: Callable[[], T]) -> T:
        try:
            result = work()
        except (PulseError, OSError) as error:
            self.problem = redacted(str(error))
            kind = error.kind if isinstance(error, PulseError) else PulseError.kind
            self.failed("missing" if isinstance(error, NotYetError) else kind)
            raise
        self.problem = None
        return result

    def failed(self, kind: str) -> None:
        if self.metrics:
            self.metrics.failed(kind)
