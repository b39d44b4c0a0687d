"""Whether a save is whole, as far as its own names and metadata show. Each check gives the causes that it finds."""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, is_safetensors
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES, may_hold_weights
from pulse_cli.checkpoints.indexes import fault_of, is_index, shards_named_by, weight_map
from pulse_cli.checkpoints.leftovers import unfinished_weights
from pulse_cli.formats import limits, safetensors
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import MALFORMED
from pulse_cli.formats.wording import option, some_of

_NUMBERED_SHARD = re.compile(r"(.*[-_])(\d{1,9})([-_]of[-_](\d{1,9})(?:\.\w+)+)", re.DOTALL)
_WRITING_RANK = re.compile(r"(^|/)shard-\d{5}-")  # torch's ranks each write only the shards that they have a slice of
_RANK_OF_WORLD = re.compile(r"(.*world_size_(\d{1,9})_rank_)\d+(\.\w+)", re.DOTALL)
_RANK = re.compile(r"(?:(?<![a-z])[mptde]p_rank_|consolidated\.(?=\d\d\.)|model-rank-)(\d{1,9})")
_COUNTS_TIME = re.compile(r"(epoch|step|iter|round|fold)[-_]$", re.IGNORECASE)
_DISTCP_METADATA = re.compile(r"(__\d+)?\.metadata")
_ZERO3_SKELETON = re.compile(r"zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt$")  # its weights are in the optimizer's
# Tied, or computed.
_MAY_BE_UNSAVED = ("lm_head.weight", "embed_tokens.weight", "shared.weight", "inv_freq", "position_ids")
_SMALL_ZIP = 1 << 16


def refuse_any(causes: Iterable[InputError], allow_missing: bool | None) -> None:
    """`allow_missing` is None for a caller that has no such option, so that no hint names it."""
    if allow_missing:
        return
    for cause in causes:
        cause.hint = cause.hint or "wait until it is saved"
        if allow_missing is not None:
            cause.hint += f", or go on as it is by {option('allow_missing', True)}"
        raise cause


def missing_shards(checkpoint: Checkpoint, present: Collection[str]) -> Iterator[InputError]:
    """`present` also has the files that a glob left out: those are absent on purpose."""
    indexed: set[str] = set()
    for path in filter(is_index, checkpoint.files):
        shown = checkpoint.shown(path)
        try:
            shards = shards_named_by(path, checkpoint.files[path])
        except MALFORMED as error:
            detail, hint = fault_of(error), "wait until it is saved, or mend it"
            yield InputError(f"{shown} is cut off, or is no index of shards", detail=detail, hint=hint)
            continue
        indexed |= shards
        if missing := shards.difference(present):
            cause = InputError(f"{shown} names a shard that is missing: {min(missing)}")
            if missing == shards and any(map(_NUMBERED_SHARD.fullmatch, present)):
                cause.detail = "it names none of the shards that are there, so it may be left over from an earlier save"
                cause.hint = "save the model again into an empty folder"
            yield cause

    there = {_WRITING_RANK.sub(r"\1", path) for path in present}
    unindexed = (_WRITING_RANK.sub(r"\1", path) for path in checkpoint.files if path not in indexed)
    for name in _uncounted(unindexed, there):
        yield _lacks(checkpoint, name)


def _uncounted(paths: Iterable[str], present: Collection[str]) -> Iterator[str]:
    """The shards that are absent from a series whose names count to N."""
    numbers, widths = defaultdict[tuple[str, str], set[int]](set), dict[tuple[str, str], int]()
    for shard in filter(None, map(_NUMBERED_SHARD.fullmatch, sorted(present))):
        numbers[shard[1], shard[3]].add(int(shard[2]))
        widths.setdefault((shard[1], shard[3]), len(shard[2]))
    series = {(shard[1], shard[3], int(shard[4])) for shard in map(_NUMBERED_SHARD.fullmatch, paths) if shard}
    for stem, tail, count in sorted(series):
        there, width = numbers[stem, tail], widths[stem, tail]
        # Neither page-1-of-3.png nor epoch_3_of_10.pt is a shard.
        if width == 5 or (tail.endswith(WEIGHT_SUFFIXES) and not _COUNTS_TIME.search(stem)):
            first = 0 if 0 in there else 1
            yield from (f"{stem}{n:0{width}}{tail}" for n in range(first, first + count) if n not in there)


