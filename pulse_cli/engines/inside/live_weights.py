"""One rank's weights in a running engine: which version they are, and how they become the next."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from safetensors import safe_open

from pulse_cli.engines.inside.places import FirstLoad, Places, dependents
from pulse_cli.engines.inside.trace import Exports, NamedTensors, Trace
from pulse_cli.folders.changes import ChangesFile, NeedsReloadError, Recorded
from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.safetensors import header_size
from pulse_cli.formats.wording import some_of
from pulse_cli.kernels import devices
from pulse_cli.kernels.checksums import checksums
from pulse_cli.kernels.deltas import Delta
from pulse_cli.weights.casts import as_tensor
from pulse_cli.weights.placement import through
from pulse_cli.weights.writes import Load, Scatter, Write

_MOST_TRANSFORMED = 0.1  # of the checkpoint's bytes; they are loaded whole, in the pause


class _Prepared(NamedTuple):
    digest: str
    load: Load


class LiveWeights:
    """`load_some` gives the engine's loader a few tensors, and renews whatever the engine derives from them.

    `renew` repeats what the engine does after its first load alone. It is called only where that is seen to matter.
    """

    def __init__(
        self, model: Any, load_some: Callable[[NamedTensors], object], renew: Callable[[], object] = tuple
    ) -> None:
        self.digest: str | None = None  # None if pulse did not load these weights, or did not finish
        self.preparation: Future[str | None] = Future()
        self.preparation.set_result(None)
        self._model, self._load_some, self._renew = model, load_some, renew
        self._first: FirstLoad | None = None
        self._needs_renewal = False
        self._places: Places | None = None
        self._layout: bytes | None = None  # of the checkpoint that the places was learnt from
        self._trace: Trace | None = None
        self._prepared: _Prepared | None = None
        self._watch_the_loader()

    @contextlib.contextmanager
    def first_load(self) -> Iterator[None]:
        """Around the engine's own start."""
        with self._tracing() as trace:
            yield
        self._first = FirstLoad(trace)

    def reload(self, load_all: Callable[[], object], folder: Path, digest: str) -> None:
        """`load_all` is the engine's full reload from this folder. The first one shows where the tensors land."""
        self.forget()
        layout = _layout_of(folder)
        if self._places and self._places.is_intact() and layout == self._layout:
            self._renewing(load_all)
        else:
            self._places, self._layout = None, layout
            self._places = self._learn(load_all, folder)
        self.digest = digest

    def start_preparing(self, changes_path: Path, folder: Path, digest: str) -> None:
        """`prepare_from` on a thread of its own, while the engine serves. Every write waits for it."""
        self.preparation.result()
        pool = ThreadPoolExecutor(1, "pulse-prepare")
        self.preparation = pool.submit(self.prepare_from, changes_path, folder, digest)
        pool.shutdown(wait=False)

    def prepare_from(self, changes_path: Path, folder: Path, digest: str) -> str | None:
        """`prepare`, from a follower's file. It raises nothing, and gives the reason if only a reload will do."""
        try:
            if self.digest is None:
                raise NeedsReloadError("the server's weights were not loaded by pulse")
            if self.digest == digest:
                self.prepare([], folder, digest, digest)
            else:
                changes = ChangesFile(changes_path, digest)
                self.prepare(changes, folder, changes.base_digest, digest)
        except NeedsReloadError as error:
            return str(error)
        except Exception as error:  # as when the device has no room for the changes
            return f"the changes could not be prepared: {error}"
        return None

    def commit_or_reload(self, load_all: Callable[[], object], folder: Path, digest: str) -> str | None:
        """Gives the reason if it had to reload."""
        try:
            self.commit(digest)
        except NeedsReloadError as error:
            self.reload(load_all, folder, digest)
            return str(error)
        return None

    def prepare(self, changes: Iterable[Recorded], folder: Path, base_digest: str, digest: str) -> None:
        """Before the pause: move the changes to the device, and check them. Raises NeedsReloadError."""
        self._prepared, places = None, self._places
        if self.digest != base_digest or not places:
            raise NeedsReloadError("the server does not hold the version that the changes start from")
        if not places.is_intact():
            raise NeedsReloadError("the engine has moved its weights")
        if (layout := _layout_of(folder)) is None:  # the changes and the digest may then miss some of the weights
            raise NeedsReloadError("the weights are not in safetensors files")
        if layout != self._layout:
            raise NeedsReloadError("the files are laid out anew")
        landed: dict[tuple[Any, torch.dtype], list[Delta]] = defaultdict(list)
        needs_loader = False
        for (name, _, shape, _), delta, old in changes:
            known = places.tensors.get(name)
            if known is None or (known.shape, known.itemsize) != (shape, old.itemsize) or name in places.lost:
                raise NeedsReloadError(f"the engine does not keep {name} as a plain copy")
            needs_loader |= name in places.transformed
            old_and_new = Delta(delta.indices, np.stack([old, delta.values]))
            for storage, landing in places.plain.get(name, []):
                landed[storage(), landing.bounds.dtype].append(through(landing.copies, old_and_new))
        load = Load(_proven_writes(landed), threads=1)
        if needs_loader:
            load.finish.append(lambda: self._load_alone(places.transformed, folder))
        self._prepared = _Prepared(digest, load)

    def commit(self, digest: str) -> None:
        """In the pause: write what is prepared. Raises NeedsReloadError if anything was loaded meanwhile."""
        self.preparation.result()
        prepared, self._prepared = self._prepared, None
        if not prepared or prepared.digest != digest:
            raise NeedsReloadError("the server's weights were replaced while the changes were on their way")
        self.digest = None
        with torch.no_grad():
            prepared.load.commit()
        if torch.accelerator.is_available():  # the loader may have failed on a device that got no scatter
            torch.accelerator.synchronize()
        self.digest = digest

    def forget(self) -> None:
        """Something else is about to write the weights."""
        self.preparation.result()
        self.digest = self._prepared = None

    def _watch_the_loader(self) -> None:
        """Whoever calls it, the weights are then unknown."""
        load_weights = self._model.load_weights

        def watched(weights: NamedTensors, *arguments: Any, **options: Any) -> Any:
            self.forget()
            return load_weights(self._trace.offering(weights) if self._trace else weights, *arguments, **options)

        self._model.load_weights = watched

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[Trace]:
        self._trace = trace = Trace()
        try:
            with trace, Exports(trace):
                yield trace
        finally:
            self._trace = None

    def _renewing(self, load: Callable[[], object]) -> None:
        load()
        if self._needs_renewal:
            with torch.no_grad():
                self._renew()

    def _load_alone(self, names: set[str], folder: Path) -> None:
        self._renewing(lambda: self._load_some(_read(folder, names)))

    def _traced_reload(self, load_all: Callable[[], object]) -> Trace:
        """Raises PulseError if it leaves anything stale that the engine made at its start."""
        with self._tracing() as trace:
            self._renewing(load_all)
            if self._first and not self._needs_renewal and self._first.stale_after(trace):
                self._needs_renewal = True
                self._renewing(tuple)
        if self._first and (stale := self._first.stale_after(trace)):
            detail = f"it keeps what it made at its start of {some_of(sorted(stale))}"
            raise PulseError("this engine cannot reload this model exactly", detail=detail)
        return trace

    def _learn(self, load_all: Callable[[], object], folder: Path) -> Places:
        trace = self._traced_reload(load_all)
        places = Places(trace, self._model)
        transformed_bytes = sum(places.tensors[name].nbytes for name in places.transformed)
        if transformed_bytes > _MOST_TRANSFORMED * sum(tensor.nbytes for tensor in places.tensors.values()):
            places.give_up_transformed()
        if places.transformed and not self._can_load_alone(places.transformed, folder, trace):
            places.give_up_transformed()
            self._renewing(load_all)  # the trial may have spoilt something
        return places

    def _can_load_alone(self, names: set[str], folder: Path, full: Trace) -> bool:
        """Whether loading just these renews everything that a full reload made of them, with the same bits."""
        kept = dependents(self._model, full, names)
        reachable = {tensor.untyped_storage() for tensor, _ in kept.values()}
        if any(storage not in reachable and content.names() & names for storage, content in full.contents.items()):
            return False
        before = {attribute: (hash_of(tensor), sources) for attribute, (tensor, sources) in kept.items()}
        try:
            with self._tracing() as trial, torch.no_grad():
                self._load_alone(names, folder)
        except Exception:  # a loader that takes only whole checkpoints
            return False
        renewed = dependents(self._model, trial, names)
        return before == {attribute: (hash_of(tensor), sources) for attribute, (tensor, sources) in renewed.items()}


