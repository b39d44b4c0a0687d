"""Versions of streams that stand for checkpoints, as URL@41 does. Each is rebuilt in a temporary folder."""

import contextlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pulse_cli import staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.checkpoints.places import Entry, RemotePath, folders_of
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.stream import Version
from pulse_cli.formats.wording import option
from pulse_cli.pools import Threads
from pulse_cli.replicas.follower import Follower
from pulse_cli.stores.store import Store
from pulse_cli.streams.stream import Keys, Stream
from pulse_cli.streams.writer import keys_of_signer

log = logging.getLogger("pulse")


class NamedVersion(NamedTuple):
    """`label` is its name as it was given, and safe to print."""

    label: str
    stream: Stream
    version: Version


class VersionCopy(NamedTuple):
    """`checkpoint` is all the files in `folder`, and is verified."""

    checkpoint: Checkpoint
    folder: Path


class Versions(contextlib.ExitStack):
    """The copies last until its block ends. They lie in `room`, or else among the temporary files."""

    def __init__(self, trust: Keys, sign_key: StrPath | None, threads: Threads, room: Path | None) -> None:
        super().__init__()
        self._keys, self._will_sign = keys_of_signer(trust, sign_key), sign_key is not None
        self._threads, self._room = threads, room
        self._copies: dict[Fingerprint, VersionCopy] = {}

    @cached_property
    def _workspace(self) -> Path:
        return self.enter_context(staging.workspace(self._room))

    def stream_in(self, store: Store) -> Stream:
        return Stream(store, self._keys)

    def find(self, label: str, stream: Stream, selector: str) -> NamedVersion | None:
        """None if no stream is there."""
        try:
            version = stream.named(selector)
        except DamagedError as error:
            if self._will_sign:
                ways = f"name the stream's key by {option('trust')}, or export the version and give that folder"
                error.hint = f"pulse signs only what a trusted key has signed; {ways}"
            raise
        if version is None:
            return None
        _warn_of(named := NamedVersion(label, stream, version))
        return named

    def rebuild(self, wanted: Iterable[NamedVersion]) -> None:
        """The earliest first, since patches lead only forwards."""
        for named in sorted(wanted, key=lambda named: named.version.number):
            self.copy_of(named)

    def copy_of(self, named: NamedVersion) -> VersionCopy:
        if (fingerprint := named.version.fingerprint) not in self._copies:
            self._copies[fingerprint] = self._rebuilt(named)
        return self._copies[fingerprint]

    def place_of(self, named: NamedVersion) -> RemotePath:
        return RemotePath(_CopyTree(named.label, self.copy_of(named)))

    def _rebuilt(self, named: NamedVersion) -> VersionCopy:
        folder = PulledFolder(self._workspace / staging.token(), self._threads, keep_previous=False, keeps_edits=False)
        follower = Follower(named.stream, folder, self._threads)
        earlier = [copy.checkpoint for copy in reversed(self._copies.values())]
        with folder.locked():
            follower.commit(follower.stage_version(named.version, earlier.copy))
        if (files := folder.checkpoint()) is None:
            raise DamagedError(f"the files of {named.label} do not open as a checkpoint")
        return VersionCopy(replace(files, label=named.label, expected=named.version.fingerprint), folder.path)


def _warn_of(named: NamedVersion) -> None:
    label, stream, version = named
    if version.non_finite:
        log.warning("%s brought %s", label, version.non_finite)
    with contextlib.suppress(DamagedError):  # the records after it are not needed
        if stream.seen_head and stream.is_abandoned(version, stream.seen_head):
            log.warning("%s is version %d, which a rewind or a rollback has abandoned", label, version.number)


class _CopyTree:
    """Shows a copy under its version's name, so that no message has a temporary path."""

    def __init__(self, label: str, copy: VersionCopy) -> None:
        self.url, self._folder = label, copy.folder
        self._folders = folders_of({path: (copy.folder / path).stat().st_size for path in copy.checkpoint.files})

    def entries(self, folder: str) -> Mapping[str, Entry]:
        return self._folders.get(folder, {})

    def open(self, path: RemotePath) -> InputFile:
        file = InputFile(self._folder / path.key)
        file.shown = path
        return file

    def anew(self) -> "_CopyTree":
        return self
