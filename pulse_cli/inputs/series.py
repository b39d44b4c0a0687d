"""A series is the saves that one trainer leaves in one folder."""

import contextlib
import functools
import itertools
import logging
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES, may_hold_weights
from pulse_cli.checkpoints.listing import Selection, list_files
from pulse_cli.checkpoints.places import Place, anew
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.wording import option
from pulse_cli.inputs.reading import SaveReader
from pulse_cli.saves import step_names
from pulse_cli.saves.gate import PRIVATE
from pulse_cli.saves.models import TrainerSave

log = logging.getLogger("pulse")

_MARKERS_BESIDE = ("-unfinished", ".unfinished", ".incomplete")  # NeMo writes the first
_MARKER_INSIDE = re.compile(r"(^|[-_./])(unfinished|incomplete)(\.txt)?$|\.(tmp|part|partial)$|(^|/)\.tmp\w{6}$", re.I)
_TRACKER = "latest_checkpointed_iteration.txt"  # Megatron and verl write a step there once its save is whole
_LATEST = "latest"  # DeepSpeed writes the name of a save there once that is whole
_PART_OF_A_SAVE = re.compile(r"(\d-of-|_rank[-_]?)\d+\.\w+$|^(consolidated|adapter_model)\.|\.distcp$")
_BESIDE_THE_MODEL = {"ema", "critic", "ref"}  # words in the names of files
_REMEMBERED_FILES = 4096
_LONG_UNSETTLED = 600.0  # seconds
_NEWEST_LOOKED_AT, _OLDER_LOOKED_AT = 32, 64  # saves a look; the older ones take turns
_GLANCE = 200  # entries of a folder that is no save, which may be a large tree of logs


class Stamp(NamedTuple):
    name: str
    size: int
    changed_ns: int


@dataclass(frozen=True)
class Save:
    """A folder or a file at one moment. `files` are those that would be published, and marks of being unfinished."""

    path: Place
    step: int
    files: frozenset[Stamp]
    is_settled: bool

    @property
    def weights(self) -> frozenset[Stamp]:
        known = frozenset(file for file in self.files if file.name.endswith(WEIGHT_SUFFIXES))
        return known or frozenset(file for file in self.files if may_hold_weights(file.name, file.size))

    @property
    def time(self) -> float:
        """That of its oldest weights: a save is not new because a file was added, or one shard of several replaced."""
        return min((file.changed_ns for file in self.weights), default=0) / 1e9

    @property
    def last_time(self) -> float:
        """That of its newest weights."""
        return max((file.changed_ns for file in self.weights), default=0) / 1e9


