"""Numbered records that are created once, in order, and never deleted.

So a missing record always means "nothing new", and the last one is found without a listing.
"""

import threading
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Generic, Protocol, TypeVar

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.records import Record, Sign, seal, unseal
from pulse_cli.pools import all_of
from pulse_cli.stores.store import Store


class Numbered(Record, Protocol):
    @property
    def number(self) -> int: ...


R = TypeVar("R", bound=Numbered)

SignatureCheck = Callable[[bytes, str], None]
"""Raises DamagedError unless a record, with this label, can be trusted."""

_REMEMBERED = 512
_READS_AT_ONCE = 16


class Ledger(Generic[R]):
    def __init__(self, store: Store, folder: str, kind: type[R], check: SignatureCheck | None = None, first: int = 1):
        self._store, self._folder, self._kind, self._check, self._first = store, folder, kind, check, first
        self._remembered: dict[int, bytes] = {}
        self._parsed: tuple[bytes, R] | None = None  # the last, which every lane of a version asks for
        self._lock = threading.Lock()

    def key(self, number: int) -> str:
        return f"{self._folder}/{number:010}.json"

    def forget(self) -> None:
        with self._lock:
            self._remembered.clear()

    def raw(self, number: int) -> bytes | None:
        data = self._remembered.get(number)
        if data is None and (data := self._store.get(self.key(number))) is not None:
            with self._lock:
                self._remembered[number] = data
                if len(self._remembered) > _REMEMBERED:
                    del self._remembered[next(iter(self._remembered))]
        return data

    def find(self, number: int) -> R | None:
        if number < self._first or (data := self.raw(number)) is None:
            return None
        if (parsed := self._parsed) and parsed[0] is data:
            return parsed[1]
        label = self._store.label(self.key(number))
        record = unseal(data, self._kind, label)
        if self._check:
            self._check(data, label)
        if record.number != number:
            raise DamagedError(f"{label} holds record {record.number}")
        self._parsed = data, record
        return record

    def get(self, number: int) -> R:
        """A record that must exist."""
        if (record := self.find(number)) is None:
            raise DamagedError(f"{self._store.label(self.key(number))} is missing")
        return record

    def get_all(self, numbers: Iterable[int]) -> list[R]:
        return all_of(self.get, numbers, _READS_AT_ONCE)

    def prefetch(self, numbers: Iterable[int]) -> None:
        all_of(self.raw, [number for number in numbers if number not in self._remembered], _READS_AT_ONCE)

    def last_number(self, known: int | None = None) -> int | None:
        """By doubling and halving, from a number that is known to exist, or else from the hint."""
        low = known if known is not None else self._hinted()
        if low is None:
            return None
        jump = 1
        while self.raw(low + jump) is not None:
            low, jump = low + jump, jump if low == known else 2 * jump
        high = low + jump
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self.raw(middle) is not None else (low, middle)
        return low

    def last_since(self, guess: int) -> int | None:
        """From a number that a reader has seen. If nothing is new, this takes two requests side by side."""
        here, after = all_of(self.raw, (guess, guess + 1), 2)
        if after is not None:
            return self.last_number(guess + 1)
        return self.last_number() if here is None else guess

    def last_by_hint(self, also: int = 0) -> int | None:
        """In two round trips, if the hint is right. They `also` fetch so many records before the last."""
        guess = self._hint() or self._first
        numbers = range(max(guess - also, self._first), guess + 2)
        *_, here, after = all_of(self.raw, numbers, len(numbers))
        if after is not None:
            return self.last_number(guess + 1)
        if here is not None:
            return guess
        return None if guess == self._first else self.last_number()

    def last_before_gap(self, last: int) -> int:
        """For a copy that is written out of order, where doubling may leap a gap. Its hint never passes one."""
        hinted = self._hint() or 0
        if hinted > last:  # as after a restore from a backup
            hinted = 0
        for start in range(max(hinted + 1, self._first), last + 1, _READS_AT_ONCE):
            numbers = range(start, min(start + _READS_AT_ONCE, last + 1))
            if None in (records := all_of(self.raw, numbers, _READS_AT_ONCE)):
                return start + records.index(None) - 1
        return last

    def last(self) -> R | None:
        number = self.last_number()
        return None if number is None else self.get(number)

    def create(self, record: R, sign: Sign | None = None) -> bool:
        """Whether this record won its number."""
        return self._store.create(self.key(record.number), seal(record, sign))

    def append(self, record: R, sign: Sign | None = None) -> bool:
        if won := self.create(record, sign):
            self.hint(record.number)
        return won

    def hint(self, number: int) -> None:
        self._store.offer(f"{self._folder}/latest", str(number).encode())  # it only saves readers a few requests

    def _hinted(self) -> int | None:
        candidates = [hint, self._first] if (hint := self._hint()) else [self._first]
        return next((number for number in candidates if self.raw(number) is not None), None)

    def _hint(self) -> int | None:
        hint = (self._store.get(f"{self._folder}/latest") or b"")[:18].strip()
        return max(int(hint), self._first) if hint.isdigit() else None


def timestamp(seconds: float) -> str:
    """The time of a record, as people and `--json` see it."""
    return datetime.fromtimestamp(min(max(seconds, 0), 1e11), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
