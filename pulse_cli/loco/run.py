"""Reads a run's records, and names its keys."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.loco import Buffer, Delivery, Round, Settings, Start
from pulse_cli.formats.records import unseal
from pulse_cli.formats.stream import RUN_KEY
from pulse_cli.ledger.horizons import Horizons
from pulse_cli.ledger.ledger import Ledger
from pulse_cli.loco.keys import RunKeys, check_signed
from pulse_cli.loco.outliers import RECENT_ROUNDS
from pulse_cli.pools import call_all
from pulse_cli.staging import token
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, listed_keys
from pulse_cli.waiting import NotYetError

TRAINERS = "trainers"
_CLOCK = "clock"


def delivery_key(number: int, trainer: str) -> str:
    return f"deliveries/{number:010}-{trainer}.json"


def shard_key(number: int, token: str) -> str:
    return f"shards/{number:010}-{token}-shard.pulse"


def last_buffer_key(trainer: str) -> str:
    return f"{TRAINERS}/{trainer}.json"


def _sign_of_life_key(trainer: str) -> str:
    return f"{TRAINERS}/{trainer}.here"


class Run:
    """Its head, settings and horizon are those of the last `refresh`, so that asking for them costs no request."""

    def __init__(self, store: Store, trust: Keys = ()) -> None:
        self.store, self.url = store, store.url
        self.rounds = Ledger(store, "rounds", Round, self._check)
        self.changes = Ledger(store, "settings", Settings, self._check)
        self.horizons = Horizons(store)
        self._head = self._settings = self.first_kept = 0
        self.round = functools.lru_cache(128)(self._round)
        self.settings_at = functools.lru_cache(4)(self._settings_at)

        if (data := self._refresh_beside(lambda: store.get(RUN_KEY))) is None:
            raise NotYetError(f"there is no LoCo run at {self.url}", hint="`pulse loco-init` creates it")
        self.start = unseal(data, Start, label := store.label(RUN_KEY))
        check_signed(data, label, listed_keys(trust) or listed_keys(self.start.signer or ()))
        self.id, self.keys = self.start.round.id, RunKeys(self.url, self.start)

    @staticmethod
    def exists_in(store: Store) -> bool:
        return store.size(RUN_KEY) is not None

    def refresh(self) -> None:
        self._refresh_beside(lambda: None)

    def refresh_head(self) -> Round:
        """In one request, if nothing is new."""
        self._head = self.rounds.last_number(self._head) or 0
        return self.head()

    def head(self) -> Round:
        """The last round that is merged."""
        return self.round(self._head)

    def between(self, first: int, last: int) -> list[Round]:
        self.rounds.prefetch(range(max(first, 1), last + 1))
        return [self.round(number) for number in range(first, last + 1)]

    def check_is_open_or_merged(self, number: int) -> None:
        if not 1 <= number <= (open_number := self.head().number + 1):
            raise InputError(f"round {number} of {self.url} is not open", detail=f"the open round is {open_number}")

    def snapshot_for(self, number: int) -> Round:
        """The last round up to this one that has a snapshot."""
        return self.round(self.round(number).snapshot_round)

    def settings(self) -> Settings:
        return self.settings_at(self._settings)

    def delivery(self, number: int, trainer: str) -> Delivery | None:
        if (data := self.store.get(key := delivery_key(number, trainer))) is None:
            return None
        delivery = unseal(data, Delivery, label := self.store.label(key))
        self.keys.check_delivery(data, label, self.settings(), trainer)
        if (delivery.round, delivery.trainer) != (number, trainer):
            raise DamagedError(f"{label} is of another round or trainer")
        return delivery

    def last_buffer(self, trainer: str) -> Buffer | None:
        """A copy of the trainer's last commit. It shows a lost or outdated state, and where late shards may be."""
        data = self.store.get(key := last_buffer_key(trainer))
        return None if data is None else unseal(data, Buffer, self.store.label(key))

    def announce(self, trainer: str) -> None:
        """Asks the open round to wait for a trainer that has missed the last."""
        self.store.offer(_sign_of_life_key(trainer), self.head().id.encode())

    def has_announced(self, trainer: str) -> bool:
        return self.store.get(_sign_of_life_key(trainer)) == self.head().id.encode()

    @functools.cached_property
    def clock_offset(self) -> float:
        """How far the store's clock is ahead of this machine's. Finding out takes a write."""
        self.store.put(_CLOCK, token().encode())
        now, stat = time.time(), self.store.stat(_CLOCK)
        return stat.time - now if stat and stat.time else 0.0

    def _refresh_beside(self, read: Callable[[], bytes | None]) -> bytes | None:
        last_round = functools.partial(self.rounds.last_by_hint, RECENT_ROUNDS)
        calls: list[Callable[[], Any]] = [read, last_round, self.changes.last_by_hint, self.horizons.first_kept]
        data, head, settings, first_kept = call_all(calls, len(calls))
        self._head, self._settings, self.first_kept = head or 0, settings or 0, first_kept
        return data if isinstance(data, bytes) else None

    def _round(self, number: int) -> Round:
        return self.rounds.get(number) if number else self.start.round

    def _settings_at(self, number: int) -> Settings:
        return self.changes.get(number) if number else self.start.settings

    def _check(self, data: bytes, label: str) -> None:
        self.keys.check_merges(data, label)


@contextlib.contextmanager
def opened_run(url: Url, storage_options: StorageOptions | None, trust: Keys = ()) -> Iterator[Run]:
    with open_store(url, storage_options) as store:
        yield Run(store, trust)
