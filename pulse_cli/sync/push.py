import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Unpack

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import as_globs
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.cache import cache_folder
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.inputs.locating import Locator
from pulse_cli.inputs.reading import SaveReader
from pulse_cli.pools import Threads
from pulse_cli.replicas.bases import ReplicaBase
from pulse_cli.replicas.version_writer import PushResult, Rewind, VersionWriter
from pulse_cli.saves.gate import Gate
from pulse_cli.stores.opening import check_apart, open_store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.meta import checked_meta
from pulse_cli.streams.stream import Stream
from pulse_cli.streams.writer import StreamWriter
from pulse_cli.sync.options import PushOptions, model_view, refuse_unknown


def push(checkpoint: StrPath, url: Url, *, step: int | None = None, **options: Unpack[PushOptions]) -> PushResult:
    """Publish a checkpoint as the next version of a stream, which the first push creates.

    Without a `step`, it is the one that a trainer's save states, or else the head's plus one.
    `anchor_every=0` makes no anchor after the first.
    What must not be handed on raises InputError, unless one of the `allow` options names it.
    With `base`, such as hf://org/model, a new stream starts from that model, and gets no first anchor.
    `meta` is stored with the version, and `log` gives it back as text.
    A version of another stream, such as URL@41, brings its own step and meta, unless they are given.
    A `dry_run` does all but write to the store, and gives the result that the push would have.
    """
    setup = PushSetup(url, options)
    check_apart(checkpoint, url)
    with setup.locator() as locate:
        reader, place = setup.reader(locate), locate(checkpoint)
        target, left_out = reader.open(place)
        meta = setup.meta
        if named := locate.version_named(checkpoint):
            step = named.version.step if step is None else step
            meta = meta or checked_meta(named.version.meta, setup.gate)
        elif step is None:
            step = reader.step_of(place)
        with setup.publisher() as publisher:
            published = publisher.publish(target, step, Rewind.asked(setup.rewind), meta)
            return replace(published.result(), left_out=left_out)


class PushSetup:
    """What `push` and `watch` make of their options."""

    def __init__(self, url: Url, options: PushOptions) -> None:
        refuse_unknown(options, PushOptions)
        self._url, self._options, self._storage = url, options, options.get("storage_options")
        self._threads = Threads(options.get("threads"), options.get("progress"))
        self.rewind, self.is_dry = options.get("rewind", False), options.get("dry_run", False)
        self.gate = Gate(
            allow_files=options.get("allow_files", ()),
            allow_secrets=options.get("allow_secrets", ()),
            training_state=options.get("training_state", False),
            allow_missing=options.get("allow_missing", False),
            allow_nan=options.get("allow_nan", False),
            refuse_nan=options.get("refuse_nan", False),
        )
        self.meta = checked_meta(options.get("meta"), self.gate)

    def reader(self, locate: Locator) -> SaveReader:
        options, view = self._options, model_view(self._options, locate)
        include, exclude = as_globs(options.get("include", ())), as_globs(options.get("exclude", ()))
        cast, keep = options.get("cast"), as_globs(options.get("keep", ()))
        return SaveReader(cast, keep, include, exclude, self.gate, view, is_for_engines=True)

    def locator(self) -> Locator:
        trust, sign_key, threads = self._options.get("trust", ()), self._options.get("sign_key"), self._threads
        return Locator(self._storage, threads.count, self._url, trust=trust, sign_key=sign_key, progress=threads.report)

    def publisher(self) -> contextlib.AbstractContextManager[VersionWriter[Checkpoint]]:
        options, gate = self._options, self.gate
        anchor_every, sign_key, base = options.get("anchor_every"), options.get("sign_key"), options.get("base")
        return opened_publisher(
            self._url, self._storage, anchor_every, sign_key, self._threads, gate, base, self.is_dry
        )


@contextlib.contextmanager
def opened_publisher(
    url: Url,
    storage_options: StorageOptions | None,
    anchor_every: int | None,
    sign_key: StrPath | None,
    threads: Threads,
    gate: Gate,
    base: str | None = None,
    is_dry: bool = False,
) -> Iterator[VersionWriter[Checkpoint]]:
    """Its base is a copy in the cache, since trainers delete and overwrite theirs."""
    with open_store(url, storage_options) as store:
        writer = StreamWriter(Stream(store.rehearsal() if is_dry else store), anchor_every, sign_key, gate)
        copy = PulledFolder(cache_folder("bases", store), threads, keep_previous=False, keeps_edits=False)
        with VersionWriter(writer, ReplicaBase(writer, copy, threads, base), threads) as publisher:
            yield publisher
