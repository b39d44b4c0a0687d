"""The first release, to measure against."""

import os
import sys
from pathlib import Path

from benchmarks.timing import run

RELEASE = "b25bf0d"
TREE = Path(__file__).parents[1]


def released_tree(folder: Path) -> Path:
    """The one that PULSE_RELEASED names, with its kernels built; or else a new one in `folder`, from git."""
    if given := os.environ.get("PULSE_RELEASED"):
        return Path(given)
    run("git", "-C", TREE, "archive", "--prefix=released/", "-o", folder / "released.tar", RELEASE)
    run("tar", "-xf", folder / "released.tar", "-C", folder)
    run("env", "-C", folder / "released", sys.executable, "setup.py", "-q", "build_ext", "--inplace")
    return folder / "released"
