"""Checks a run for damage, and deletes what its last rounds do not need."""

import contextlib
import re
import time
from collections.abc import Iterator
from functools import partial

from pulse_cli.checkpoints.hashing import scan
from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.loco import Round
from pulse_cli.loco.local import Local, opened_local
from pulse_cli.loco.run import Run
from pulse_cli.loco.shelf import owner_of
from pulse_cli.loco.state import State
from pulse_cli.stores.objects import read_through
from pulse_cli.stores.results import PruneResult, StoreCheck, delete, raise_problems
from pulse_cli.workers import Workers


def verify_run(run: Run, deep: bool, workers: Workers) -> StoreCheck:
    """Every kept record, shard and snapshot is read and hashed. `deep` also replays every round."""
    head, first_kept, problems = run.head().number, run.horizons.first_kept(), list[str]()

    @contextlib.contextmanager
    def noting(what: str) -> Iterator[None]:
        try:
            yield
        except (DamagedError, WrongBaseError) as error:
            problems.append(f"{what}: {error}")

    with noting("the settings"):
        run.settings()
    with opened_local(run, workers, use_cache=False) as local:
        scan(local.model.template, workers, "verify")
        for number in range(first_kept, head + 1):
            with noting(f"round {number}"):
                _verify_round(local, run.round(number), is_first=number == first_kept, deep=deep)
    if problems and run.horizons.first_kept() != first_kept:
        return verify_run(run, deep, workers)  # a prune ran meanwhile
    raise_problems(run.url, problems)
    return StoreCheck("run", run.url, first_kept, head, deep)


def _verify_round(local: Local, merged: Round, *, is_first: bool, deep: bool) -> None:
    run = local.run
    for delivery in merged.contributors:
        read_through(run.store, delivery.shard)
    origins = [merged] if merged.has_snapshot else []
    if not is_first and (deep or merged.number == run.head().number):
        origins.append(run.round(run.round(merged.number - 1).snapshot_round))
    for origin in origins:
        State(local, origin, False, merged).verify()
    if merged.has_snapshot:
        local.downloads.keep_only([run.start.template])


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
    return delete(
        run.store,
        {key: size for key, size in sorted(sizes.items()) if is_doomed(key)},
        first_kept,
        head.number,
        dry_run,
    )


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
    merged = run.round(run.round(max(head.number - keep_last + 1, 0)).snapshot_round)
    while merged.number > pruned_to:
        if merged.time <= cutoff and _is_sound(run, merged):
            return merged.number
        merged = run.round(run.round(merged.number - 1).snapshot_round)
    return pruned_to


def _is_sound(run: Run, merged: Round) -> bool:
    with contextlib.suppress(DamagedError), opened_local(run, Workers(), use_cache=False) as local:
        State(local, merged, False, merged).verify()
        return True
    return False
