"""Which relative paths may name a checkpoint's files."""

from collections.abc import Sequence
from itertools import pairwise

from pulse_cli.formats import limits

SINGLE_FILE = ""
"""The path of a checkpoint that is one file, and not a folder."""

_SHOWN = 4096


def is_bookkeeping(name: str) -> bool:
    """Whether a file or folder of this name is never part of a checkpoint."""
    return name.lower().startswith(".pulse") or name.lower() == ".git"


def check_paths(paths: Sequence[str]) -> None:
    """Raise ValueError unless the paths are distinct files that all stay inside one folder."""
    if list(paths) == [SINGLE_FILE]:
        return
    for path in paths:
        parts = path.split("/", limits.FOLDER_DEPTH)
        path.encode(errors="surrogateescape")  # raises where no file system could spell it
        if "\0" in path or len(parts) > limits.FOLDER_DEPTH:
            raise ValueError(f"{path[:_SHOWN]!r} is not a usable path")
        if any(part in ("", ".", "..") or is_bookkeeping(part) for part in parts):
            raise ValueError(f"the path {path[:_SHOWN]!r} leads outside the checkpoint")
    as_folders = sorted(f"{path}/" for path in paths)
    if any(later.startswith(earlier) for earlier, later in pairwise(as_folders)):
        raise ValueError("two files share a path")
