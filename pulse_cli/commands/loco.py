from enum import StrEnum
from typing import Annotated

from typer import Argument, Context, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.loco_text import merge_lines, pull_lines, push_lines, status_lines
from pulse_cli.commands.output import reporting


class TrainerDtype(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


_OUTER_LR = Option(
    metavar="X", help="The learning rate of the outer step. The default is 0.8, or 0.7 with the paper's gate."
)
_MOMENTUM = Option(metavar="X", help="The Nesterov momentum of the outer step.")
_DEADLINE = Option(metavar="DURATION", help="How long a round waits for all trainers after its first shard.")
_GAIN = Option(metavar="K", help="The paper's gate sends an update once K times it would show in BF16.")
_STALENESS = Option(metavar="N", help="How many rounds late an update may be. The default is 4 more than the overlap.")
_SNAPSHOTS = Option(metavar="N", help="Store the whole state at least every N rounds, for those who join.")
_OUTLIERS = Option(metavar="X", help="Leave out a shard that is X times as large as is usual. 0 accepts any.")
RunUrl = Annotated[str, Argument(metavar="URL", help="The run: a folder, s3://, gs:// or ssh://.")]
ValueBits = Annotated[
    int | None,
    Option(metavar="N", help="How many mantissa bits the paper's gate sends. The default is 0; 23 is exact."),
]
Lookahead = Annotated[
    float | None, Option(metavar="X", help="A trainer starts X times its unsent update ahead. The default is 3.")
]
Overlap = Annotated[
    int | None,
    Option(metavar="N", help="A trainer goes on while up to N of its rounds are unmerged. The default is 4."),
]
OneDownload = Annotated[
    bool | None, Option("--one-download/--no-one-download", help="Whether trainers fetch one merged shard, or all.")
]
State = Annotated[
    str | None, Option(metavar="DIR", help="Where the buffer is kept. The default is under ~/.local/state/pulse.")
]
ResetBuffer = Annotated[bool, Option("--reset-buffer", help="Start the trainer afresh, with a buffer of zeros.")]
MergeKey = Annotated[str | None, o.sign_key_flag("The private key of the merge, for a signed run.")]
TrainerKey = Annotated[list[str] | None, Option(metavar="NAME=KEY", help="A trainer's public key, for a signed run.")]


def loco_init(
    context: Context,
    checkpoint: o.CheckpointPath,
    url: RunUrl,
    trainers: Annotated[list[str], Option(metavar="A,B,C", help="The trainers' names.")],
    send: Annotated[
        str | None, Option(metavar="SHARE", help="The share to send. The default is 4%; 0 means the paper's gate.")
    ] = None,
    overlap: Overlap = None,
    one_download: OneDownload = None,
    lookahead: Lookahead = None,
    average: Annotated[
        list[str] | None, Option(metavar="GLOB", help="More tensors that no gradient moves, and that are averaged.")
    ] = None,
    outer_lr: Annotated[float | None, _OUTER_LR] = None,
    momentum: Annotated[float, _MOMENTUM] = 0.9,
    quorum: Annotated[
        int | None, Option(metavar="N", help="How many trainers suffice after the deadline. The default is all.")
    ] = None,
    deadline: Annotated[str, _DEADLINE] = "10m",
    open: Annotated[bool, Option("--open", help="Let any trainer join by pushing.")] = False,
    value_bits: ValueBits = None,
    gate_gain: Annotated[float | None, _GAIN] = None,
    no_gate: Annotated[bool, Option("--no-gate", help="Send everything, as plain DiLoCo does.")] = False,
    trainer_dtype: Annotated[TrainerDtype, Option(help="The type that trainers start from.")] = TrainerDtype.fp32,
    max_staleness: Annotated[int | None, _STALENESS] = None,
    outlier_factor: Annotated[float, _OUTLIERS] = 16.0,
    snapshot_every: Annotated[int, _SNAPSHOTS] = 10,
    sign_key: MergeKey = None,
    trainer_key: TrainerKey = None,
    trust: o.Trust = None,
    as_model: o.AsModel = False,
    files: o.Files = None,
    model: o.Model = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    allow_file: o.AllowFile = None,
    allow_secret: o.AllowSecret = None,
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
        o.warn_without_version(context, checkpoint, files)
        result = pulse_cli.loco_init(
            checkpoint,
            url,
            trainers=trainers,
            send=None if send is None else o.share(send),
            overlap=overlap,
            one_download=one_download,
            lookahead=lookahead,
            average=average or (),
            outer_lr=outer_lr,
            momentum=momentum,
            quorum=quorum,
            deadline=o.required_seconds(deadline),
            open=open,
            value_bits=value_bits,
            gate_gain=gate_gain,
            gate=not no_gate,
            trainer_dtype=trainer_dtype.value,
            max_staleness=max_staleness,
            outlier_factor=outlier_factor,
            snapshot_every=snapshot_every,
            sign_key=sign_key,
            trainer_keys=o.by_trainer(trainer_key or []),
            trust=trust or (),
            as_model=as_model,
            files=files,
            model=model,
            include=include or (),
            exclude=exclude or (),
            allow_files=allow_file or (),
            allow_secrets=allow_secret or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: status_lines(result))


def loco_pull(
    url: RunUrl,
    dest: o.Dest,
    round: Annotated[
        int | None, Option(min=0, metavar="N", help="The round to pull. The default is the last that is merged.")
    ] = None,
    trainer: Annotated[
        str | None, Option(metavar="NAME", help="Get the weights that this trainer starts its next round from.")
    ] = None,
    state: State = None,
    reset_buffer: ResetBuffer = False,
    wait: o.Wait = None,
    trust: o.Trust = None,
    switch: o.Switch = False,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Bring a model folder to the weights after a round.

    \b
    Examples:
      pulse loco-pull s3://bucket/run start --trainer a --state buffers --wait 30m
      pulse loco-pull s3://bucket/run model --round 7
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_pull(
            url,
            dest,
            round=round,
            trainer=trainer,
            state=state,
            reset_buffer=reset_buffer,
            wait=o.seconds(wait),
            trust=trust or (),
            switch=switch,
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: pull_lines(result, trainer))


def loco_push(
    checkpoint: o.CheckpointPath,
    url: RunUrl,
    trainer: Annotated[str, Option(metavar="NAME", help="This trainer's name in the run.")],
    round: Annotated[
        int | None, Option(min=1, metavar="N", help="The round that was trained. The default is the last one pulled.")
    ] = None,
    state: State = None,
    reset_buffer: ResetBuffer = False,
    sign_key: Annotated[str | None, o.sign_key_flag("This trainer's private key, for a signed run.")] = None,
    trust: o.Trust = None,
    as_model: o.AsModel = False,
    files: o.Files = None,
    model: o.Model = None,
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
      pulse loco-push trained s3://bucket/run --trainer a --state buffers
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_push(
            checkpoint,
            url,
            trainer=trainer,
            round=round,
            state=state,
            reset_buffer=reset_buffer,
            sign_key=sign_key,
            trust=trust or (),
            as_model=as_model,
            files=files,
            model=model,
            include=include or (),
            exclude=exclude or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: push_lines(result))


def loco_merge(
    context: Context,
    url: RunUrl,
    checkpoints: Annotated[
        list[str] | None, Argument(metavar="NAME=CHECKPOINT", help="Trainers' checkpoints, in place of shards.")
    ] = None,
    round: Annotated[int | None, Option(min=1, metavar="N", help="Merge only this round. Checkpoints need it.")] = None,
    wait: o.Wait = None,
    fail_if_overdue: Annotated[
        bool, Option("--fail-if-overdue", help="Exit 7 if the round is past its deadline and has no quorum.")
    ] = False,
    publish: Annotated[
        str | None, Option(metavar="STREAM_URL", help="Put each round's BF16 model on this stream.")
    ] = None,
    sign_key: Annotated[str | None, o.sign_key_flag("The private key for a signed run, and for the stream.")] = None,
    trust: o.Trust = None,
    dry_run: o.DryRun = False,
    as_model: o.AsModel = False,
    files: o.Files = None,
    model: o.Model = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    allow_file: o.AllowFile = None,
    allow_secret: o.AllowSecret = None,
    allow_missing: o.AllowMissing = False,
    allow_nan: o.AllowNan = False,
    storage_option: o.Storage = None,
    publish_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An option for the stream's store, in place of the run's.")
    ] = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Take the outer step of every round that may close.

    \b
    Examples:
      pulse loco-merge s3://bucket/run --quiet --publish s3://bucket/policy
      pulse loco-merge run --round 8 a=ckpt/a b=ckpt/b
    """
    with reporting(as_json, quiet) as output:
        if not checkpoints:
            o.warn_if_given(context, "without NAME=CHECKPOINT", "include", "exclude", "as_model", "files", "model")
        result = pulse_cli.loco_merge(
            url,
            o.by_trainer(checkpoints or [], "CHECKPOINT"),
            round=round,
            wait=o.seconds(wait),
            fail_if_overdue=fail_if_overdue,
            publish=publish,
            sign_key=sign_key,
            trust=trust or (),
            dry_run=dry_run,
            as_model=as_model,
            files=files,
            model=model,
            include=include or (),
            exclude=exclude or (),
            allow_files=allow_file or (),
            allow_secrets=allow_secret or (),
            allow_missing=allow_missing,
            allow_nan=allow_nan,
            storage_options=o.storage(storage_option),
            publish_options=o.storage(publish_option) if publish_option else None,
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: merge_lines(result))


def loco_status(
    url: RunUrl,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Show a run's round, who has delivered, and its settings.

    \b
    Example:
      pulse loco-status s3://bucket/run
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_status(url, trust=trust or (), storage_options=o.storage(storage_option))
        output.result(result, lambda: status_lines(result))


def loco_set(
    url: RunUrl,
    add: Annotated[list[str] | None, Option(metavar="NAME", help="A trainer that joins.")] = None,
    remove: Annotated[list[str] | None, Option(metavar="NAME", help="A trainer that leaves.")] = None,
    open: Annotated[bool | None, Option("--open/--no-open", help="Whether any trainer may join by pushing.")] = None,
    quorum: Annotated[
        int | None, Option(metavar="N", help="How many trainers suffice after the deadline. 0 means all.")
    ] = None,
    deadline: Annotated[str | None, _DEADLINE] = None,
    outer_lr: Annotated[float | None, _OUTER_LR] = None,
    momentum: Annotated[float | None, _MOMENTUM] = None,
    send: Annotated[
        str | None, Option(metavar="SHARE", help="Use the rounding gate with this share. 0 means the paper's gate.")
    ] = None,
    overlap: Overlap = None,
    one_download: OneDownload = None,
    lookahead: Lookahead = None,
    value_bits: ValueBits = None,
    gate_gain: Annotated[float | None, _GAIN] = None,
    max_staleness: Annotated[int | None, _STALENESS] = None,
    outlier_factor: Annotated[float | None, _OUTLIERS] = None,
    snapshot_every: Annotated[int | None, _SNAPSHOTS] = None,
    rewind_to: Annotated[
        int | None, Option(min=0, metavar="ROUND", help="Go back to this round's weights and momentum.")
    ] = None,
    sign_key: MergeKey = None,
    trainer_key: TrainerKey = None,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Change a run's trainers or settings, or rewind it.

    \b
    Examples:
      pulse loco-set s3://bucket/run --add d --remove b
      pulse loco-set s3://bucket/run --rewind-to 40
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.loco_set(
            url,
            add=add or (),
            remove=remove or (),
            open=open,
            quorum=quorum,
            deadline=o.seconds(deadline),
            outer_lr=outer_lr,
            momentum=momentum,
            send=None if send is None else o.share(send),
            overlap=overlap,
            one_download=one_download,
            lookahead=lookahead,
            value_bits=value_bits,
            gate_gain=gate_gain,
            max_staleness=max_staleness,
            outlier_factor=outlier_factor,
            snapshot_every=snapshot_every,
            rewind_to=rewind_to,
            sign_key=sign_key,
            trainer_keys=o.by_trainer(trainer_key or []),
            trust=trust or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: status_lines(result))
