"""What a user has changed in a version's folder since it was pulled."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from pulse_cli import staging
from pulse_cli.checkpoints.earlier_reading import as_published
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.reading import open_files
from pulse_cli.formats.errors import InputError
from pulse_cli.patches.displacing import is_large, keep_aside
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import Receipt

_SEEN = ".pulse-edits.json"  # the stamps of the files that have been dealt with
_REASON = "changed since the pull"


def keep_edits(folder: Path, stamps: dict[str, str], receipt: Receipt, root: Path, threads: Threads) -> None:
    """Put what was edited or added into `.pulse/displaced`. A file that has kept its stamp is at most damaged."""
    suspects = {path: stamp for path, stamp in stamps.items() if stamp != receipt.stamps.get(path)}
    if not suspects or _seen(folder) == suspects:
        return
    added = {path: folder / path for path in suspects if path not in receipt.stamps}
    edited = {path: folder / path for path in suspects if path in receipt.stamps}
    if edited and _is_only_touched(folder, receipt, threads):
        edited = {}
    # Damage can look like an edit, and must not fill the disk with copies of the model.
    large = {path: file for path, file in edited.items() if is_large(file)}
    keep_aside({path: file for path, file in (added | edited).items() if path not in large}, root, _REASON)
    keep_aside(large, root, f"{_REASON}, and only the last such copy of a large file stays", slot="large")
    staging.replace_file(folder / _SEEN, json.dumps(suspects).encode())


def files_in(top: Path) -> Iterator[str]:
    """Unlike a checkpoint's listing, it follows no link, and enters `.git`."""
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith(".pulse")]
        for file in (Path(folder, name) for name in files + folders if not name.startswith(".pulse")):
            if file.is_file() or file.is_symlink():
                yield file.relative_to(top).as_posix()


def _seen(folder: Path) -> object:
    with contextlib.suppress(OSError, ValueError):
        return json.loads((folder / _SEEN).read_bytes())
    return None


def _is_only_touched(folder: Path, receipt: Receipt, threads: Threads) -> bool:
    with contextlib.suppress(InputError, OSError):
        files = as_published(open_files(folder, sorted(receipt.stamps)), receipt.elements)
        return fingerprint_of(files, threads) == receipt.fingerprint
    return False
