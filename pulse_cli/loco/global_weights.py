"""The global weights after a round, as a checkpoint."""

import functools
import threading
from collections.abc import Callable

import numpy as np

from pulse_cli.checkpoints.casting import bf16_view, rounded, rounding_of
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.formats.layout import BLOCK, tensor
from pulse_cli.formats.loco import TRAINER_DTYPES, Round
from pulse_cli.formats.pages import PAGE
from pulse_cli.kernels.loco_reference import Floats
from pulse_cli.kernels.words import Bytes
from pulse_cli.loco.buffers import Buffers
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.global_state import BrokenStateError, GlobalState
from pulse_cli.loco.model import with_trained
from pulse_cli.loco.routes import Routes
from pulse_cli.loco.starts import StartingPages, StartingPoint


class _Tensor:
    def __init__(self, size: int, places: list[tuple[int, int]], page: Callable[[int], Bytes]) -> None:
        self.size, self._places, self._page = size, places, page

    def block(self, index: int, buffer: Bytes) -> Bytes:
        piece, offset = divmod(index * BLOCK, 4 * PAGE)
        number, start = self._places[piece]
        return self._page(number)[start + offset :][: len(buffer)]


class _VerifiedPages:
    """One sweep verifies the state and gives each page's digests. From then on, a page may come by any route."""

    def __init__(self, cache: RunCache, target: Round, *, with_velocity: bool = False) -> None:
        self._cache, self._target, self._lock, self._with_velocity = cache, target, threading.Lock(), with_velocity
        self._routes = Routes(cache, target)
        self._routes.fill(self)

    def stage(self, state: GlobalState) -> None:
        self._state, self._draft = state, self._cache.draft(self._target.number, self._target.id)
        with_velocity = self._with_velocity or not state.is_at_hand
        self._digests = state.sweep("replay", self._draft.put_state, with_velocity=with_velocity)

    def commit(self) -> None:
        self._draft.commit(self._target)
        if self._cache.round() == self._target:
            self._state = GlobalState(self._cache, self._target, self._target, is_cached=True)

    def page(self, number: int) -> tuple[Floats, Floats]:
        """The weights and, if it was asked for, the velocity. Only the weights outlast this thread's next call."""
        while True:
            state = self._state
            try:
                weights, velocity = state.page(number, with_velocity=self._with_velocity)
                pages = [weights, velocity] if velocity and self._with_velocity else [weights]
                if any(page.digest != digest for page, digest in zip(pages, self._digests[number], strict=False)):
                    raise BrokenStateError(f"the state after round {self._target.number} changed while it was read")
                return weights.values.copy() if weights.values.flags.writeable else weights.values, pages[-1].values
            except BrokenStateError as fault:
                with self._lock:
                    if self._state is state:  # no other thread has taken the next route
                        self._state = self._routes.next(fault)


def starting_weights(cache: RunCache, start: StartingPoint, buffers: Buffers | None) -> Checkpoint:
    """What a trainer begins its round with."""
    dtype = TRAINER_DTYPES[cache.run.start.trainer_dtype]
    return _in_one_dtype(cache, start.base, dtype, StartingPages(start, buffers, cache) if buffers else None)


def global_weights(cache: RunCache, target: Round, dtype: str) -> Checkpoint:
    """The F32 model or its BF16 view. Unlike a BF16 trainer's start, that spares what any cast spares."""
    exact = _in_one_dtype(cache, target, "F32")
    return bf16_view(exact, rounding_of(exact)) if dtype == "BF16" else exact


def _in_one_dtype(cache: RunCache, target: Round, dtype: str, moved: StartingPages | None = None) -> Checkpoint:
    """The trained tensors are in F32 or BF16. Each byte is verified before it is read, which needs `cache` open."""
    verified = _VerifiedPages(cache, target, with_velocity=bool(moved and moved.needs_velocity))

    @functools.lru_cache(2 * cache.threads.count + 2)
    def page(number: int) -> Bytes:
        theta, velocity = verified.page(number)
        return (moved.page(number, theta, velocity) if moved else theta).view(np.uint8)

    places: dict[str, list[tuple[int, int]]] = {}
    for number, pieces in enumerate(cache.model.pages):
        for piece in pieces:
            places.setdefault(piece.name, []).append((number, 4 * piece.place.start))

    def trained(name: str, zeros: Segment) -> Segment:
        spec = tensor(zeros.spec.name, "F32", zeros.spec.shape)
        segment = Segment(spec, _Tensor(spec.size, places[name], page))
        return rounded(segment) if dtype == "BF16" else segment

    return with_trained(cache.model.template, trained)


def cache_state(cache: RunCache, target: Round) -> None:
    """As far as there is room."""
    _VerifiedPages(cache, target)
