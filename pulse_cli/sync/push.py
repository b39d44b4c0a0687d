import contextlib
from collections.abc import Iterator
from dataclasses import replace

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.cache import cache_folder
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.pools import Progress, Threads
from pulse_cli.replicas.bases import ReplicaBase
from pulse_cli.replicas.version_writer import PushResult, Rewind, VersionWriter
from pulse_cli.saves.gate import Gate
from pulse_cli.saves.reading import SaveReader
from pulse_cli.stores.locating import Locator
from pulse_cli.stores.placement import check_apart
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import opened_stream
from pulse_cli.streams.writer import StreamWriter


def push(
    checkpoint: StrPath,
    url: Url,
    *,
    step: int | None = None,
    anchor_every: int | None = None,
    rewind: bool = False,
    cast: str | None = None,
    keep: Globs = (),
    include: Globs = (),
    exclude: Globs = (),
    training_state: bool = False,
    allow_missing: bool = False,
    allow_files: Globs = (),
    allow_secrets: Globs = (),
    allow_nan: bool = False,
    refuse_nan: bool = False,
    sign_key: StrPath | None = None,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    base: str | None = None,
) -> PushResult:
    """Publish a checkpoint as the next version of a stream, which the first push creates.

    Without a `step`, it is the head's plus one. `anchor_every=0` makes no anchor after the first.
    What must not be handed on raises InputError, unless one of the `allow` options names it.
    With `base`, such as hf://org/model, a new stream starts from that model, and gets no first anchor.
    """
    pool = Threads(threads, progress)
    gate = Gate(allow_files, allow_secrets, training_state, allow_missing, allow_nan, refuse_nan)
    reading = SaveReader(cast, as_globs(keep), as_globs(include), as_globs(exclude), gate)
    check_apart(checkpoint, url)
    with Locator(storage_options, pool.count, beside=url) as locate:
        target, left_out = reading.open(locate(checkpoint))
        with opened_publisher(url, storage_options, anchor_every, sign_key, pool, gate, base) as publisher:
            return replace(publisher.publish(target, step, Rewind.asked(rewind)).result(), left_out=left_out)


@contextlib.contextmanager
def opened_publisher(
    url: Url,
    storage_options: StorageOptions | None,
    anchor_every: int | None,
    sign_key: StrPath | None,
    threads: Threads,
    gate: Gate,
    base: str | None = None,
) -> Iterator[VersionWriter[Checkpoint]]:
    """Its base is a copy in the cache, since trainers delete and overwrite theirs."""
    with opened_stream(url, storage_options) as stream:
        writer = StreamWriter(stream, anchor_every, sign_key, gate)
        copy = PulledFolder(cache_folder("bases", stream.store), threads, keep_previous=False, keeps_edits=False)
        with VersionWriter(writer, ReplicaBase(writer, copy, threads, base), threads) as publisher:
            yield publisher
