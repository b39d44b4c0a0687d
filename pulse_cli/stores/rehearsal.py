"""A store as a dry run sees it: it is read as usual, and nothing is written to it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pulse_cli.stores.backend import Backend, MissingError, Stat, TakenError


class Rehearsal(Backend):
    """What is created stays in memory, so that a writer sees its own commits. What is put is dropped."""

    def __init__(self, real: Backend) -> None:
        self._real, self.is_remote, self.can_list = real, real.is_remote, real.can_list
        self._created: dict[str, bytes] = {}

    def read(self, key: str, offset: int) -> Iterator[bytes]:
        return iter([self._created[key][offset:]]) if key in self._created else self._real.read(key, offset)

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        if key in self._created:
            return self._created[key][offset : offset + size]
        return self._real.read_range(key, offset, size)

    def stat(self, key: str) -> Stat:
        return Stat(len(self._created[key])) if key in self._created else self._real.stat(key)

    def put(self, key: str, data: bytes | Path) -> None:
        """Only objects and hints are put, and a writer needs neither again."""

    def create(self, key: str, data: bytes) -> None:
        with contextlib.suppress(MissingError):
            self.stat(key)
            raise TakenError("it exists")
        self._created[key] = data

    def delete(self, key: str) -> None:
        self._created.pop(key, None)

    def list(self, folder: str) -> dict[str, Stat]:
        return self._real.list(folder)
