from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

import pulse_cli
from pulse_cli.commands import options as o
from pulse_cli.commands.output import reporting
from pulse_cli.commands.text import HELD, duration, facts, size, table

if TYPE_CHECKING:
    from pulse_cli import Fleet, RollbackResult, Status, TagResult
    from pulse_cli.fleet.workers import WorkerInfo


def tag(
    url: o.StreamUrl,
    name: Annotated[str, Argument(metavar="NAME", help="The tag, such as stable.")],
    step: o.Step = None,
    version: o.Version = None,
    delete: Annotated[bool, Option("--delete", help="Remove the tag.")] = False,
    force: Annotated[bool, Option("--force", help="Drop the changes that untrusted keys have made.")] = False,
    sign_key: o.SignKey = None,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Give a version a name that workers can follow.

    Without --step or --version, the tag goes to the latest version. A tag that exists is moved.

    \b
    Example:
      pulse tag s3://bucket/policy stable --step 40
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.tag(
            url,
            name,
            step=step,
            version=version,
            delete=delete,
            force=force,
            sign_key=sign_key,
            trust=trust or (),
            storage_options=o.storage(storage_option),
        )
        output.result(result, lambda: [_tag_line(result)])


def _tag_line(result: "TagResult") -> str:
    now = f"is version {result.version}, step {result.step}" if result.version else "is deleted"
    return f"{result.name} {now}" + (
        f"; it was version {result.previous}" if result.previous and result.changed else ""
    )


def rollback(
    url: o.StreamUrl,
    step: o.Step = None,
    version: o.Version = None,
    tag: Annotated[str | None, Option(metavar="NAME", help="Choose the version with this tag.")] = None,
    sign_key: o.SignKey = None,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    threads: o.Threads = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Make an earlier version the new head of a stream, and hold it there.

    Publishers get exit 5 until `pulse resume`, or until one pushes with --rewind.

    \b
    Examples:
      pulse rollback s3://bucket/policy --step 40
      pulse rollback s3://bucket/policy --tag stable
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.rollback(
            url,
            step=step,
            version=version,
            tag=tag,
            sign_key=sign_key,
            trust=trust or (),
            storage_options=o.storage(storage_option),
            threads=threads,
            progress=output.progress,
        )
        output.result(result, lambda: [_rollback_line(result)])


def _rollback_line(result: "RollbackResult") -> str:
    what = f"rolled back to version {result.restored}, with a patch of {size(result.patch_bytes)}"
    what = what if result.pushed else "it is the head already"
    return f"version {result.version}, step {result.step}: {what}; {HELD}"


def resume(
    url: o.StreamUrl,
    sign_key: o.SignKey = None,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Lift the hold of a rollback, so that publishers go on.

    \b
    Example:
      pulse resume s3://bucket/policy
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.resume(url, sign_key=sign_key, trust=trust or (), storage_options=o.storage(storage_option))
        what = "publishers may go on" if result.resumed else "the stream was not held"
        output.result(result, lambda: [f"version {result.version}, step {result.step}: {what}"])


def status(
    context: Context,
    url: o.StreamUrl,
    dest: o.Dest,
    max_lag: Annotated[int, Option(min=0, metavar="N", help="How many versions behind still counts as ready.")] = 0,
    tag: Annotated[str | None, Option(metavar="NAME", help="Compare with this tag, in place of the head.")] = None,
    local: Annotated[bool, Option("--local", help="Ask no store: check only the disk, hooks and engines.")] = False,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """Exit 0 if DEST and its hooks are up to date, and 1 if not.

    \b
    Examples:
      pulse status s3://bucket/policy model --max-lag 2
      pulse status s3://bucket/policy model --local
    """
    with reporting(as_json, quiet) as output:
        if local:
            o.warn_if_given(context, "with --local", "tag", "trust", "storage_option")
        result = pulse_cli.status(
            url,
            dest,
            max_lag=max_lag,
            tag=tag,
            local=local,
            trust=trust or (),
            storage_options=o.storage(storage_option),
        )
        output.result(result, lambda: _status_lines(result, tag))
        raise Exit(0 if result.ready else 1)


def _status_lines(result: "Status", tag: str | None) -> list[str]:
    pairs = [(tag or "stream", f"version {result.head}, step {result.head_step}")] if result.head else []
    pairs.append(("on disk", f"version {result.version}, step {result.step}" if result.version else "nothing"))
    if result.held:
        pairs.append(("rollback", HELD))
    if result.lag:
        pairs.append(("lag", _lag(result.lag, result.lag_seconds)))
    for hook in result.hooks:
        pairs.append((hook.name, f"succeeded for version {hook.version}" if hook.version else "no success yet"))
    return [*facts(*pairs), _verdict(result.reason)]


def workers(
    url: o.StreamUrl,
    max_lag: Annotated[
        int | None, Option(min=0, metavar="N", help="Exit 1 if a worker is more than N versions behind.")
    ] = None,
    step: Annotated[
        int | None, Option(min=0, metavar="N", help="Exit 1 unless every worker serves this very step.")
    ] = None,
    count: Annotated[int | None, Option(min=1, metavar="N", help="Exit 1 if there are fewer than N workers.")] = None,
    ignore_silent: Annotated[bool, Option("--ignore-silent", help="Do not count workers that are silent.")] = False,
    wait: Annotated[
        str | None, Option(metavar="DURATION", help="Wait this long for the workers to catch up, and then exit 7.")
    ] = None,
    trust: o.Trust = None,
    storage_option: o.Storage = None,
    as_json: o.Json = False,
    quiet: o.Quiet = False,
) -> None:
    """List the workers that pull with --report.

    \b
    Examples:
      pulse workers s3://bucket/policy
      pulse workers s3://bucket/policy --step 41 --count 8 --wait 5m
    """
    with reporting(as_json, quiet) as output:
        result = pulse_cli.workers(
            url,
            max_lag=max_lag,
            step=step,
            count=count,
            ignore_silent=ignore_silent,
            wait=o.seconds(wait),
            trust=trust or (),
            storage_options=o.storage(storage_option),
        )
        is_judged = any(demand is not None for demand in (max_lag, step, count, wait))
        output.result(result, lambda: _fleet_lines(result, is_judged=is_judged))
        raise Exit(0 if result.ready else 1)


def _fleet_lines(fleet: "Fleet", *, is_judged: bool) -> list[str]:
    lines = [f"the head is version {fleet.head}, step {fleet.head_step}"]
    if fleet.workers:
        lines += table(("worker", "version", "step", "lag", "age", "engines", ""), list(map(_row, fleet.workers)))
        lines += [f"{worker.name}: {worker.problem}" for worker in fleet.workers if worker.problem]
    elif not is_judged:
        lines.append("no worker reports; give each pull --report NAME")
    return [*lines, _verdict(fleet.reason)] if is_judged else lines


def _row(worker: "WorkerInfo") -> tuple[object, ...]:
    engines = [f"{hook.name} {'failed' if hook.error else f'at {hook.version or 0}'}" for hook in worker.engines]
    marks = [f"follows {worker.tag}" if worker.tag else "", "silent" if worker.silent else ""]
    marks += ["left" if worker.left else "", "rolled back" if worker.rolled_back else ""]
    held = (worker.version, worker.step) if worker.version else ("-", "-")
    lag, age = _lag(worker.lag, worker.lag_seconds), duration(worker.age)
    return worker.name, *held, lag, age, ", ".join(engines) or "-", ", ".join(filter(None, marks))


def _lag(versions: int | None, seconds: float | None) -> str:
    return "unknown" if versions is None else f"{versions}, for {duration(seconds or 0)}" if versions else "0"


def _verdict(reason: str | None) -> str:
    return f"not ready: {reason}" if reason else "ready"
