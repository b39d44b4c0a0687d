"""The outer step: from the delivered shards to the record of a round."""

import time
from functools import partial

from pulse_cli.formats.errors import DamagedError, WrongBaseError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.pages import state_digest
from pulse_cli.formats.shard import Shard
from pulse_cli.loco.closing import Roll
from pulse_cli.loco.local import Local
from pulse_cli.loco.shelf import Page, Shelf
from pulse_cli.loco.state import BadShardError, State, open_shard, take_step, with_state, writable
from pulse_cli.staging import token
from pulse_cli.stores.objects import discard


def close_round(local: Local, roll: Roll) -> tuple[Round, bool] | None:
    """The round, and whether this process committed it. None if refused shards leave no quorum yet."""
    shards = {}
    for trainer, delivery in sorted(roll.delivered.items()):
        try:
            shards[trainer] = open_shard(local, delivery, roll.base)
        except (DamagedError, WrongBaseError) as error:
            roll.refuse(trainer, DamagedError(str(error)) if isinstance(error, DamagedError) else error)
    while roll.may_close():
        try:
            return with_state(local, roll.base, partial(_step, roll, shards))
        except BadShardError as error:
            trainer = next(name for name, shard in shards.items() if shard is error.shard)
            roll.refuse(trainer, DamagedError(str(error)))
            del shards[trainer]
    return None


def _step(roll: Roll, shards: dict[str, Shard], state: State) -> tuple[Round, bool]:
    local, settings, base, id = state.local, roll.settings, roll.base, token()
    run, pages = local.run, local.model.pages
    contributors = [roll.delivered[trainer] for trainer in shards]
    shard_bytes = base.shard_bytes + sum(delivery.shard.size for delivery in contributors)
    is_snapshot_due = (
        roll.number - base.snapshot_round >= settings.snapshot_every
        or shard_bytes - run.round(base.snapshot_round).shard_bytes >= 8 * run.start.elements
    )
    snapshot, draft = Shelf(run.store, "snapshots", roll.number, id), local.draft(roll.number, id)

    def work(number: int, old_weights: Page, old_velocity: Page) -> tuple[bytes, bytes]:
        theta, speed = writable(old_weights.values, old_velocity.values)
        take_step(number, list(shards.values()), settings.outer_lr, settings.momentum, theta, speed)
        weights, velocity = Page.of(theta), Page.of(speed)
        draft.put(number, pages[number], weights, velocity)
        if is_snapshot_due:
            snapshot.put("weights", number, pages[number], weights)
            snapshot.put("momentum", number, pages[number], velocity)
        return weights.digest, velocity.digest

    digests: list[tuple[bytes, bytes]] = []
    try:
        state.sweep("merge", work, digests.append)
    except BaseException:
        discard(run.store, snapshot.keys)
        raise
    merged = Round(
        number=roll.number,
        id=id,
        time=round(time.time(), 3),
        outer_lr=settings.outer_lr,
        momentum=settings.momentum,
        contributors=contributors,
        left_out=left_out(roll),
        weights=state_digest(weights for weights, _ in digests),
        velocity=state_digest(velocity for _, velocity in digests),
        snapshot_round=roll.number if is_snapshot_due else base.snapshot_round,
        shard_bytes=shard_bytes,
    )
    if not run.rounds.append(merged):
        discard(run.store, snapshot.keys)
        return run.round(roll.number), False
    draft.commit(merged)
    return merged, True


def left_out(roll: Roll) -> dict[str, str]:
    return dict.fromkeys(roll.awaited, "late") | {name: str(reason) for name, reason in roll.refused.items()}
