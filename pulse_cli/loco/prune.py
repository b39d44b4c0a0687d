"""Deletes what the last rounds of a run do not need."""

import contextlib
import re
import time

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.loco import Delivery, Round
from pulse_cli.formats.records import unseal
from pulse_cli.ledger.results import PruneResult, delete
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.carry import Carry
from pulse_cli.loco.global_state import GlobalState
from pulse_cli.loco.open_round import last_buffers
from pulse_cli.loco.page_files import owner_of
from pulse_cli.loco.protocol import Fate, fate_of
from pulse_cli.loco.run import Run, delivery_key
from pulse_cli.pools import Threads, all_of
from pulse_cli.stores.backend import REQUESTS_AT_ONCE
from pulse_cli.stores.objects import DRAFT_SUFFIX


def prune_run(run: Run, keep_last: int, grace: float, dry_run: bool) -> PruneResult:
    # In this order, a listed shard is either named by its trainer's buffer, or settled by a round up to the head.
    listings = {folder: run.store.objects(folder) for folder in ("snapshots", "shards", "deliveries")}
    unsettled = [delivery for buffer in last_buffers(run).values() if buffer for delivery in buffer.deliveries]
    run.refresh()
    head = run.head()
    pending = [one for one in unsettled if one.last_round > head.number and fate_of(one, run) is Fate.PENDING]

    first_kept = _horizon(run, head, max(keep_last, run.settings().overlap + 1), grace)  # trainers start that far back
    kept = run.between(first_kept, head.number)
    deliveries = [*pending, *(delivery for merged in kept for delivery in merged.contributors)]
    owners = {*((merged.number, merged.id) for merged in kept), *(owner_of(one.shard.key) for one in deliveries)}
    spared = (run.start.template.key, *(delivery_key(one.round, one.trainer) for one in pending))

    def is_doomed(key: str) -> bool:
        """What belongs to the open round may be under way. A trainer keeps its own copy of a late shard."""
        if key.startswith(spared):
            return False
        if delivery := re.fullmatch(r"deliveries/(\d{10})-.+\.json" + DRAFT_SUFFIX, key):
            return int(delivery[1]) < first_kept and (not key.endswith(".json") or _is_delivery(run, key))
        owner = owner_of(key)
        return owner is not None and owner[0] <= head.number and owner not in owners

    sizes = {f"{folder}/{name}": size for folder, names in listings.items() for name, size in names.items()}
    if not dry_run and first_kept:
        run.horizons.advance(first_kept)
    keys = sorted(sizes)
    verdicts = all_of(is_doomed, keys, REQUESTS_AT_ONCE)
    doomed = {key: sizes[key] for key, goes in zip(keys, verdicts, strict=True) if goes}
    return delete(run.store, doomed, first_kept, head.number, dry_run)


def _is_delivery(run: Run, key: str) -> bool:
    """A trainer may have any name, so only the content tells its record from a file of the user's."""
    with contextlib.suppress(DamagedError):
        delivery = unseal(run.store.get(key) or b"", Delivery, run.store.label(key))
        return key == delivery_key(delivery.round, delivery.trainer)
    return False


def _horizon(run: Run, head: Round, keep_last: int, grace: float) -> int:
    """The newest round that has a sound snapshot, and after which lies all that must stay."""
    pruned_to, cutoff = run.first_kept, time.time() - grace
    merged = run.snapshot_for(max(head.number - keep_last + 1, 0))
    while merged.number > pruned_to:
        if merged.time <= cutoff and _is_sound(run, merged):
            return merged.number
        merged = run.snapshot_for(merged.number - 1)
    return pruned_to


def _is_sound(run: Run, merged: Round) -> bool:
    with contextlib.suppress(DamagedError), opened_cache(run, Threads(), use_cache=False) as cache:
        GlobalState(cache, merged, merged).verify()
        if merged.merged:
            Carry(cache, merged, merged).verify()
        return True
    return False
