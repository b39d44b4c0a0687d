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
from pulse_cli.stores.opening import check_apart
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.meta import checked_meta
from pulse_cli.streams.stream import opened_stream
from pulse_cli.streams.writer import StreamWriter
from pulse_cli.sync.options import PushOptions, model_view, refuse_unknown


def push(checkpoint: StrPath, url: Url, *, step: int | None = None, **options: Unpack[PushOptions]) -> PushResult:
    """Publish a checkpoint as the next version of a stream, which the first push creates.

    Without a `step`, it is the one that a trainer's save states, or else the head's plus one.
    `anchor_every=0` makes no anchor after the first.
    What must not be handed on raises InputError, unless one of the `allow` options names it.
    With `base`, such as hf://org/model, a new stream starts from that model, and gets no first anchor.
    `meta` is stored with the version, and `log` gives it back as text.
    """
    setup = PushSetup(url, options)
    check_apart(checkpoint, url)
    with setup.locator() as locate:
        reader, place = setup.reader(locate), locate(checkpoint)
        target, left_out = reader.open(place)
        step = reader.step_of(place) if step is None else step
        with setup.publisher() as publisher:
            published = publisher.publish(target, step, Rewind.asked(setup.rewind), setup.meta)
            return replace(published.result(), left_out=left_out)


class PushSetup:
    """What `push` and `watch` make of their options."""

    def __init__(self, url: Url, options: PushOptions) -> None:
        refuse_unknown(options, PushOptions)
        self._url, self._options, self._storage = url, options, options.get("storage_options")
        self._threads = Threads(options.get("threads"), options.get("progress"))
        self.rewind = options.get("rewind", False)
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
        return Locator(self._storage, self._threads.count, beside=self._url)

    def publisher(self) -> contextlib.AbstractContextManager[VersionWriter[Checkpoint]]:
        options, gate = self._options, self.gate
        anchor_every, sign_key, base = options.get("anchor_every"), options.get("sign_key"), options.get("base")
        return opened_publisher(self._url, self._storage, anchor_every, sign_key, self._threads, gate, base)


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
