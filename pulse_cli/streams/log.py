from collections.abc import Iterator
from dataclasses import dataclass

from pulse_cli.formats.paths import is_bookkeeping
from pulse_cli.formats.stream import NonFinite, Version
from pulse_cli.stores.ledger import timestamp
from pulse_cli.stores.store import Store
from pulse_cli.streams.stream import Stream

_DEEPEST_SEARCH = 3
_WIDEST_SEARCH = 1000


@dataclass(frozen=True)
class VersionInfo:
    """`saved_bytes` is what a follower did not download, against a copy of the checkpoint."""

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


@dataclass(frozen=True)
class StreamInfo:
    name: str
    version: int
    step: int
    time: str


@dataclass(frozen=True)
class Log:
    """The `versions` of a stream, oldest first; or the `streams` under a prefix."""

    url: str
    versions: list[VersionInfo]
    streams: list[StreamInfo]
    saved_bytes: int


def stream_log(stream: Stream, last: int | None) -> Log:
    if (head := stream.head()) is None:
        if streams := list(_streams_under(stream.store, "", _DEEPEST_SEARCH)):
            return Log(stream.url, [], streams, 0)
        head = stream.require_head()
    first, first_kept = max(head.number - (last or head.number), 0) + 1, stream.horizons.first_kept()
    versions = [_described(stream, v, first_kept) for v in stream.versions.get_all(range(first, head.number + 1))]
    return Log(stream.url, versions, [], sum(version.saved_bytes for version in versions))


def _described(stream: Stream, version: Version, first_kept: int) -> VersionInfo:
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
        pruned=version.number < first_kept,
        non_finite=version.non_finite,
    )


def _streams_under(store: Store, prefix: str, depth: int) -> Iterator[StreamInfo]:
    for name in sorted(store.folders())[:_WIDEST_SEARCH]:
        if is_bookkeeping(name) or name in ("", ".", ".."):
            continue
        if head := Stream(store.under(name)).head():
            yield StreamInfo(prefix + name, head.number, head.step, timestamp(head.time))
        elif depth > 1:
            yield from _streams_under(store.under(name), f"{prefix}{name}/", depth - 1)
