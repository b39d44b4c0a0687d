"""Judges the saves in a trainer's folder against a stream, and publishes those that are news."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterable
from concurrent import futures
from dataclasses import replace

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.hashing import fingerprint_of
from pulse_cli.checkpoints.places import Place
from pulse_cli.fleet.monitor import Monitor
from pulse_cli.formats.errors import ConflictError, DamagedError, HeldError, InputError, RefusedError, SetupError
from pulse_cli.formats.stream import Version
from pulse_cli.formats.wording import option
from pulse_cli.inputs.reading import SaveReader
from pulse_cli.inputs.series import Save, Series
from pulse_cli.replicas.version_writer import Published, PushResult, Rewind, VersionWriter
from pulse_cli.streams.outlines import stored_outline
from pulse_cli.sync.push import PushSetup

log = logging.getLogger("pulse")

_ANCHOR_WAIT = 1.0  # seconds, before the folder is looked at again
_OUT_OF_ORDER = 2.0  # seconds by which saves that are written side by side may differ


class Watcher:
    """Decides what each save is to the stream: its next step, more files for its head, a restart, or the past."""

    def __init__(
        self,
        series: Series,
        reader: SaveReader,
        publisher: VersionWriter[Checkpoint],
        setup: PushSetup,
        monitor: Monitor,
    ) -> None:
        self._series, self._reader, self._monitor, self._meta = series, reader, monitor, setup.meta
        self._publisher, self._stream, self._threads = publisher, publisher.stream, publisher.threads
        self.unreported: deque[Published] = deque()
        self._saves: list[Save] = []
        self._judged: dict[Place, Save] = {}  # as each was when it was published, or passed over for good
        self._refused: set[Save] = set()  # by the gate, which may take a whole upload to tell again
        self._refusal: str | None = None  # the last, until a version is published
        self._hold: str | None = None
        self._may_lift, self._liftable = setup.rewind, ""  # the id of the rollback that `rewind` is for
        self._idle: tuple[list[Save], Version | None] | None = None  # what the last look found nothing to do in
        self._waiting: list[float] = []  # the times of the saves that are past the head
        self._given_up: set[Save] = set()  # with weights that a rollback has abandoned
        self._overtaken: set[Place] = set()  # still unfinished when a later step was published
        self._source: tuple[str, Save] | None = None  # a digest of weights, and the save that they came from
        self._under_way: Save | None = None  # a fault may have come after its commit
        self._last_number = 0  # of the head, as it was last seen or pushed
        self.failure: InputError | None = None  # of the last save that was tried, until a version is published
        self._offered: set[Save] | None = None  # None for all

    @property
    def problem(self) -> str | None:
        return self._hold or self._refusal

    def take_only(self, saves: Iterable[Save]) -> None:
        """From now on, as they are now."""
        self._offered, self._idle = set(saves), None

    def with_late_files(self) -> Save | None:
        """The save that was published last, if the last look found that it has gained or changed files since."""
        source = self._source[1] if self._source else None
        now = next((save for save in self._saves if source and save.path == source.path), None)
        return now if now and source and not now.files <= source.files else None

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
        if self._may_lift:
            self._may_lift, self._liftable = False, head.id if head else ""
        self._saves = self._series.saves(head.step if head else None)
        is_held = self._is_held(head)
        if self._idle and self._idle[0] is self._saves and self._idle[1] == head:
            self._measure_lag(head)
            return None
        due = self._due(head)
        self._measure_lag(head)
        if is_held:
            return None
        if due and not head:
            self._stream.check_is_free()  # no other save would fare better
        idle: tuple[list[Save], Version | None] | None = self._saves, head
        for save in due:
            try:
                result = self._judge(save, head)
            except SetupError:
                raise
            except (InputError, ConflictError, FileNotFoundError) as error:
                self._pass_over(save, error)
                idle = None
                continue
            self._judged[save.path] = save
            if result:
                return result
        self._idle = idle
        return None

    def _is_held(self, head: Version | None) -> bool:
        try:
            if head and head.id != self._liftable:
                self._publisher.check_is_not_held(head)
        except HeldError as error:
            if self._hold != (hold := str(error)):
                log.warning("%s; nothing is published until `pulse resume`", hold, extra={"fault": error})
                self._monitor.failed(error.kind)
            self._hold = hold
        else:
            self._hold = None
        return self._hold is not None

    def _due(self, head: Version | None) -> list[Save]:
        present = {save.path for save in self._saves}
        self._judged = {path: save for path, save in self._judged.items() if path in present}
        self._overtaken &= present
        self._refused.intersection_update(self._saves)
        self._given_up.intersection_update(self._saves)
        later = [save for save in self._saves if save.weights and (not head or save.step > head.step)]
        self._waiting = [save.last_time for save in later if self._judged.get(save.path) != save]
        settled = (save for save in self._saves if save.is_settled and save not in self._refused)
        offered = (save for save in settled if self._offered is None or save in self._offered)
        return [save for save in offered if self._is_news(save, head)]

    def _pass_over(self, save: Save, error: Exception) -> None:
        if isinstance(error, RefusedError):
            self._monitor.failed(error.kind)
            self._refused.add(save)
            self._refusal = f"step {save.step} was refused: {error}"
        if save.path.exists():  # if not, the trainer has deleted it, and a later save takes its place
            if isinstance(error, InputError):
                self.failure = error
            self._series.pass_over(save.path, error if isinstance(error, InputError) else str(error))
        else:
            self._series.pass_over(save.path, "it was deleted before it was published")

    def _measure_lag(self, head: Version | None) -> None:
        if metrics := self._monitor.metrics:
            metrics.saw(len(self._waiting), min(self._waiting, default=None))
            if head:
                metrics.holds(head.number, head.step)

    def _notice_restore(self, number: int) -> None:
        """A store that went back may have lost a rewind, or a late file, of a step that it still has."""
        if number < self._last_number:
            log.warning("%s has lost the versions after %d; was it restored from a backup?", self._stream.url, number)
            self._judged, self._idle = {}, None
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
            self._series.pass_over(save.path, f"it is from before the rollback of {self._stream.url}, or its hold")
            return None
        if head and self._is_abandoned(save, head):
            self._series.pass_over(save.path, f"it was saved before step {head.step}, by a run that was given up")
            return None
        result = self._push(save, *self._open(save), may_go_back=False)
        earlier = [other for other in self._saves if other.step < save.step]
        self._overtaken.update(
            other.path for other in earlier if other.path not in self._judged and other not in self._refused
        )
        return result

    def _amend(self, save: Save, head: Version) -> Published | None:
        """The head's own save is seen for the first time, has gained files, or was saved again."""
        target, left_out = self._open(save)
        source, found = self._source_of(head), fingerprint_of(target, self._threads)
        if found.files == head.files:
            if save == self._under_way:  # its result, and perhaps its anchor, are still owed
                return self._push(save, target, left_out, may_go_back=False)
            self._remember(save, head.weights)
            return None
        has_same_tensors = found.weights == head.weights and bool(target.tensors())
        is_mended = has_same_tensors and any(file.changed_ns > 1e9 * head.time for file in save.files)
        if is_mended or (source and source.weights <= save.weights and save != source):
            log.info("%s has gained or changed files since it was published; sending them", save.path)
            return self._push(save, target, left_out, may_go_back=True, instead_of=head)
        if has_same_tensors:
            self._remember(save, head.weights)
            self._series.pass_over(save.path, f"step {head.step} was published later, with other files")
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
            self._series.pass_over(save.path, f"it is from before the rollback of {self._stream.url}, or its hold")
            return None
        published = stored_outline(self._stream.store, head)
        if published and not published.tensors().keys() <= target.tensors().keys():
            reason = f"it is another model than step {head.step}; a single push with {option('rewind', True)} sends it"
            self._series.pass_over(save.path, reason)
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
        lifts = self._liftable and (head := self._stream.head()) and head.id == self._liftable and head.restores
        rewind = Rewind.ON_PURPOSE if lifts else Rewind.RESTART if may_go_back else Rewind.NO
        result, anchor = self._publisher.publish(target, save.step, rewind, self._meta)
        self._refusal, self.failure, self._liftable = None, None, ""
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
        return save.time if (save := self._save_of(head)) else head.time

    def _save_of(self, head: Version) -> Save | None:
        save = self._source_of(head) or next((save for save in self._saves if save.step == head.step), None)
        return save if save and save.weights else None

    def _is_abandoned(self, save: Save, head: Version) -> bool:
        """After a rewind the later steps of the old run are still on the disk."""
        if not save.weights:
            return False
        if (source := self._save_of(head)) and save.last_time + _OUT_OF_ORDER < source.time:
            return True  # also where no watcher saw the restart
        if head.run_start == 1:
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
            hold = self._stream.resumes.find(head.last_rollback) or self._stream.versions.get(head.last_rollback)
            if save.time < hold.time or save in self._given_up:  # the bad run may have gone on until the resume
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
        found = fingerprint_of(target, self._threads)
        return found.weights == version.weights if target.tensors() else found.files == version.files
