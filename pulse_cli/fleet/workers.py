"""Lists the workers that report to a stream, and waits for them to catch up."""

import contextlib
import functools
from dataclasses import dataclass

from pulse_cli.fleet.lag import Goal, seconds_since
from pulse_cli.fleet.readiness import DISK, Fault, Holding, Wanted, objections
from pulse_cli.fleet.reporter import silence_after
from pulse_cli.fleet.status import HookStatus
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.stream import HookReport, Identity, Report, Version
from pulse_cli.formats.wording import option, some_of
from pulse_cli.replicas.version_writer import PushResult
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
    """With a `max_lag`, a `step` or a `count`, it is `ready` if it has workers, and all of them meet that."""

    url: str
    head: int
    head_step: int
    workers: list[WorkerInfo]
    ready: bool
    reason: str | None


@dataclass(frozen=True)
class Demand:
    """What makes a fleet ready."""

    max_lag: int | None = None  # in versions
    step: int | None = None
    count: int | None = None
    ignores_silent: bool = False
    steps_behind: int = 0  # how far before `step` a worker may be
    ignores_tagged: bool = False
    own: PushResult | None = None  # what the trainer that asks has published last, which must still stand


def workers(
    url: Url,
    *,
    max_lag: int | None = None,
    step: int | None = None,
    count: int | None = None,
    ignore_silent: bool = False,
    wait: float | None = None,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
) -> Fleet:
    """The state of each worker that pulls with `report`.

    `wait` is how many seconds they may take to come within `max_lag`, or to serve that very `step`. Without either,
    they must have the head. There must be `count` of them at least.
    """
    if max_lag is not None and max_lag < 0:
        raise InputError(f"{option('max_lag')} cannot be negative")
    if count is not None and count < 1:
        raise InputError(f"{option('count')} must be 1 or more")
    if wait is not None and max_lag is None and step is None:
        max_lag = 0
    demand = Demand(max_lag, step, count, ignore_silent)
    with opened_stream(url, storage_options, trust) as stream:
        stream.store.check_can_list()
        return _survey(stream, demand) if wait is None else wait_until_ready(stream, demand, wait, interval=1.0)


def wait_until_ready(stream: Stream, demand: Demand, seconds: float, interval: float) -> Fleet:
    def when_ready() -> Fleet:
        if not (fleet := _survey(stream, demand)).ready:
            raise NotYetError(f"the workers of {stream.url} are not ready", detail=fleet.reason)
        return fleet

    return wait_for(when_ready, seconds, interval)


def _survey(stream: Stream, demand: Demand) -> Fleet:
    reports = read_reports(stream.store)
    if demand.ignores_tagged:
        reports = [one for one in reports if not (one.report and one.report.tag)]
    known = demand.own.version if demand.own else None
    head = stream.require_head(known)  # after the reports, so that none is ahead of it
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
    is_judged = (demand.max_lag, demand.step, demand.count) != (None, None, None)
    reason = _objection(found, faults, demand) if is_judged else None
    if demand.step is not None and not reason:
        counted = [one for one, worker in zip(reports, found, strict=True) if not worker.left and not worker.silent]
        reason = _objection_to_step(stream, head, demand, counted)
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


def _objection(found: list[WorkerInfo], faults: dict[str, set[Fault]], demand: Demand) -> str | None:
    if not found:
        return f"no worker reports; give each pull {option('report')}"
    if not demand.ignores_silent and (silent := [worker.name for worker in found if worker.silent]):
        return f"silent: {some_of(silent)}; {option('ignore_silent', True)} goes on without them"
    if not (live := [worker for worker in found if not worker.silent and not worker.left]):
        return "all workers are silent, or have left"
    if len(live) < (demand.count or 1):
        return f"only {len(live)} of {demand.count} workers: {some_of([worker.name for worker in live])}"
    headings: dict[Fault, str] = {
        "behind": f"not within {demand.max_lag} versions",
        "abandoned": "still on a version that was rolled back or rewound",
        "failed": "a hook or an engine has failed",
    }
    for fault, heading in headings.items():
        if names := [worker.name for worker in live if fault in faults[worker.name]]:
            return f"{heading}: {some_of(names)}"
    return None


def _objection_to_step(stream: Stream, head: Version, demand: Demand, reports: list[Heard]) -> str | None:
    assert demand.step is not None
    steps, own = range(max(demand.step - demand.steps_behind, 0), demand.step + 1), demand.own

    @functools.cache
    def standing(step: int) -> Version:
        version = stream.select(step=step, known=head.number, is_waiting=True)
        if stream.is_abandoned(version, head):
            raise InputError(f"step {step} was abandoned by a rollback or a rewind")
        return version

    try:
        if own and standing(own.step).weights != own.digest:
            return f"another publisher has replaced step {own.step}"
        if not demand.steps_behind:
            standing(demand.step)
    except InputError as error:
        return str(error)

    @functools.cache
    def is_wanted(copy: Identity | None) -> bool:
        """A rollback gives the same files under a new number."""
        with contextlib.suppress(DamagedError, InputError):
            version = stream.versions.find(copy.number) if copy else None
            if copy and version and version.id == copy.id and version.step in steps:
                return version.files == standing(version.step).files
        return False

    others = [one.name for one in reports if not all(map(is_wanted, _copies(one.report or _UNREADABLE)))]
    wanted = f"a step from {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {demand.step}"
    return f"not serving {wanted}: {some_of(others)}" if others else None
