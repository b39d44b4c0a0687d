from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.formats.errors import ConflictError
from pulse_cli.formats.stream import Version
from pulse_cli.patches.updates import Updated, folded
from pulse_cli.replicas.follower import PrunedError, Trip, fingerprint_in
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, Stream
from pulse_cli.torch.hosting import NOTHING, host
from pulse_cli.torch.loading import Load
from pulse_cli.torch.tensors import Weights, from_bits, to_tensor
from pulse_cli.waiting import NotYetError, wait_for
from pulse_cli.workers import Workers


class TensorUpdate(NamedTuple):
    """New values at flat indices, on the host. If `indices` is None, `values` is the whole tensor, flat."""

    name: str
    shape: tuple[int, ...]
    indices: torch.Tensor | None
    values: torch.Tensor


class Prepared:
    """A version that is downloaded, decoded and verified. It is void once another is prepared."""

    def __init__(self, version: Version, trip: Trip, news: Checkpoint, load: Load | None, done: Callable[[], None]):
        self.version, self.step, self.digest = version.number, version.step, version.weights
        self.downloaded_bytes = trip.downloaded_bytes
        self._news, self._load, self._done = news, load, done
        self._is_void = False

    def changes(self) -> Iterator[TensorUpdate]:
        """What differs from the version that was last committed, for an engine with a loader of its own."""
        self._check()
        for _, segment in self._news.segments():
            spec, content = segment.spec, segment.content
            if isinstance(content, Updated):
                indices, values, _ = content.sparse()
                if len(indices):
                    yield TensorUpdate(spec.name, spec.shape, torch.tensor(indices), from_bits(values.copy(), spec))
            elif spec.is_tensor and spec.size:
                yield TensorUpdate(spec.name, spec.shape, None, to_tensor(segment).view(-1))

    def commit(self) -> None:
        """Write the changes into the model, if one was given, and make this the subscriber's version."""
        self._check()
        if self._load:
            self._load.commit()
        self._done()

    def _check(self) -> None:
        if self._is_void:
            raise ConflictError(f"version {self.version} is void, since another was prepared after it")

    def _void(self) -> None:
        self._is_void, self._news, self._load = True, NOTHING, None


class Subscriber:
    """Keeps a model in memory at a stream's versions. It holds one copy of the checkpoint on the host."""

    def __init__(
        self, url: Url, *, trust: Keys = (), storage_options: StorageOptions | None = None, threads: int | None = None
    ) -> None:
        self._store, self._workers = open_store(url, storage_options), Workers(threads)
        self._stream, self._base = Stream(self._store, trust), NOTHING
        self._held: Version | None = None
        self._prepared: Prepared | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.close()

    @property
    def version(self) -> int | None:
        """The last that was committed."""
        return self._held.number if self._held else None

    @property
    def step(self) -> int | None:
        return self._held.step if self._held else None

    def sync(
        self, model: Weights, *, step: int | None = None, version: int | None = None, wait: float | None = None
    ) -> Prepared:
        """Bring the model to a version, by default the latest, in place. A failure leaves it as it was."""
        prepared = self.prepare(model, step=step, version=version, wait=wait)
        prepared.commit()
        return prepared

    def prepare(
        self,
        model: Weights | None = None,
        *,
        step: int | None = None,
        version: int | None = None,
        wait: float | None = None,
    ) -> Prepared:
        """All but the writes. The model may serve meanwhile, but must not change before the commit.

        `wait` is how many seconds the stream, step or version may take to appear.
        """
        if self._prepared:
            self._prepared._void()
        self._base = folded(self._base)  # here, and not in the pause
        target, hosted, trip = wait_for(lambda: self._fetch(step, version, wait is not None), wait, interval=0.5)

        def done() -> None:
            self._base, self._held = hosted, target

        load = None if model is None else Load(model, hosted, self._workers.threads)
        self._prepared = Prepared(target, trip, NOTHING if hosted is self._base else hosted, load, done)
        return self._prepared

    def _fetch(self, step: int | None, number: int | None, is_waiting: bool) -> tuple[Version, Checkpoint, Trip]:
        while True:
            target, held = (
                self._stream.select(step=step, number=number, known=self.version, is_waiting=is_waiting),
                self._held,
            )
            if held and (step, number) == (None, None) and held.stream == target.stream and held.number > target.number:
                raise NotYetError(f"{self._stream.url} is at version {target.number}, behind this subscriber")
            if self._base.expected == fingerprint_in(target):
                return target, self._base, Trip()
            try:
                return target, *host(self._stream, target, self._base, self._workers)
            except PrunedError:  # the head may have been pruned while we were on our way
                if self._stream.select(step=step, number=number) == target:
                    raise
