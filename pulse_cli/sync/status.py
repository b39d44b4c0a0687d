from dataclasses import dataclass

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.folders.hooks import hook_states
from pulse_cli.folders.pulled_folder import Identity, PulledFolder
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.stores.urls import StorageOptions, Url
from pulse_cli.streams.stream import Keys, opened_stream
from pulse_cli.workers import Workers


@dataclass(frozen=True)
class HookStatus:
    """`version` is the last for which the hook succeeded; `error` is that of its last run."""

    name: str
    version: int | None
    error: str | None


@dataclass(frozen=True)
class Status:
    """`version` is what is on disk. `reason` says why it is not ready."""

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

    It reads no weights: damage shows by a file's size or time of change.
    """
    if max_lag < 0:
        raise InputError(f"{option('max_lag')} cannot be negative")
    destination = PulledFolder(dest, Workers(1))
    holding = destination.holding()
    with opened_stream(url, storage_options, trust) as stream:
        head = stream.require_head(holding.identity.number if holding else None)

    def number_of(identity: Identity | None) -> int | None:
        return identity.number if identity and identity.origin == head.stream else None

    def objection(what: str, number: int | None) -> str | None:
        if number is None:
            return f"{what} has no version of this stream"
        return f"{what} is {head.number - number} versions behind" if head.number - number > max_lag else None

    version = number_of(holding.identity if holding else None)
    hooks = [HookStatus(state.name, number_of(state.succeeded), state.error) for state in hook_states(destination)]
    reasons = [objection("the disk", version)]
    if holding and not destination.looks_intact(holding) and destination.holding() == holding:
        reasons.append("files on disk have changed since they were pulled")
    reasons += [
        f"{hook.name} failed: {hook.error}" if hook.error else objection(hook.name, hook.version) for hook in hooks
    ]
    reason = next(filter(None, reasons), None)
    return Status(
        url=stream.url,
        dest=str(dest),
        ready=reason is None,
        reason=reason,
        head=head.number,
        head_step=head.step,
        version=version,
        step=holding.identity.step if holding and version else None,
        lag=max(head.number - version, 0) if version else None,
        hooks=hooks,
    )
