"""The one record that a pulled folder keeps of each hook."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import xxhash

from pulse_cli import disk, staging
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.records import R, seal, unseal
from pulse_cli.formats.stream import Identity


@dataclass(frozen=True)
class Note:
    """What is known of one life of an engine's server. Without it, the server is only reloaded once more."""

    KIND: ClassVar[str] = "EngineNote"
    life: str | None = None
    loaded: str | None = None  # the id of the version that pulse last loaded
    mark: str | None = None  # what the server showed right after that
    is_loading: bool = False  # if it stays so, nobody knows how the load ended
    unaudited: int = 0  # sparse updates since the last full one
    drift: str | None = None  # what an audit has found
    failures: int = 0  # the server's count when the load began
    refusal: str | None = None  # why it must be restarted before the next try


@dataclass(frozen=True)
class HookState:
    KIND: ClassVar[str] = "HookState"
    name: str
    succeeded: Identity | None
    error: str | None
    is_running: bool  # if it stays so, a kill may have left the work half done
    note: Note | None = None
    is_retired: bool = False  # the last pull had other hooks, so only the note counts, should this one return


class HookRecord:
    def __init__(self, file: Path) -> None:
        self.file = file
        self._earlier_note = file.with_suffix(".note")  # where 0.1.0 kept it

    @staticmethod
    def of(folder: Path, key: str) -> "HookRecord":
        return HookRecord(folder / f"{xxhash.xxh3_64_hexdigest(os.fsencode(key))}.json")

    @staticmethod
    def all_in(folder: Path) -> list["HookRecord"]:
        return [HookRecord(file) for file in sorted(folder.glob("*.json"))]

    def read(self) -> HookState:
        """A hook without a sound record counts as retired."""
        earlier = _unsealed(self._earlier_note, Note)  # first, since a writer removes it last
        state = _unsealed(self.file, HookState) or HookState("", None, None, False, is_retired=True)
        return replace(state, note=state.note or earlier)

    def write(self, state: HookState) -> None:
        staging.replace_file(self.file, seal(state))
        disk.remove(self._earlier_note)

    def write_run(self, name: str, succeeded: Identity | None, error: str | None, *, is_running: bool) -> None:
        self.write(HookState(name, succeeded, error, is_running, self.read().note))

    def write_note(self, note: Note) -> None:
        self.write(replace(self.read(), note=note))

    def retire(self) -> None:
        if not (state := self.read()).note:
            disk.remove(self.file)
        elif not state.is_retired:
            self.write(HookState(state.name, None, None, False, state.note, is_retired=True))


def hook_states(folder: PulledFolder) -> list[HookState]:
    states = map(HookRecord.read, HookRecord.all_in(folder.own / "hooks"))
    return [state for state in states if not state.is_retired]


def are_hooks_running(folder: PulledFolder) -> bool:
    """Whether a live process is at work on them. A state that says so may be left from a killed one."""
    with disk.locked(folder.own / "hooks", shared=True, wait=False) as is_free:
        return not is_free


def _unsealed(file: Path, kind: type[R]) -> R | None:
    with contextlib.suppress(FileNotFoundError, DamagedError):
        return unseal(file.read_bytes(), kind, str(file))
    return None
