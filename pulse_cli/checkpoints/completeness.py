"""Whether a folder holds a whole model: all its shards, and any weights at all."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path

from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.checkpoints.file_types import WEIGHT_SUFFIXES
from pulse_cli.formats import limits
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.fields import MALFORMED, parse_json, typed
from pulse_cli.formats.wording import option

_NUMBERED_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.\w+)", re.DOTALL)
_SIDE_SUFFIXES = (".json", ".txt", ".md", ".jinja", ".model", ".py", ".yaml", ".tiktoken")


def _hint() -> str:
    return f"wait until it is saved, or go on without it by {option('allow_missing', True)}"


def is_index(path: str) -> bool:
    return re.search(r"\.(safetensors|bin)\.index(\.\w+)?\.json$", path) is not None


def shards_named_by(path: str, index: list[Segment]) -> set[str]:
    """Raises one of `fields.MALFORMED`."""
    limits.require(index[0].spec.size, limits.MANIFEST_BYTES, f"the size of {path}")
    names = set(parse_json(read_all(index[0].content).removeprefix(b"\xef\xbb\xbf"))["weight_map"].values())
    return {posixpath.normpath(posixpath.join(posixpath.dirname(path), typed(name, str))) for name in names}


def check_shards(checkpoint: Checkpoint, present: Collection[str]) -> None:
    """`present` also has the files that a glob left out: those are absent on purpose."""
    for path in filter(is_index, checkpoint.files):
        shown = Path(checkpoint.label, path)
        try:
            missing = shards_named_by(path, checkpoint.files[path]).difference(present)
        except MALFORMED:
            raise InputError(f"{shown} is cut off, or is no index of shards", hint=_hint()) from None
        if missing:
            raise InputError(f"{shown} names a shard that is missing: {min(missing)}", hint=_hint())

    numbered = filter(None, map(_NUMBERED_SHARD.fullmatch, checkpoint.files))
    for stem, tail, count in sorted({(shard[1], shard[3], int(shard[4])) for shard in numbered}):
        first = 0 if f"{stem}00000{tail}" in present else 1
        for number in range(first, first + count):
            if (name := f"{stem}{number:05}{tail}") not in present:
                raise InputError(f"a shard of {checkpoint.label} is missing: {name}", hint=_hint())


def may_hold_weights(path: str, size: int) -> bool:
    is_large_and_unknown = size > 1 << 16 and not path.endswith(_SIDE_SUFFIXES)
    return path.endswith(WEIGHT_SUFFIXES) or is_large_and_unknown


def check_has_weights(checkpoint: Checkpoint) -> None:
    for path, segment in checkpoint.segments():
        if segment.spec.is_tensor or may_hold_weights(path, segment.spec.size):
            return
    raise InputError(f"{checkpoint.label} holds no weights", detail=f"it has only {', '.join(checkpoint.files)[:200]}")
