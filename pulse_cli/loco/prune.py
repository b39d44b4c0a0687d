"""Deletes what the last rounds of a run do not need."""

import contextlib
import re
import time
from functools import partial

from pulse_cli.formats.errors import DamagedError
from pulse_cli.formats.loco import Round
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.global_state import GlobalState
from pulse_cli.loco.page_files import owner_of
from pulse_cli.loco.run import Run
from pulse_cli.stores.results import PruneResult, delete
from pulse_cli.workers import Workers


def prune_run(run: Run, keep_last: int, grace: float, dry_run: bool) -> PruneResult:
    head = run.head()
    listings = {folder: run.store.objects(folder) for folder in ("snapshots", "shards", "deliveries")}
    first_kept = _horizon(run, head, keep_last, grace)
    kept = [run.round(first_kept), *run.rounds.get_all(range(first_kept + 1, head.number + 1))]
    needed = {(merged.number, merged.id) for merged in kept}
    needed |= {owner_of(d.shard.key.partition("/")[2]) or (0, "") for merged in kept for d in merged.contributors}
    is_doomed = partial(_is_doomed, run.start.template.key, needed, first_kept, head.number)
    sizes = {f"{folder}/{name}": size for folder, names in listings.items() for name, size in names.items()}
    if not dry_run and first_kept:
        run.horizons.advance(first_kept)
    doomed = {key: size for key, size in sorted(sizes.items()) if is_doomed(key)}
    return delete(run.store, doomed, first_kept, head.number, dry_run)


def _is_doomed(template: str, needed: set[tuple[int, str]], first_kept: int, head: int, key: str) -> bool:
    """What belongs to the open round may be under way. A trainer keeps its own copy of a late shard."""
    folder, _, name = key.partition("/")
    if folder == "deliveries":
        return bool(re.match(r"\d{10}-", name)) and int(name[:10]) < first_kept
    owner = owner_of(name)
    return owner is not None and owner[0] <= head and owner not in needed and not key.startswith(template)


def _horizon(run: Run, head: Round, keep_last: int, grace: float) -> int:
    """The newest round that has a sound snapshot, and after which lies all that must stay."""
    pruned_to, cutoff = run.horizons.first_kept(), time.time() - grace
    merged = run.snapshot_for(max(head.number - keep_last + 1, 0))
    while merged.number > pruned_to:
        if merged.time <= cutoff and _is_sound(run, merged):
            return merged.number
        merged = run.snapshot_for(merged.number - 1)
    return pruned_to


def _is_sound(run: Run, merged: Round) -> bool:
    with contextlib.suppress(DamagedError), opened_cache(run, Workers(), use_cache=False) as cache:
        GlobalState(cache, merged, merged).verify()
        return True
    return False
