from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.output import reporting
from pulse_cli.commands.text import percent, plural, size
from pulse_cli.formats.errors import InputError

if TYPE_CHECKING:
    from pulse_cli import MirrorResult, PullResult, PushResult
    from pulse_cli.sync.options import PullOptions, PushOptions


def push(
    context: Context,
    checkpoint: o.CheckpointPath,
    url: o.StreamUrl,
    step: Annotated[
        int | None, Option(min=0, metavar="N", help="The default is the save's own, or the last + 1.")
    ] = None,
    anchor_every: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Add an anchor every N versions, and not when it pays. 0 adds none."),
    ] = None,
    rewind: Annotated[bool, Option("--rewind", help="Allow a step that does not advance, and lift a hold.")] = False,
    meta: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Store this with the version, for `pulse log`.")
    ] = None,
    base: Annotated[
        str | None, Option(metavar="hf://MODEL", help="Start a new stream from this model, and upload only a patch.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="CHECKPOINT is a folder of checkpoints: push each new one.")] = False,
    once: Annotated[bool, Option("--once", help="With --watch, push what is new now, and exit.")] = False,
    interval: o.Interval = "2s",
    settle: Annotated[
        str, Option(metavar="DURATION", help="With --watch, a save must be unchanged for this long.")
    ] = "3s",
    step_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="With --watch, saves match this, and its group is the step.")
    ] = None,
    metrics: o.Metrics = None,
    cast: o.CastTo = None,
    keep: o.Keep = None,
    as_model: o.AsModel = False,
    files: o.Files = None,
    model: o.Model = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    training_state: Annotated[
        bool, Option("--training-state", help="Also push optimizer, scheduler and RNG state.")
    ] = False,
    allow_file: o.AllowFile = None,
    allow_secret: o.AllowSecret = None,
    allow_missing: o.AllowMissing = False,
    allow_nan: o.AllowNan = False,
    refuse_nan: Annotated[bool, Option("--refuse-nan", help="Refuse also the infinities of a first version.")] = False,
    sign_key: o.SignKey = None,
    trust: o.Trust = None,
    dry_run: o.DryRun = False,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Publish a checkpoint as the next version of a stream.

    \b
    Examples:
      pulse push ckpt/step-41 s3://bucket/policy --step 41
      pulse push ckpt/step-1 s3://bucket/policy --base hf://Qwen/Qwen3-8B
      pulse push ckpt ssh://hub/srv/policy --watch --cast bf16
      pulse push s3://bucket/staging@stable s3://bucket/policy --dry-run
    """
    with reporting(as_json, quiet, is_service=watch and not once) as output:
        if watch:
            o.refuse_together("--watch", step=step)
        elif once or step_pattern is not None or metrics is not None:
            flag = "--once" if once else "--step-pattern" if metrics is None else "--metrics"
            raise InputError(f"{flag} needs --watch")
        else:
            o.warn_if_given(context, "without --watch", "interval", "settle")
        if once:
            o.warn_if_given(context, "with --once", "interval")
        o.warn_without_version(context, checkpoint, files)
        options: PushOptions = {
            "anchor_every": anchor_every,
            "rewind": rewind,
            "meta": _pairs(meta or []),
            "base": base,
            "cast": cast,
            "keep": keep or (),
            "as_model": as_model,
            "files": files,
            "model": model,
            "include": include or (),
            "exclude": exclude or (),
            "training_state": training_state,
            "allow_files": allow_file or (),
            "allow_secrets": allow_secret or (),
            "allow_missing": allow_missing,
            "allow_nan": allow_nan,
            "refuse_nan": refuse_nan,
            "sign_key": sign_key,
            "trust": trust or (),
            "dry_run": dry_run,
            "storage_options": o.storage(storage_option),
            "threads": threads,
            "progress": output.progress,
        }
        results: Iterable[PushResult]
        if watch:
            results = pulse_cli.watch(
                checkpoint,
                url,
                once=once,
                interval=o.required_seconds(interval),
                settle=o.required_seconds(settle),
                step_pattern=step_pattern,
                metrics=metrics,
                **options,
            )
        else:
            results = [pulse_cli.push(checkpoint, url, step=step, **options)]
        for result in results:
            output.result(result, partial(_push_lines, result))
            output.notes(result.notes)


def _pairs(words: list[str]) -> dict[str, str]:
    pairs = {key: value for key, equals, value in (word.partition("=") for word in words) if equals}
    if len(pairs) < len(words):
        raise InputError("give each --meta as KEY=VALUE, and each key once")  # a word may be a secret
    return pairs


def _push_lines(result: "PushResult") -> list[str]:
    changed = percent(result.density) if result.density else "no tensor"
    parts = [f"patch {size(result.patch_bytes)} ({changed} changed)"] if result.patch_bytes else []
    parts += [f"anchor {size(result.anchor_bytes)}"] if result.anchor_bytes else []
    what = f"{', '.join(parts)} for {size(result.target_bytes)}" if result.pushed else "already published"
    verb = "would publish " if result.dry_run and result.pushed else ""
    return [f"{verb}version {result.version}, step {result.step}: {what}"]


def pull(
    context: Context,
    url: o.StreamUrl,
    dest: o.Dest,
    step: o.Step = None,
    version: o.Version = None,
    tag: Annotated[str | None, Option(metavar="NAME", help="Choose, or follow, the version with this tag.")] = None,
    seed: Annotated[str | None, Option(metavar="CHECKPOINT", help="Start from this copy of any version.")] = None,
    as_model: o.AsModel = False,
    files: o.Files = None,
    model: o.Model = None,
    wait: o.Wait = None,
    follow: o.Follow = False,
    interval: o.Interval = "2s",
    check: Annotated[
        str | None, Option(metavar="COMMAND", help="Switch to a version only if this accepts it at $PULSE_PATH.")
    ] = None,
    on_update: Annotated[
        str | None, Option(metavar="COMMAND", help="Run this after each switch, with the version at $PULSE_PATH.")
    ] = None,
    engine: Annotated[
        list[str] | None,
        Option(metavar="KIND=URL", help="Update this vllm, vllm-sparse, sglang or sglang-sparse server."),
    ] = None,
    max_paused: Annotated[int, Option(min=1, metavar="N", help="How many servers may be paused at once.")] = 1,
    audit_every: Annotated[
        int | None, Option(min=1, metavar="N", help="Check every Nth sparse update against a full reload.")
    ] = None,
    hook_timeout: Annotated[str, Option(metavar="DURATION", help="A command or a reload may take this long.")] = "30m",
    report: Annotated[
        str | None, Option(metavar="NAME", help="Report to the store under this name, for `pulse workers`.")
    ] = None,
    metrics: o.Metrics = None,
    in_place: o.InPlace = False,
    trust: o.Trust = None,
    switch: o.Switch = False,
    dry_run: o.DryRun = False,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Bring a model folder to the latest version of a stream.

    \b
    Examples:
      pulse pull s3://bucket/policy model
      pulse pull s3://bucket/policy model --follow --engine vllm=http://localhost:8000
    """
    with reporting(as_json, quiet, is_service=follow) as output:
        if follow:
            o.refuse_together("--follow", step=step, version=version, wait=wait, dry_run=dry_run)
        elif metrics is not None:
            raise InputError("--metrics needs --follow")
        else:
            o.warn_if_given(context, "without --follow", "interval")
        if seed is None:
            o.warn_if_given(context, "without --seed", "as_model", "files", "model")
        if not engine:
            o.warn_if_given(context, "without --engine", "max_paused")
        if not any("-sparse=" in spec for spec in engine or []):
            o.warn_if_given(context, "without a sparse --engine", "audit_every")
        if not on_update and not engine and not check:
            o.warn_if_given(context, "without --on-update or --engine", "hook_timeout")
        options: PullOptions = {
            "tag": tag,
            "seed": seed,
            "as_model": as_model,
            "files": files,
            "model": model,
            "check": check,
            "on_update": on_update,
            "engines": engine or (),
            "max_paused": max_paused,
            "audit_every": audit_every,
            "hook_timeout": o.required_seconds(hook_timeout),
            "report": report,
            "in_place": in_place,
            "trust": trust or (),
            "switch": switch,
            "storage_options": o.storage(storage_option),
            "threads": threads,
            "progress": output.progress,
        }
        results: Iterable[PullResult]
        if follow:
            results = pulse_cli.follow(url, dest, interval=o.required_seconds(interval), metrics=metrics, **options)
        else:
            seconds = o.seconds(wait)
            results = [pulse_cli.pull(url, dest, step=step, version=version, wait=seconds, dry_run=dry_run, **options)]
        for result in results:
            output.result(result, partial(_pull_lines, result))


