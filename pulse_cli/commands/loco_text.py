"""What the commands say of a LoCo run."""

from typing import TYPE_CHECKING

from pulse_cli.commands.text import duration, facts, percent, size, table, times

if TYPE_CHECKING:
    from pulse_cli import LocoPullResult, LocoPushResult, MergeResult, RunLog, RunStatus


def pull_lines(result: "LocoPullResult", trainer: str | None) -> list[str]:
    what = f"{size(result.downloaded_bytes)} downloaded" if result.updated else "up to date"
    ahead = f", with a lookahead of {result.lookahead:g}" if result.lookahead else ""
    ahead += f", {result.unmerged} ahead of the merge" if result.unmerged else ""
    advice = f"; train, and push round {result.round + 1}" if trainer else ""
    return [f"round {result.round}{ahead}: {what}{advice}"]


def push_lines(result: "LocoPushResult") -> list[str]:
    shard = (
        f"{size(result.shard_bytes)} ({times(result.dense_bytes / result.shard_bytes)}), {percent(result.density)} sent"
    )
    late = f"; the late shard of round {result.returned_round} is in it" if result.returned_round else ""
    return [f"round {result.round}, trainer {result.trainer}: {shard + late if result.pushed else 'already delivered'}"]


def merge_lines(result: "MergeResult") -> list[str]:
    names = ", ".join(result.contributors)
    what = {
        "waiting": f"waiting for {', '.join(result.waiting_for) or 'a trainer'}",
        "ready": f"would merge {names}",
        "already_merged": "already merged",
        "merged": f"merged {names}; {size(result.shard_bytes)} for {size(result.dense_bytes)}",
    }
    lines = [
        *(f"round {number}: merged" for number in result.merged[:-1]),
        f"round {result.round}: {what[result.status]}",
    ]
    lines += [f"with the late shard of {name} for round {late}" for name, own in result.late.items() for late in own]
    lines += [f"left out {name}: {reason}" for name, reason in result.left_out.items()]
    return lines + [f"published round {number}" for number in result.published]


def status_lines(run: "RunStatus") -> list[str]:
    rows: list[tuple[object, ...]] = []
    for t in run.trainers:
        last: tuple[object, ...] = ("-",) * 5
        if t.shard_bytes:
            ratio, norm = times(run.dense_bytes / t.shard_bytes), f"{t.buffer_norm:.3g}"
            last = t.last_round, percent(t.density or 0), size(t.shard_bytes), ratio, norm
        rows.append((t.name, "yes" if t.delivered else "absent" if t.absent else "no", *last))
    who = "any trainer may join" if run.open else "signed" if run.signer else ""
    summary = facts(
        ("merged", _last_round(run)),
        ("open", f"round {run.open_round}, {_outlook(run)}"),
        ("quorum", f"{run.quorum} of {len(run.trainers)} after {duration(run.deadline)}" + (who and f"; {who}")),
        ("outer step", f"lr {run.outer_lr:g}, momentum {run.momentum:g}"),
        ("gate", f"{_gate(run)}, {run.trainer_dtype} trainers"),
    )
    heads = ("trainer", "delivered", "last round", "density", "shard", "vs dense", "buffer norm")
    return [*summary, "", *table(heads, rows, left=2)]


def _last_round(run: "RunStatus") -> str:
    if run.rewound_to is not None:
        return f"round {run.round}, a rewind to round {run.rewound_to}"
    contributors = f" from {', '.join(run.contributors)}" if run.contributors else ""
    return f"round {run.round}{contributors}" + "".join(f"; left out {name}" for name in run.left_out)


def _outlook(run: "RunStatus") -> str:
    if run.overdue:
        return f"overdue since {run.deadline_at}, without {', '.join(run.waiting_for) or 'a quorum'}"
    return "ready to merge" if run.ready else f"deadline {run.deadline_at}" if run.deadline_at else "no shard yet"


def _gate(run: "RunStatus") -> str:
    if run.send:
        ways = f"overlap {run.overlap}" + ", one download" * run.one_download
        return f"rounding, sends {100 * run.send:g}%, lookahead {run.lookahead:g}, {ways}"
    return (f"gain {run.gate_gain:g}" if run.gate else "none") + f", value bits {run.value_bits}"


def log_lines(result: "RunLog") -> list[str]:
    rows: list[tuple[object, ...]] = []
    remarks = []
    for one in result.rounds:
        flags = {"snapshot": one.snapshot, "abandoned": one.abandoned, "pruned": one.pruned}
        marks = [mark for mark, holds in flags.items() if holds]
        if not one.shards:
            what = "the start" if one.rewound_to is None else f"a rewind to round {one.rewound_to}"
            rows.append((one.round, one.time, *("-",) * 6, ", ".join([what, *marks])))
        for shard in one.shards:
            sizes = ["-" if value is None else f"{value:.3g}" for value in (shard.norm, shard.peak)]
            ratio = times(one.dense_bytes / len(one.shards) / shard.shard_bytes)
            late = [f"late from round {shard.round}"] if shard.round < one.round else []
            figures = *sizes, percent(shard.density), size(shard.shard_bytes), ratio
            rows.append((one.round, one.time, shard.trainer, *figures, ", ".join(late + marks)))
        remarks += [f"round {one.round} left out {name}: {reason}" for name, reason in one.left_out.items()]
    heads = ("round", "time", "trainer", "norm", "largest", "sent", "shard", "vs dense", "")
    return [*table(heads, rows, left=3), *remarks]
