from collections.abc import Iterator
from dataclasses import dataclass, field

from pulse_cli.formats.paths import is_bookkeeping
from pulse_cli.formats.stream import Horizon, NonFinite, Tags, Version
from pulse_cli.ledger.ledger import timestamp
from pulse_cli.stores.store import Store
from pulse_cli.streams.routes import abandoned_among
from pulse_cli.streams.stream import Stream

_DEEPEST_SEARCH = 3
_WIDEST_SEARCH = 1000


@dataclass(frozen=True)
class VersionInfo:
    """`saved_bytes` is what a follower did not download, against a copy of the checkpoint.

    A `rewind` is a version that has gone back, and it `restores` an earlier one if it is a rollback. What it has
    gone back past is `abandoned`. `base` is the public model that the first patch applies to.
    """

    version: int
    step: int
    time: str
    digest: str
    target_bytes: int
    patch_bytes: int | None
    anchor_bytes: int | None
    density: float
    saved_bytes: int
    pruned: bool
    non_finite: NonFinite | None = None
    tags: list[str] = field(default_factory=list)
    rewind: bool = False
    restores: int | None = None
    abandoned: bool = False
    base: str | None = None
    meta: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class StreamInfo:
    name: str
    version: int
    step: int
    time: str


@dataclass(frozen=True)
class Log:
    """The `versions` of a stream, oldest first; or the `streams` under a prefix. A rollback may have `held` it."""

    url: str
    versions: list[VersionInfo]
    streams: list[StreamInfo]
    saved_bytes: int
    held: bool = field(default=False, kw_only=True)
    keep_every: int | None = field(default=None, kw_only=True)  # prune keeps the steps that are multiples of it


def stream_log(stream: Stream, last: int | None) -> Log:
    if (head := stream.head()) is None:
        if streams := list(_streams_under(stream.store, "", _DEEPEST_SEARCH)):
            return Log(stream.url, [], streams, 0)
        head = stream.require_head()
    records = stream.versions.get_all(range(max(head.number - (last or head.number), 0) + 1, head.number + 1))
    horizon, tags, abandoned = stream.horizons.current(), stream.tags(), abandoned_among(records)
    versions = [_described(stream, v, horizon, tags, is_abandoned=v.number in abandoned) for v in records]
    saved_bytes, every = sum(version.saved_bytes for version in versions), horizon.thin.every if horizon.thin else None
    return Log(stream.url, versions, [], saved_bytes, held=stream.is_held(head), keep_every=every)


def _described(stream: Stream, version: Version, horizon: Horizon, tags: Tags, *, is_abandoned: bool) -> VersionInfo:
    anchor = stream.anchor_of(version)
    sent = version.patch or anchor
    return VersionInfo(
        version=version.number,
        step=version.step,
        time=timestamp(version.time),
        digest=version.weights,
        target_bytes=version.size,
        patch_bytes=version.patch.size if version.patch else None,
        anchor_bytes=anchor.size if anchor else None,
        density=version.changed / max(version.elements, 1),
        saved_bytes=version.size - (sent.size if sent else 0),
        pruned=not horizon.keeps(version.number),
        non_finite=version.non_finite,
        tags=sorted(name for name, tag in tags.tags.items() if tag.id == version.id),
        rewind=version.run_start == version.number > 1 and bool(version.changed or version.restores),
        restores=version.restores,
        abandoned=is_abandoned,
        base=version.base.url if version.base else None,
        meta=version.meta,
    )


def _streams_under(store: Store, prefix: str, depth: int) -> Iterator[StreamInfo]:
    for name in sorted(store.folders())[:_WIDEST_SEARCH]:
        if is_bookkeeping(name) or name in ("", ".", ".."):
            continue
        if head := Stream(store.under(name)).head():
            yield StreamInfo(prefix + name, head.number, head.step, timestamp(head.time))
        elif depth > 1:
            yield from _streams_under(store.under(name), f"{prefix}{name}/", depth - 1)
