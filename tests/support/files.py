"""Reading, comparing and damaging files."""

import os
import tempfile
from pathlib import Path

import pulse_cli

ROOT = Path(__file__).parents[2]


def contents(path):
    """A file's bytes, or those of every file that a loader would see in a folder."""
    path = Path(path)
    if path.is_file():
        return path.read_bytes()
    assert path.is_dir(), f"{path} does not exist"
    files = {str(file.relative_to(path)): file for file in path.rglob("*") if file.is_file()}
    return {name: file.read_bytes() for name, file in files.items() if not _is_ours(name)}


def _is_ours(name):
    return any(part.startswith(".pulse") for part in name.split("/"))


def flip(path, offset=None):
    """Change one byte, and leave the size and the time of change as they were."""
    path = Path(path)
    data, before = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2 if offset is None else offset] ^= 0x10
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def only(paths):
    (path,) = paths
    return path


def leftovers(folder):
    return [*Path(folder).rglob(".pulse-tmp-*"), *Path(folder).rglob(".pulse-journal*")]


def round_trip(base, target, **options):
    with tempfile.TemporaryDirectory() as folder:
        info = pulse_cli.diff(base, target, f"{folder}/patch", **options)
        pulse_cli.apply(base, f"{folder}/patch", f"{folder}/out")
        assert contents(f"{folder}/out") == contents(target)
    return info
