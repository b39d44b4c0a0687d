"""The outer step: from the delivered shards to the record of a round."""

import time

from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.shard import Shard
from pulse_cli.kernels.loco_reference import OuterStep
from pulse_cli.loco.cache import RunCache
from pulse_cli.loco.global_state import BadShardError, GlobalState, Step, open_shard
from pulse_cli.loco.open_round import OpenRound
from pulse_cli.loco.page_files import Page, PageFiles
from pulse_cli.loco.routes import Routes
from pulse_cli.staging import token


def take_outer_step(cache: RunCache, open_round: OpenRound) -> Round | None:
    """The round, if this process has merged it. Shards that cannot be used are refused in `open_round`."""
    shards = {}
    for trainer, delivery in sorted(open_round.delivered.items()):
        try:
            shards[trainer] = open_shard(cache, delivery, open_round.base)
        except (DamagedError, WrongBaseError) as error:
            open_round.refuse(trainer, DamagedError(str(error)) if isinstance(error, DamagedError) else error)
    while open_round.may_close():
        try:
            return Routes(cache, open_round.base).fill(_NextRound(cache, open_round, shards))
        except BadShardError as error:
            trainer = next(name for name, shard in shards.items() if shard is error.shard)
            open_round.refuse(trainer, DamagedError(str(error)))
            del shards[trainer]
    return None


class _NextRound:
    """A sink for the state after the round before."""

    def __init__(self, cache: RunCache, open_round: OpenRound, shards: dict[str, Shard]) -> None:
        self._cache, self._run, self._open = cache, cache.run, open_round
        settings, base = open_round.settings, open_round.base
        self._step = Step(OuterStep(settings.outer_lr, settings.momentum), list(shards.values()))
        self._contributors = [open_round.delivered[trainer] for trainer in shards]
        self._shard_bytes = base.shard_bytes + sum(delivery.shard.size for delivery in self._contributors)
        self._is_snapshot_due = (
            open_round.number - base.snapshot_round >= settings.snapshot_every
            or self._shard_bytes - self._run.round(base.snapshot_round).shard_bytes >= 8 * self._run.start.elements
        )

    def stage(self, state: GlobalState) -> None:
        number, id = self._open.number, token()
        self._snapshot = PageFiles(self._run.store, "snapshots", number, id, self._cache.model.pages)
        self._draft = self._cache.draft(number, id)

        def work(page: int, old_weights: Page, old_velocity: Page) -> tuple[bytes, bytes]:
            weights, velocity = state.stepped(page, [self._step], old_weights, old_velocity)
            self._draft.put_state(page, weights, velocity)
            if self._is_snapshot_due:
                self._snapshot.put_state(page, weights, velocity)
            return weights.digest, velocity.digest

        digests: list[tuple[bytes, bytes]] = []
        try:
            state.sweep("merge", work, digests.append)
        except BaseException:
            self._snapshot.discard()
            raise
        self._round = Round(
            number=number,
            id=id,
            time=round(time.time(), 3),
            outer_lr=self._step.settings.lr,
            momentum=self._step.settings.momentum,
            contributors=self._contributors,
            left_out=self._open.left_out,
            weights=state_digest(weights for weights, _ in digests),
            velocity=state_digest(velocity for _, velocity in digests),
            snapshot_round=number if self._is_snapshot_due else self._open.base.snapshot_round,
            shard_bytes=self._shard_bytes,
        )

    def commit(self) -> Round | None:
        """None if another merge came first."""
        if not self._run.rounds.append(self._round):
            self._snapshot.discard()
            return None
        self._draft.commit(self._round)
        return self._round
