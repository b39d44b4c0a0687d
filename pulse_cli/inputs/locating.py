"""From what a user gives as a checkpoint, a path, a URL or URL@41, to the place that it is read from."""

import contextlib
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_cli.checkpoints.places import Place, RemotePath
from pulse_cli.checkpoints.reading import StrPath, reading_files
from pulse_cli.formats.errors import InputError, OutageError, StoreError
from pulse_cli.pools import Progress, Threads
from pulse_cli.stores.urls import (
    StorageOptions,
    Url,
    is_url,
    path_of,
    redacted,
    scheme_of,
    split_off_name,
    split_selector,
)

if TYPE_CHECKING:  # stores and streams would slow the start of a local diff
    from pulse_cli.inputs.versions import NamedVersion, Versions
    from pulse_cli.stores.store import Store
    from pulse_cli.streams.stream import Keys


class Locator(contextlib.ExitStack):
    """Its places can be read until its block ends.

    If the command also has a store at the URL `beside`, the options are that store's, and serve only its own kind.
    A version must be signed by a key in `trust`, or by the `sign_key` with which the command hands it on,
    if either is given. Its copy lies in the folder `room`, or else among the temporary files.
    """

    def __init__(
        self,
        storage_options: StorageOptions | None,
        threads: int,
        beside: object = None,
        *,
        trust: "Keys" = (),
        sign_key: StrPath | None = None,
        progress: Progress | None = None,
        room: Path | None = None,
    ) -> None:
        super().__init__()
        self._options, self._threads = storage_options, Threads(threads, progress)
        self._scheme = scheme_of(str(beside)) if is_url(beside) and not path_of(str(beside)) else None
        self._trust, self._sign_key, self._room = trust, sign_key, room
        self._named: dict[str, NamedVersion | None] = {}
        self.inputs: list[Path] = []  # the local streams that it reads, which no output may touch

    @cached_property
    def versions(self) -> "Versions":
        from pulse_cli.inputs.versions import Versions

        return self.enter_context(Versions(self._trust, self._sign_key, self._threads, self._room))

    def __call__(self, checkpoint: Url) -> Place:
        if named := self.version_named(checkpoint):
            return self.versions.place_of(named)
        check_is_no_stream_or_run(place := self.as_it_lies(checkpoint))
        return place

    def all(self, checkpoints: Sequence[Url]) -> list[Place]:
        """Versions of one stream then come from each other by patches, in whatever order they are given."""
        if wanted := list(filter(None, map(self.version_named, checkpoints))):
            self.versions.rebuild(wanted)
        return list(map(self, checkpoints))

    def version_named(self, checkpoint: Url) -> "NamedVersion | None":
        """None for a plain path or URL. Only records are read, and a name keeps its meaning while a stream moves on."""
        if (name := os.fspath(checkpoint)) not in self._named:
            parts = split_selector(name)
            self._named[name] = self._find_version(name, *parts) if parts else None
        return self._named[name]

    def as_it_lies(self, checkpoint: Url) -> Place:
        """Whatever has this very name."""
        if not (url := os.fspath(checkpoint)):
            raise InputError("an empty path does not exist")
        if path := path_of(checkpoint):
            return path
        if scheme_of(url) == "hf":
            from pulse_cli.stores.hub import on_hub

            return on_hub(url)
        if scheme_of(url) == "http":
            if parts := split_selector(url):
                raise InputError(f"there is no stream at {redacted(parts[0])}")
            hint = "download it first, or name it by s3://, gs://, ssh:// or hf://; of a stream, add @latest or a step"
            raise InputError(f"{redacted(url)} is on a web server, which cannot list a checkpoint's files", hint=hint)
        folder = self._in_store(url)
        if folder.exists() or not (parts := split_off_name(url)):
            return folder
        file = self._in_store(*parts)
        return file if file.is_file() else folder

    def _find_version(self, name: str, url: str, selector: str) -> "NamedVersion | None":
        """A name that could be both a path and a version is refused."""
        if (folder := path_of(url)) and not _shows_stream_or_run(folder):
            return None
        is_path = self._exists(name)
        stream = self.versions.stream_in(self._store(url))
        try:
            named = self.versions.find(f"{redacted(url)}@{selector}", stream, selector)
        except (InputError, StoreError) as error:
            if is_path and not isinstance(error, OutageError):  # no such version is to be had
                return None
            raise
        if named and is_path:
            hint = f"write {named.label}/ for the path, or {redacted(url)}/@{selector} for the version"
            raise InputError(f"{named.label} is both a path and a version of the stream beside it", hint=hint)
        if named and folder:
            self.inputs.append(folder)
        return named

    def _exists(self, name: str) -> bool:
        if path := path_of(name):
            return os.path.lexists(path)
        if scheme_of(name) == "http" or not split_off_name(name):  # no bucket has an @ in its name
            return False
        try:
            return self.as_it_lies(name).exists()
        except OutageError:
            raise
        except StoreError:  # a reader's rights may end with its stream
            return False

    def _store(self, url: str) -> "Store":
        from pulse_cli.stores.opening import open_store

        return self.enter_context(open_store(url, self._options if self._scheme in (None, scheme_of(url)) else None))

    def _in_store(self, url: str, name: str = "") -> RemotePath:
        from pulse_cli.stores.remote_files import StoreTree

        store, only = self._store(url), None
        if name:
            only = {name: stat} if (stat := store.stat(name)) else {}
        tree = self.enter_context(contextlib.closing(StoreTree(store, self._threads.count, only)))
        return RemotePath(tree, name)


def check_is_no_stream_or_run(place: Place) -> None:
    if _is_stream(place):
        hint = f"name a version, as in {place}@latest, or with a step or a tag after the @"
        raise InputError(f"{place} is a stream, where a checkpoint is needed", hint=hint)
    if _is_run(place):
        hint = "`pulse loco-pull` gives a round's model"
        raise InputError(f"{place} is a LoCo run, where a checkpoint is needed", hint=hint)


def _shows_stream_or_run(folder: Path) -> bool:
    with contextlib.suppress(InputError):  # it may be another user's
        return _is_stream(folder) or _is_run(folder)
    return False


def _is_stream(place: Place) -> bool:
    with reading_files(place):
        return _has_folder(place, "versions") and (place / f"versions/{1:010}.json").is_file()


def _is_run(place: Place) -> bool:
    """By its template, since a trainer may leave a run.json in a save."""
    with reading_files(place):
        snapshots = (place / "snapshots").iterdir() if _has_folder(place, "snapshots") else ()
        return any(path.name.endswith("-template.pulse") for path in snapshots)


def _has_folder(place: Place, name: str) -> bool:
    """In a store, this needs only the listing that a checkpoint needs anyway."""
    return place.is_dir() and (place / name).is_dir()
