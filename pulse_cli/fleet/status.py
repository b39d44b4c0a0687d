"""Whether a pulled folder, and the servers that follow it, are ready."""

from dataclasses import dataclass, replace

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.fleet.lag import Goal
from pulse_cli.fleet.readiness import DISK, Holding, Wanted, objections
from pulse_cli.folders.following import Allegiance, following_of
from pulse_cli.folders.hook_states import HookState, are_hooks_running, hook_states
from pulse_cli.folders.hooks import CommandHook, Update
from pulse_cli.folders.pulled_folder import FILES_CHANGED, PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.stream import HookReport, Identity
from pulse_cli.formats.wording import option
from pulse_cli.pools import Threads, all_of
from pulse_cli.replicas.replica import Receipt
from pulse_cli.stores.urls import StorageOptions, Url, redacted
from pulse_cli.streams.stream import Keys, opened_stream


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
    number, step = (held.number, held.step) if held else (None, None)
    if local:
        label = redacted(str(url))
        is_abandoned = held is not None and following_of(folder).abandoned == held.id
        holdings = [Holding(DISK, number, 0 if held else None, is_abandoned)]
        holdings += [_against_the_disk(folder, state, held) for state in states]
        reason = _why_not_ready(label, folder, receipt, states, holdings, Wanted("disk", number or 0), max_lag)
        hooks = list(map(HookStatus.of, states))
        return Status(label, str(dest), reason is None, reason, None, None, number, step, None, hooks)

    with opened_stream(url, storage_options, Allegiance(folder, trust).keys) as stream:
        goal = Goal.of(stream, stream.require_head(number), tag)
        on_disk = goal.holding(DISK, held)
        in_hooks = [goal.holding(state.name, state.succeeded, state.error) for state in states]
        reason = _why_not_ready(stream.url, folder, receipt, states, [on_disk, *in_hooks], goal.wanted, max_lag)
        return Status(
            url=stream.url,
            dest=str(dest),
            ready=reason is None,
            reason=reason,
            head=goal.version.number,
            head_step=goal.version.step,
            version=on_disk.number,
            step=step if on_disk.number else None,
            lag=on_disk.lag,
            hooks=[HookStatus(hook.holder, hook.number, hook.error) for hook in in_hooks],
            lag_seconds=goal.seconds_of(held),
            held=stream.is_held(goal.head),
        )


def _against_the_disk(folder: PulledFolder, state: HookState, held: Identity | None) -> Holding:
    done = state.succeeded
    if not held or not done or done.origin != held.origin:
        return Holding(state.name, None, None, error=state.error)
    if done == held or (state.is_running and are_hooks_running(folder)):
        return Holding(state.name, done.number, 0, error=state.error)
    lag = held.number - done.number
    return Holding(state.name, done.number, lag if lag > 0 else None, error=state.error)


def _why_not_ready(
    url: str,
    folder: PulledFolder,
    receipt: Receipt | None,
    states: list[HookState],
    holdings: list[Holding],
    wanted: Wanted,
    max_lag: int,
) -> str | None:
    """`holdings` are the disk's, and then those of `states`. The servers are asked only if all else is well."""
    on_disk, *in_hooks = holdings
    if receipt and folder.has_changed(receipt):
        on_disk = replace(on_disk, defect=FILES_CHANGED)
    if receipt and not any(objections([on_disk, *in_hooks], wanted, max_lag)):
        defects = _defects_of_engines(url, folder, receipt, states)
        in_hooks = [replace(hook, defect=defects.get(hook.holder)) for hook in in_hooks]
    return next((objection.reason for objection in objections([on_disk, *in_hooks], wanted, max_lag)), None)


def _defects_of_engines(
    url: str, folder: PulledFolder, receipt: Receipt, states: list[HookState]
) -> dict[str, str | None]:
    engines = {state.name: state for state in states if state.name != CommandHook.name}
    if not engines:
        return {}
    from pulse_cli.engines.kinds import engine_hooks

    def defect(state: HookState) -> str | None:
        if state.is_running and are_hooks_running(folder):
            return None  # a routine pause must not take the server out of service
        if state.is_running or state.succeeded is None:
            return f"the update of {state.name} was interrupted, and it may be paused; pull again"
        loaded = replace(Update.of(url, folder, folder.own / "current", receipt), identity=state.succeeded)
        why_not_serving = engine_hooks([state.name])[0].why_not_serving(loaded, is_follower=False)
        if why_not_serving and (now := [s for s in hook_states(folder) if s.name == state.name and s != state]):
            return defect(now[0])  # an update began while it was asked
        return why_not_serving and f"{state.name} {why_not_serving}"

    return dict(zip(engines, all_of(defect, engines.values(), len(engines)), strict=True))