def _lacks(checkpoint: Checkpoint, name: str) -> InputError:
    return InputError(f"a shard of {checkpoint.label} is missing: {name}")


def missing_parts(checkpoint: Checkpoint, present: Collection[str]) -> Iterator[InputError]:
    """What a checkpoint that is to be sent must not lack, beyond `missing_shards`. A base is proved by its digests."""
    for download in unfinished_weights(present):
        message = f"{checkpoint.shown(download)} is a download of weights that is not finished"
        yield InputError(message, hint="finish or delete it")
    for name in missing_ranks([path for path in checkpoint.files if path.endswith(WEIGHT_SUFFIXES)], present):
        yield _lacks(checkpoint, name)
    yield from _missing_distcp_files(checkpoint, present)
    yield from _missing_tensors(checkpoint)
    if checkpoint.files.keys() >= set(filter(_WRITING_RANK.search, present)):  # or some are left out on purpose
        yield from _missing_slices(checkpoint)


def missing_ranks(paths: list[str], present: Collection[str]) -> Iterator[str]:
    worlds = {(found[1], int(found[2]), found[3]) for found in map(_RANK_OF_WORLD.fullmatch, paths) if found}
    for stem, size, suffix in sorted(worlds):
        yield from (name for rank in range(size) if (name := f"{stem}{rank}{suffix}") not in present)
    # These names do not say how many ranks there are, but each needs the one before it.
    for path in paths:
        for rank in _RANK.finditer(path):
            before = int(rank[1]) - 1
            names = [f"{path[: rank.start(1)]}{before:0{width}}{path[rank.end(1) :]}" for width in (len(rank[1]), 1)]
            if before >= 0 and not any(name in present for name in names):
                yield names[0]


def _missing_distcp_files(checkpoint: Checkpoint, present: Collection[str]) -> Iterator[InputError]:
    def is_metadata(path: str) -> bool:
        return _DISTCP_METADATA.fullmatch(posixpath.basename(path)) is not None

    folders = {posixpath.dirname(path) for path in checkpoint.files if path.endswith(".distcp")}
    for folder in sorted(folders - {posixpath.dirname(path) for path in present if is_metadata(path)}):
        detail = "torch writes that file last, and loads nothing without it"
        yield InputError(f"{checkpoint.shown(folder)} has .distcp files but no .metadata", detail=detail)

    for path in filter(is_metadata, checkpoint.files):
        shown, folder = checkpoint.shown(path), posixpath.dirname(path)
        content = checkpoint.files[path][0].content
        if content.size > limits.PICKLE_BYTES:
            continue
        from pulse_cli.formats import torch_zip

        names = torch_zip.distcp_items(pickle := read_all(content))
        if not names and folder in folders and not pickle.endswith(b"."):  # a pickle's last opcode
            yield InputError(f"{shown} is cut off")
        if missing := [name for name in names if posixpath.join(folder, name) not in present]:
            yield InputError(f"{shown} names a file that is missing: {min(missing)}")


def _missing_tensors(checkpoint: Checkpoint) -> Iterator[InputError]:
    for path in filter(is_index, checkpoint.files):
        try:
            homes = weight_map(path, checkpoint.files[path])
        except MALFORMED:
            continue
        shards = {shard for shard in homes.values() if shard.endswith(".safetensors") and shard in checkpoint.files}
        held = {segment.spec.name for shard in shards for segment in checkpoint.files[shard]}
        absent = [name for name, shard in homes.items() if shard in shards and name not in held]
        if absent := [name for name in absent if not name.endswith(_MAY_BE_UNSAVED)]:
            detail = f"{len(absent):,} of {len(homes):,}, first {absent[0]} of {homes[absent[0]]}"
            yield InputError(f"{checkpoint.shown(path)} names tensors that its shards lack", detail=detail)


