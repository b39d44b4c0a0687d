"""One rank's weights in a running engine: which version they are, and how they become the next."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
import xxhash
from safetensors import safe_open

from pulse_cli.engines.inside.landings import as_bits
from pulse_cli.engines.inside.placement import Placement, dependents, words_of
from pulse_cli.engines.inside.trace import Exports, NamedTensors, Trace
from pulse_cli.folders.changes import ChangesFile, NeedsReloadError, TensorChanges
from pulse_cli.formats.safetensors import header_size

_MOST_TRANSFORMED = 0.1  # of the checkpoint's bytes; they are loaded whole, in the pause


class _Scatter(NamedTuple):
    words: torch.Tensor
    places: torch.Tensor
    values: torch.Tensor


class _Prepared(NamedTuple):
    digest: str
    scatters: list[_Scatter]
    folder: Path | None  # of the transformed tensors, if any of them has changed


class LiveWeights:
    """`load_some` gives the engine's loader a few tensors, and renews whatever the engine derives from them."""

    def __init__(self, model: Any, load_some: Callable[[NamedTensors], object]) -> None:
        self.digest: str | None = None  # None if pulse did not load these weights, or did not finish
        self._model, self._load_some = model, load_some
        self._placement: Placement | None = None
        self._layout: bytes | None = None  # of the checkpoint that the placement was learnt from
        self._trace: Trace | None = None
        self._prepared: _Prepared | None = None
        self._watch_the_loader()

    def reload(self, load_all: Callable[[], object], folder: Path, digest: str) -> None:
        """`load_all` is the engine's full reload from this folder. The first one shows where the tensors land."""
        self.forget()
        layout = _layout_of(folder)
        if self._placement and self._placement.is_intact() and layout == self._layout:
            load_all()
        else:
            self._placement, self._layout = None, layout
            self._placement = self._learn(load_all, folder)
        self.digest = digest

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

    def prepare(self, changes: Iterable[TensorChanges], folder: Path, base_digest: str, digest: str) -> None:
        """Before the pause: move the changes to the device, and check them. Raises NeedsReloadError."""
        self._prepared, placement = None, self._placement
        if self.digest != base_digest or not placement:
            raise NeedsReloadError("the server does not hold the version that the changes start from")
        if not placement.is_intact():
            raise NeedsReloadError("the engine has moved its weights")
        if (layout := _layout_of(folder)) is None:  # the changes and the digest may then miss some of the weights
            raise NeedsReloadError("the weights are not in safetensors files")
        if layout != self._layout:
            raise NeedsReloadError("the files are laid out anew")
        columns: dict[tuple[Any, int], list[tuple[torch.Tensor, ...]]] = defaultdict(list)
        needs_loader = False
        for changed in changes:
            known = placement.tensors.get(changed.name)
            is_alike = known is not None and (known.shape, known.itemsize) == (changed.shape, changed.new.itemsize)
            if known is None or not is_alike or changed.name in placement.lost:
                raise NeedsReloadError(f"the engine does not keep {changed.name} as a plain copy")
            needs_loader |= changed.name in placement.transformed
            old, new = (_tensor(values).view(known.dtype) for values in (changed.old, changed.new))
            for storage, landing in placement.plain.get(changed.name, []):
                carried = landing.carry(_tensor(changed.indices).long(), old, new)
                columns[storage(), landing.bounds.dtype.itemsize].append(carried)
        self._prepared = _Prepared(digest, _on_the_device(columns), folder if needs_loader else None)

    def commit(self, digest: str) -> None:
        """In the pause: write what is prepared. Raises NeedsReloadError if anything was loaded meanwhile."""
        prepared, self._prepared = self._prepared, None
        if not prepared or prepared.digest != digest or not self._placement:
            raise NeedsReloadError("the server's weights were replaced while the changes were on their way")
        self.digest = None
        with torch.no_grad():
            for words, places, values in prepared.scatters:
                words.index_copy_(0, places, values)
            if prepared.folder:
                self._load_some(_read(prepared.folder, self._placement.transformed))
        if torch.accelerator.is_available():  # or a failure would show only in a later request
            torch.accelerator.synchronize()
        self.digest = digest

    def forget(self) -> None:
        """Something else is about to write the weights."""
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

    def _learn(self, load_all: Callable[[], object], folder: Path) -> Placement:
        with self._tracing() as trace:
            load_all()
        placement = Placement(trace, self._model)
        transformed_bytes = sum(placement.tensors[name].nbytes for name in placement.transformed)
        if transformed_bytes > _MOST_TRANSFORMED * sum(tensor.nbytes for tensor in placement.tensors.values()):
            placement.give_up_transformed()
        if placement.transformed and not self._can_load_alone(placement.transformed, folder, trace):
            placement.give_up_transformed()
            load_all()  # the trial may have spoilt something
        return placement

    def _can_load_alone(self, names: set[str], folder: Path, full: Trace) -> bool:
        """Whether loading just these renews everything that a full reload made of them, with the same bits."""
        kept = dependents(self._model, full, names)
        reachable = {tensor.untyped_storage() for tensor, _ in kept.values()}
        if any(storage not in reachable and content.names() & names for storage, content in full.contents.items()):
            return False
        before = {attribute: (hash_of(tensor), sources) for attribute, (tensor, sources) in kept.items()}
        try:
            with self._tracing() as trial, torch.no_grad():
                self._load_some(_read(folder, names))
        except Exception:  # a loader that takes only whole checkpoints
            return False
        renewed = dependents(self._model, trial, names)
        return before == {attribute: (hash_of(tensor), sources) for attribute, (tensor, sources) in renewed.items()}


def _on_the_device(columns: dict[tuple[Any, int], list[tuple[torch.Tensor, ...]]]) -> list[_Scatter]:
    """One scatter for each storage. Finding the old values there proves both the base and the places."""
    scatters, agreements = [], defaultdict(list)
    for (storage, width), pieces in columns.items():
        places, old, new = (torch.cat(column).to(storage.device) for column in zip(*pieces, strict=True))
        words = words_of(storage, width)
        agreements[storage.device].append((words.index_select(0, places) == old).all())
        scatters.append(_Scatter(words, places, new))
    if not all(torch.stack(flags).all() for flags in agreements.values()):  # one wait for each device
        raise NeedsReloadError("the server's weights are not those that the changes start from")
    return scatters


def _tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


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


def hash_of(tensor: torch.Tensor) -> bytes:
    return xxhash.xxh3_128_digest(as_bits(tensor.detach()).cpu().contiguous().numpy().data)
