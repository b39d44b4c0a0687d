"""What a pulled folder remembers of one server. Without it, the server is only reloaded once more."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec

from pulse_cli import disk, staging
from pulse_cli.engines.outlines import Outline
from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.records import seal, unseal


@dataclass(frozen=True)
class Note:
    """All of it is about one life of the server."""

    KIND: ClassVar[str] = "EngineNote"
    life: str | None = None
    loaded: str | None = None  # the id of the version that pulse last loaded
    mark: str | None = None  # what the server showed right after that
    is_loading: bool = False  # if it stays so, nobody knows how the load ended
    unaudited: int = 0  # sparse updates since the last full one
    drift: str | None = None  # what an audit has found
    failures: int = 0  # the server's count when the load began
    refusal: str | None = None  # why it must be restarted before the next try


class Notes:
    def __init__(self, stem: Path) -> None:
        self._note, self._outline = stem.with_suffix(".note"), stem.with_suffix(".outline")

    def read(self) -> Note | None:
        with contextlib.suppress(FileNotFoundError, DamagedError):
            return unseal(self._note.read_bytes(), Note, str(self._note))
        return None

    def write(self, note: Note) -> None:
        staging.replace_file(self._note, seal(note))

    def read_outline(self) -> Outline | None:
        """That of the served model. It has a file of its own, since it is large and seldom changes."""
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self._outline.read_bytes(), type=Outline)
        return None

    def write_outline(self, outline: Outline | None) -> None:
        if outline:
            staging.replace_file(self._outline, msgspec.json.encode(outline))
        else:
            disk.remove(self._outline)
