from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from pulse_cli import staging
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.stream import Horizon, StoredObject, Version
from pulse_cli.ledger.results import StoreCheck, raise_problems
from pulse_cli.patches.chain import Chain
from pulse_cli.patches.rebuilding import rebuild
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import NOTHING, Receipt
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.objects import read_through
from pulse_cli.streams.objects import patch_in
from pulse_cli.streams.public_bases import open_base
from pulse_cli.streams.stream import Stream


def verify_stream(stream: Stream, deep: bool, threads: Threads) -> StoreCheck:
    """Every kept record and object is read and hashed. `deep` also decodes them, in a temporary folder."""
    head, horizon = stream.require_head(), stream.horizons.current()
    kept = [number for number in range(horizon.oldest_kept, head.number + 1) if horizon.keeps(number)]
    problems = list(_problems_of_tags(stream, head, horizon))
    with staging.workspace() as folder:
        check = _Rebuilder(stream, folder, threads).check if deep else partial(_hash, stream)
        parent: Version | None = None  # the version before, if it can be rebuilt
        for place, number in enumerate(kept):
            if place % 64 == 0:
                stream.versions.prefetch(kept[place : place + 64])
            parent, found = _check_version(stream, horizon, number, parent, check)
            problems += [f"version {number}: {problem}" for problem in found]

    if (now := stream.horizons.current()) != horizon and problems:
        return verify_stream(stream, deep, threads)  # a prune ran meanwhile
    raise_problems(stream.url, problems)
    earlier = sum(number < now.first_kept and now.keeps(number) for number in kept)
    return StoreCheck("stream", stream.url, max(now.first_kept, 1), head.number, deep, earlier)


def _problems_of_tags(stream: Stream, head: Version, horizon: Horizon) -> Iterator[str]:
    try:
        for name in stream.tags().tags:
            if not horizon.keeps(stream.tagged(name, head)[0].number):
                yield f"the version of the tag {name} was pruned"
    except DamagedError as error:
        yield str(error)


ObjectCheck = Callable[[StoredObject, Version, bool], None]
"""Takes an object, the version that it gives, and whether what it applies to has been checked."""


def _check_version(
    stream: Stream, horizon: Horizon, number: int, parent: Version | None, check: ObjectCheck
) -> tuple[Version | None, list[str]]:
    try:
        version = stream.versions.get(number)
        anchor = stream.anchor_of(version) if horizon.keeps_anchor(number) else version.anchor
    except DamagedError as error:
        return None, [str(error)]
    problems, is_reachable = [], False
    follows = bool(version.base) or (parent is not None and parent.id == version.parent)
    for stored in dict.fromkeys(filter(None, (version.patch, anchor))):
        try:
            check(stored, version, follows or stored == anchor)
            is_reachable |= follows or stored == anchor
        except (DamagedError, WrongBaseError) as error:
            problems.append(str(error))
    return (version, problems) if is_reachable else (None, problems or ["no chain of patches leads to it"])


def _hash(stream: Stream, stored: StoredObject, version: Version, is_applicable: bool) -> None:
    read_through(stream.store, stored)


class _Rebuilder:
    def __init__(self, stream: Stream, folder: Path, threads: Threads) -> None:
        self._stream, self._threads = stream, threads
        self._copy = PulledFolder(folder / "copy", threads, keep_previous=False)
        self._downloads = Downloads(stream.store, folder / "downloads", threads.report)

    def check(self, stored: StoredObject, version: Version, is_applicable: bool) -> None:
        self._downloads.keep_only([])
        patch = patch_in(self._stream.store, stored, version, self._downloads.fetch([stored])[0])
        if is_applicable:
            with self._copy.locked():
                base = self._copy.checkpoint() if patch.manifest.base else None
                if version.base and patch.manifest.base:
                    base = open_base(version.base)
                rebuild(base or NOTHING, Chain.of(patch), self._copy, self._threads)
                self._copy.commit(Receipt.of(version))
