"""Keeps files that may be the user's own in `.pulse/displaced`, before an update replaces them."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path

import xxhash

from pulse_cli import disk, staging
from pulse_cli.formats.wording import some_of

log = logging.getLogger("pulse")

LARGE = 100 * 10**6  # bytes; above any tokenizer


def displaced_in(root: Path) -> Path:
    return root / ".pulse" / "displaced"


def is_large(file: Path) -> bool:
    return file.lstat().st_size >= LARGE


def keep_aside(files: Mapping[str, Path], root: Path, reason: str, *, slot: str | None = None) -> None:
    """The files themselves stay. A large one is only linked, so it must not be written to afterwards.

    The same files get the same folder, so that a repeat adds nothing. In a `slot`, they replace their namesakes.
    """
    if not files:
        return
    folder = displaced_in(root) / (slot or _name_for(files))
    with staging.workspace(root / ".pulse") as workspace:
        for path, file in files.items():
            copy = workspace / staging.token()
            if file.is_symlink() or is_large(file):
                staging.duplicate(file, copy)
            else:
                disk.write_new(copy, file.read_bytes())
                copy.chmod(file.stat().st_mode)
            disk.ensure_folder((folder / path).parent)
            staging.publish(copy, folder / path)
    log.warning("%s in %s %s; what was there is kept in %s", some_of(sorted(files)), root, reason, folder)


def _name_for(files: Mapping[str, Path]) -> str:
    digest = xxhash.xxh3_64()
    for path, file in sorted(files.items()):
        status = file.lstat()
        digest.update(os.fsencode(f"{path}\0{status.st_size}\0"))
        is_read = not file.is_symlink() and not is_large(file)
        digest.update(file.read_bytes() if is_read else f"{status.st_ino}@{status.st_mtime_ns}".encode())
    return digest.hexdigest()
