"""The keyword arguments that a single push or pull shares with its service."""

from collections.abc import Iterable, Mapping
from typing import TypedDict

from pulse_cli.checkpoints.listing import Globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import AsModel
from pulse_cli.pools import Progress
from pulse_cli.stores.urls import StorageOptions
from pulse_cli.streams.meta import Meta
from pulse_cli.streams.stream import Keys


class _Common(TypedDict, total=False):
    storage_options: StorageOptions | None
    threads: int | None
    progress: Progress | None
    trust: Keys  # in a push, of a version that is its source
    as_model: bool  # in a pull, these three are of the seed
    files: StrPath | None
    model: str | None


class PushOptions(_Common, total=False):
    """Of `push` and `watch`."""

    anchor_every: int | None
    rewind: bool
    dry_run: bool
    meta: Meta | None
    base: str | None
    cast: str | None
    keep: Globs
    include: Globs
    exclude: Globs
    training_state: bool
    allow_files: Globs
    allow_secrets: Globs
    allow_missing: bool
    allow_nan: bool
    refuse_nan: bool
    sign_key: StrPath | None


class PullOptions(_Common, total=False):
    """Of `pull` and `follow`."""

    tag: str | None
    seed: StrPath | None
    check: str | None
    on_update: str | None
    engines: str | Iterable[str]
    max_paused: int
    audit_every: int | None
    hook_timeout: float
    report: str | None
    in_place: bool
    switch: bool


def model_view(options: _Common, locate: Locator) -> AsModel:
    return AsModel.of(options.get("as_model", False), options.get("files"), options.get("model"), locate)


def refuse_unknown(options: Mapping[str, object], kind: type[_Common]) -> None:
    """As Python does for a plain keyword, since a mistyped `trust` must not be ignored."""
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
