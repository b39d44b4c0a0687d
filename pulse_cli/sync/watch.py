"""Publishes the checkpoints that a trainer saves into one folder."""

import logging
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pulse_cli.checkpoints import casting
from pulse_cli.checkpoints.listing import Globs, as_globs, list_files
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.checkpoints.saves import SaveReader
from pulse_cli.formats.errors import ConflictError, InputError
from pulse_cli.replicas.publisher import Publisher, PushResult
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.sync.push import opened_publisher
from pulse_cli.waiting import poll
from pulse_cli.workers import Progress, Workers

log = logging.getLogger("pulse")

_UNFINISHED = re.compile(r"^\.|^te?mp[-_.]|[-_.]te?mp$")


def watch(
    folder: StrPath,
    url: Url,
    *,
    interval: float = 2.0,
    settle: float = 3.0,
    stop: threading.Event | None = None,
    anchor_every: int | None = None,
    rewind: bool = False,
    cast: str | None = None,
    keep: Globs = (),
    include: Globs = (),
    exclude: Globs = (),
    training_state: bool = False,
    sign_key: StrPath | None = None,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Iterator[PushResult]:
    """Push each subfolder once it is whole and has not changed for `settle` seconds.

    The last number in its name is its step. Steps up to the head's are skipped; with `rewind`,
    a folder that is saved while this runs is pushed whatever its step.
    """
    root = Path(folder)
    if root.is_file():
        raise InputError(f"{root} is not a folder of checkpoints")
    reading = SaveReader(cast, as_globs(keep), as_globs(include), as_globs(exclude), training_state)
    casting.check_cast(cast, reading.keep)
    with opened_publisher(url, storage_options, anchor_every, sign_key, Workers(threads, progress)) as writer:
        yield from poll(_Watcher(root, writer, reading, settle, rewind).push_next, interval, stop)


class _Watcher:
    def __init__(self, root: Path, writer: Publisher, reading: SaveReader, settle: float, rewind: bool) -> None:
        self._root, self._writer, self._reading, self._settle, self._rewind = (root, writer, reading, settle, rewind)
        self._seen: dict[Path, tuple[object, float]] = {}
        self._done: dict[Path, object] | None = None  # with rewind: folders that count as published, as they were
        self._complaints: dict[Path, str] = {}

    def push_next(self) -> PushResult | None:
        head = self._writer.stream.head()
        folders = self._folders()
        if not folders and self._complaints.get(self._root) is None:
            self._complaints[self._root] = "empty"
            log.warning("%s has no subfolder with a step in its name yet; waiting for one", self._root)
        self._seen = {path: self._seen[path] for _, path in folders if path in self._seen}
        due = [(step, path) for step, path in folders if not head or step > head.step]
        if self._rewind:
            if self._done is None:
                self._done = {path: _state(path) for step, path in folders if (step, path) not in due}
            due = [(step, path) for step, path in folders if self._done.get(path) != _state(path)]
        # All are looked at before any is pushed, so that a backlog settles together.
        for step, path in [(step, path) for step, path in due if self._has_settled(path)]:
            try:
                target, left_out = self._reading.open(path)
                result = replace(self._writer.publish(target, step, self._rewind).result(), left_out=left_out)
            except (InputError, ConflictError) as error:  # unfinished, or deleted by the trainer
                if self._complaints.get(path) != str(error):
                    self._complaints[path] = str(error)
                    log.warning("passing over %s for now: %s", path, error)
                continue
            if self._done is not None:
                self._done[path] = self._seen[path][0]
            return result
        return None

    def _folders(self) -> list[tuple[int, Path]]:
        named = [(re.findall(r"[0-9]{1,18}", path.name), path) for path in self._root.glob("*")]
        return sorted(
            (int(numbers[-1]), path) for numbers, path in named
            if numbers and path.is_dir() and not _UNFINISHED.search(path.name)
        )  # fmt: skip

    def _has_settled(self, path: Path) -> bool:
        state = _state(path)
        if path not in self._seen or self._seen[path][0] != state:
            self._seen[path] = state, time.monotonic()
            return False
        return time.monotonic() - self._seen[path][1] >= self._settle


def _state(folder: Path) -> object:
    try:
        return [(name, (status := (folder / name).stat()).st_size, status.st_mtime_ns) for name in list_files(folder)]
    except (OSError, InputError):
        return None
