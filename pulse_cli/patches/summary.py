"""What a patch holds, and why it is large when it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pulse_cli.checkpoints.listing import TRAINING_STATE, matches
from pulse_cli.formats.manifest import Manifest
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.wording import option

_UNUSUAL_RATIO = 10


@dataclass(frozen=True)
class TensorChange:
    """`elements` and `changed` count words, which for most dtypes are the tensor's elements."""

    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    elements: int
    changed: int
    patch_bytes: int
    is_new: bool


@dataclass(frozen=True)
class PatchInfo:
    """Digests, sizes and changes. An anchor has no `base_digest`."""

    kind: str
    format: int
    codec: str
    base_digest: str | None
    target_digest: str
    files_digest: str
    patch_bytes: int
    target_bytes: int
    ratio: float
    elements: int
    changed: int
    density: float
    bits_per_change: float | None
    files: list[str]
    notes: list[str]
    tensors: list[TensorChange] = field(repr=False)


def summarize_patch(patch: Patch) -> PatchInfo:
    return summarize(patch.manifest, patch.size, [patch.bytes_of(blocks) for blocks in patch.blocks], patch.format)


def summarize(manifest: Manifest, size: int, segment_bytes: Sequence[int], format: int = 1) -> PatchInfo:
    entries = list(zip(manifest.entries(), segment_bytes, strict=True))
    tensors = [
        TensorChange(e.spec.name, path, e.spec.dtype, e.spec.shape, e.spec.words, e.changed, stored, not e.source)
        for (path, e), stored in entries
        if e.spec.is_tensor
    ]
    elements, changed = sum(t.elements for t in tensors), sum(t.changed for t in tensors)
    target_bytes = sum(entry.spec.size for (_, entry), _ in entries)
    training_files = {path for path in manifest.files if matches(path, TRAINING_STATE)}
    training_state = dict.fromkeys(sorted(training_files), 0)
    for (path, _), stored in entries:
        if path in training_files:
            training_state[path] += stored

    notes = _training_state_note(training_state, size)
    if manifest.base and _UNUSUAL_RATIO * size > target_bytes:
        notes += _why_large([tensor for tensor in tensors if tensor.file not in training_files])
    return PatchInfo(
        kind="patch",
        format=format,
        codec=manifest.codec,
        base_digest=manifest.base,
        target_digest=manifest.target.weights,
        files_digest=manifest.target.files,
        patch_bytes=size,
        target_bytes=target_bytes,
        ratio=target_bytes / size,
        elements=elements,
        changed=changed,
        density=changed / elements if elements else 0.0,
        bits_per_change=8 * size / changed if changed else None,
        files=list(manifest.files),
        notes=notes,
        tensors=tensors,
    )


def _training_state_note(bytes_by_file: dict[str, int], size: int) -> list[str]:
    if (share := sum(bytes_by_file.values()) / size) < 0.05:
        return []
    largest = max(bytes_by_file, key=bytes_by_file.__getitem__)
    return [f"optimizer and other training state is {share:.0%} of the patch; try {option('exclude', largest)}"]


def _why_large(tensors: list[TensorChange]) -> list[str]:
    matched = [tensor for tensor in tensors if not tensor.is_new]
    if not any(tensor.elements for tensor in tensors):
        return []
    if not matched:
        return [f"base and target share no tensor name and dtype, so all is sent whole; is {option('cast')} missing?"]
    if 2 * sum(t.patch_bytes for t in tensors if t.is_new) > sum(t.patch_bytes for t in tensors):
        return [f"most of the patch is {len(tensors) - len(matched)} tensors that are new or have a new dtype"]
    if 2 * sum(tensor.changed for tensor in matched) < sum(tensor.elements for tensor in matched):
        return []
    if 2 * sum(t.changed for t in matched if t.dtype == "F32") > sum(t.changed for t in matched):
        return [f"FP32 weights change on every step; {option('cast', 'bf16')} sends only what a BF16 model sees"]
    return ["most weights changed: is the base another model, or many steps away?"]
