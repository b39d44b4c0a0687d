"""The global weights after a round, as a checkpoint."""

import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from pulse_cli.checkpoints.casting import rounded
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.formats.layout import BLOCK, tensor
from pulse_cli.formats.loco import Round
from pulse_cli.formats.pages import PAGE
from pulse_cli.kernels.words import Bytes
from pulse_cli.loco.local import Local
from pulse_cli.loco.model import with_trained
from pulse_cli.loco.shelf import Page
from pulse_cli.loco.state import BrokenStateError, State, with_state

T = TypeVar("T")


class _Tensor:
    def __init__(self, size: int, places: list[tuple[int, int]], page: Callable[[int], Bytes]) -> None:
        self.size, self._places, self._page = size, places, page

    def block(self, index: int, buffer: Bytes) -> Bytes:
        piece, offset = divmod(index * BLOCK, 4 * PAGE)
        number, start = self._places[piece]
        return self._page(number)[start + offset :][: len(buffer)]


def with_model(local: Local, target: Round, dtype: str, use: Callable[[Checkpoint], T]) -> T:
    """Hand `use` the model with its trained tensors in F32 or BF16. Each byte is verified before it is read."""

    def verify_and_use(state: State) -> T:
        _verify_and_cache(state)
        source = State(local, target, True, target) if local.cached() == target else state
        return use(_checkpoint(source, state.digests, dtype))

    return with_state(local, target, verify_and_use)


def _verify_and_cache(state: State) -> None:
    draft, pages = state.local.draft(state.round.number, state.round.id), state.local.model.pages

    def keep(number: int, weights: Page, velocity: Page) -> None:
        draft.put(number, pages[number], weights, velocity)

    state.sweep("replay", keep, lambda _: None, with_velocity=not state.is_at_hand)
    draft.commit(state.round)


def _checkpoint(state: State, digests: list[bytes], dtype: str) -> Checkpoint:
    @functools.lru_cache(2 * state.local.workers.threads + 2)
    def page(number: int) -> Bytes:
        weights, _ = state.page(number, with_velocity=False)
        if weights.digest != digests[number]:
            raise BrokenStateError(f"the state after round {state.round.number} changed while it was read")
        return (weights.values.copy() if weights.values.flags.writeable else weights.values).view(np.uint8)

    places: dict[str, list[tuple[int, int]]] = {}
    for number, pieces in enumerate(state.local.model.pages):
        for piece in pieces:
            places.setdefault(piece.name, []).append((number, 4 * piece.place.start))

    def trained(name: str, zeros: Segment) -> Segment:
        spec = tensor(zeros.spec.name, "F32", zeros.spec.shape)
        segment = Segment(spec, _Tensor(spec.size, places[name], page))
        return rounded(segment) if dtype == "BF16" else segment

    return with_trained(state.local.model.template, trained)
