"""Writes a checkpoint to a place that nobody looks at yet."""

from collections.abc import Iterable
from pathlib import Path

from pulse_cli import disk
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.formats.digests import Fingerprint
from pulse_cli.workers import Workers


def write_checkpoint(checkpoint: Checkpoint, root: Path, workers: Workers) -> Fingerprint:
    """Write, verify and sync it. `root` is in a workspace. Raises DecodeError."""
    disk.remove(root)
    disk.require_space(root.parent, checkpoint.size)
    files = {path: root / path for path in checkpoint.files}
    create_files(files.values())
    for path, segments in checkpoint.files.items():
        disk.reserve(files[path], sum(segment.spec.size for segment in segments))
    digests = scan(checkpoint, workers, "write", sink=lambda s: disk.write_at(files[s.path], s.offset, s.data.data))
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
