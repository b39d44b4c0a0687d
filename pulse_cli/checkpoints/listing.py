"""Which files under a folder belong to its checkpoint."""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import translate
from pathlib import Path

from pulse_cli.checkpoints.places import Place
from pulse_cli.formats import limits
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import is_bookkeeping
from pulse_cli.formats.wording import option

Globs = str | Iterable[str]


def as_globs(globs: Globs) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(globs)


def matches(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob fits the path, a folder on it, or a single name in it."""
    parts = path.split("/")
    names = {*parts, *("/".join(parts[:depth]) for depth in range(2, len(parts) + 1))}
    return any(map(_compiled(tuple(globs)).fullmatch, names))


@functools.lru_cache(256)
def _compiled(globs: tuple[str, ...]) -> re.Pattern[str]:
    """A name with brackets in it also fits as it is typed."""
    cleaned = (glob.removeprefix("./").rstrip("/") for glob in globs)
    return re.compile("|".join(f"{re.escape(glob)}|{translate(glob)}" for glob in cleaned) or "(?!)")


@dataclass(frozen=True)
class Selection:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    unasked: tuple[str, ...] = ()  # also left out, by pulse's own choice
    asked: tuple[str, ...] = ()  # which overrule that choice

    def __contains__(self, path: str) -> bool:
        is_chosen = (not self.include or matches(path, self.include)) and not matches(path, self.exclude)
        return is_chosen and (not matches(path, self.unasked) or matches(path, self.asked))

    def idle_globs(self, paths: Collection[str]) -> Iterator[str]:
        """The options that match none of the files, as their giver typed them."""
        for name, globs in (("include", self.include), ("exclude", self.exclude)):
            yield from (option(name, glob) for glob in globs if not any(matches(path, [glob]) for path in paths))


@dataclass
class _Tree:
    """A folder's own files, and those of its folders that hold any. Links may share one tree."""

    files: list[str] = field(default_factory=list)
    folders: dict[str, "_Tree"] = field(default_factory=dict)
    count: int = 0  # of files, at any depth
    height: int = 1

    def paths(self, prefix: str = "") -> Iterator[str]:
        yield from (prefix + name for name in self.files)
        for name, tree in self.folders.items():
            yield from tree.paths(f"{prefix}{name}/")


def list_files(folder: Place) -> list[str]:
    """Everything but folders and pulse's own bookkeeping, by relative path. Links are followed."""
    return sorted(_read_tree(folder, 1, {}).paths())


def _read_tree(folder: Place, depth: int, known: dict[str, _Tree | None]) -> _Tree:
    """Each folder is read once, since 60 links can lead to it in a billion ways. None marks those being read."""
    real = os.path.realpath(folder) if isinstance(folder, Path) else str(folder)
    tree = known.get(real)
    if tree is None and real in known:
        raise InputError(f"{folder} is a link to a folder that holds it")
    limits.require(depth + (tree.height - 1 if tree else 0), limits.FOLDER_DEPTH, f"the depth of {folder}")
    if tree:
        return tree

    known[real], tree = None, _Tree()
    for path in folder.iterdir():
        if is_bookkeeping(path.name) or (isinstance(path, Path) and _awaits_a_switch(path)):
            continue
        if not path.is_dir():
            tree.files.append(path.name)
            tree.count += 1
        elif (inner := _read_tree(path, depth + 1, known)).count:
            tree.folders[path.name] = inner
            tree.count += inner.count
            tree.height = max(tree.height, inner.height + 1)
        limits.require(tree.count, limits.FILES, f"the number of files in {folder}")
    known[real] = tree
    return tree


def _awaits_a_switch(path: Path) -> bool:
    """A pull links a new file just before its version becomes the current one."""
    return path.is_symlink() and not path.exists() and any(map(is_bookkeeping, path.readlink().parts))
