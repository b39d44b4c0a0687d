"""Publishes the checkpoints that a trainer saves into one folder."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from dataclasses import replace
from functools import partial

from pulse_cli.checkpoints import casting
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.listing import Globs, as_globs
from pulse_cli.checkpoints.places import Place
from pulse_cli.checkpoints.reading import StrPath
from pulse_cli.checkpoints.saves import SaveReader
from pulse_cli.checkpoints.series import Save, Series
from pulse_cli.formats.errors import ConflictError, DamagedError, InputError, RefusedError, SetupError
from pulse_cli.formats.stream import Version
from pulse_cli.formats.wording import option
from pulse_cli.pools import Progress, Workers
from pulse_cli.replicas.publisher import Published, Publisher, PushResult, Rewind
from pulse_cli.stores.locating import Locator
from pulse_cli.stores.urls import StorageOptions, Url, is_url, scheme_of
from pulse_cli.sync.monitor import Monitor
from pulse_cli.sync.push import opened_publisher
from pulse_cli.waiting import poll

log = logging.getLogger("pulse")

_ANCHOR_WAIT = 1.0  # seconds, before the folder is looked at again


def watch(
    folder: StrPath,
    url: Url,
    *,
    interval: float = 2.0,
    settle: float = 3.0,
    step_pattern: str | None = None,
    stop: threading.Event | None = None,
    anchor_every: int | None = None,
    rewind: bool = False,
    cast: str | None = None,
    keep: Globs = (),
    include: Globs = (),
    exclude: Globs = (),
    training_state: bool = False,
    allow_missing: bool = False,
    refuse_nan: bool = False,
    sign_key: StrPath | None = None,
    storage_options: StorageOptions | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    base: str | None = None,
    metrics: str | None = None,
) -> Iterator[PushResult]:
    """Push each subfolder once it is whole and has not changed for `settle` seconds.

    Its name gives its step; `step_pattern` is a regular expression with a group for it. Files that come late
    are sent too. A restarted trainer's saves are pushed with `rewind`, and are otherwise warned of.
    `base` is as for `push`, and `metrics` as for `follow`.
    """
    reader = SaveReader(cast, as_globs(keep), as_globs(include), as_globs(exclude), training_state, allow_missing)
    casting.check_cast(cast, reader.keep)
    if is_url(folder) and scheme_of(str(folder)) == "hf":
        raise InputError("a model on the hub has no saves to watch")
    workers, monitor = Workers(threads, progress), Monitor()
    monitor.problem = "it has not reached the store yet"
    with contextlib.ExitStack() as stack:
        locate = stack.enter_context(Locator(storage_options, workers.threads, beside=url))
        series = Series(locate(folder), reader, settle, step_pattern)
        opening = opened_publisher(url, storage_options, anchor_every, sign_key, workers, refuse_nan, base)
        watcher = _Watcher(series, reader, stack.enter_context(opening), rewind, monitor)
        stack.enter_context(monitor.serving(metrics, lambda: monitor.problem))
        yield from poll(partial(monitor.attempt, watcher.next_result), interval, stop)
        yield from (published.committed for published in watcher.unreported)


class _Watcher:
    """Decides what each save is to the stream: its next step, more files for its head, a restart, or the past."""

    def __init__(
        self, series: Series, reader: SaveReader, publisher: Publisher[Checkpoint], rewind: bool, monitor: Monitor
    ) -> None:
        self._series, self._reader, self._rewind, self._monitor = series, reader, rewind, monitor
        self._publisher, self._stream, self._workers = publisher, publisher.stream, publisher.workers
        self.unreported: deque[Published] = deque()
        self._saves: list[Save] = []
        self._judged: dict[Place, Save] = {}  # as each was when it was published, or passed over for good
        self._refused: set[Save] = set()  # for NaN, which takes a whole upload to find again
        self._given_up: set[Save] = set()  # with weights that a rollback has abandoned
        self._overtaken: set[Place] = set()  # still unfinished when a later step was published
        self._source: tuple[str, Save] | None = None  # a digest of weights, and the save that they came from
        self._under_way: Save | None = None  # a fault may have come after its commit
        self._last_number = 0  # of the head, as it was last seen or pushed

    def next_result(self) -> PushResult | None:
        """Results come in order, each once its anchor is done. Later saves are pushed meanwhile."""
        while not (self.unreported and self.unreported[0].anchor.done()):
            if published := self._push_next():
                self.unreported.append(published)
            elif not self.unreported or not futures.wait([self.unreported[0].anchor], _ANCHOR_WAIT).done:
                return None
        result = self.unreported.popleft().result_anyway()
        if result.pushed and self._monitor.metrics:
            self._monitor.metrics.transferred((result.patch_bytes or 0) + (result.anchor_bytes or 0))
        return result

    def _push_next(self) -> Published | None:
        head = self._stream.head()
        self._notice_restore(head.number if head else 0)
        self._saves = self._series.saves(head.step if head else None)
        present = {save.path for save in self._saves}
        self._judged = {path: save for path, save in self._judged.items() if path in present}
        self._overtaken &= present
        self._refused.intersection_update(self._saves)
        self._given_up.intersection_update(self._saves)
        settled = (save for save in self._saves if save.is_settled and save not in self._refused)
        due = [save for save in settled if self._is_news(save, head)]
        self._measure_lag(head)
        if due and not head:
            self._stream.check_is_free()  # no other save would fare better
        for save in due:
            try:
                result = self._judge(save, head)
            except SetupError:
                raise
            except (InputError, ConflictError, FileNotFoundError) as error:
                if isinstance(error, RefusedError):
                    self._monitor.failed(error.kind)
                    self._refused.add(save)
                if save.path.exists():  # if not, the trainer has deleted it, and a later save takes its place
                    self._series.pass_over(save.path, error if isinstance(error, InputError) else str(error))
                else:
                    self._series.pass_over(save.path, "it was deleted before it was published")
                continue
            self._judged[save.path] = save
            if result:
                return result
        return None

    def _measure_lag(self, head: Version | None) -> None:
        if metrics := self._monitor.metrics:
            later = [save for save in self._saves if save.weights and (not head or save.step > head.step)]
            waiting = [save.last_time for save in later if self._judged.get(save.path) != save]
            metrics.saw(len(waiting), min(waiting, default=None))
            if head:
                metrics.holds(head.number, head.step)

    def _notice_restore(self, number: int) -> None:
        """A store that went back may have lost a rewind, or a late file, of a step that it still has."""
        if number < self._last_number:
            log.warning("%s has lost the versions after %d; was it restored from a backup?", self._stream.url, number)
            self._judged.clear()
        self._last_number = number

    def _is_news(self, save: Save, head: Version | None) -> bool:
        """Deleting a file never is."""
        if not head or save.step > head.step or not (before := self._judged.get(save.path)):
            return True
        if is_news := not (save.files <= before.files if save.step == head.step else save.weights <= before.weights):
            self._series.forget_reason(save.path)
            del self._judged[save.path]
        return is_news

    def _judge(self, save: Save, head: Version | None) -> Published | None:
        if not head or save.step > head.step:
            return self._advance(save, head)
        return self._amend(save, head) if save.step == head.step else self._go_back(save, head)

    def _advance(self, save: Save, head: Version | None) -> Published | None:
        if head and self._is_rolled_back(save, head):
            self._series.pass_over(save.path, f"it is from before the rollback of {self._stream.url}")
            return None
        if head and self._is_abandoned(save, head):
            self._series.pass_over(save.path, f"it was saved before {self._stream.url} was rewound")
            return None
        result = self._push(save, *self._open(save), may_go_back=False)
        earlier = [other for other in self._saves if other.step < save.step]
        self._overtaken.update(other.path for other in earlier if other.path not in self._judged)
        newest = max(self._saves, key=lambda other: (other.time, other.step))
        if save is self._saves[-1] and newest is not save:
            log.warning(
                "%s has the highest step, but %s was saved later; if the trainer restarted, push that one with %s",
                *(save.path, newest.path.name, option("rewind", True)),
            )
        return result

    def _amend(self, save: Save, head: Version) -> Published | None:
        """The head's own save is seen for the first time, has gained files, or was saved again."""
        target, left_out = self._open(save)
        source, found = self._source_of(head), fingerprint_of(target, self._workers)
        if found.files == head.files:
            if save == self._under_way:  # its result, and perhaps its anchor, are still owed
                return self._push(save, target, left_out, may_go_back=False)
            self._remember(save, head.weights)
            return None
        has_same_tensors = found.weights == head.weights and bool(target.tensors())
        if (source and source.weights <= save.weights) or (has_same_tensors and target.size >= head.size):
            log.info("%s has gained or changed files since it was published; sending them", save.path)
            return self._push(save, target, left_out, may_go_back=True, instead_of=head)
        if has_same_tensors:
            self._remember(save, head.weights)
            self._series.pass_over(save.path, f"step {head.step} is published with more files", logging.INFO)
        elif save.time > (source.last_time if source else head.time):
            return self._restart(save, head, target, left_out)
        else:
            reason = f"step {head.step} is published with other weights, and not all of these are newer"
            self._series.pass_over(save.path, f"{reason}; a single push with {option('rewind', True)} sends them")
        return None

    def _go_back(self, save: Save, head: Version) -> Published | None:
        if save.time <= self._time_of(head):
            is_last = save is self._saves[-1] and not self._source_of(head)  # so nothing here is being served
            level = logging.WARNING if is_last else logging.INFO
            self._series.pass_over(save.path, f"{self._stream.url} is already at step {head.step}", level)
            return None
        target, left_out = self._open(save)
        if save.path in self._overtaken:
            self._overtaken.remove(save.path)
            self._series.pass_over(save.path, f"it was finished only after step {head.step} was published")
        elif self._was_published(save, target):
            self._series.pass_over(save.path, f"it was written again, with the weights that step {save.step} had")
        else:
            return self._restart(save, head, target, left_out)
        return None

    def _restart(self, save: Save, head: Version, target: Checkpoint, left_out: list[str]) -> Published | None:
        if self._is_rolled_back(save, head):
            self._series.pass_over(save.path, f"it is from before the rollback of {self._stream.url}")
            return None
        if not self._rewind:
            reason = f"the trainer seems to have restarted, and {self._stream.url} stays at its old step {head.step}"
            self._series.pass_over(save.path, f"{reason}; {option('rewind', True)} follows a restart")
            return None
        result = self._push(save, target, left_out, may_go_back=True, instead_of=head)
        log.warning("the trainer has restarted: %s takes the place of step %d", save.path, head.step)
        return result

    def _open(self, save: Save) -> tuple[Checkpoint, list[str]]:
        self._series.check_finished(save)
        return self._reader.open(save.path)

    def _push(
        self, save: Save, target: Checkpoint, left_out: list[str], may_go_back: bool, instead_of: Version | None = None
    ) -> Published:
        if instead_of and self._stream.head() != instead_of:  # hashing takes a while
            raise ConflictError(f"another push to {self._stream.url} came first")
        self._under_way = save
        start = time.monotonic()
        result, anchor = self._publisher.publish(target, save.step, Rewind(may_go_back))
        if result.pushed and self._monitor.metrics:
            self._monitor.metrics.updated({"push": time.monotonic() - start})
        self._last_number = result.version
        self._remember(save, result.digest)
        return Published(replace(result, left_out=left_out), anchor)

    def _remember(self, save: Save, digest: str) -> None:
        self._source, self._under_way = (digest, save), None
        self._overtaken.discard(save.path)
        self._series.keep_to(save)
        self._series.forget_reason(save.path)

    def _source_of(self, head: Version) -> Save | None:
        digest, save = self._source or (None, None)
        return save if save and (digest, save.step) == (head.weights, head.step) else None

    def _time_of(self, head: Version) -> float:
        """When it was saved, or failing that, published."""
        save = self._source_of(head) or next((save for save in self._saves if save.step == head.step), None)
        return save.time if save and save.weights else head.time

    def _is_abandoned(self, save: Save, head: Version) -> bool:
        """After a rewind the later steps of the old run are still on the disk."""
        if head.run_start == 1 or not save.weights:
            return False
        with contextlib.suppress(DamagedError):  # old records may have expired, or be why it was rewound
            if save.time < min(self._time_of(head), self._stream.versions.get(head.run_start).time):
                return True
            given_up = self._stream.versions.get(head.run_start - 1)
            return save.step <= given_up.step and save.time < given_up.time  # rolled back by hand
        return False

    def _is_rolled_back(self, save: Save, head: Version) -> bool:
        """By its time, or else by its weights, since a rollback's clock is that of another machine."""
        if not head.last_rollback or not save.weights:
            return False
        with contextlib.suppress(DamagedError):
            if save.time < self._stream.versions.get(head.last_rollback).time or save in self._given_up:
                return True
            if self._was_published(save, self._open(save)[0]):
                self._given_up.add(save)
                return True
        return False

    def _was_published(self, save: Save, target: Checkpoint) -> bool:
        """Copying or touching an old save makes it look new."""
        try:
            version = self._stream.select(step=save.step)
        except InputError:
            return False
        found = fingerprint_of(target, self._workers)
        return found.weights == version.weights if target.tensors() else found.files == version.files
