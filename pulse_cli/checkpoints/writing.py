"""Writes a checkpoint to a place that nobody looks at yet."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pulse_cli import disk
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import Content
from pulse_cli.checkpoints.hashing import Sink, scan
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.pools import Threads


def write_checkpoint(
    checkpoint: Checkpoint,
    root: Path,
    threads: Threads,
    bases: Sequence[Content | None] = (),
    watcher: Sink | None = None,
) -> Fingerprint:
    """Write, verify and sync it. `root` is in a workspace. Raises DecodeError.

    `watcher` sees what is written, with its changes from `bases`.
    """
    disk.remove(root)
    disk.require_space(root.parent, checkpoint.size)
    files = {path: root / path for path in checkpoint.files}
    create_files(files.values())
    for path, segments in checkpoint.files.items():
        disk.reserve(files[path], sum(segment.spec.size for segment in segments))
    digests = scan(checkpoint, threads, "write", bases=bases, sink=watcher, files=files)
    sync_files(files.values())
    return checkpoint.expected or checkpoint.fingerprint(digests)  # the scan has held it to what is expected


def create_files(files: Iterable[Path]) -> None:
    for file in files:
        disk.ensure_folder(file.parent)
        disk.create(file)


def sync_files(files: Iterable[Path]) -> None:
    """The files, and their names."""
    files = list(files)
    for path in [*files, *sorted({file.parent for file in files})]:
        disk.sync(path)
