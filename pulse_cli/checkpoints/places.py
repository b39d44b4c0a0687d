"""Where a checkpoint lies: at a local path, or at one in a store or on the hub that is used in the same way."""

import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Protocol


class Entry(NamedTuple):
    """As `os.stat` would give it. A folder has the size -1."""

    st_size: int
    st_mtime_ns: int = 0


def folders_of(sizes: Mapping[str, int]) -> dict[str, dict[str, Entry]]:
    """The entries of each folder, for files of these keys and sizes."""
    folders: dict[str, dict[str, Entry]] = {}
    for key, size in sizes.items():
        entry = Entry(size)
        while key:
            key, name = posixpath.split(key)
            folders.setdefault(key, {})[name], entry = entry, Entry(-1)
    return folders


class Tree(Protocol):
    """Files by key. The key of the top folder is empty."""

    url: str

    def entries(self, folder: str) -> Mapping[str, Entry]:
        """As they were when they were first asked for."""

    def open(self, path: "RemotePath") -> Any:
        """Gives an InputFile."""

    def anew(self) -> "Tree":
        """The same tree, as it is now."""


@dataclass(frozen=True)
class RemotePath:
    """It has as much of pathlib's interface as reading a checkpoint needs. Links do not exist here."""

    tree: Tree
    key: str = ""

    def __str__(self) -> str:
        return f"{self.tree.url.rstrip('/')}/{self.key}" if self.key else self.tree.url

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.tree, posixpath.join(self.key, name).rstrip("/"))

    @property
    def name(self) -> str:
        return PurePosixPath(str(self)).name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> "RemotePath":
        return RemotePath(self.tree, posixpath.dirname(self.key)) / name

    def exists(self) -> bool:
        return self._entry() is not None

    def is_dir(self) -> bool:
        return self.exists() and self.stat().st_size < 0

    def is_file(self) -> bool:
        return self.exists() and self.stat().st_size >= 0

    def stat(self) -> Entry:
        if (entry := self._entry()) is None:
            raise FileNotFoundError(2, "No such file", str(self))
        return entry

    lstat = stat

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name for name in self.tree.entries(self.key))

    def read_bytes(self) -> bytes:
        file = self.tree.open(self)
        return bytes(file.read(0, file.size))

    def _entry(self) -> Entry | None:
        if not self.key:
            return Entry(-1) if self.tree.entries("") else None
        folder, name = posixpath.split(self.key)
        return self.tree.entries(folder).get(name)


Place = Path | RemotePath
PathOrUrl = str | os.PathLike[str] | RemotePath


def place_of(source: PathOrUrl) -> Place:
    return source if isinstance(source, RemotePath) else Path(source)


def anew(place: Place) -> Place:
    """A remote folder is listed once, unless it is asked for anew."""
    return RemotePath(place.tree.anew(), place.key) if isinstance(place, RemotePath) else place
