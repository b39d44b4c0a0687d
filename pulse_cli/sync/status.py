import contextlib
from dataclasses import dataclass, replace

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.hook_runner import HookState, are_hooks_running, hook_states
from pulse_cli.folders.hooks import CommandHook, Update
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import DamagedError, InputError
from pulse_cli.formats.stream import Version
from pulse_cli.formats.wording import option
from pulse_cli.pools import Workers, all_of
from pulse_cli.replicas.replica import Identity, Receipt
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, Stream, opened_stream


@dataclass(frozen=True)
class HookStatus:
    """`version` is the last for which the hook succeeded; `error` is that of its last run."""

    name: str
    version: int | None
    error: str | None


@dataclass(frozen=True)
class Status:
    """`version` is what is on disk, and `lag` is None if the head does not descend from it.

    `reason` says why it is not ready.
    """

    url: str
    dest: str
    ready: bool
    reason: str | None
    head: int
    head_step: int
    version: int | None
    step: int | None
    lag: int | None
    hooks: list[HookStatus]


def status(
    url: Url, dest: StrPath, *, max_lag: int = 0, trust: Keys = (), storage_options: StorageOptions | None = None
) -> Status:
    """Whether `dest`, and every hook that follows it, is within `max_lag` versions of the head.

    It reads no weights: damage shows by a file's size or time of change. Each engine is asked what it serves.
    """
    if max_lag < 0:
        raise InputError(f"{option('max_lag')} cannot be negative")
    destination = PulledFolder(dest, Workers(1))
    receipt, states = destination.receipt(), hook_states(destination)
    held = receipt.identity if receipt else None
    with opened_stream(url, storage_options, trust) as stream:
        history = _History(stream, stream.require_head(held.number if held else None))
        reasons = [history.objection("the disk", held, max_lag)]
        if receipt and not destination.looks_intact(receipt) and destination.receipt() == receipt:
            reasons.append("files on disk have changed since they were pulled")
        for state in states:
            failure = state.error and f"{state.name} failed: {state.error}"
            reasons.append(failure or history.objection(state.name, state.succeeded, max_lag))
        if receipt and not any(reasons):
            reasons += _engines_objections(stream.url, destination, receipt, states)
        reason, version = next(filter(None, reasons), None), history.number_of(held)
        return Status(
            url=stream.url,
            dest=str(dest),
            ready=reason is None,
            reason=reason,
            head=history.head.number,
            head_step=history.head.step,
            version=version,
            step=held.step if held and version else None,
            lag=history.lag_of(held),
            hooks=[HookStatus(state.name, history.number_of(state.succeeded), state.error) for state in states],
        )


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
        lapse = engine_hooks([state.name])[0].lapse(loaded, is_follower=False)
        if lapse and (now := [s for s in hook_states(folder) if s.name == state.name and s != state]):
            return objection(now[0])  # an update began while it was asked
        return lapse and f"{state.name} {lapse}"

    return all_of(objection, engines, len(engines))


class _History:
    """Numbers alone prove nothing: after a store is restored from a backup, they are given out again."""

    def __init__(self, stream: Stream, head: Version) -> None:
        self._stream, self.head = stream, head

    def number_of(self, identity: Identity | None) -> int | None:
        return identity.number if identity and identity.origin == self.head.stream else None

    def lag_of(self, identity: Identity | None) -> int | None:
        """None unless it is the head, or one of its ancestors."""
        if identity is None or identity.number > self.head.number:
            return None
        with contextlib.suppress(DamagedError):
            if self._stream.versions.get(identity.number).id == identity.id:
                return self.head.number - identity.number
        return None

    def objection(self, what: str, identity: Identity | None, max_lag: int) -> str | None:
        if (number := self.number_of(identity)) is None:
            return f"{what} has no version of this stream"
        if (lag := self.lag_of(identity)) is None:
            return f"{what} has a version {number} that is not in the store; was that restored, or does it lag?"
        return f"{what} is {lag} versions behind" if lag > max_lag else None
