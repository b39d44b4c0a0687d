import time

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.stream import Version
from pulse_cli.stores import objects
from pulse_cli.stores.results import PruneResult, delete
from pulse_cli.streams.routes import contested, doomed
from pulse_cli.streams.stream import Stream


def prune_stream(stream: Stream, keep_last: int, grace: float, dry_run: bool) -> PruneResult:
    head = stream.require_head()
    sizes = stream.store.objects("objects")
    first_kept = _horizon(stream, head, keep_last, grace)
    rivalled = (number for number in contested(sizes) if first_kept <= number <= head.number)
    winners = {place: key for number in rivalled for place, key in _winners(stream, number).items()}
    keys = doomed(sizes, first_kept, winners)
    if not dry_run and first_kept > 1:
        stream.horizons.advance(first_kept)
    return delete(stream.store, {key: sizes[key.partition("/")[2]] for key in keys}, first_kept, head.number, dry_run)


def _horizon(stream: Stream, head: Version, keep_last: int, grace: float) -> int:
    """The newest version that has a sound anchor, and after which lies all that must stay."""
    pruned_to, cutoff = max(stream.horizons.first_kept(), 1), time.time() - grace
    for version in stream.history(head, pruned_to):
        # A version that is younger than the grace period keeps the one before it, which may be in use.
        if version.number <= head.number - keep_last + 1 and version.time <= cutoff:
            anchor = stream.anchor_of(version)
            if anchor and (version.number == pruned_to or objects.is_sound(stream.store, anchor)):
                return version.number
    return pruned_to


def _winners(stream: Stream, number: int) -> dict[tuple[int, str], str]:
    try:
        version = stream.versions.get(number)
        anchor = stream.anchor_of(version)
    except DamagedError:
        return {}
    named = {"patch": version.patch, "anchor": anchor}
    return {(number, kind): stored.key for kind, stored in named.items() if stored}
