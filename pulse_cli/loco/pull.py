from dataclasses import dataclass, replace

from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.following import Allegiance
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.stream import Identity
from pulse_cli.formats.wording import option
from pulse_cli.loco.buffers import Buffers, opened_buffers
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.global_weights import starting_weights
from pulse_cli.loco.run import Run
from pulse_cli.loco.starts import StartingPoint, next_start
from pulse_cli.pools import Progress, Threads
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys
from pulse_cli.waiting import NotYetError, patience, wait_for


@dataclass(frozen=True)
class LocoPullResult:
    """`digest` is that of the checkpoint in `dest`, as `inspect` shows it.

    `lookahead` is how many times its buffer a trainer starts ahead of the global weights. A trainer goes on
    from `round`, and the last `unmerged` rounds up to that one are guessed from its own shards.
    """

    url: str
    dest: str
    round: int
    digest: str
    updated: bool
    downloaded_bytes: int
    lookahead: float = 0.0
    unmerged: int = 0


def loco_pull(
    url: Url,
    dest: StrPath,
    *,
    round: int | None = None,
    wait: float | None = None,
    trainer: str | None = None,
    state: Url | None = None,
    reset_buffer: bool = False,
    trust: Keys = (),
    switch: bool = False,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> LocoPullResult:
    """Bring the folder `dest` to the global weights after a round, by default the last.

    With `trainer`, it gets the start of that trainer's next round instead, which `state` records for the push.
    `wait` is how many seconds the run or the round may take to appear.
    """
    if trainer is None and (state is not None or reset_buffer):
        raise InputError(f"{option('state')} and {option('reset_buffer')} need {option('trainer')}")
    pool = Threads(threads, progress)
    destination = PulledFolder(dest, pool, keep_previous=False)
    allegiance = Allegiance(destination, trust, switch=switch)
    with patience(wait), open_store(url, storage_options) as store:

        def attempt() -> LocoPullResult:
            run = Run(store, allegiance.keys)
            allegiance.check(run.id, run.url)
            if trainer is None:
                return _pull(run, StartingPoint.at(merged_round(run, round)), None, destination, allegiance, pool)
            with opened_buffers(run, trainer, state, storage_options) as buffers:
                start = next_start(buffers, None if round is None else merged_round(run, round), reset=reset_buffer)
                return _pull(run, start, buffers, destination, allegiance, pool)

        return replace(wait_for(attempt, wait), dest=str(dest))


def merged_round(run: Run, number: int | None) -> Round:
    if number is not None and number < 0:
        raise InputError(f"a round cannot be {number}")
    head = run.head()
    if number is not None and number > head.number:
        raise NotYetError(f"round {number} of {run.url} is not merged", detail=f"the last is {head.number}")
    return head if number is None else run.round(number)


def _pull(
    run: Run,
    start: StartingPoint,
    buffers: Buffers | None,
    destination: PulledFolder,
    allegiance: Allegiance,
    threads: Threads,
) -> LocoPullResult:
    handout, number, downloaded = start.handout, start.handout.round - 1, 0
    id = f"{start.base.id} {start.buffer.id} {handout.lookahead}" if start.buffer else start.base.id
    id += f" {handout.guessed} {handout.outer_lr} {handout.momentum}" if handout.guessed else ""
    identity = Identity(run.id, number, id, number)
    with destination.locked():
        allegiance.remember(run.id, run.url)
        if is_due := not _holds(destination, identity, threads):
            with opened_cache(run, threads) as cache:
                destination.stage(starting_weights(cache, start, buffers))
                destination.commit_as(identity)
                downloaded = cache.downloads.bytes_fetched + cache.snapshot_bytes
        if buffers:
            buffers.record(handout)
        with destination.pinned() as (_, receipt):
            digest = receipt.weights
    return LocoPullResult(
        run.url, destination.label, number, digest, is_due, downloaded, handout.lookahead, handout.ahead
    )


def _holds(destination: PulledFolder, identity: Identity, threads: Threads) -> bool:
    receipt = destination.receipt()
    if not receipt or receipt.identity != identity or not destination.looks_intact(receipt):
        return False
    files = destination.checkpoint()
    return files is not None and fingerprint_of(files, threads) == receipt.fingerprint
