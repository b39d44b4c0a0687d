import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.file_types import looks_like_patch
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.listing import Globs, Selection, as_globs
from pulse_cli.checkpoints.places import Place
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.inputs.locating import Locator
from pulse_cli.patches.locations import Location, local_path, names_patch, opened_patch
from pulse_cli.patches.summary import PatchInfo, summarize_patch
from pulse_cli.pools import Progress, Threads
from pulse_cli.stores.urls import StorageOptions, scheme_of

if TYPE_CHECKING:
    from pulse_cli.streams.stream import Keys


@dataclass(frozen=True)
class TensorInfo:
    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    elements: int
    bytes: int


@dataclass(frozen=True)
class CheckpointInfo:
    """`digest` covers the tensors, and is what a patch calls its `base_digest` or `target_digest`."""

    kind: str
    digest: str
    files_digest: str
    bytes: int
    elements: int
    files: list[str]
    tensors: list[TensorInfo] = field(repr=False)


def inspect(
    location: Location,
    *,
    include: Globs = (),
    exclude: Globs = (),
    allow_missing: bool = False,
    trust: "Keys" = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> PatchInfo | CheckpointInfo:
    """Describe a patch, without its base, or a checkpoint."""
    pool, selection = Threads(threads, progress), Selection(as_globs(include), as_globs(exclude))
    with Locator(storage_options, pool.count, trust=trust, progress=progress) as locate:
        if place := _checkpoint_at(location, locate):
            return _described(open_checkpoint(place, selection, allow_missing=allow_missing), pool)
    with opened_patch(location, storage_options) as patch:
        return summarize_patch(patch)


def _checkpoint_at(location: Location, locate: Locator) -> Place | None:
    if not isinstance(location, str | os.PathLike):
        return None
    path = local_path(location)
    if names_patch(location) and not (path and path.is_dir()):
        return None
    if not path and scheme_of(str(location)) == "http" and not locate.version_named(location):
        return None
    place = locate(location)
    is_weights_file = place.is_file() and not looks_like_patch(place)
    return place if place.is_dir() or is_weights_file else None


def _described(checkpoint: Checkpoint, threads: Threads) -> CheckpointInfo:
    tensors = [
        TensorInfo(spec.name, file, spec.dtype, spec.shape, spec.elements, spec.size)
        for file, (spec, *_) in checkpoint.segments()
        if spec.is_tensor
    ]
    weights, files = fingerprint_of(checkpoint, threads)
    elements = sum(tensor.elements for tensor in tensors)
    return CheckpointInfo("checkpoint", weights, files, checkpoint.size, elements, list(checkpoint.files), tensors)