class Series:
    """It says once why it passes over a folder: as a warning where newer weights may go unpublished."""

    def __init__(self, root: Place, reader: SaveReader, settle: float, step_pattern: str | None) -> None:
        if root.is_file():
            raise InputError(f"{root} is not a folder of checkpoints")
        self._root, self._reader, self._settle = root, reader, settle
        self._chosen_files = Selection(reader.include, reader.exclude)
        self._watched = replace(reader.selection, unasked=PRIVATE)
        self._pattern = None if step_pattern is None else step_names.StepPattern(step_pattern)
        self._example: str | None = None  # a name of the series, once that is certain
        self._sightings: dict[Place, _Sighting] = {}
        self._said: dict[Place, tuple[int, str]] = {}
        self._found: dict[str, Save | None] = {}  # every entry of the root, by name
        self._turns, self._unsettled = deque[str](), set[str]()
        self._saves: list[Save] = []
        self._chosen_for: tuple[int | None, str | None] | None = None

    def saves(self, published_step: int | None) -> list[Save]:
        """In the order of their steps, and the newest for each step. It is the same list while nothing changes."""
        self._root = anew(self._root)
        if self._look_again() or self._chosen_for != (published_step, self._example):
            self._saves, self._chosen_for = self._chosen(published_step), (published_step, self._example)
        return self._saves

    def _look_again(self) -> bool:
        """Whether anything has changed. Old saves take turns, so that thousands cost as little as a hundred."""
        names = _names_in(self._root)
        gone, new = self._found.keys() - names, names - self._found.keys()
        for name in gone:
            del self._found[name]
            self._unsettled.discard(name)
            self._sightings.pop(self._root / name, None)
            self._said.pop(self._root / name, None)
        self._turns = self._turns or deque(sorted(names))
        in_turn = {self._turns.popleft() for _ in range(min(_OLDER_LOOKED_AT, len(self._turns)))}
        newest = {save.path.name for save in self._saves[-_NEWEST_LOOKED_AT:]}
        has_changed = bool(gone)
        for name in sorted((new | in_turn | newest | self._unsettled) & names):
            save = self._look_at(self._root / name)
            has_changed |= save != self._found.get(name)
            self._found[name] = save
            (self._unsettled.add if save and not save.is_settled else self._unsettled.discard)(name)
        return has_changed

    def _chosen(self, published_step: int | None) -> list[Save]:
        found = [save for _, save in sorted(self._found.items()) if save]
        by_step: dict[int, Save] = {}
        for save in sorted(self._of_one_family(found, published_step), key=lambda save: (save.step, -save.time)):
            if (newest := by_step.setdefault(save.step, save)) is not save:
                self.pass_over(save.path, f"{newest.path.name} is a later save of step {save.step}", logging.INFO)
        if by_step:
            self._said.pop(self._root, None)
        else:
            message = f"{self._root} has no save with a step in its name yet"
            self._say(self._root, logging.WARNING, message)
        return list(by_step.values())

    def keep_to(self, save: Save) -> None:
        """From now on the series is this save's, even while the trainer has deleted all of them."""
        self._example = save.path.name

    def check_finished(self, save: Save) -> None:
        """By the signs that trainers leave. Opening the save checks its shards."""
        for stem, marker in itertools.product({save.path.name, save.path.name.removesuffix(".ckpt")}, _MARKERS_BESIDE):
            if (self._root / (stem + marker)).is_file():
                raise InputError(f"{stem}{marker} marks it as unfinished")
        names = sorted(file.name for file in save.files)
        for name in filter(_MARKER_INSIDE.search, names):
            raise InputError(f"{name} marks it as unfinished", hint=f"{option('exclude')} leaves that file out")
        with contextlib.suppress(OSError, ValueError):
            if (finished := int((self._root / _TRACKER).read_bytes())) < save.step:
                raise InputError(f"{_TRACKER} says that the last finished step is {finished}")
        with contextlib.suppress(OSError, ValueError):
            latest = self._found.get((self._root / _LATEST).read_bytes().decode().strip())
            if latest and latest.step < save.step and any(name.endswith("_model_states.pt") for name in names):
                raise InputError(f"{_LATEST} says that the last finished save is {latest.path.name}")

    def pass_over(self, path: Place, reason: str | PulseError, level: int = logging.WARNING) -> None:
        hint = f"; {reason.hint}" if isinstance(reason, PulseError) and reason.hint and level > logging.INFO else ""
        self._say(path, level, f"passing over {path}: {reason}{hint}")

    def forget_reason(self, path: Place) -> None:
        self._said.pop(path, None)

    def _say(self, path: Place, level: int, message: str) -> None:
        if self._said.get(path) != (level, message):
            self._said[path] = level, message
            log.log(level, "%s", message)

    def _look_at(self, path: Place) -> Save | None:
        try:
            if step_names.is_temporary(path.name):
                if path.is_dir():
                    self.pass_over(path, "its name marks it as temporary", logging.INFO)
            elif path.is_dir():
                return self._save_in(path)
            elif (
                _is_weights_file(path) and not _PART_OF_A_SAVE.search(path.name) and path.name in self._reader.selection
            ):
                return self._save_that_is(path)
        except FileNotFoundError:  # the trainer is deleting or renaming it
            pass
        except (OSError, InputError) as error:
            self.pass_over(path, str(error))
        return None

    def _save_in(self, folder: Place) -> Save | None:
        try:
            is_of_lightning = folder.suffix == ".ckpt" and self._reader.may_read_as_model
            step = self._step_of(folder, folder.name, _stamps(folder, self._is_watched) if is_of_lightning else None)
        except InputError as error:
            has_weights = any(map(_is_weights_file, itertools.islice(_walked(folder), _GLANCE)))
            self.pass_over(folder, error, logging.WARNING if has_weights and not self._pattern else logging.INFO)
            return None
        # Training state is not published, but while it is being written the save is not over.
        files = _stamps(folder, self._is_watched)
        published = frozenset(f for f in files if f.name in self._reader.selection or _MARKER_INSIDE.search(f.name))
        return Save(folder, step, published, self._has_settled(folder, files))

    def _save_that_is(self, file: Place) -> Save | None:
        status = file.stat()
        files = frozenset([Stamp(file.name, status.st_size, status.st_mtime_ns)])
        if not self._pattern and not _may_be_a_model(file, files):
            self.pass_over(file, f"it has no layer's weights; {option('step_pattern')} takes any file", logging.INFO)
            return None
        try:
            step = self._step_of(file, file.name.removesuffix(file.suffix), files)
        except InputError as error:
            self.pass_over(file, error, logging.INFO if self._pattern else logging.WARNING)
            return None
        return Save(file, step, files, self._has_settled(file, files))

    def _step_of(self, path: Place, stem: str, files: frozenset[Stamp] | None) -> int:
        """A step that the `files` record comes before a number that is not called one, as in `last-v1.ckpt`."""
        if self._pattern:
            return self._pattern.step_in(path.name)
        recorded = _recorded_step(path, files) if files and not step_names.is_labelled(stem) else None
        return step_names.step_in(stem) if recorded is None else recorded

    def _is_watched(self, name: str) -> bool:
        """A log that keeps growing holds up nothing."""
        return name in self._watched or (name in self._chosen_files and bool(_MARKER_INSIDE.search(name)))

    def _has_settled(self, folder: Place, files: frozenset[Stamp]) -> bool:
        now, last = time.monotonic(), self._sightings.get(folder)
        if last and last.files == files:
            if is_settled := now - last.changed >= self._settle:
                self._sightings[folder] = last._replace(busy_since=None)
            return is_settled
        busy_since = last.busy_since if last and last.busy_since is not None else now
        self._sightings[folder] = _Sighting(files, now, busy_since)
        if now - busy_since > _LONG_UNSETTLED:
            self.pass_over(folder, f"it keeps changing; if a log in it is the cause, use {option('exclude')}")
        return False

    def _of_one_family(self, saves: list[Save], published_step: int | None) -> list[Save]:
        if self._pattern or not saves:
            return saves
        families = defaultdict(list)
        for save in saves:
            families[step_names.family_of(save.path.name)].append(save)

        def likelihood(family: list[Save]) -> tuple[bool, int, bool, bool, int]:
            steps, name = [save.step for save in family if save.weights], family[0].path.name
            is_beside = name.endswith(WEIGHT_SUFFIXES) and _BESIDE_THE_MODEL.intersection(step_names.family_of(name))
            return not is_beside, len(steps), published_step in steps, step_names.is_labelled(name), -len(name)

        example = self._example or max(families.values(), key=likelihood)[0].path.name
        members = families.pop(step_names.family_of(example), [])
        for stray in itertools.chain.from_iterable(families.values()):
            reason = f"it is not named like the other saves; {option('step_pattern')} chooses among them"
            self.pass_over(stray.path, reason, logging.WARNING if stray.weights else logging.INFO)
        return members


