"""The shards of a round, and the outer step that they make, one page at a time."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pulse_cli.formats.errors import DamagedError, InputError, WrongBaseError
from pulse_cli.formats.loco import Delivery, Round
from pulse_cli.formats.shard import Shard
from pulse_cli.formats.stream import StoredObject
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Floats, Halves, OuterStep
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.kernels.words import DecodeError
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.gate import visible_bits
from pulse_cli.loco.model import Model
from pulse_cli.stores.store import Store

See = Callable[[Delta], object]

_visible = Scratch()


class BadShardError(DamagedError):
    def __init__(self, shard: Shard, problem: DecodeError) -> None:
        super().__init__(f"{shard.label} cannot be used", detail=str(problem))
        self.shard = shard


def open_shard(cache: RunCache, stored: StoredObject, base: str, store: Store | None = None) -> Shard:
    """From the run, or from another `store`. It must have been made for the weights of the digest `base`."""
    label = (store or cache.run.store).label(stored.key)
    downloads = cache.downloads_from(store) if store else cache.downloads
    try:
        shard = Shard(downloads.fetch([stored])[0], stored.size, label)
    except InputError as error:
        raise DamagedError(error.message, detail=error.detail, hint=error.hint) from None
    if shard.base != base or shard.pages != len(cache.model.pages):
        raise WrongBaseError(f"{label} was made for other weights than the run's")
    return shard


def open_delivered(cache: RunCache, delivery: Delivery, base: Round) -> Shard:
    """For the round after `base`. A late or an early shard was made for other weights, and must decode without them."""
    is_on_time = delivery.base_number == base.number
    shard = open_shard(cache, delivery.shard, base.weights if is_on_time else delivery.base)
    if not (is_on_time or shard.coding.is_portable):
        raise WrongBaseError(f"{shard.label} was made for other weights than those of round {base.number}")
    return shard


class Step(NamedTuple):
    """Its methods raise BadShardError. `see` gets what each shard has sent of a page that is not averaged."""

    model: Model
    settings: OuterStep
    shards: Sequence[Shard]

    @classmethod
    def of_trainers(cls, cache: RunCache, base: Round, merged: Round) -> "Step":
        shards = [open_delivered(cache, delivery, base) for delivery in merged.contributors]
        trainers = len({delivery.trainer for delivery in merged.contributors})
        return cls(cache.model, OuterStep(merged.outer_lr, merged.momentum, trainers), shards)

    @classmethod
    def of_round(cls, cache: RunCache, base: Round, merged: Round) -> "Step":
        """The one that everyone repeats."""
        if not merged.merged:
            return cls.of_trainers(cache, base, merged)
        shard = open_shard(cache, merged.merged.shard, base.weights)
        return cls(cache.model, OuterStep(merged.outer_lr, merged.momentum, 1), [shard])

    def take(self, number: int, theta: Floats, speed: Floats, see: See = lambda _: None) -> bool:
        """In place. False if the page overflows FP32."""
        if self.model.is_averaged(number):
            theta[:] = self.mean(number)
            return True
        sent = list(self._sent(number, functools.cache(lambda: visible_bits(theta, _visible)), see))
        return kernel().outer_step(self.settings, sent, theta, speed)

    @np.errstate(all="ignore")
    def mean(self, number: int, see: See = lambda _: None) -> Floats:
        """Of shards that decode without their weights. It holds one of them at a time."""
        weights, is_averaged = self.model.sizes[number], self.model.is_averaged(number)
        total = np.zeros(weights, np.float64 if is_averaged else np.float32)  # the mean of equal statistics is exact
        for sent in self._sent(number, lambda: np.zeros(weights, np.uint16), (lambda _: None) if is_averaged else see):
            np.add.at(total, sent.indices, sent.values)
        total /= len(self.shards) if is_averaged else self.settings.trainers
        return total.astype(np.float32, copy=False)

    def _sent(self, number: int, visible: Callable[[], Halves], see: See) -> Iterator[Delta]:
        weights, is_averaged = self.model.sizes[number], self.model.is_averaged(number)
        for shard in self.shards:
            try:
                sent = shard.whole_page(number, weights) if is_averaged else shard.page(number, visible, weights)
            except DecodeError as error:
                raise BadShardError(shard, error) from None
            see(sent)
            yield sent
