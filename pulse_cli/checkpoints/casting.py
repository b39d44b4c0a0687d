"""The BF16 and FP8 views of a checkpoint, with headers, index and config that say so."""

import codecs
import functools
import json
import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment, is_safetensors, literal, safetensors_file
from pulse_cli.checkpoints.configs import CONFIG, config_of, config_text
from pulse_cli.checkpoints.contents import RoundedToBf16, read_all
from pulse_cli.checkpoints.fp8 import SCALE_SUFFIX, quantised
from pulse_cli.checkpoints.indexes import is_index, shards_named_by
from pulse_cli.checkpoints.listing import matches
from pulse_cli.checkpoints.projections import is_block_fp8, quantization_config, to_quantise
from pulse_cli.checkpoints.sensitive import spared_names
from pulse_cli.checkpoints.training_state import TRAINING_STATE, is_training_state
from pulse_cli.formats import limits, safetensors
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import MALFORMED, parse_json, typed
from pulse_cli.formats.layout import Spec, tensor
from pulse_cli.formats.manifest import FP8_VIEW
from pulse_cli.formats.wording import option

_TOTAL_SIZE = rb'("total_size"\s*:\s*"?)\d[\d.eE+]*'  # by hand it is also written in quotes, or as 1.6e10
_TORCH_NAMES = {"F32": b"float32", "BF16": b"bfloat16", "F16": b"float16"}

Rounding = Callable[[str, Segment], bool]
"""Whether the BF16 view rounds this tensor of the file at this path."""


def rounded(segment: Segment) -> Segment:
    return Segment(tensor(segment.spec.name, "BF16", segment.spec.shape), RoundedToBf16(segment.content))


def is_kept(name: str, keep: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in keep)


def check_cast(dtype: str | None, keep: Sequence[str]) -> None:
    if dtype is None and keep:
        raise InputError(f"{option('keep')} needs {option('cast')}")
    if dtype not in (None, "bf16", "fp8"):
        raise InputError(f"cannot cast to {dtype}", hint="choose bf16 or fp8")


def cast(checkpoint: Checkpoint, dtype: str | None, keep: Sequence[str] = ()) -> Checkpoint:
    check_cast(dtype, keep)
    if dtype is None:
        return checkpoint

    is_rounded = rounding_of(checkpoint, keep)
    for path, segments in checkpoint.files.items():
        if is_safetensors(segments) or not any(is_rounded(path, segment) for segment in segments):
            continue
        if not is_training_state(path, (segment.spec for segment in segments)):
            raise _not_safetensors(path or checkpoint.label)
    view = bf16_view(checkpoint, is_rounded)
    return fp8_view(view, keep) if dtype == "fp8" else view


def rounding_of(checkpoint: Checkpoint, keep: Sequence[str] = ()) -> Rounding:
    """Each folder is a model, with a config of its own."""
    folders: dict[str, list[Spec]] = {}
    for path, segments in checkpoint.files.items():
        folders.setdefault(posixpath.dirname(path), []).extend(segment.spec for segment in segments)

    @functools.cache
    def spared_beside(folder: str) -> set[str]:
        return spared_names(folders[folder], config_of(checkpoint, folder))

    def is_rounded(path: str, segment: Segment) -> bool:
        name, dtype, _, _ = segment.spec
        return dtype == "F32" and name not in spared_beside(posixpath.dirname(path)) and not is_kept(name, keep)

    return is_rounded


def bf16_view(checkpoint: Checkpoint, is_rounded: Rounding) -> Checkpoint:
    """It covers the safetensors files."""
    return retyped(checkpoint, lambda path, segment: rounded(segment) if is_rounded(path, segment) else segment)


def _not_safetensors(path: str) -> InputError:
    hint = f"go without {option('cast')}; or, if the weights are also in such files, use {option('exclude')}"
    return InputError(f"cannot cast {path}: only safetensors files can be cast", hint=hint)


def fp8_choice(specs: Collection[Spec], keep: Sequence[str], label: str) -> set[str]:
    """The names of a model's tensors that the FP8 view quantises."""
    return set() if is_block_fp8(specs) else to_quantise(specs, lambda name: is_kept(name, keep), label)


def fp8_view(checkpoint: Checkpoint, keep: Sequence[str], quantised_names: Collection[str] | None = None) -> Checkpoint:
    """The quantisation of a BF16 view. It covers the files that `config.json` describes.

    A part of a model needs the `quantised_names`, since the choice depends on the whole.
    """
    paths = [path for path in checkpoint.files if _is_of_the_model(path)]
    specs = [segment.spec for path in paths for segment in checkpoint.files[path] if segment.spec.is_tensor]
    chosen = fp8_choice(specs, keep, checkpoint.label) if quantised_names is None else set(quantised_names)
    if not chosen:
        return checkpoint

    files = dict(checkpoint.files)
    for path in paths:
        if not any(segment.spec.name in chosen for segment in files[path]):
            continue
        if not is_safetensors(files[path]):
            raise _not_safetensors(path or checkpoint.label)
        header, *old = files[path]
        new = [part for segment in old for part in (quantised(segment) if segment.spec.name in chosen else [segment])]
        files[path] = safetensors_file(new, safetensors.metadata_of(read_all(header.content)))

    def mend_config(config: dict[str, Any]) -> None:
        if config.get("quantization_config"):
            raise InputError(f"cannot cast {checkpoint.label} to fp8: its config has a quantization_config already")
        config["quantization_config"] = quantization_config(specs, chosen, str(config.get("model_type")))

    def mend_index(index: dict[str, Any]) -> None:
        shards = typed(index["weight_map"], dict)
        scales = {name + SCALE_SUFFIX: shard for name, shard in shards.items() if name in chosen}
        index["weight_map"] = dict(sorted((shards | scales).items()))

    for path in paths:
        if path == CONFIG:
            files[path] = _with_json(checkpoint, path, mend_config, limits.CONFIG_BYTES, limits.CONFIG_VALUES)
        elif is_index(path) and ".safetensors." in path:
            files[path] = _with_json(checkpoint, path, mend_index, limits.MANIFEST_BYTES, limits.JSON_VALUES)
            files[path] = _with_total_size(path, files)
    return replace(checkpoint, files=files, expected=None, view=FP8_VIEW)


def _is_of_the_model(path: str) -> bool:
    """Mistral's `consolidated` files hold the weights a second time, under a config of their own."""
    return "/" not in path and not path.startswith("consolidated") and not matches(path, TRAINING_STATE)


def _with_json(
    checkpoint: Checkpoint, path: str, mend: Callable[[dict[str, Any]], None], most_bytes: int, most_values: int
) -> list[Segment]:
    content = checkpoint.files[path][0].content
    limits.require(content.size, most_bytes, f"the size of {checkpoint.shown(path)}")
    try:
        mend(document := typed(parse_json(read_all(content).removeprefix(codecs.BOM_UTF8), most_values), dict))
    except MALFORMED as error:
        raise InputError(f"cannot cast {checkpoint.label} to fp8: {path} is malformed", detail=str(error)) from None
    return [literal(json.dumps(document, indent=2).encode() + b"\n")]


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

    for path in checkpoint.files:
        folder, name = posixpath.split(path)
        if folder in casts and name == CONFIG:
            files[path] = [literal(with_dtypes(config_text(checkpoint, folder), casts[folder]))]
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
    return [literal(re.sub(_TOTAL_SIZE, rb"\g<1>%d" % total, read_all(files[path][0].content)))]