class _Sighting(NamedTuple):
    files: frozenset[Stamp]
    changed: float
    busy_since: float | None


@functools.lru_cache(_REMEMBERED_FILES)
def _recorded_step(path: Place, _: frozenset[Stamp]) -> int | None:
    return TrainerSave(path, Selection(unasked=PRIVATE)).recorded_step()


@functools.lru_cache(_REMEMBERED_FILES)
def _may_be_a_model(file: Place, _: frozenset[Stamp]) -> bool:
    """Trainers also leave rollouts and optimizers under their steps. One that does not open may be half written."""
    with contextlib.suppress(InputError):
        return any(name.endswith(("weight", "kernel")) for name in open_checkpoint(file).tensors())
    return True


def _stamps(folder: Place, is_watched: Callable[[str], bool]) -> frozenset[Stamp]:
    stamps = set()
    for name in filter(is_watched, list_files(folder)):
        file = folder / name
        status = file.stat() if file.exists() else file.lstat()  # opening the save names a broken link
        stamps.add(Stamp(name, status.st_size, status.st_mtime_ns))
    return frozenset(stamps)


def _names_in(folder: Place) -> set[str]:
    """Making a path of each would take ten times as long."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return set(os.listdir(folder) if isinstance(folder, Path) else folder.tree.entries(folder.key))  # noqa: PTH208
    return set()


def _inside(folder: Place) -> list[Place]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return list(folder.iterdir())
    return []


def _walked(folder: Place) -> Iterator[Place]:
    """The nearest first."""
    waiting = deque([folder])
    while waiting:
        yield from (entries := _inside(waiting.popleft()))
        waiting += (entry for entry in entries if entry.is_dir())


def _is_weights_file(path: Place) -> bool:
    return path.suffix in WEIGHT_SUFFIXES and path.name != "training_args.bin"
