"""Which files under a folder belong to its checkpoint."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from pulse_cli.formats import limits
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.paths import is_bookkeeping

Globs = str | Iterable[str]

TRAINING_STATE = (
    *("optimizer.*", "optimizer_[0-9]*", "optimizer", "*optim_states.pt", "optim_world_size_*"),
    *("scheduler.pt", "scheduler.bin", "scheduler_[0-9]*.bin", "scaler.pt", "extra_state_world_size_*"),
    *("rng_state*.pth", "random_states_*.pkl"),
)
"""Optimizer, scheduler and RNG state, as Trainer, Accelerate, DeepSpeed and verl name them."""


def as_globs(globs: Globs) -> tuple[str, ...]:
    return (globs,) if isinstance(globs, str) else tuple(globs)


def matches(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob fits the path, a folder on it, or a single name in it."""
    parts = path.split("/")
    names = {*parts, *("/".join(parts[:depth]) for depth in range(2, len(parts) + 1))}
    cleaned = (glob.removeprefix("./").rstrip("/") for glob in globs)
    return any(name == glob or fnmatchcase(name, glob) for glob in cleaned for name in names)


@dataclass(frozen=True)
class Selection:
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    def __contains__(self, path: str) -> bool:
        return (not self.include or matches(path, self.include)) and not matches(path, self.exclude)


def list_files(folder: Path) -> list[str]:
    """Everything but folders and pulse's own bookkeeping, by relative path. Links are followed."""
    paths = []
    for path in _walk(folder, "", ()):
        paths.append(path)
        limits.require(len(paths), limits.FILES, f"the number of files in {folder}")
    return sorted(paths)


def _walk(folder: Path, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        raise InputError(f"{folder} is a link to a folder that holds it")
    limits.require(len(above) + 1, limits.FOLDER_DEPTH, f"the depth of {folder}")
    for path in folder.iterdir():
        if is_bookkeeping(path.name) or _awaits_a_switch(path):
            continue
        if path.is_dir():
            yield from _walk(path, f"{prefix}{path.name}/", (*above, real))
        else:
            yield prefix + path.name


def _awaits_a_switch(path: Path) -> bool:
    """A pull links a new file just before its version becomes the current one."""
    return path.is_symlink() and not path.exists() and any(map(is_bookkeeping, path.readlink().parts))
