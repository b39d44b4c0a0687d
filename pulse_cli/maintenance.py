"""The verbs that take a patch, a stream or a run alike, and find out which it is."""

import contextlib
import os

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.files.verify import PatchCheck, verify_patch
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.ledger.results import PruneResult, StoreCheck
from pulse_cli.loco.log import run_log
from pulse_cli.loco.prune import prune_run
from pulse_cli.loco.run import Run
from pulse_cli.loco.verify import verify_run
from pulse_cli.patches.locations import Location, local_path, names_patch
from pulse_cli.pools import Progress, Threads
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions, Url, split_selector
from pulse_cli.streams.log import Log, stream_log
from pulse_cli.streams.prune import prune_stream
from pulse_cli.streams.stream import Keys, Stream
from pulse_cli.sync.verify import verify_stream
from pulse_cli.waiting import NotYetError


def verify(
    subject: Location,
    base: StrPath | None = None,
    *,
    deep: bool = False,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> PatchCheck | StoreCheck:
    """Check a patch, a stream or a run. What is wrong is raised.

    With a `base`, a patch is applied and nothing is written. With `deep`, each kept version or round is rebuilt.
    """
    pool, path = Threads(threads, progress), local_path(subject)
    if (
        base is None
        and isinstance(subject, str | os.PathLike)
        and (path.is_dir() if path else not names_patch(subject))
    ):
        with open_store(subject, storage_options) as store:
            if Run.exists_in(store):
                return verify_run(Run(store, trust), deep, pool)
            with contextlib.suppress(*(() if path or deep or trust else (NotYetError,))):
                return verify_stream(Stream(store, trust), deep, pool)
    if (trust and not (base and split_selector(base))) or (deep and base is None):
        raise InputError(
            f"{option('deep')} and {option('trust')} are for streams and runs",
            hint=f"{option('base')} gives a patch a full dry run",
        )
    return verify_patch(subject, base, trust, storage_options, pool)


def log(url: Url, *, last: int | None = None, trust: Keys = (), storage_options: StorageOptions | None = None) -> Log:
    """The history of a stream or a run, or only its `last` versions or rounds. That of a run is a RunLog."""
    if last is not None and last < 1:
        raise InputError(f"{option('last')} must be 1 or more")
    with open_store(url, storage_options) as store:
        return run_log(Run(store, trust), last) if Run.exists_in(store) else stream_log(Stream(store, trust), last)


def prune(
    url: Url,
    *,
    keep_last: int,
    keep_every: int | None = None,
    drop_thin: bool = False,
    grace: float = 3600.0,
    dry_run: bool = False,
    storage_options: StorageOptions | None = None,
) -> PruneResult:
    """Delete what neither the last versions or rounds need, nor those current within `grace` seconds.

    With `keep_every`, a stream also keeps a thin history: the versions whose steps are multiples of that number.
    The stream remembers it for later prunes, and only `drop_thin` lets go of what has been kept.
    """
    if keep_last < 1 or grace < 0:
        raise InputError(f"{option('keep_last')} must be 1 or more, and {option('grace')} cannot be negative")
    if keep_every is not None and not (type(keep_every) is int and 1 <= keep_every < 1 << 62):
        hint = f"give a number of steps; {option('drop_thin', True)} ends a thin history"
        raise InputError(f"{option('keep_every')} cannot be {keep_every}", hint=hint)
    with open_store(url, storage_options) as store:
        if not Run.exists_in(store):
            return prune_stream(Stream(store), keep_last, grace, dry_run, keep_every=keep_every, drop_thin=drop_thin)
        if keep_every or drop_thin:
            hint = f"a merge with {option('publish')} puts each round on a stream, which can keep one"
            raise InputError(f"{store.url} is a LoCo run, and a run keeps no thin history", hint=hint)
        return prune_run(Run(store), keep_last, grace, dry_run)
