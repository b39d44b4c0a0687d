"""Which relative paths may name a checkpoint's files."""

from collections.abc import Sequence

from pulse_cli.formats import limits

SINGLE_FILE = ""
"""The path of a checkpoint that is one file, and not a folder."""


def is_bookkeeping(name: str) -> bool:
    """Whether a file or folder of this name is never part of a checkpoint."""
    return name.lower().startswith(".pulse") or name.lower() == ".git"


def check_paths(paths: Sequence[str]) -> None:
    """Raise ValueError unless the paths are distinct files that all stay inside one folder."""
    if list(paths) == [SINGLE_FILE]:
        return
    folders: set[str] = set()
    for path in paths:
        parts = path.split("/")
        path.encode(errors="surrogateescape")  # raises where no file system could spell it
        if "\0" in path or len(parts) > limits.FOLDER_DEPTH:
            raise ValueError(f"{path!r} is not a usable path")
        if any(part in ("", ".", "..") or is_bookkeeping(part) for part in parts):
            raise ValueError(f"the path {path!r} leads outside the checkpoint")
        folders.update("/".join(parts[:depth]) for depth in range(1, len(parts)))
    if len(set(paths)) < len(paths) or folders.intersection(paths):
        raise ValueError("two files share a path")
