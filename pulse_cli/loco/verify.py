"""Checks a run for damage."""

import contextlib
from collections.abc import Iterator

from pulse_cli.checkpoints.hashing import scan
from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.loco import Round
from pulse_cli.ledger.results import StoreCheck, raise_problems
from pulse_cli.loco.cache import RunCache, opened_cache
from pulse_cli.loco.carry import Carry, stored_carry
from pulse_cli.loco.global_state import GlobalState
from pulse_cli.loco.merged_shard import check_merged_shard
from pulse_cli.loco.run import Run
from pulse_cli.pools import Threads
from pulse_cli.stores.objects import read_through


def verify_run(run: Run, deep: bool, threads: Threads) -> StoreCheck:
    """Every kept record, shard and snapshot is read and hashed. `deep` also merges every round again."""
    head, first_kept, problems = run.head().number, run.first_kept, list[str]()

    @contextlib.contextmanager
    def noting(what: str) -> Iterator[None]:
        try:
            yield
        except (DamagedError, WrongBaseError) as error:
            problems.append(f"{what}: {error}")

    with noting("the settings"):
        run.settings()
    with opened_cache(run, threads, use_cache=False) as cache:
        scan(cache.model.template, threads, "verify")
        for number in range(first_kept, head + 1):
            with noting(f"round {number}"):
                _verify_round(cache, run.round(number), is_first=number == first_kept, deep=deep)
    if problems and run.horizons.first_kept() != first_kept:
        run.refresh()  # a prune ran meanwhile
        return verify_run(run, deep, threads)
    raise_problems(run.url, problems)
    return StoreCheck("run", run.url, first_kept, head, deep)


def _verify_round(cache: RunCache, merged: Round, *, is_first: bool, deep: bool) -> None:
    run = cache.run
    for stored in dict.fromkeys([*(delivery.shard for delivery in merged.contributors), *merged.downloads]):
        read_through(run.store, stored)
    origins = [merged] if merged.has_snapshot else []
    if not is_first and merged.contributors and (deep or merged.number == run.head().number):
        origins.append(run.snapshot_for(merged.number - 1))
    for origin in origins:
        GlobalState(cache, origin, merged).verify()
        if merged.merged and origin == merged:
            Carry(cache, merged, merged).verify()
        elif merged.merged:
            base = run.round(merged.number - 1)
            check_merged_shard(cache, stored_carry(cache, origin, base), base, merged, merged.merged)
    if merged.has_snapshot:
        cache.downloads.keep_only([run.start.template])