def _proven_writes(landed: dict[tuple[Any, torch.dtype], list[Delta]]) -> list[Write]:
    """One scatter for each storage. Finding the old values there proves both the base and the places."""
    writes, agreements = list[Write](), defaultdict(list)
    for (storage, dtype), pieces in landed.items():
        indices = np.concatenate([piece.indices for piece in pieces])
        old, new = np.concatenate([piece.values for piece in pieces], axis=1)
        words = devices.bits_of(torch.empty(0, dtype=dtype, device=storage.device).set_(storage))
        writes.append(write := Scatter(words, Delta(indices, new), old))
        found = words.index_select(0, write.pending.indices if write.pending else torch.from_numpy(indices))
        agreements[words.device].append((found == as_tensor(old, words.dtype).to(words.device)).all())
    if not all(torch.stack(flags).all() for flags in agreements.values()):  # one wait for each device
        raise NeedsReloadError("the server's weights are not those that the changes start from")
    return writes


def _layout_of(folder: Path) -> bytes | None:
    """A hash of the tensors' names, dtypes, shapes and files. None if the folder has no safetensors file."""
    layout, paths = xxhash.xxh3_128(), sorted(folder.glob("*.safetensors"))
    for path in paths:
        with path.open("rb") as file:
            header = file.read(header_size(start := file.read(8)) - len(start))
        entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)  # it may name the step
        layout.update(msgspec.json.encode([path.name, entries]))
    return layout.digest() if paths else None


def _read(folder: Path, names: Collection[str]) -> NamedTensors:
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.offset_keys() if name in names)


def hash_of(tensor: torch.Tensor) -> int:
    return checksums([tensor], threads=1)[0]
