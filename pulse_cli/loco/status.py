import contextlib
from dataclasses import dataclass

from pulse_cli.formats.errors import DamagedError
from pulse_cli.loco.open_round import OpenRound, read_open_round
from pulse_cli.loco.run import Run, opened_run
from pulse_cli.stores.ledger import timestamp
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.workers import all_of


@dataclass(frozen=True)
class TrainerStatus:
    """`delivered` is about the open round. The rest describes the trainer's last push, if it has made one."""

    name: str
    delivered: bool
    last_round: int | None = None
    density: float | None = None
    shard_bytes: int | None = None
    buffer_norm: float | None = None


@dataclass(frozen=True)
class RunStatus:
    """`round` is the last that is merged; `contributors` and `left_out` are its own."""

    url: str
    round: int
    open_round: int
    contributors: list[str]
    left_out: dict[str, str]
    trainers: list[TrainerStatus]
    ready: bool
    deadline_at: str | None
    dense_bytes: int
    quorum: int
    deadline: float
    outer_lr: float
    momentum: float
    gate: bool
    gate_gain: float
    value_bits: int
    trainer_dtype: str
    max_staleness: int
    snapshot_every: int


def loco_status(url: Url, *, storage_options: StorageOptions | None = None) -> RunStatus:
    """Where a run stands, and its settings."""
    with opened_run(url, storage_options) as run:
        return describe(run)


def describe(run: Run) -> RunStatus:
    open_round = read_open_round(run)
    settings = {
        name: value for name, value in vars(open_round.settings).items() if name not in ("number", "trainers", "quorum")
    }
    return RunStatus(
        url=run.url,
        round=open_round.base.number,
        open_round=open_round.number,
        contributors=[delivery.trainer for delivery in open_round.base.contributors],
        left_out=open_round.base.left_out,
        trainers=all_of(lambda name: _trainer(run, open_round, name), open_round.settings.trainers, 16),
        ready=open_round.may_close(),
        deadline_at=None if open_round.deadline is None else timestamp(open_round.deadline),
        dense_bytes=4 * run.start.elements,
        quorum=open_round.settings.needed,
        trainer_dtype=run.start.trainer_dtype,
        **settings,
    )


def _trainer(run: Run, open_round: OpenRound, name: str) -> TrainerStatus:
    buffer = None
    with contextlib.suppress(DamagedError):
        buffer = run.last_buffer(name)
    if buffer is None:
        return TrainerStatus(name, name in open_round.delivered)
    last = buffer.delivery
    return TrainerStatus(
        name,
        name in open_round.delivered,
        last.round,
        last.sent / run.start.elements,
        last.shard.size,
        last.buffer_norm,
    )
