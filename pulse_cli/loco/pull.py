from dataclasses import dataclass
from functools import partial

from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.loco import TRAINER_DTYPES, Round
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.global_weights import global_weights
from pulse_cli.loco.run import Run
from pulse_cli.replicas.replica import Identity
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.waiting import NotYetError, patience, wait_for
from pulse_cli.workers import Progress, Workers


@dataclass(frozen=True)
class LocoPullResult:
    """`digest` is that of the checkpoint in `dest`, as `inspect` shows it."""

    url: str
    dest: str
    round: int
    digest: str
    updated: bool
    downloaded_bytes: int


def loco_pull(
    url: Url,
    dest: StrPath,
    *,
    round: int | None = None,
    wait: float | None = None,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> LocoPullResult:
    """Bring the folder `dest` to the global weights after a round, by default the last.

    `wait` is how many seconds the run or the round may take to appear.
    """
    workers = Workers(threads, progress)
    destination = PulledFolder(dest, workers, keep_previous=False)
    with patience(wait), open_store(url, storage_options) as store:
        run, target = wait_for(partial(merged_round, store, round), wait)
        identity, downloaded = Identity(run.id, target.number, target.id, target.number), 0
        with destination.locked():
            if is_due := not _holds(destination, identity, workers):
                with opened_cache(run, workers) as cache:
                    weights = global_weights(cache, target, TRAINER_DTYPES[run.start.trainer_dtype])
                    destination.stage(weights)
                    destination.commit_as(identity)
                    downloaded = cache.downloads.bytes_fetched + cache.snapshot_bytes
            with destination.pinned() as (_, receipt):
                return LocoPullResult(run.url, str(dest), target.number, receipt.weights, is_due, downloaded)


def merged_round(store: Store, number: int | None) -> tuple[Run, Round]:
    if number is not None and number < 0:
        raise InputError(f"a round cannot be {number}")
    run = Run(store)
    head = run.head()
    if number is not None and number > head.number:
        raise NotYetError(f"round {number} of {run.url} is not merged", detail=f"the last is {head.number}")
    return run, head if number is None else run.round(number)


def _holds(destination: PulledFolder, identity: Identity, workers: Workers) -> bool:
    receipt = destination.receipt()
    if not receipt or receipt.identity != identity or not destination.looks_intact(receipt):
        return False
    files = destination.checkpoint()
    return files is not None and fingerprint_of(files, workers) == receipt.fingerprint
