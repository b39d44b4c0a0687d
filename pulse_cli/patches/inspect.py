from dataclasses import dataclass, field

from pulse_cli.checkpoints.file_types import looks_like_patch
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.listing import Globs, Selection, as_globs
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.patches.locations import Location, local_path, opened_patch
from pulse_cli.patches.summary import PatchInfo, summarize_patch
from pulse_cli.pools import Progress, Workers
from pulse_cli.stores.urls import StorageOptions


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
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> PatchInfo | CheckpointInfo:
    """Describe a patch, without its base, or a checkpoint."""
    workers, path = Workers(threads, progress), local_path(location)
    if not path or not (path.is_dir() or (path.is_file() and path.suffix != ".pulse" and not looks_like_patch(path))):
        with opened_patch(location, storage_options) as patch:
            return summarize_patch(patch)

    checkpoint = open_checkpoint(path, Selection(as_globs(include), as_globs(exclude)), allow_missing=allow_missing)
    tensors = [
        TensorInfo(spec.name, file, spec.dtype, spec.shape, spec.elements, spec.size)
        for file, (spec, *_) in checkpoint.segments()
        if spec.is_tensor
    ]
    weights, files = fingerprint_of(checkpoint, workers)
    elements = sum(tensor.elements for tensor in tensors)
    return CheckpointInfo("checkpoint", weights, files, checkpoint.size, elements, list(checkpoint.files), tensors)