def _missing_slices(checkpoint: Checkpoint) -> Iterator[InputError]:
    """The files do not state a tensor's whole shape, so only a gap before the last slice shows."""
    boxes: dict[tuple[str, str], set[tuple[tuple[int, int], ...]]] = defaultdict(set)
    for path, segments in checkpoint.files.items():
        if not (offsets := _slice_offsets(segments)):
            continue
        for spec in (segment.spec for segment in segments if segment.spec.name in offsets):
            if spec.size and len(offsets[spec.name]) == len(spec.shape):
                boxes[posixpath.dirname(path), spec.name].add(tuple(zip(offsets[spec.name], spec.shape, strict=True)))
    for (folder, name), slices in boxes.items():
        shape = [max(start + length for start, length in sides) for sides in zip(*slices, strict=False)]
        held = sum(math.prod(length for _, length in box) for box in slices)
        if held < math.prod(shape):
            detail = f"by DCP_SHARDING_INFO, the slices hold {held:,} of its {math.prod(shape):,} or more values"
            yield InputError(f"a slice of {name} is missing from {checkpoint.shown(folder)}", detail=detail)


def _slice_offsets(segments: list[Segment]) -> dict[str, tuple[int, ...]]:
    return safetensors.slice_offsets(read_all(segments[0].content)) if is_safetensors(segments) else {}


def missing_weights(checkpoint: Checkpoint) -> Iterator[InputError]:
    """A save without weights, or with the empty tensors that ZeRO-3 leaves where it has not gathered them."""
    for path, segments in checkpoint.files.items():
        shown = checkpoint.shown(path)
        if path.endswith(WEIGHT_SUFFIXES) and not path.endswith(".distcp") and not any(s.spec.size for s in segments):
            yield InputError(f"{shown} is an empty file")
        hollow = [spec.name for spec, _, _ in segments if spec.shape == (0,) and spec.name.endswith(".weight")]
        if hollow and not _may_be_hollow(path, segments):
            yield _hollow(f"{shown} has empty tensors in place of weights", f"{len(hollow):,}, first {hollow[0]}")

    files = {path: segments for path, segments in checkpoint.files.items() if not _ZERO3_SKELETON.search(path)}
    if any(_holds_weights(path, segments) for path, segments in files.items()):
        return
    if len(files) < len(checkpoint.files):
        yield _hollow(f"{checkpoint.label} holds no weights", "ZeRO-3 keeps them in pieces, in its optimizer's files")
    elif tensors := checkpoint.tensors():
        yield _hollow(f"{checkpoint.label} holds no weights", f"all its {len(tensors):,} tensors are empty")
    else:
        yield no_weights(checkpoint.label, checkpoint.files)


def no_weights(root: object, paths: Collection[str]) -> InputError:
    return InputError(f"{root} holds no weights", detail=f"it has only {some_of(list(paths))}")


def _hollow(message: str, detail: str) -> InputError:
    return InputError(message, detail=detail, hint="gather the sharded weights before they are saved")


def _may_be_hollow(path: str, segments: list[Segment]) -> bool:
    """A rank's slice of a small tensor can be empty."""
    is_of_a_rank = path.endswith(".distcp") or _RANK_OF_WORLD.fullmatch(path) or _ZERO3_SKELETON.search(path)
    return bool(is_of_a_rank or _slice_offsets(segments))


def _holds_weights(path: str, segments: list[Segment]) -> bool:
    if tensors := [segment.spec for segment in segments if segment.spec.is_tensor]:
        return any(spec.size for spec in tensors)
    size = sum(segment.spec.size for segment in segments)
    if not size or path.endswith((".safetensors", ".metadata", "training_args.bin")):
        return False
    from pulse_cli.formats import torch_zip

    if size <= _SMALL_ZIP and (data := read_all(segments[0].content)).startswith(torch_zip.MAGIC):
        return b"/data/" in data or (b"/data.pkl" not in data and may_hold_weights(path, size))
    return may_hold_weights(path, size)
