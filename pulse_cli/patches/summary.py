"""What a patch holds, and why it is large when it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pulse_cli.checkpoints.training_state import is_optimizer_tensor, is_training_state
from pulse_cli.formats import safetensors
from pulse_cli.formats.manifest import Entry, Manifest
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.wording import option, some_of

_UNUSUAL_RATIO = 10
_WORTH_A_NOTE = 0.05  # of a patch


@dataclass(unsafe_hash=True)  # a frozen one takes four times as long to make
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
    tensors, unread, bytes_by_file, target_bytes = [], [], dict.fromkeys(manifest.files, 0), 0
    for (path, entry), stored in zip(manifest.entries(), segment_bytes, strict=True):
        name, dtype, shape, length = spec = entry.spec
        target_bytes += length
        bytes_by_file[path] += stored
        if dtype:
            tensors.append(TensorChange(name, path, dtype, shape, spec.words, entry.changed, stored, not entry.source))
        elif entry.literal is None:
            unread.append((path, entry))
    elements, changed = sum(t.elements for t in tensors), sum(t.changed for t in tensors)
    notes = _unread_note(unread) if manifest.base and not changed else []
    if not tensors:  # all that there is to count
        elements, changed = sum(entry.spec.size for _, entry in unread), sum(entry.changed for _, entry in unread)

    training_state = {
        path: bytes_by_file[path]
        for path, entries in manifest.files.items()
        if is_training_state(path, (entry.spec for entry in entries))
    }
    others = [tensor for tensor in tensors if tensor.file not in training_state]
    notes += _training_state_note(training_state, size) if others or not tensors else []
    notes += _inner_state_note(others, size)
    if manifest.base and _UNUSUAL_RATIO * size > target_bytes:
        weights = [tensor for tensor in others if not is_optimizer_tensor(tensor.name)]
        if 2 * sum(tensor.patch_bytes for tensor in weights) >= sum(tensor.patch_bytes for tensor in others):
            notes += _why_large(weights, _can_be_cast(manifest, others))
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
    if (share := sum(bytes_by_file.values()) / size) < _WORTH_A_NOTE:
        return []
    largest = max(bytes_by_file, key=bytes_by_file.__getitem__)
    remedy = f"one made with {option('exclude', largest)} is smaller"
    return [f"optimizer and other training state is {share:.0%} of the patch; {remedy}"]


def _inner_state_note(tensors: list[TensorChange], size: int) -> list[str]:
    state = [tensor for tensor in tensors if is_optimizer_tensor(tensor.name)]
    if (share := sum(tensor.patch_bytes for tensor in state) / size) < _WORTH_A_NOTE:
        return []
    where = f"it is saved with the weights, in {state[0].file or 'one file'}"
    return [f"optimizer state is {share:.0%} of the patch; {where}, so only a save of the model alone leaves it out"]


def _unread_note(unread: list[tuple[str, Entry]]) -> list[str]:
    if not (paths := sorted({path or "the file" for path, entry in unread if entry.changed})):
        return []
    return [f"{sum(entry.changed for _, entry in unread):,} bytes changed outside any tensor, in {some_of(paths)}"]


def _can_be_cast(manifest: Manifest, tensors: list[TensorChange]) -> bool:
    """Only safetensors files can, which are a header that states its own size, and then tensors."""
    starts = (manifest.files[path][0].literal or b"" for path in {t.file for t in tensors if t.dtype == "F32"})
    return all(safetensors.header_size(start) == len(start) for start in starts)


def _why_large(tensors: list[TensorChange], can_be_cast: bool) -> list[str]:
    matched = [tensor for tensor in tensors if not tensor.is_new]
    if not any(tensor.elements for tensor in tensors):
        return []
    if not matched:
        may_help = can_be_cast and any(tensor.dtype == "F32" for tensor in tensors)
        question = f"; is {option('cast')} missing?" if may_help else ""
        return [f"base and target share no tensor name and dtype, so all is sent whole{question}"]
    if 2 * sum(t.patch_bytes for t in tensors if t.is_new) > sum(t.patch_bytes for t in tensors):
        return [f"most of the patch is {len(tensors) - len(matched)} tensors that are new or have a new dtype"]
    if 2 * sum(tensor.changed for tensor in matched) < sum(tensor.elements for tensor in matched):
        return []
    if 2 * sum(t.changed for t in matched if t.dtype == "F32") > sum(t.changed for t in matched):
        remedy = f"a patch made with {option('cast', 'bf16')}" if can_be_cast else "a save in BF16"
        return [f"FP32 weights change on every step; {remedy} has only what a BF16 model sees"]
    return ["most weights changed: is the base another model, or many steps away?"]
