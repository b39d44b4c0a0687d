import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import torch
import torch.distributed as dist

from pulse_cli.formats.errors import ConflictError
from pulse_cli.patches.updates import Updated
from pulse_cli.pools import Threads
from pulse_cli.replicas.replica import NOTHING
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, Stream
from pulse_cli.torch.receiver import Arrival, Choice, Receiver
from pulse_cli.torch.team import Team
from pulse_cli.weights.tensors import Weights, from_bits, local_part, to_tensor


class TensorUpdate(NamedTuple):
    """New values at flat indices, on the host. If `indices` is None, `values` is the whole tensor, flat."""

    name: str
    shape: tuple[int, ...]
    indices: torch.Tensor | None
    values: torch.Tensor


class Prepared:
    """A version that is downloaded, decoded and verified. It is void once another is prepared."""

    def __init__(self, arrival: Arrival, done: Callable[[], None]):
        version = arrival.fetched.version
        self.version, self.step, self.digest = version.number, version.step, version.weights
        self.downloaded_bytes = arrival.fetched.downloaded_bytes
        self._news, self._commit, self._done = arrival.news, arrival.commit, done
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
        self._commit()
        self._done()

    def _check(self) -> None:
        if self._is_void:
            raise ConflictError(f"version {self.version} is void, since another was prepared after it")

    def _void(self) -> None:
        self._is_void, self._news, self._commit = True, NOTHING, self._check


class Subscriber:
    """Keeps a model in memory at a stream's versions. It holds one copy of the checkpoint on the host.

    With a `tag`, it follows that in place of the head. A model that already holds a version needs no anchor.
    With a `group`, all its ranks must make the same calls. Each downloads only its share, and keeps that and its
    own slices of the weights.
    """

    def __init__(
        self,
        url: Url,
        *,
        trust: Keys = (),
        tag: str | None = None,
        group: dist.ProcessGroup | None = None,
        storage_options: StorageOptions | None = None,
        threads: int | None = None,
    ) -> None:
        self._store, self._threads = open_store(url, storage_options), Threads(threads)
        self._receiver = Receiver(Stream(self._store, trust), self._threads, Team.of(group), tag)
        self._prepared: Prepared | None = None
        self._loaded: object = None  # the storages that hold the replica's weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._receiver.close(has_failed=failure is not None)
        self.close()

    def close(self) -> None:
        self._store.close()

    @property
    def version(self) -> int | None:
        """The last that was committed."""
        return held.identity.number if (held := self._receiver.replica.receipt()) else None

    @property
    def step(self) -> int | None:
        return held.identity.step if (held := self._receiver.replica.receipt()) else None

    def sync(
        self,
        model: Weights,
        *,
        step: int | None = None,
        version: int | None = None,
        wait: float | None = None,
        mend_drift: bool = True,
    ) -> Prepared:
        """Bring the model to a version, by default the latest, in place. A failure leaves it as it was."""
        prepared = self.prepare(model, step=step, version=version, wait=wait, mend_drift=mend_drift)
        prepared.commit()
        return prepared

    def prepare(
        self,
        model: Weights | None = None,
        *,
        step: int | None = None,
        version: int | None = None,
        wait: float | None = None,
        mend_drift: bool = True,
    ) -> Prepared:
        """All but the writes. The model may serve meanwhile, but must not change before the commit.

        `wait` is how many seconds the stream, step or version may take to appear. Without `mend_drift`,
        a model that was loaded with this version already is not read again.
        """
        if self._prepared:
            self._prepared._void()
        storages = None if model is None else _storages(model)
        needs_load = model is not None and (mend_drift or storages != self._loaded)
        arrival = self._receiver.receive(model, Choice(step, version, wait), needs_load)

        def done() -> None:
            self._loaded = storages

        self._prepared = Prepared(arrival, done)
        return self._prepared


def _storages(weights: Weights) -> list[object]:
    """Equal for the same model, and never for a new one at the same addresses or in the same flat buffer."""
    named = (
        [*weights.named_parameters(), *weights.named_buffers()]
        if isinstance(weights, torch.nn.Module)
        else weights.items()
    )
    parts = [(name, local_part(value)) for name, value in named if torch.is_tensor(value)]
    places = [(name, weakref.ref(part.untyped_storage()), part.storage_offset()) for name, part in parts]
    return [type(weights), *places]  # a module has load hooks, and its state dict has not
