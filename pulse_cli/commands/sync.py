from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.output import reporting
from pulse_cli.commands.text import percent, plural, size

if TYPE_CHECKING:
    from pulse_cli import MirrorResult, PullResult, PushResult


def push(
    checkpoint: o.CheckpointPath,
    url: o.StreamUrl,
    step: Annotated[int | None, Option(min=0, metavar="N", help="The training step. Default: the last plus 1.")] = None,
    anchor_every: Annotated[
        int | None,
        Option(min=0, metavar="N", help="A full snapshot every N versions; 0 for none. Default: when it pays."),
    ] = None,
    rewind: Annotated[bool, Option("--rewind", help="Allow a step that does not advance.")] = False,
    watch: Annotated[bool, Option("--watch", help="CHECKPOINT is a folder of checkpoints: push each new one.")] = False,
    interval: o.Interval = "2s",
    settle: Annotated[
        str, Option(metavar="DURATION", help="With --watch: how long a folder must be unchanged.")
    ] = "3s",
    cast: o.CastTo = None,
    keep: o.Keep = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    training_state: Annotated[
        bool, Option("--training-state", help="Also push optimizer, scheduler and RNG state.")
    ] = False,
    allow_missing: o.AllowMissing = False,
    sign_key: o.SignKey = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Publish a checkpoint as the next version of a stream.

    \b
    Examples:
      pulse push ckpt/step-41 s3://bucket/policy --step 41
      pulse push ckpt ssh://hub/srv/policy --watch --cast bf16
    """
    with reporting(as_json, quiet, is_service=watch) as output:
        shared: dict[str, Any] = {
            **{"anchor_every": anchor_every, "rewind": rewind, "sign_key": sign_key, "cast": cast, "keep": keep or ()},
            **{"include": include or (), "exclude": exclude or (), "training_state": training_state},
            **{"storage_options": o.storage(storage_option), "threads": threads, "progress": output.progress},
        }
        if watch:
            o.refuse_together("--watch", step=step, allow_missing=allow_missing)
            shared |= {"interval": o.required_seconds(interval), "settle": o.required_seconds(settle)}
            results = pulse_cli.watch(checkpoint, url, **shared)
        else:
            results = iter([pulse_cli.push(checkpoint, url, step=step, allow_missing=allow_missing, **shared)])
        for result in results:
            output.result(result, partial(_push_lines, result))
            left_out = [f"left out {', '.join(result.left_out)}; --training-state sends such files too"]
            output.notes((left_out if result.left_out else []) + result.notes)


def _push_lines(result: "PushResult") -> list[str]:
    parts = [f"patch {size(result.patch_bytes)} ({percent(result.density)} changed)"] if result.patch_bytes else []
    parts += [f"anchor {size(result.anchor_bytes)}"] if result.anchor_bytes else []
    what = f"{', '.join(parts)} for {size(result.target_bytes)}" if result.pushed else "already published"
    return [f"version {result.version}, step {result.step}: {what}"]


def pull(
    url: o.StreamUrl,
    dest: o.Dest,
    step: Annotated[int | None, Option(min=0, metavar="N", help="The latest version with this step.")] = None,
    version: Annotated[int | None, Option(min=1, metavar="N", help="This version. Default: the latest.")] = None,
    seed: Annotated[
        str | None, Option(metavar="CHECKPOINT", help="A local copy of any version, to start from.")
    ] = None,
    wait: o.Wait = None,
    follow: o.Follow = False,
    interval: o.Interval = "2s",
    on_update: Annotated[
        str | None, Option(metavar="COMMAND", help="Run this for each version; $PULSE_PATH holds it.")
    ] = None,
    engine: Annotated[
        list[str] | None, Option(metavar="KIND=URL", help="Reload this vllm, vllm-sparse or sglang server.")
    ] = None,
    hook_timeout: Annotated[
        str, Option(metavar="DURATION", help="The most that a command or a reload may take.")
    ] = "30m",
    in_place: o.InPlace = False,
    trust: o.Trust = None,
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
        shared: dict[str, Any] = {
            **{"seed": seed, "in_place": in_place, "trust": trust or ()},
            **{"on_update": on_update, "engines": engine or (), "hook_timeout": o.required_seconds(hook_timeout)},
            **{"storage_options": o.storage(storage_option), "threads": threads, "progress": output.progress},
        }
        if follow:
            o.refuse_together("--follow", step=step, version=version, wait=wait)
            results = pulse_cli.follow(url, dest, interval=o.required_seconds(interval), **shared)
        else:
            results = iter([pulse_cli.pull(url, dest, step=step, version=version, wait=o.seconds(wait), **shared)])
        for result in results:
            output.result(result, partial(_pull_lines, result))


def _pull_lines(result: "PullResult") -> list[str]:
    route = [f"anchor {result.anchor}"] if result.anchor else []
    route += [plural(result.patches, "patch")] if result.patches else []
    what = f"{' and '.join(route) or 'local copy'}, {size(result.downloaded_bytes)}" if result.updated else "up to date"
    timings = ", ".join(f"{phase} {seconds:.2f} s" for phase, seconds in result.seconds.items())
    return [f"version {result.version}, step {result.step}: {what}" + (f" ({timings})" if timings else "")]


def mirror(
    url: o.StreamUrl,
    mirror_url: Annotated[str, Argument(metavar="URL2", help="Where the copy goes.")],
    follow: o.Follow = False,
    interval: o.Interval = "2s",
    trust: o.Trust = None,
    storage_option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option for URL's store.")] = None,
    mirror_option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option for URL2's store.")] = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Copy a stream to another region or store.

    \b
    Example:
      pulse mirror s3://bucket/policy gs://other/policy --follow
    """
    with reporting(as_json, quiet, is_service=follow) as output:
        shared: dict[str, Any] = {"trust": trust or (), "progress": output.progress}
        shared |= {"storage_options": o.storage(storage_option), "mirror_options": o.storage(mirror_option)}
        if follow:
            results = pulse_cli.follow_mirror(url, mirror_url, interval=o.required_seconds(interval), **shared)
        else:
            results = iter([pulse_cli.mirror(url, mirror_url, **shared)])
        for result in results:
            output.result(result, partial(_mirror_lines, result))


def _mirror_lines(result: "MirrorResult") -> list[str]:
    copied = f"copied {plural(result.copied_versions, 'version')}, {size(result.copied_bytes)}"
    return [f"version {result.version}, step {result.step}: {copied if result.copied_bytes else 'up to date'}"]
