import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Unpack

from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.fleet.status import status
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.errors import PulseError
from pulse_cli.pools import Threads
from pulse_cli.stores.urls import Url
from pulse_cli.sync.folder_update import PullResult, opened_updater
from pulse_cli.sync.options import PullOptions
from pulse_cli.waiting import patience, poll, wait_for

_HOOK_ATTEMPTS = 3


def pull(
    url: Url,
    dest: StrPath,
    *,
    step: int | None = None,
    version: int | None = None,
    wait: float | None = None,
    dry_run: bool = False,
    **options: Unpack[PullOptions],
) -> PullResult:
    """Bring the folder `dest` to a version of a stream, by default the latest.

    `wait` is how many seconds the stream, step or version may take to appear, and other processes to
    let go of `dest`. A hook that keeps failing raises PulseError, with the version on disk.
    `check` is a command that must accept the version first, and `report` the name that `workers` lists it under.
    `dest` remembers the keys in `trust`, and takes no other stream unless it is told to `switch`.
    A `dry_run` only plans the route. It leaves `dest` as it is, runs no check or hook, and sends no report.
    """
    with patience(wait), opened_updater(url, dest, options, is_dry=dry_run) as updater, contextlib.ExitStack() as stack:
        if dry_run:
            return wait_for(partial(updater.rehearse, step, version, is_waiting=wait is not None), wait)
        if updater.reporter:
            stack.callback(updater.reporter.send_once)
        update = partial(updater.update, step, version, is_waiting=wait is not None)
        fetched = updater.monitor.attempt(partial(wait_for, update, wait))
        result = updater.conclude(fetched, _HOOK_ATTEMPTS)
    if result.hook_errors:
        raise PulseError(
            f"version {result.version} is in {dest}, but a hook failed", detail="; ".join(result.hook_errors)
        )
    return result


def follow(
    url: Url,
    dest: StrPath,
    *,
    interval: float = 2.0,
    stop: threading.Event | None = None,
    metrics: str | None = None,
    **options: Unpack[PullOptions],
) -> Iterator[PullResult]:
    """Keep `dest` at the head of a stream, or at a `tag`, until `stop` is set. It outlives outages and failing hooks.

    It yields the version that it starts with, and each one after that. The other options are those of `pull`.
    `metrics` is an address, such as 127.0.0.1:9400, at which it serves /metrics, /healthz and /readyz.
    """
    with opened_updater(url, dest, options) as updater, contextlib.ExitStack() as stack:
        stack.enter_context(updater.monitor.serving(metrics, lambda: status(url, dest, local=True).reason))
        stack.enter_context(updater.reporting(interval))
        yield from poll(partial(updater.monitor.attempt, updater.follow_once), interval, stop, updater.tend_hooks)


@contextlib.contextmanager
def hold(dest: StrPath, *, wait: float | None = None) -> Iterator[Path]:
    """The current version of a pulled folder, at a path that no pull changes or removes meanwhile.

    `wait` is how many seconds an update in place may take to end.
    """
    with contextlib.ExitStack() as stack:
        with patience(wait):
            path, _ = stack.enter_context(PulledFolder(dest, Threads(1)).pinned())
        yield path
