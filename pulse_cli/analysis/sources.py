"""The last versions of a stream as checkpoints, on one local copy of the first."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pulse_cli import staging
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.patches.views import patched
from pulse_cli.pools import Threads
from pulse_cli.replicas.follower import Follower
from pulse_cli.stores.downloads import Downloads
from pulse_cli.streams.objects import patch_in
from pulse_cli.streams.stream import Stream


@contextlib.contextmanager
def last_versions(stream: Stream, patches: int, threads: Threads) -> Iterator[list[Checkpoint]]:
    head = stream.require_head()
    first, *later = reversed(list(stream.history(head, max(head.number - patches, stream.horizons.first_kept()))))
    if not later:
        raise InputError(f"{stream.url} has only one version to compare")
    with staging.workspace(Path(tempfile.gettempdir())) as folder:
        copy = PulledFolder(folder / "first", threads)
        with copy.locked():
            follower = Follower(stream, copy, threads)
            follower.commit(follower.stage_version(first))
        checkpoints = [replace(copy.checkpoint() or Checkpoint(""), label=f"step {first.step}")]
        objects = [version.patch for version in later if version.patch]
        readers = Downloads(stream.store, folder / "patches", threads.report).fetch(objects)
        for version, stored, read in zip(later, objects, readers, strict=True):
            target = patched(checkpoints[-1], patch_in(stream.store, stored, version, read))
            checkpoints.append(replace(target, label=f"step {version.step}"))
        yield checkpoints
