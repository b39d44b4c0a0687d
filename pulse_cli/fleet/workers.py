"""Lists the workers that report to a stream, and waits for them to catch up."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from pulse_cli.fleet.lag import Goal, seconds_since
from pulse_cli.fleet.readiness import DISK, Fault, Holding, Wanted, objections
from pulse_cli.fleet.reporter import silence_after
from pulse_cli.fleet.status import HookStatus
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.stream import HookReport, Identity, Report, Version
from pulse_cli.formats.wording import option, some_of
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.reports import Heard, read_reports
from pulse_cli.streams.stream import Keys, Stream, opened_stream
from pulse_cli.waiting import NotYetError, wait_for

_UNREADABLE = Report(time=0.0, heartbeat=30.0, problem="its report cannot be read")


@dataclass(frozen=True)
class WorkerInfo:
    """`version` and `step` are what is on its disk. `age` is the seconds since its last report.

    `lag` is that of its disk or its slowest engine, behind the head or its `tag`. It is None if the worker has no
    ancestor of that version. `engines` has an entry for each hook. It is `rolled_back` if a rollback or a rewind has
    abandoned what it serves. One that has `left` was told to stop, and does not count.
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
    left: bool = False


@dataclass(frozen=True)
class Fleet:
    """With a `max_lag` or a `step`, it is `ready` if it has workers, and all of them meet that."""

    url: str
    head: int
    head_step: int
    workers: list[WorkerInfo]
    ready: bool
    reason: str | None


class _Demand(NamedTuple):
    max_lag: int | None
    step: int | None
    ignores_silent: bool


def workers(
    url: Url,
    *,
    max_lag: int | None = None,
    step: int | None = None,
    ignore_silent: bool = False,
    wait: float | None = None,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
) -> Fleet:
    """The state of each worker that pulls with `report`.

    `wait` is how many seconds they may take to come within `max_lag`, or to serve that very `step`. Without either,
    they must have the head.
    """
    if max_lag is not None and max_lag < 0:
        raise InputError(f"{option('max_lag')} cannot be negative")
    with opened_stream(url, storage_options, trust) as stream:
        stream.store.check_can_list()
        if wait is None:
            return _survey(stream, _Demand(max_lag, step, ignore_silent))
        demand = _Demand(0 if max_lag is None and step is None else max_lag, step, ignore_silent)

        def when_ready() -> Fleet:
            if not (fleet := _survey(stream, demand)).ready:
                raise NotYetError(f"the workers of {stream.url} are not ready", detail=fleet.reason)
            return fleet

        return wait_for(when_ready, wait, interval=1.0)


def _survey(stream: Stream, demand: _Demand) -> Fleet:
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

    found, faults = [], {}
    for heard in reports:
        report = heard.report or _UNREADABLE
        goal = goal_for(report.tag)
        holdings, wanted = _holdings(report, goal), goal.wanted if goal else Wanted("tag", 0)
        found.append(_described(heard, goal, holdings))
        faults[heard.name] = {objection.fault for objection in objections(holdings, wanted, demand.max_lag)}
    reason = None if demand.max_lag is None and demand.step is None else _objection(found, faults, demand)
    if demand.step is not None and not reason:
        counted = [one for one, worker in zip(reports, found, strict=True) if not worker.left and not worker.silent]
        reason = _objection_to_step(stream, head, demand.step, counted)
    return Fleet(stream.url, head.number, head.step, found, reason is None, reason)


def _holdings(report: Report, goal: Goal | None) -> list[Holding]:
    """Without a goal, its tag does not exist."""
    holders = [HookReport(DISK, report.held, None), *report.hooks]
    if goal is None:
        return [Holding(one.name, None, None, error=one.error) for one in holders]
    return [goal.holding(one.name, one.succeeded, one.error) for one in holders]


def _described(heard: Heard, goal: Goal | None, holdings: list[Holding]) -> WorkerInfo:
    report, age = heard.report or _UNREADABLE, seconds_since(heard.time)
    lags = [holding.lag for holding in holdings]
    lag = None if None in lags else max(filter(None, lags), default=0)
    return WorkerInfo(
        name=heard.name,
        version=report.held.number if report.held else None,
        step=report.held.step if report.held else None,
        lag=lag,
        lag_seconds=goal.seconds_of(_copies(report)[lags.index(lag)]) if goal else None,
        age=age,
        silent=age > silence_after(report.heartbeat) and not report.has_left,
        rolled_back=any(holding.is_abandoned for holding in holdings),
        tag=report.tag,
        engines=list(map(HookStatus.of, report.hooks)),
        problem=report.problem,
        left=report.has_left,
    )


def _copies(report: Report) -> list[Identity | None]:
    return [report.held, *(hook.succeeded for hook in report.hooks)]


def _objection(found: list[WorkerInfo], faults: dict[str, set[Fault]], demand: _Demand) -> str | None:
    if not found:
        return f"no worker reports; give each pull {option('report')}"
    if not demand.ignores_silent and (silent := [worker.name for worker in found if worker.silent]):
        return f"silent: {some_of(silent)}; {option('ignore_silent', True)} goes on without them"
    if not (live := [worker for worker in found if not worker.silent and not worker.left]):
        return "all workers are silent, or have left"
    headings: dict[Fault, str] = {
        "behind": f"not within {demand.max_lag} versions",
        "abandoned": "still on a version that was rolled back or rewound",
        "failed": "a hook or an engine has failed",
    }
    for fault, heading in headings.items():
        if names := [worker.name for worker in live if fault in faults[worker.name]]:
            return f"{heading}: {some_of(names)}"
    return None


def _objection_to_step(stream: Stream, head: Version, step: int, reports: list[Heard]) -> str | None:
    try:
        wanted = stream.select(step=step, known=head.number, is_waiting=True)
    except InputError as error:
        return str(error)
    if stream.is_abandoned(wanted, head):
        return f"step {step} was abandoned by a rollback or a rewind"

    @functools.cache
    def is_wanted(copy: Identity | None) -> bool:
        """A rollback gives the same files under a new number."""
        try:
            version = stream.versions.find(copy.number) if copy else None
        except DamagedError:
            return False
        return bool(copy and version and (version.id, version.step, version.files) == (copy.id, step, wanted.files))

    others = [one.name for one in reports if not all(map(is_wanted, _copies(one.report or _UNREADABLE)))]
    return f"not serving step {step}: {some_of(others)}" if others else None
