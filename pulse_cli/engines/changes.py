"""The changes since the version that a server holds, as a file that its workers can read."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pulse_cli import staging
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, safetensors_file
from pulse_cli.checkpoints.contents import Memory
from pulse_cli.checkpoints.hashing import scan
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.checkpoints.writing import write_checkpoint
from pulse_cli.folders.hooks import Update
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import compact_json
from pulse_cli.formats.layout import tensor
from pulse_cli.formats.paths import SINGLE_FILE
from pulse_cli.kernels.words import DecodeError
from pulse_cli.patches import updates
from pulse_cli.workers import Workers

log = logging.getLogger("pulse")

_SPARSE_DTYPES = ("BF16", "F16", "F32")


@contextlib.contextmanager
def staged_changes(update: Update, held: str) -> Iterator[dict[str, str]]:
    """The arguments for the workers. They are empty where only a full reload will do."""
    workers = Workers()
    destination = PulledFolder(update.dest, workers)
    with staging.workspace(destination.own) as folder:
        arguments = {}
        for path, receipt in destination.kept():
            if (receipt.identity.origin, str(receipt.identity.number)) == (update.identity.origin, held):
                with contextlib.suppress(InputError, DecodeError):  # a pull may be removing it
                    old = replace(open_checkpoint(path), expected=receipt.fingerprint)
                    if changes := _changes(old, open_checkpoint(update.path), workers):
                        write_checkpoint(changes, folder / "changes.safetensors", workers)
                        arguments = {
                            "changes_path": str(folder / "changes.safetensors"),
                            "base_digest": receipt.weights,
                        }
        yield arguments


def _changes(old: Checkpoint, new: Checkpoint, workers: Workers) -> Checkpoint | None:
    bases = updates.tensor_contents(old)
    if bases.keys() != updates.tensor_contents(new).keys() or len(bases) != len(new.tensors()):
        return None
    scan(old, workers, "hash")
    segments, shapes = [], {}
    for (path, (spec, *_)), delta in zip(new.segments(), updates.find_deltas(new, bases, workers), strict=True):
        if not spec.is_tensor or delta.is_empty:
            continue
        if spec.dtype not in _SPARSE_DTYPES:
            return None
        if delta.is_whole:  # the workers take only indices
            delta = updates.sparse_between(bases[path, spec], Memory(delta.values.view(np.uint8)), delta.values.dtype)
        shapes[spec.name] = compact_json(spec.shape).decode()
        for part, dtype, data in (("indices", "I64", delta.indices), ("values", spec.dtype, delta.values)):
            segments.append(Segment(tensor(f"{part}/{spec.name}", dtype, data.shape), Memory(data.view(np.uint8))))
    return Checkpoint("the changes", {SINGLE_FILE: safetensors_file(segments, compact_json(shapes))})
