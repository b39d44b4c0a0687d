"""A trainer's state: its error feedback, and its shards until a round's record settles them."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.loco import Buffer, Handout, is_trainer_name
from pulse_cli.formats.records import seal, unseal
from pulse_cli.formats.wording import option
from pulse_cli.ledger.ledger import Ledger
from pulse_cli.loco.model import Model
from pulse_cli.loco.page_files import PageFiles, owner_of
from pulse_cli.loco.protocol import is_void
from pulse_cli.loco.run import Run
from pulse_cli.pools import all_of
from pulse_cli.stores.backend import REQUESTS_AT_ONCE
from pulse_cli.stores.objects import discard
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import StorageOptions, Url, is_url

log = logging.getLogger("pulse")

_HANDOUTS, _DROPPED = "starts", "dropped"


@contextlib.contextmanager
def suggesting_reset() -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        error.hint = f"use the trainer's own state, or start it afresh with {option('reset_buffer', True)}"
        raise


class Buffers:
    """`state` holds a folder for each trainer."""

    def __init__(self, run: Run, state: Store, trainer: str) -> None:
        self.run, self.state, self.trainer = run, state, trainer
        self.store = state.under(trainer)
        self.commits = Ledger(self.store, "commits", Buffer)
        self.has_pushed = False  # with this state or another, as far as `current` has seen
        self.known: Buffer | None = None  # the run's copy of the last commit, which outlasts a lost state

    def next_number(self) -> int:
        return (self.commits.last_number() or 0) + 1

    def current(self, *, reset: bool = False) -> Buffer | None:
        """None for a new trainer. With `reset`, also for one whose state is lost."""
        with contextlib.suppress(DamagedError) if reset else suggesting_reset():
            self.has_pushed = True  # if what follows fails, something is there
            known, held = self._known_and_held()
            self.has_pushed, self.known = bool(known or held), known
            if held and (held.run, held.delivery.trainer) != (self.run.id, self.trainer):
                raise InputError(
                    f"{self.store.url} is the state of another run or trainer", hint=f"choose another {option('state')}"
                )
            if known and not (held and self._is_up_to_date(held, known)):
                raise DamagedError(
                    f"the buffer of trainer {self.trainer} is missing from {self.store.url}",
                    detail=f"it pushed round {known.delivery.round} with another state than this one",
                )
            if held and held.delivery.base_number > self.run.head().number:
                self.run.refresh()  # only a head that is read after the buffer can show that the run has gone back
            return held
        return None

    def files_of(self, number: int, id: str, model: Model) -> PageFiles:
        return PageFiles(self.store, "buffers", number, id, model.pages)

    def is_delivered(self, number: int) -> bool:
        """Whether the run holds a sound record of this trainer for that round, though perhaps a rival's."""
        with contextlib.suppress(DamagedError):
            found = self.run.delivery(number, self.trainer)
            return found is not None and not is_void(found, self.run)
        return False

    def next_round(self, pushed: int) -> int:
        """The first that is neither merged nor delivered. A gap among those up to `pushed` is for a push to mend."""
        number = self._first_undelivered(self.run.head().number + 1)
        later = max(filter(self.is_delivered, range(number + 1, pushed + 1)), default=0)
        return self._first_undelivered(later + 1) if later else number

    def _first_undelivered(self, first: int) -> int:
        width = self.run.settings().overlap + 2
        while all(found := all_of(self.is_delivered, range(first, first + width), REQUESTS_AT_ONCE)):
            first += width
        return first + found.index(False)

    def handout(self, number: int) -> Handout | None:
        data = self.store.get(key := _handout_key(number))
        return None if data is None else unseal(data, Handout, self.store.label(key))

    def last_start(self, before: float = math.inf) -> int:
        """The last round for which a start is on record, or 0."""
        rounds = (name.removesuffix(".json") for name in self.store.objects(_HANDOUTS))
        return max((int(text) for text in rounds if text.isdecimal() and int(text) < before), default=0)

    def record(self, handout: Handout) -> None:
        if (earlier := self.handout(handout.round)) and earlier != handout:
            log.warning("this start of round %d replaces another; push only what is trained from it", handout.round)
        self._discard_handouts(lambda key: key > _handout_key(handout.round))  # the run has gone back
        self.store.put(_handout_key(handout.round), seal(handout))

    def note_dropped(self, trained: str, base: str) -> None:
        """The digests of a checkpoint that came too late, and of the global weights that it was started from."""
        self.store.offer(_DROPPED, f"{trained} {base}".encode())

    def was_dropped(self, trained: str, base: str) -> bool:
        """Whether that checkpoint is known to come from other weights than `base`."""
        digest, _, origin = (self.store.get(_DROPPED) or b"").partition(b" ")
        return digest == trained.encode() and origin != base.encode()

    def tidy(self, buffer: Buffer) -> None:
        """Delete what came before this commit, or lost to it. A later commit's files are left alone."""
        unmerged = {owner[1] for one in buffer.deliveries if (owner := owner_of(one.shard.key))}
        for folder, newest, kept in (
            ("buffers", buffer.number, {buffer.id}),
            ("shards", buffer.delivery.round, unmerged),
        ):
            owners = {f"{folder}/{name}": owner_of(name) for name in self.store.objects(folder)}
            discard(
                self.store,
                [key for key, owner in owners.items() if owner and owner[0] <= newest and owner[1] not in kept],
            )
        self._discard_handouts(lambda key: key < _handout_key(buffer.delivery.round))

    def _discard_handouts(self, is_outdated: Callable[[str], bool]) -> None:
        names = [name for name in self.store.objects(_HANDOUTS) if name.removesuffix(".json").isdecimal()]
        discard(self.store, filter(is_outdated, (f"{_HANDOUTS}/{name}" for name in names)))

    def _known_and_held(self) -> tuple[Buffer | None, Buffer | None]:
        try:
            known = self.run.last_buffer(self.trainer)  # first, since it is written last
        except DamagedError:  # it is only a copy, and the next push replaces it
            if (known := self.commits.last()) is None:
                raise
        return known, self.commits.last()

    def _is_up_to_date(self, held: Buffer, known: Buffer) -> bool:
        if held.delivery.round > known.delivery.round or self.commits.find(known.number) == known:
            return True
        # A rival with another state may have written its copy last, and still have lost the delivery.
        is_same_round = held.delivery.round == known.delivery.round
        return is_same_round and self.run.delivery(held.delivery.round, self.trainer) == held.delivery


def _handout_key(number: int) -> str:
    return f"{_HANDOUTS}/{number:010}.json"


def check_member(run: Run, trainer: str) -> None:
    settings = run.settings()
    is_look_alike = trainer not in settings.trainers and trainer.lower() in map(str.lower, settings.trainers)
    if not settings.admits(trainer) or not is_trainer_name(trainer) or is_look_alike:
        raise InputError(
            f"{run.url} has no trainer {trainer}",
            detail=f"its trainers are {', '.join(settings.trainers)}" if settings.trainers else None,
            hint=f"{option('add')} of `loco-set` lets one join",
        )


@contextlib.contextmanager
def opened_buffers(
    run: Run, trainer: str, state: Url | None, storage_options: StorageOptions | None
) -> Iterator[Buffers]:
    check_member(run, trainer)
    if state is None:  # not under the cache, which may be deleted at any time
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "pulse", run.id)
    with open_store(state, storage_options if is_url(state) else None) as store:
        yield Buffers(run, store, trainer)