def _pull_lines(result: "PullResult") -> list[str]:
    route = [f"anchor {result.anchor}"] if result.anchor else [result.base] if result.base else []
    route += [plural(result.patches, "patch")] if result.patches else []
    what = f"{' and '.join(route) or 'local copy'}, {size(result.downloaded_bytes)}" if result.updated else "up to date"
    if result.dry_run:
        return [f"{'would pull ' if result.updated else ''}version {result.version}, step {result.step}: {what}"]
    timings = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in result.seconds.items())
    headline = f"version {result.version}, step {result.step}: {what}" + (f" ({timings})" if timings else "")
    return [headline, *(f"  {update}" for update in result.engines)]


def mirror(
    context: Context,
    url: o.StreamUrl,
    mirror_url: Annotated[str, Argument(metavar="URL2", help="Where the copy goes.")],
    follow: o.Follow = False,
    interval: o.Interval = "2s",
    trust: o.Trust = None,
    storage_option: Annotated[list[str] | None, o.storage_flag("Pass this option to URL's store.")] = None,
    mirror_option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Pass this to URL2's store.")] = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Copy a stream to another region or store.

    \b
    Example:
      pulse mirror s3://bucket/policy gs://other/policy --follow
    """
    with reporting(as_json, quiet, is_service=follow) as output:
        keys = trust or ()
        source, copy = o.storage(storage_option), o.storage(mirror_option)
        results: Iterable[MirrorResult]
        if follow:
            results = pulse_cli.follow_mirror(
                url,
                mirror_url,
                interval=o.required_seconds(interval),
                trust=keys,
                storage_options=source,
                mirror_options=copy,
                progress=output.progress,
            )
        else:
            o.warn_if_given(context, "without --follow", "interval")
            results = [
                pulse_cli.mirror(
                    url, mirror_url, trust=keys, storage_options=source, mirror_options=copy, progress=output.progress
                )
            ]
        for result in results:
            output.result(result, partial(_mirror_lines, result))


def _mirror_lines(result: "MirrorResult") -> list[str]:
    tags = "; the tags are copied" if result.tags_changed else ""
    copied = f"copied {plural(result.copied_versions, 'version')}, {size(result.copied_bytes)}"
    return [f"version {result.version}, step {result.step}: {copied if result.copied_bytes else 'up to date'}{tags}"]
