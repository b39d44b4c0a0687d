"""Lists the workers that report to a stream, and waits for them to catch up."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from pulse_cli.formats.errors import InputError
from pulse_cli.formats.stream import Report
from pulse_cli.formats.wording import option, some_of
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.lag import Goal, seconds_since
from pulse_cli.streams.reports import Heard, read_reports
from pulse_cli.streams.stream import Keys, Stream, opened_stream
from pulse_cli.sync.reporter import silence_after
from pulse_cli.sync.status import HookStatus
from pulse_cli.waiting import NotYetError, wait_for

_UNREADABLE = Report(time=0.0, heartbeat=30.0, problem="its report cannot be read")


@dataclass(frozen=True)
class WorkerInfo:
    """`version` and `step` are what is on its disk. `age` is the seconds since its last report.

    `lag` is that of its disk or its slowest engine, behind the head or its `tag`. It is None if the worker has no
    ancestor of that version. `engines` has an entry for each hook. It is `rolled_back` if a rollback has
    abandoned what it serves.
    """

    name: str
    version: int | None
    step: int | None
    lag: int | None
    lag_seconds: float | None
    age: float
    silent: bool
    rolled_back: bool
    tag: str | None
    engines: list[HookStatus]
    problem: str | None


@dataclass(frozen=True)
class Fleet:
    """With a `max_lag`, it is `ready` if some worker is not silent, and all such are within that lag."""

    url: str
    head: int
    head_step: int
    workers: list[WorkerInfo]
    ready: bool
    reason: str | None


def workers(
    url: Url,
    *,
    max_lag: int | None = None,
    wait: float | None = None,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
) -> Fleet:
    """The state of each worker that pulls with `report`.

    `wait` is how many seconds they may take to come within `max_lag`, which then defaults to 0.
    """
    if max_lag is not None and max_lag < 0:
        raise InputError(f"{option('max_lag')} cannot be negative")
    with opened_stream(url, storage_options, trust) as stream:
        stream.store.check_can_list()
        if wait is None:
            return _survey(stream, max_lag)

        def when_ready() -> Fleet:
            if not (fleet := _survey(stream, max_lag or 0)).ready:
                raise NotYetError(f"the workers of {stream.url} are not ready", detail=fleet.reason)
            return fleet

        return wait_for(when_ready, wait, interval=1.0)


def _survey(stream: Stream, max_lag: int | None) -> Fleet:
    reports = read_reports(stream.store)
    head = stream.require_head()  # after the reports, so that none is ahead of it
    held = {one.report.held.number for one in reports if one.report and one.report.held}
    stream.versions.prefetch(number + more for number in held for more in (0, 1) if number + more < head.number)

    @functools.cache
    def goal_for(tag: str | None) -> Goal | None:
        try:
            return Goal.of(stream, head, tag)
        except NotYetError:
            return None

    found = [_described(one, goal_for) for one in reports]
    reason = None if max_lag is None else _objection(found, max_lag)
    return Fleet(stream.url, head.number, head.step, found, reason is None, reason)


def _described(heard: Heard, goal_for: Callable[[str | None], Goal | None]) -> WorkerInfo:
    report, age = heard.report or _UNREADABLE, seconds_since(heard.time)
    copies, goal = [report.held, *(hook.succeeded for hook in report.hooks)], goal_for(report.tag)
    lags = [goal.lag_of(copy) if goal else None for copy in copies]
    lag = None if None in lags else max(filter(None, lags), default=0)
    return WorkerInfo(
        name=heard.name,
        version=report.held.number if report.held else None,
        step=report.held.step if report.held else None,
        lag=lag,
        lag_seconds=goal.seconds_of(copies[lags.index(lag)]) if goal else None,
        age=age,
        silent=age > silence_after(report.heartbeat),
        rolled_back=goal is not None and any(map(goal.has_abandoned, copies)),
        tag=report.tag,
        engines=list(map(HookStatus.of, report.hooks)),
        problem=report.problem,
    )


def _objection(found: list[WorkerInfo], max_lag: int) -> str | None:
    if not (live := [worker for worker in found if not worker.silent]):
        return "all workers are silent" if found else f"no worker reports; give each pull {option('report')}"
    if behind := [worker.name for worker in live if worker.lag is None or worker.lag > max_lag]:
        return f"not within {max_lag} versions: {some_of(behind)}"
    if stale := [worker.name for worker in live if worker.rolled_back]:
        return f"still on a version that was rolled back: {some_of(stale)}"
    failed = [worker.name for worker in live if any(engine.error for engine in worker.engines)]
    return f"a hook or an engine has failed: {some_of(failed)}" if failed else None
