"""The history of a run."""

from dataclasses import dataclass

from pulse_cli.formats.loco import Round
from pulse_cli.ledger.ledger import timestamp
from pulse_cli.loco.run import Run
from pulse_cli.streams.log import Log


@dataclass(frozen=True)
class ShardInfo:
    """`round` is the one that it was trained for, so an earlier one for a late shard.

    `norm` and `peak`, its largest value, are None in rounds that release 0.1.0 has merged.
    """

    trainer: str
    round: int
    shard_bytes: int
    density: float
    norm: float | None
    peak: float | None
    buffer_norm: float


@dataclass(frozen=True)
class RoundInfo:
    """A round is `abandoned` if a later one has rewound the run to before it.

    `download_bytes` is what each trainer fetches of it.
    """

    round: int
    time: str
    contributors: list[str]
    shards: list[ShardInfo]
    left_out: dict[str, str]
    shard_bytes: int
    dense_bytes: int
    snapshot: bool
    rewound_to: int | None
    abandoned: bool
    pruned: bool
    download_bytes: int


@dataclass(frozen=True)
class RunLog(Log):
    """The `rounds` of a run, oldest first. `saved_bytes` is what its trainers did not upload, against dense FP32."""

    rounds: list[RoundInfo]


def run_log(run: Run, last: int | None) -> RunLog:
    head = run.head().number
    rounds, in_force = [], head  # the last round, at or before the one at hand, that the head descends from
    for merged in reversed(run.between(max(head - last + 1, 0) if last else 0, head)):
        rounds.append(_described(run, merged, is_abandoned=merged.number > in_force))
        if merged.number == in_force:
            in_force = merged.number - 1 if merged.rewound_to is None else merged.rewound_to
    return RunLog(run.url, [], [], sum(one.dense_bytes - one.shard_bytes for one in rounds), rounds[::-1])


def _described(run: Run, merged: Round, *, is_abandoned: bool) -> RoundInfo:
    sizes, shards = dict(zip(merged.contributors, merged.sizes, strict=False)), []
    for one in merged.contributors:
        norm, peak = (sizes[one].norm, sizes[one].peak) if one in sizes else (None, None)
        density = one.sent / run.start.elements
        shards.append(ShardInfo(one.trainer, one.round, one.shard.size, density, norm, peak, one.buffer_norm))
    return RoundInfo(
        round=merged.number,
        time=timestamp(merged.time),
        contributors=list(dict.fromkeys(shard.trainer for shard in shards)),
        shards=shards,
        left_out=merged.left_out,
        shard_bytes=sum(shard.shard_bytes for shard in shards),
        dense_bytes=4 * run.start.elements * len(shards),
        snapshot=merged.has_snapshot,
        rewound_to=merged.rewound_to,
        abandoned=is_abandoned,
        pruned=merged.number < run.first_kept,
        download_bytes=sum(stored.size for stored in merged.downloads),
    )
