"""Reads a run's records, and names its keys."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.loco import Buffer, Delivery, Round, Settings, Start
from pulse_cli.formats.records import Record, unseal
from pulse_cli.formats.stream import RUN_KEY
from pulse_cli.stores.ledger import Horizons, Ledger
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.waiting import NotYetError

R = TypeVar("R", bound=Record)


def delivery_key(number: int, trainer: str) -> str:
    return f"deliveries/{number:010}-{trainer}.json"


def shard_key(number: int, token: str) -> str:
    return f"shards/{number:010}-{token}-shard.pulse"


def last_buffer_key(trainer: str) -> str:
    return f"trainers/{trainer}.json"


class Run:
    def __init__(self, store: Store) -> None:
        self.store, self.url = store, store.url
        self.rounds = Ledger(store, "rounds", Round)
        self.changes = Ledger(store, "settings", Settings)
        self.horizons = Horizons(store)
        if (start := self._record(RUN_KEY, Start)) is None:
            raise NotYetError(f"there is no LoCo run at {self.url}", hint="`pulse loco-init` creates it")
        self.start, self.id = start, start.round.id

    @staticmethod
    def exists_in(store: Store) -> bool:
        return store.size(RUN_KEY) is not None

    def head(self) -> Round:
        """The last round that is merged."""
        return self.rounds.last() or self.start.round

    def round(self, number: int) -> Round:
        return self.rounds.get(number) if number else self.start.round

    def check_is_open_or_merged(self, number: int) -> None:
        if not 1 <= number <= (open_number := self.head().number + 1):
            raise InputError(f"round {number} of {self.url} is not open", detail=f"the open round is {open_number}")

    def snapshot_for(self, number: int) -> Round:
        """The last round up to this one that has a snapshot."""
        return self.round(self.round(number).snapshot_round)

    def settings(self) -> Settings:
        return self.changes.last() or self.start.settings

    def delivery(self, number: int, trainer: str) -> Delivery | None:
        delivery = self._record(key := delivery_key(number, trainer), Delivery)
        if delivery and (delivery.round, delivery.trainer) != (number, trainer):
            raise DamagedError(f"{self.store.label(key)} is of another round or trainer")
        return delivery

    def last_buffer(self, trainer: str) -> Buffer | None:
        """A copy of the trainer's last commit, by which a lost or outdated state is noticed."""
        return self._record(last_buffer_key(trainer), Buffer)

    def _record(self, key: str, kind: type[R]) -> R | None:
        data = self.store.get(key)
        return None if data is None else unseal(data, kind, self.store.label(key))


@contextlib.contextmanager
def opened_run(url: Url, storage_options: StorageOptions | None) -> Iterator[Run]:
    with open_store(url, storage_options) as store:
        yield Run(store)
