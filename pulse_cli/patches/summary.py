"""What a patch holds, and why it is large when it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, islice
from typing import Any, NamedTuple, cast

from pulse_cli.checkpoints.training_state import is_optimizer_tensor, is_training_state, may_name_optimizer_tensors
from pulse_cli.formats import safetensors
from pulse_cli.formats.layout import Spec, word_counts
from pulse_cli.formats.manifest import Entry, Manifest
from pulse_cli.formats.patch import Patch
from pulse_cli.formats.wording import option, some_of

_UNUSUAL_RATIO = 10
_WORTH_A_NOTE = 0.05  # of a patch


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


class _OnDemand:
    """A field that may be given a call in place of its value. The call is made when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, holder: object, value: Any) -> None:
        vars(holder)[self._name] = value

    def __get__(self, holder: object, owner: type) -> Any:
        if holder is None:
            return self
        if callable(value := vars(holder)[self._name]):
            value = vars(holder)[self._name] = value()
        return value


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
    tensors: list[TensorChange] = field(default=cast(Any, _OnDemand()), repr=False)  # most callers never read them


class _File(NamedTuple):
    """The tensors of a file, as columns."""

    path: str
    specs: list[Spec]
    changed: list[int]
    patch_bytes: list[int]
    is_new: list[bool]


def _tensors_of(path: str, entries: list[Entry], segment_bytes: list[int]) -> _File:
    dtypes = [entry.spec.dtype for entry in entries]
    tensors = list(compress(entries, dtypes))
    specs, changed = [entry.spec for entry in tensors], [entry.changed for entry in tensors]
    return _File(path, specs, changed, list(compress(segment_bytes, dtypes)), [not entry.source for entry in tensors])


def _changes_in(files: list[_File]) -> list[TensorChange]:
    return [
        TensorChange(spec.name, path, spec.dtype, spec.shape, spec.words, changed, stored, is_new)
        for path, *columns in files
        for spec, changed, stored, is_new in zip(*columns, strict=True)
    ]


def summarize_patch(patch: Patch) -> PatchInfo:
    return summarize(patch.manifest, patch.size, [patch.bytes_of(blocks) for blocks in patch.blocks], patch.format)


def summarize(manifest: Manifest, size: int, segment_bytes: Sequence[int], format: int = 1) -> PatchInfo:
    files, training_state, remaining_bytes = [], {}, iter(segment_bytes)
    for path, entries in manifest.files.items():
        stored = list(islice(remaining_bytes, len(entries)))
        files.append(file := _tensors_of(path, entries, stored))
        if is_training_state(path, file.specs):
            training_state[path] = sum(stored)
    target_bytes = sum([entry.spec.size for entries in manifest.files.values() for entry in entries])
    elements, changed = sum(sum(word_counts(file.specs)) for file in files), sum(sum(file.changed) for file in files)
    has_tensors = any(file.specs for file in files)

    notes = _unread_note(_unread(manifest)) if manifest.base and not changed else []
    if not has_tensors:  # all that there is to count
        unread = [entry for _, entry in _unread(manifest)]
        elements, changed = sum(entry.spec.size for entry in unread), sum(entry.changed for entry in unread)
    others = [file for file in files if file.specs and file.path not in training_state]
    notes += _training_state_note(training_state, size) if others or not has_tensors else []
    suspects = [file for file in others if may_name_optimizer_tensors([spec.name for spec in file.specs])]
    notes += _inner_state_note(_changes_in(suspects), size)
    if manifest.base and _UNUSUAL_RATIO * size > target_bytes:
        notes += _size_note(manifest, _changes_in(others))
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
        tensors=cast(Any, partial(_changes_in, files)),
    )


def _unread(manifest: Manifest) -> list[tuple[str, Entry]]:
    return [(path, entry) for path, entry in manifest.entries() if not entry.spec.is_tensor and entry.literal is None]


def _size_note(manifest: Manifest, tensors: list[TensorChange]) -> list[str]:
    weights = [tensor for tensor in tensors if not is_optimizer_tensor(tensor.name)]
    if 2 * sum(tensor.patch_bytes for tensor in weights) < sum(tensor.patch_bytes for tensor in tensors):
        return []
    return _why_large(weights, _can_be_cast(manifest, tensors))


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
