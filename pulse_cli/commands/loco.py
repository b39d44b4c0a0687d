from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.output import reporting
from pulse_cli.commands.text import duration, facts, percent, size, table, times
from pulse_cli.formats.errors import InputError

if TYPE_CHECKING:
    from pulse_cli import LocoPushResult, MergeResult, RunStatus


class TrainerDtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


RunUrl = Annotated[str, Argument(metavar="URL", help="The run: a folder, s3://, gs:// or ssh://.")]
_OUTER_LR = Option(metavar="X", help="The outer step's learning rate.")
_MOMENTUM = Option(metavar="X", help="The outer step's Nesterov momentum.")
_DEADLINE = Option(metavar="DURATION", help="From a round's first shard until a quorum suffices.")
_GAIN = Option(metavar="K", help="Send an update once K times it shows in BF16; 1 is the paper's gate.")
_STALENESS = Option(metavar="N", help="For how many rounds a late shard returns to its buffer.")
_SNAPSHOTS = Option(metavar="N", help="The most rounds that a joiner replays.")
ValueBits = Annotated[int | None, Option(metavar="N", help="Mantissa bits of a sent value, at first 0; 23 is exact.")]


def loco_init(
    checkpoint: o.CheckpointPath,
    url: RunUrl,
    trainers: Annotated[list[str], Option(metavar="A,B,C", help="The trainers' names.")],
    outer_lr: Annotated[float, _OUTER_LR] = 0.7,
    momentum: Annotated[float, _MOMENTUM] = 0.9,
    quorum: Annotated[
        int | None, Option(metavar="N", help="Trainers that suffice after the deadline. Default: all.")
    ] = None,
    deadline: Annotated[str, _DEADLINE] = "10m",
    value_bits: ValueBits = None,
    gate_gain: Annotated[float, _GAIN] = 1.0,
    no_gate: Annotated[bool, Option("--no-gate", help="Send everything: plain DiLoCo.")] = False,
    trainer_dtype: Annotated[TrainerDtype, Option(help="What trainers start each round from.")] = TrainerDtype.fp32,
    max_staleness: Annotated[int, _STALENESS] = 4,
    snapshot_every: Annotated[int, _SNAPSHOTS] = 10,
    include: o.Include = None,
    exclude: o.Exclude = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Start a LoCo run whose round 0 is CHECKPOINT.

    \b
    Example:
      pulse loco-init model s3://bucket/run --trainers a,b,c --quorum 2
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_init(
            checkpoint,
            url,
            trainers=trainers,
            outer_lr=outer_lr,
            momentum=momentum,
            quorum=quorum,
            deadline=o.required_seconds(deadline),
            gate=not no_gate,
            gate_gain=gate_gain,
            value_bits=value_bits,
            trainer_dtype=trainer_dtype.value,
            max_staleness=max_staleness,
            snapshot_every=snapshot_every,
            include=include or (),
            exclude=exclude or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: _status_lines(result))


def loco_pull(
    url: RunUrl,
    dest: o.Dest,
    round: Annotated[int | None, Option(min=0, metavar="N", help="Default: the last that is merged.")] = None,
    wait: o.Wait = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Bring a model folder to the global weights after a round.

    \b
    Example:
      pulse loco-pull s3://bucket/run model --round 7 --wait 30m
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_pull(
            url,
            dest,
            round=round,
            wait=o.seconds(wait),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        what = f"{size(result.downloaded_bytes)} downloaded" if result.updated else "up to date"
        output.result(result, lambda: [f"round {result.round}: {what}; train, and push round {result.round + 1}"])


def loco_push(
    checkpoint: o.CheckpointPath,
    url: RunUrl,
    trainer: Annotated[str, Option(metavar="NAME", help="This trainer's name in the run.")],
    round: Annotated[int, Option(min=1, metavar="N", help="CHECKPOINT was trained from round N - 1.")],
    state: Annotated[
        str | None, Option(metavar="DIR", help="Holds the buffer. Default: under ~/.local/state/pulse.")
    ] = None,
    reset_buffer: Annotated[bool, Option("--reset-buffer", help="Start afresh, with a buffer of zeros.")] = False,
    include: o.Include = None,
    exclude: o.Exclude = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Gate a trainer's update, and upload its shard.

    \b
    Example:
      pulse loco-push trained s3://bucket/run --trainer a --round 8 --state buffers
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_push(
            checkpoint,
            url,
            trainer=trainer,
            round=round,
            state=state,
            reset_buffer=reset_buffer,
            include=include or (),
            exclude=exclude or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: _push_lines(result))


def _push_lines(result: "LocoPushResult") -> list[str]:
    shard = (
        f"{size(result.shard_bytes)} ({times(result.dense_bytes / result.shard_bytes)}), {percent(result.density)} sent"
    )
    late = f"; the late shard of round {result.returned_round} is in it" if result.returned_round else ""
    return [f"round {result.round}, trainer {result.trainer}: {shard + late if result.pushed else 'already delivered'}"]


def loco_merge(
    context: Context,
    url: RunUrl,
    checkpoints: Annotated[
        list[str] | None, Argument(metavar="NAME=CHECKPOINT", help="Trainers' checkpoints, in place of shards.")
    ] = None,
    round: Annotated[int | None, Option(min=1, metavar="N", help="Merge only this round. Checkpoints need it.")] = None,
    wait: o.Wait = None,
    publish: Annotated[
        str | None, Option(metavar="STREAM_URL", help="Put each round's BF16 model on this stream.")
    ] = None,
    sign_key: o.SignKey = None,
    dry_run: o.DryRun = False,
    include: o.Include = None,
    exclude: o.Exclude = None,
    storage_option: o.Storage = None,
    publish_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An option for the stream's store. Default: the run's.")
    ] = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Take the outer step, if the open round may close.

    \b
    Examples:
      pulse loco-merge s3://bucket/run --quiet --publish s3://bucket/policy
      pulse loco-merge run --round 8 a=ckpt/a b=ckpt/b
    """
    with reporting(as_json, quiet) as output:
        if not checkpoints:
            o.warn_if_given(context, "without NAME=CHECKPOINT", "include", "exclude")
        result = pulse_cli.loco_merge(
            url,
            _by_trainer(checkpoints or []),
            round=round,
            wait=o.seconds(wait),
            publish=publish,
            sign_key=sign_key,
            dry_run=dry_run,
            include=include or (),
            exclude=exclude or (),
            storage_options=o.storage(storage_option),
            publish_options=o.storage(publish_option) if publish_option else None,
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: _merge_lines(result))


def _by_trainer(pairs: list[str]) -> dict[str, str]:
    paths = {name: path for name, _, path in (pair.partition("=") for pair in pairs) if path}
    if len(paths) < len(pairs):
        raise InputError("give each checkpoint as NAME=CHECKPOINT, and each trainer once")
    return paths


def _merge_lines(result: "MergeResult") -> list[str]:
    names = ", ".join(result.contributors)
    what = {
        "waiting": f"waiting for {', '.join(result.waiting_for)}",
        "ready": f"would merge {names}",
        "already_merged": "already merged",
        "merged": f"merged {names}; {size(result.shard_bytes)} for {size(result.dense_bytes)}",
    }
    lines = [f"round {result.round}: {what[result.status]}"]
    lines += [f"left out {name}: {reason}" for name, reason in result.left_out.items()]
    return lines + [f"published round {number}" for number in result.published]


def loco_status(url: RunUrl, storage_option: o.Storage = None, as_json: o.Json = False, quiet: o.Quiet = False) -> None:
    """Show a run's round, who has delivered, and its settings.

    \b
    Example:
      pulse loco-status s3://bucket/run
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_status(url, storage_options=o.storage(storage_option))
        output.result(result, lambda: _status_lines(result))


def _status_lines(run: "RunStatus") -> list[str]:
    rows: list[tuple[object, ...]] = []
    for t in run.trainers:
        last: tuple[object, ...] = ("-",) * 5
        if t.shard_bytes:
            ratio, norm = times(run.dense_bytes / t.shard_bytes), f"{t.buffer_norm:.3g}"
            last = t.last_round, percent(t.density or 0), size(t.shard_bytes), ratio, norm
        rows.append((t.name, "yes" if t.delivered else "no", *last))
    merged = "".join(
        [f" from {', '.join(run.contributors)}" if run.round else "", *(f"; left out {name}" for name in run.left_out)]
    )
    closing = "ready to merge" if run.ready else f"deadline {run.deadline_at}" if run.deadline_at else "no shard yet"
    gate = f"gain {run.gate_gain:g}" if run.gate else "none"
    summary = facts(
        ("merged", f"round {run.round}{merged}"),
        ("open", f"round {run.open_round}, {closing}"),
        ("quorum", f"{run.quorum} of {len(run.trainers)} after {duration(run.deadline)}"),
        ("outer step", f"lr {run.outer_lr:g}, momentum {run.momentum:g}"),
        ("gate", f"{gate}, value bits {run.value_bits}, {run.trainer_dtype} trainers"),
    )
    heads = ("trainer", "delivered", "last round", "density", "shard", "vs dense", "buffer norm")
    return [*summary, "", *table(heads, rows, left=2)]


def loco_set(
    url: RunUrl,
    add: Annotated[list[str] | None, Option(metavar="NAME", help="A trainer that joins.")] = None,
    remove: Annotated[list[str] | None, Option(metavar="NAME", help="A trainer that leaves.")] = None,
    quorum: Annotated[
        int | None, Option(metavar="N", help="Trainers that suffice after the deadline; 0 for all.")
    ] = None,
    deadline: Annotated[str | None, _DEADLINE] = None,
    outer_lr: Annotated[float | None, _OUTER_LR] = None,
    momentum: Annotated[float | None, _MOMENTUM] = None,
    value_bits: ValueBits = None,
    gate_gain: Annotated[float | None, _GAIN] = None,
    max_staleness: Annotated[int | None, _STALENESS] = None,
    snapshot_every: Annotated[int | None, _SNAPSHOTS] = None,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Change a run's trainers or settings, from the next merge on.

    \b
    Example:
      pulse loco-set s3://bucket/run --add d --remove b
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_set(
            url,
            add=add or (),
            remove=remove or (),
            quorum=quorum,
            deadline=o.seconds(deadline),
            outer_lr=outer_lr,
            momentum=momentum,
            gate_gain=gate_gain,
            value_bits=value_bits,
            max_staleness=max_staleness,
            snapshot_every=snapshot_every,
            storage_options=o.storage(storage_option),
        )
        output.result(result, lambda: _status_lines(result))
