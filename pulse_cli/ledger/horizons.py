"""How far a stream or run has been pruned. A horizon is recorded before anything is deleted."""

from collections.abc import Callable
from dataclasses import replace

from pulse_cli.formats.stream import Horizon
from pulse_cli.ledger.ledger import Ledger
from pulse_cli.stores.store import Store

_NEVER_PRUNED = Horizon(0, 0)


class Horizons:
    def __init__(self, store: Store) -> None:
        self._ledger = Ledger(store, "horizons", Horizon)

    def current(self) -> Horizon:
        self._ledger.forget()  # the store may have been restored from a backup
        return self._ledger.last() or _NEVER_PRUNED

    def first_kept(self) -> int:
        return self.current().first_kept

    def change(self, decide: Callable[[Horizon], Horizon]) -> Horizon:
        """`decide` gets the current horizon and gives the next. It is called again if another writer comes between."""
        while True:
            old = self.current()
            new = replace(decide(old), number=old.number)
            if new == old or self._ledger.append(new := replace(new, number=old.number + 1)):
                return new

    def advance(self, first_kept: int) -> None:
        self.change(lambda old: replace(old, first_kept=max(old.first_kept, first_kept)))
