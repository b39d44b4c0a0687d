"""Whether a pulled folder, and the servers that follow it, are ready."""

from dataclasses import dataclass, replace

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.fleet.lag import Goal
from pulse_cli.folders.following import Allegiance, following_of
from pulse_cli.folders.hook_runner import HookState, are_hooks_running, hook_states
from pulse_cli.folders.hooks import CommandHook, Update
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.stream import HookReport, Identity
from pulse_cli.formats.wording import option
from pulse_cli.pools import Threads, all_of
from pulse_cli.replicas.replica import Receipt
from pulse_cli.stores.urls import StorageOptions, Url, redacted
from pulse_cli.streams.stream import Keys, opened_stream

FILES_CHANGED = "files on disk have changed since they were pulled"


@dataclass(frozen=True)
class HookStatus:
    """`version` is the last for which the hook succeeded; `error` is that of its last run."""

    name: str
    version: int | None
    error: str | None

    @classmethod
    def of(cls, hook: HookState | HookReport) -> "HookStatus":
        return cls(hook.name, hook.succeeded.number if hook.succeeded else None, hook.error)


@dataclass(frozen=True)
class Status:
    """`version` is what is on disk, and `reason` says why it is not ready.

    `head` is the latest version, or the tagged one. `lag` is None if that does not descend from what is on disk, and
    `lag_seconds` counts from when the first missing version was published. `held` says that a rollback holds
    the stream. A local status knows none of these.
    """

    url: str
    dest: str
    ready: bool
    reason: str | None
    head: int | None
    head_step: int | None
    version: int | None
    step: int | None
    lag: int | None
    hooks: list[HookStatus]
    lag_seconds: float | None = None
    held: bool = False


def status(
    url: Url,
    dest: StrPath,
    *,
    max_lag: int = 0,
    tag: str | None = None,
    local: bool = False,
    trust: Keys = (),
    storage_options: StorageOptions | None = None,
) -> Status:
    """Whether `dest`, and every hook that follows it, is within `max_lag` versions of the head, or of a `tag`.

    With `local` it asks no store, and holds the hooks to the version on disk.
    It reads no weights: damage shows by a file's size or time of change. Each engine is asked what it serves.
    """
    if max_lag < 0:
        raise InputError(f"{option('max_lag')} cannot be negative")
    folder = PulledFolder(dest, Threads(1))
    receipt, states = folder.receipt(), hook_states(folder)
    held = receipt.identity if receipt else None
    if local:
        label = redacted(str(url))
        lagging = {state.name: _behind_the_disk(folder, state, held, max_lag) for state in states}
        reason = _objection(label, folder, receipt, states, lagging) if held else "the disk has no version"
        if held and following_of(folder).abandoned == held.id:
            reason = f"its tag names version {held.number}, which a rollback or a rewind has abandoned"
        hooks = list(map(HookStatus.of, states))
        number, step = (held.number, held.step) if held else (None, None)
        return Status(label, str(dest), reason is None, reason, None, None, number, step, None, hooks)

    with opened_stream(url, storage_options, Allegiance(folder, trust).keys) as stream:
        goal = Goal.of(stream, stream.require_head(held.number if held else None), tag)
        lagging = {state.name: _behind(goal, state.name, state.succeeded, max_lag) for state in states}
        reason = _behind(goal, "the disk", held, max_lag) or _objection(stream.url, folder, receipt, states, lagging)
        version = goal.number_of(held)
        return Status(
            url=stream.url,
            dest=str(dest),
            ready=reason is None,
            reason=reason,
            head=goal.version.number,
            head_step=goal.version.step,
            version=version,
            step=held.step if held and version else None,
            lag=goal.lag_of(held),
            hooks=[HookStatus(state.name, goal.number_of(state.succeeded), state.error) for state in states],
            lag_seconds=goal.seconds_of(held),
            held=stream.is_held(goal.head),
        )


def has_changed(folder: PulledFolder, receipt: Receipt) -> bool:
    return not folder.looks_intact(receipt) and folder.receipt() == receipt  # or a pull has come between


def _objection(
    url: str, folder: PulledFolder, receipt: Receipt | None, states: list[HookState], lagging: dict[str, str | None]
) -> str | None:
    reasons = [FILES_CHANGED if receipt and has_changed(folder, receipt) else None]
    reasons += [f"{state.name} failed: {state.error}" if state.error else lagging[state.name] for state in states]
    if receipt and not any(reasons):
        reasons += _engines_objections(url, folder, receipt, states)
    return next(filter(None, reasons), None)


def _behind(goal: Goal, what: str, held: Identity | None, max_lag: int) -> str | None:
    if (number := goal.number_of(held)) is None:
        return f"{what} has no version of this stream"
    if goal.has_abandoned(held):
        return f"{what} has version {number}, which a rollback or a rewind has abandoned"
    if (lag := goal.lag_of(held)) is not None:
        return f"{what} is {lag} versions behind" if lag > max_lag else None
    if goal.moved and number > goal.version.number:
        return f"{what} has version {number}, and the tag is at version {goal.version.number}"
    return f"{what} has a version {number} that is not in the store; was that restored, or does it lag?"


def _behind_the_disk(folder: PulledFolder, state: HookState, held: Identity | None, max_lag: int) -> str | None:
    done = state.succeeded
    if not held or not done or done.origin != held.origin:
        return f"{state.name} has no version of this stream"
    if done == held or 0 < held.number - done.number <= max_lag or (state.is_running and are_hooks_running(folder)):
        return None
    return f"{state.name} has version {done.number}, and the disk has version {held.number}"


def _engines_objections(url: str, folder: PulledFolder, receipt: Receipt, states: list[HookState]) -> list[str | None]:
    engines = [state for state in states if state.name != CommandHook.name]
    if not engines:
        return []
    from pulse_cli.engines.kinds import engine_hooks

    def objection(state: HookState) -> str | None:
        if state.is_running and are_hooks_running(folder):
            return None  # a routine pause must not take the server out of service
        if state.is_running or state.succeeded is None:
            return f"the update of {state.name} was interrupted, and it may be paused; pull again"
        loaded = replace(Update.of(url, folder, folder.own / "current", receipt), identity=state.succeeded)
        why_not_serving = engine_hooks([state.name])[0].why_not_serving(loaded, is_follower=False)
        if why_not_serving and (now := [s for s in hook_states(folder) if s.name == state.name and s != state]):
            return objection(now[0])  # an update began while it was asked
        return why_not_serving and f"{state.name} {why_not_serving}"

    return all_of(objection, engines, len(engines))
