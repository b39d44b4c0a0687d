import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.loco_text import log_lines
from pulse_cli.commands.output import reporting
from pulse_cli.commands.text import HELD, facts, percent, plural, size, table

if TYPE_CHECKING:
    from pulse_cli import CacheInfo, Log, PruneResult
    from pulse_cli.streams.log import VersionInfo


def log(
    context: Context,
    url: Annotated[str, Argument(metavar="URL", help="A stream, a LoCo run, or a prefix with streams under it.")],
    last: Annotated[int | None, Option(min=1, metavar="N", help="Show only the last N versions or rounds.")] = None,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """List a stream's versions, a run's rounds, or the streams under a prefix.

    \b
    Example:
      pulse log s3://bucket/policy --last 20
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.log(url, last=last, trust=trust or (), storage_options=o.storage(storage_option))
        if result.streams:
            o.warn_if_given(context, "on a list of streams", "last", "trust")
        output.result(result, lambda: _log_lines(result))


def _log_lines(result: "Log") -> list[str]:
    if isinstance(result, pulse_cli.RunLog):
        return log_lines(result)
    if result.streams:
        return table(
            ("stream", "version", "step", "time"), [(s.name, s.version, s.step, s.time) for s in result.streams]
        )
    rows = [
        (
            *(v.version, v.step, v.time, size(v.patch_bytes), size(v.anchor_bytes)),
            *(_changed(v.density) if v.patch_bytes else "-", size(v.saved_bytes), _marks(v)),
        )
        for v in result.versions
    ]
    heads = ("version", "step", "time", "patch", "anchor", "changed", "saved", "")
    marks = [f"version {v.version}, step {v.step}: {v.non_finite}" for v in result.versions if v.non_finite]
    marks += [HELD] if result.held else []
    marks += [f"prune keeps the steps that are multiples of {result.keep_every}"] if result.keep_every else []
    lines = _with_meta(table(heads, rows, left=0), result.versions)
    return [*lines, *marks, f"{size(result.saved_bytes)} saved for each follower"]


def _with_meta(lines: list[str], versions: "list[VersionInfo]") -> list[str]:
    """It follows the table, where one long value widens no other row."""
    width = max(map(len, lines))
    pairs = [" ".join(f"{key}={shlex.quote(value)}" for key, value in v.meta.items()) for v in versions]
    return [f"{line:{width}}  {own}" if own else line for line, own in zip(lines, ["", *pairs], strict=True)]


def _marks(version: "VersionInfo") -> str:
    marks = {
        f"from {version.base}": version.base,
        f"rollback to {version.restores}" if version.restores else "rewind": version.rewind,
        "abandoned": version.abandoned,
        "pruned": version.pruned,
    }
    return ", ".join([*(f"tag {name}" for name in version.tags), *(mark for mark, holds in marks.items() if holds)])


def _changed(density: float) -> str:
    return percent(density) if density else "no tensor"


def prune(
    url: Annotated[str, Argument(metavar="URL", help="A stream or a LoCo run.")],
    keep_last: Annotated[int, Option(min=1, metavar="N", help="How many versions or rounds stay rebuildable.")],
    keep_every: Annotated[
        int | None, Option(metavar="N", help="Also keep the steps that are multiples of N, now and in later prunes.")
    ] = None,
    drop_thin: Annotated[bool, Option("--drop-thin", help="Let go of what --keep-every has kept so far.")] = False,
    grace: Annotated[str, Option(metavar="DURATION", help="Also keep what was current this recently.")] = "1h",
    dry_run: o.DryRun = False,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Delete what neither the last versions, the tags nor a thin history need.

    \b
    Example:
      pulse prune s3://bucket/policy --keep-last 50 --keep-every 1000
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.prune(
            url,
            keep_last=keep_last,
            keep_every=keep_every,
            drop_thin=drop_thin,
            grace=o.required_seconds(grace),
            dry_run=dry_run,
            storage_options=o.storage(storage_option),
        )
        output.result(result, lambda: _prune_lines(result))
        if result.head - result.first_kept >= keep_last:
            since = " from before the grace period" if o.seconds(grace) else ""
            output.notes([f"the kept versions go back to the last anchor or snapshot{since}; more anchors free more"])


def _prune_lines(result: "PruneResult") -> list[str]:
    verb = "would delete" if result.dry_run else "deleted"
    what = f"{verb} {plural(len(result.deleted), 'object')}, {size(result.freed_bytes)}"
    lines = [f"{what}; numbers {result.first_kept} to {result.head} are kept"]
    if result.keep_every or result.spared_bytes:
        steps = f"the steps that are multiples of {result.keep_every}, and any " if result.keep_every else "the "
        lines.append(f"before them, {steps}tagged versions are kept in {size(result.spared_bytes)}")
    return lines


def keygen(
    file: Annotated[str, Argument(metavar="FILE", help="Where the private key goes. FILE.pub gets the public one.")],
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Make a key pair for push --sign-key and pull --trust.

    \b
    Example:
      pulse keygen trainer.key
    """
    with reporting(as_json, quiet) as output:
        keys = pulse_cli.keygen(file)
        pairs = (
            ("push --sign-key", keys.private_key_file),
            ("pull --trust", f"{keys.public_key_file}, or {keys.public_key}"),
        )
        output.result(keys, lambda: facts(*pairs))


def rekey(
    url: o.StreamUrl,
    new_key: Annotated[str, Argument(metavar="NEW_KEY", help="The private key that signs from now on.")],
    sign_key: Annotated[str | None, o.sign_key_flag("The private key that has signed so far.")] = None,
    force: Annotated[bool, Option("--force", help="Do without a lost key. Its readers need the new one.")] = False,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Hand a signed stream over to a new key, and keep its readers.

    \b
    Example:
      pulse rekey s3://bucket/policy new.key --sign-key old.key
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.rekey(
            url, new_key, sign_key=sign_key, force=force, storage_options=o.storage(storage_option)
        )
        output.result(result, lambda: [f"{result.url} is signed by {result.public_key} from now on"])


def cache(
    url: Annotated[str | None, Argument(metavar="[URL]", help="Only what is kept of this stream or run.")] = None,
    clear: Annotated[bool, Option("--clear", help="Delete the copies that are not in use.")] = False,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """List or clear this machine's copies of streams and runs.

    \b
    Example:
      pulse cache s3://bucket/policy --clear
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.cache(url, clear=clear)
        output.result(result, lambda: _cache_lines(result, clear))


def _cache_lines(result: "CacheInfo", was_cleared: bool) -> list[str]:
    rows = [
        [entry.url or f"unknown, in {entry.path}", entry.purpose, entry.last_used, size(entry.bytes)]
        for entry in result.entries
    ]
    lines = table(["URL", "purpose", "last used", "size"], rows, left=3) if rows else []
    listed = size(sum(entry.bytes for entry in result.entries))
    if not was_cleared:
        return [*lines, f"{listed} in {result.path}, whose limit is {size(result.limit_bytes)}"]
    cleared = f"cleared {size(sum(entry.bytes for entry in result.cleared))} from {result.path}"
    return [*lines, f"{cleared}; {listed} are in use, and stay" if rows else cleared]
