"""The BF16 view of an FP32 checkpoint, with headers, index and config that say so."""

import logging
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, is_safetensors, literal, safetensors_file
from pulse_cli.checkpoints.completeness import is_index, shards_named_by
from pulse_cli.checkpoints.contents import RoundedToBf16, read_all
from pulse_cli.checkpoints.listing import TRAINING_STATE, matches
from pulse_cli.formats import safetensors
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import MALFORMED
from pulse_cli.formats.layout import tensor
from pulse_cli.formats.wording import option

log = logging.getLogger("pulse")

_TORCH_NAMES = {"F32": b"float32", "BF16": b"bfloat16", "F16": b"float16"}


def rounded(segment: Segment) -> Segment:
    return Segment(tensor(segment.spec.name, "BF16", segment.spec.shape), RoundedToBf16(segment.content))


def is_kept(name: str, keep: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in keep)


def check_cast(dtype: str | None, keep: Sequence[str]) -> None:
    if dtype is None and keep:
        raise InputError(f"{option('keep')} needs {option('cast')}")
    if dtype not in (None, "bf16"):
        raise InputError(f"cannot cast to {dtype}", hint="the one choice is bf16")


def cast(checkpoint: Checkpoint, dtype: str | None, keep: Sequence[str] = ()) -> Checkpoint:
    check_cast(dtype, keep)
    if dtype is None:
        return checkpoint

    for glob in keep:
        if not any(is_kept(name, [glob]) for name in checkpoint.tensors()):
            log.warning("%s matches no tensor of %s", option("keep", glob), checkpoint.label)

    def is_cast(segment: Segment) -> bool:
        return segment.spec.dtype == "F32" and not is_kept(segment.spec.name, keep)

    for path, segments in checkpoint.files.items():
        if any(map(is_cast, segments)) and not is_safetensors(segments) and not matches(path, TRAINING_STATE):
            raise InputError(
                f"cannot cast {path or checkpoint.label}: only safetensors files can be cast",
                hint=f"{option('exclude')} leaves it out",
            )
    return retyped(checkpoint, lambda _, segment: rounded(segment) if is_cast(segment) else segment)


def retyped(checkpoint: Checkpoint, change: Callable[[str, Segment], Segment]) -> Checkpoint:
    """Replace each tensor of the safetensors files by `change(path, tensor)`, and mend the files that state dtypes."""
    files = dict(checkpoint.files)
    casts: dict[str, set[tuple[str, str]]] = {}
    for path, segments in checkpoint.files.items():
        if not is_safetensors(segments):
            continue
        header, *old = segments
        new = [change(path, segment) for segment in old]
        files[path] = [header, *new]
        if pairs := {(a.spec.dtype, b.spec.dtype) for a, b in zip(old, new, strict=True) if a.spec != b.spec}:
            files[path] = safetensors_file(new, safetensors.metadata_of(read_all(header.content)))
            casts.setdefault(posixpath.dirname(path), set()).update(pairs)

    for path, segments in checkpoint.files.items():
        folder, name = posixpath.split(path)
        if folder in casts and name == "config.json":
            files[path] = [literal(with_dtypes(read_all(segments[0].content), casts[folder]))]
        elif folder in casts and is_index(path):
            files[path] = _with_total_size(path, files)
    return replace(checkpoint, files=files, expected=None)


def with_dtypes(config: bytes, casts: set[tuple[str, str]]) -> bytes:
    for old, new in sorted(casts):
        stated = rb'("(?:torch_)?dtype"\s*:\s*"(?:torch\.)?)%b"' % _TORCH_NAMES[old]
        config = re.sub(stated, rb'\g<1>%b"' % _TORCH_NAMES[new], config)
    return config


def _with_total_size(path: str, files: dict[str, list[Segment]]) -> list[Segment]:
    try:
        shards = [files[shard] for shard in shards_named_by(path, files[path])]
    except MALFORMED:  # an incomplete folder was allowed; its total is unknown
        return files[path]
    total = sum(segment.spec.size for shard in shards for segment in shard if segment.spec.is_tensor)
    return [literal(re.sub(rb'("total_size"\s*:\s*)\d+', rb"\g<1>%d" % total, read_all(files[path][0].content)))]
