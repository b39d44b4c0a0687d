"""The index of a sharded model, which says in which file each tensor is."""

import json
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pulse_cli.checkpoints.checkpoint import Segment
from pulse_cli.checkpoints.contents import FileRange, read_all
from pulse_cli.checkpoints.parses import Parses
from pulse_cli.formats import limits
from pulse_cli.formats.fields import MALFORMED, parse_json, typed
from pulse_cli.formats.layout import Spec

_INDEX = re.compile(r"(.*)\.(safetensors|bin)\.index(\.\w+)?\.json", re.DOTALL)


def is_index(path: str) -> bool:
    return _INDEX.fullmatch(path) is not None


def shard_name(path: str, number: int, count: int) -> str:
    return path.replace(".safetensors", f"-{number:05}-of-{count:05}.safetensors")


def index_text(shards: Mapping[str, Sequence[Spec]]) -> bytes:
    """As transformers writes it."""
    places = {spec.name: path for path, specs in shards.items() for spec in specs}
    total = sum(spec.size for specs in shards.values() for spec in specs)
    return (
        json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2, sort_keys=True).encode() + b"\n"
    )


def _homes_in(text: bytes) -> dict[str, Any]:
    homes: dict[str, Any] = parse_json(text.removeprefix(b"\xef\xbb\xbf"))["weight_map"]
    return homes


_INDEXES = Parses(_homes_in)


def _homes(path: str, index: list[Segment]) -> tuple[dict[str, Any], dict[str, str]]:
    """Each tensor's shard as the index spells it, and each such shard's path in the checkpoint."""
    limits.require(index[0].spec.size, limits.MANIFEST_BYTES, f"the size of {path}")
    content, folder = index[0].content, posixpath.dirname(path)
    text = read_all(content)
    homes = _INDEXES.of(content.file, text) if isinstance(content, FileRange) else _homes_in(text)
    return homes, {name: posixpath.normpath(posixpath.join(folder, typed(name, str))) for name in set(homes.values())}


def weight_map(path: str, index: list[Segment]) -> dict[str, str]:
    """Each tensor's shard, by its path in the checkpoint. Raises one of `fields.MALFORMED`."""
    homes, paths = _homes(path, index)
    return {tensor: paths[name] for tensor, name in homes.items()}


def shards_named_by(path: str, index: list[Segment]) -> set[str]:
    """Raises one of `fields.MALFORMED`."""
    _, paths = _homes(path, index)
    return set(paths.values())


def fault_of(error: Exception) -> str:
    """Why an index could not be read."""
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
    return str(error) if isinstance(error, ValueError) else "it has no weight_map from tensors to files"


def stale_files(files: dict[str, list[Segment]], present: Collection[str]) -> set[str]:
    """Each index that lacks shards and lies beside a model that loaders prefer, and what is left of its shards."""
    if not any(files.keys() & _preferred_to(path) for path in filter(is_index, files)):
        return set()
    stale, needed = set[str](), set[str]()
    for path in filter(is_index, files):
        try:
            shards = shards_named_by(path, files[path])
        except MALFORMED:
            continue
        preferred = files.keys() & _preferred_to(path)
        if preferred and not shards.issubset(present):
            stale |= {path, *shards} - preferred
        else:
            needed |= shards
    return (stale & files.keys()) - needed


def _preferred_to(index: str) -> set[str]:
    """transformers takes a whole file before an index, and safetensors before .bin."""
    stem, suffix, variant = typed(_INDEX.fullmatch(index), re.Match).groups("")
    preferred = {f"{stem}{variant}.{suffix}"}
    if suffix == "bin":
        twin = stem.removesuffix("pytorch_model") + "model" if Path(stem).name == "pytorch_model" else stem
        preferred |= {f"{twin}{variant}.safetensors", f"{twin}.safetensors.index{variant}.json"}
    return preferred
