from dataclasses import dataclass, field, replace

from pulse_cli.formats.loco import Buffer
from pulse_cli.ledger.ledger import timestamp
from pulse_cli.loco.open_round import add_times, last_buffers, read_open_round
from pulse_cli.loco.protocol import OpenRound
from pulse_cli.loco.run import Run, opened_run
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys

_SHOWN_AS_SET = (
    *("deadline", "outer_lr", "momentum", "gate", "gate_gain", "value_bits", "send"),
    *("max_staleness", "snapshot_every", "outlier_factor", "overlap", "one_download"),
)


@dataclass(frozen=True)
class TrainerStatus:
    """`delivered` is about the open round. A trainer that is `absent` has missed a round, and is not waited for.

    The rest describes the trainer's last push, if it has made one.
    """

    name: str
    delivered: bool
    last_round: int | None = None
    density: float | None = None
    shard_bytes: int | None = None
    buffer_norm: float | None = None
    absent: bool = False


@dataclass(frozen=True)
class RunStatus:
    """`round` is the last that is merged; `contributors`, `left_out` and `rewound_to` are its own.

    The open round is `overdue` if it is past its deadline without a quorum.
    """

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
    send: float | None = None
    lookahead: float = 0.0
    outlier_factor: float = 0.0
    open: bool = False
    signer: str | None = None
    waiting_for: list[str] = field(default_factory=list)
    overdue: bool = False
    rewound_to: int | None = None
    overlap: int = 0
    one_download: bool = False


def loco_status(url: Url, *, trust: Keys = (), storage_options: StorageOptions | None = None) -> RunStatus:
    """Where a run stands, and its settings."""
    with opened_run(url, storage_options, trust) as run:
        return describe(run)


def describe(run: Run) -> RunStatus:
    buffers = last_buffers(run)
    open_round = read_open_round(run, buffers)
    add_times(run, open_round, may_write=False)
    settings, base = open_round.settings, open_round.base
    return RunStatus(
        url=run.url,
        round=base.number,
        open_round=open_round.number,
        contributors=list(dict.fromkeys(delivery.trainer for delivery in base.contributors)),
        left_out=base.left_out,
        trainers=[_trainer(run, open_round, name, buffers.get(name)) for name in open_round.members],
        ready=open_round.may_close(),
        deadline_at=None if open_round.deadline is None else timestamp(open_round.deadline),
        dense_bytes=4 * run.start.elements,
        quorum=settings.needed,
        trainer_dtype=run.start.trainer_dtype,
        **{name: getattr(settings, name) for name in _SHOWN_AS_SET},
        lookahead=settings.lookahead_in_use,
        open=settings.is_open,
        signer=run.start.signer,
        waiting_for=[] if open_round.may_close() else open_round.waiting_for,
        overdue=open_round.is_overdue,
        rewound_to=base.rewound_to,
    )


def _trainer(run: Run, open_round: OpenRound, name: str, buffer: Buffer | None) -> TrainerStatus:
    status = TrainerStatus(name, name in open_round.delivered, absent=open_round.is_absent(name))
    if buffer is None:
        return status
    last = buffer.delivery
    density = last.sent / run.start.elements
    return replace(
        status, last_round=last.round, density=density, shard_bytes=last.shard.size, buffer_norm=last.buffer_norm
    )
