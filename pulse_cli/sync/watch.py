"""Publishes the checkpoints that a trainer saves into one folder."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterator
from functools import partial
from typing import Unpack

from pulse_cli.checkpoints import casting
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.listing import as_globs
from pulse_cli.checkpoints.places import Place
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.fleet.monitor import Monitor
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.wording import option
from pulse_cli.inputs.locating import Locator, check_is_no_stream_or_run
from pulse_cli.inputs.series import Save, Series
from pulse_cli.replicas.version_writer import PushResult, VersionWriter
from pulse_cli.stores.urls import Url, is_url, scheme_of
from pulse_cli.sync.options import PushOptions
from pulse_cli.sync.push import PushSetup
from pulse_cli.sync.watcher import Watcher
from pulse_cli.waiting import poll

log = logging.getLogger("pulse")


def watch(
    folder: StrPath,
    url: Url,
    *,
    once: bool = False,
    interval: float = 2.0,
    settle: float = 3.0,
    step_pattern: str | None = None,
    stop: threading.Event | None = None,
    metrics: str | None = None,
    **options: Unpack[PushOptions],
) -> Iterator[PushResult]:
    """Push each save, a subfolder or a file, once it is whole and has not changed for `settle` seconds.

    Its name gives its step; `step_pattern` is a regular expression with a group for it. Files that come late
    are sent too, and a trainer that restarts from an earlier step is followed. `rewind` lifts a hold that
    stands when the watcher starts, and no later one.
    With `once`, it ends when the saves that are finished now are published. It then outlives no fault, and
    raises if the stream is held, or if the newest of them could not be published.
    The other options are those of `push`, and `metrics` is as for `follow`.
    """
    setup = PushSetup(url, options)
    casting.check_cast(options.get("cast"), as_globs(options.get("keep", ())))
    if setup.is_dry and not once:
        raise InputError(f"{option('dry_run', True)} needs {option('once', True)} in a watcher")
    if is_url(folder) and scheme_of(str(folder)) == "hf":
        raise InputError("a model on the hub has no saves to watch")
    monitor = Monitor()
    monitor.problem = "it has not reached the store yet"
    with contextlib.ExitStack() as stack:
        locate = stack.enter_context(setup.locator())
        reader = setup.reader(locate)
        root = _folder_of_saves(folder, url, locate, must_exist=once)
        series = Series(root, reader, settle, step_pattern)
        publisher = stack.enter_context(setup.publisher())
        watcher = Watcher(series, reader, publisher, setup, monitor)
        stack.enter_context(monitor.serving(metrics, lambda: monitor.problem or watcher.problem))
        if once:
            yield from _SinglePass(watcher, series, settle, stop or threading.Event()).results(publisher, setup.rewind)
        else:
            yield from poll(partial(monitor.attempt, watcher.next_result), interval, stop)
        yield from (published.committed for published in watcher.unreported)


def _folder_of_saves(folder: StrPath, url: Url, locate: Locator, *, must_exist: bool) -> Place:
    if named := locate.version_named(folder):
        raise InputError(f"{named.label} is one version, and has no saves to watch")
    root = locate.as_it_lies(folder)
    if folder != url:  # a stream may lie among its own saves
        check_is_no_stream_or_run(root)
    if must_exist and not root.exists():
        raise InputError(f"{root} does not exist")
    return root


class _SinglePass:
    """Publishes the saves that are finished at its start. All that the next pass knows of it is the stream."""

    def __init__(self, watcher: Watcher, series: Series, settle: float, stop: threading.Event) -> None:
        self._watcher, self._series, self._settle, self._stop = watcher, series, settle, stop

    def results(self, publisher: VersionWriter[Checkpoint], rewind: bool) -> Iterator[PushResult]:
        if (head := publisher.stream.head()) and not rewind:
            publisher.check_is_not_held(head)
        yield from self._publish_settled(head.step if head else None, math.inf)
        # A file that came during the upload is older than its version, so the next pass would not send it.
        if late := self._watcher.with_late_files():
            yield from self._publish_settled(late.step, late.step)
        if last := publisher.stream.head():
            publisher.check_is_not_held(last)
        if self._watcher.failure:
            raise self._watcher.failure
        if last == head:
            log.info("there is nothing new to publish")

    def _publish_settled(self, published_step: int | None, last_step: float) -> Iterator[PushResult]:
        if not (earlier := self._series.saves(published_step)) or self._stop.wait(self._settle):
            return
        saves = [save for save in self._series.saves(published_step) if save.step <= last_step]
        self._watcher.take_only(filter(self._is_finished, _before_any_being_written(saves, earlier)))
        while not self._stop.is_set():
            if result := self._watcher.next_result():
                yield result
            elif not self._watcher.unreported:
                return

    def _is_finished(self, save: Save) -> bool:
        try:
            self._series.check_finished(save)
        except InputError as error:
            self._series.pass_over(save.path, error, logging.INFO)
            return False
        if not (is_finished := save.is_settled and bool(save.files)):
            self._series.pass_over(save.path, "it is not finished yet", logging.INFO)
        return is_finished


def _before_any_being_written(saves: list[Save], earlier: list[Save]) -> Iterator[Save]:
    """If a later step went first, the next pass would take this one for a trainer's restart."""
    weights_before = {save.path: save.weights for save in earlier}
    for save in saves:
        if not save.weights <= weights_before.get(save.path, frozenset()):
            log.info("%s is being written, so it and all later saves wait for the next run", save.path)
            return
        yield save
