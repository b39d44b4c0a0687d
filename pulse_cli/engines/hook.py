"""Brings one server to a version: check, prepare, pause, load, label, resume. In doubt, it stays paused."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import tenacity

from pulse_cli.engines.client import RequestError
from pulse_cli.engines.origins import outline_at_start
from pulse_cli.engines.outlines import Outline, read_outline, write_outline
from pulse_cli.engines.server import UNKNOWN, AsleepError, Condition, NeedsRestartError, Server
from pulse_cli.folders.hook_states import HookRecord, Note
from pulse_cli.folders.hooks import EngineUpdate, Update
from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.wording import some_of
from pulse_cli.waiting import raise_if_stopped

log = logging.getLogger("pulse")

_IN_DOUBT = "the server stays paused until a reload ends well"
_WRECKED = "it stays paused with half its weights; restart the server"


class EngineHook:
    """`server_for` chooses how to drive the server, since an adapter is loaded otherwise than a model."""

    is_engine = True

    def __init__(
        self,
        name: str,
        server_for: Callable[[Update], Server],
        pauses: threading.Semaphore,
        audit_every: int | None,
        *,
        takes_changes: bool,
    ) -> None:
        self.name = self.key = name
        self._server_for, self._pauses, self._audit_every = server_for, pauses, audit_every
        self.takes_changes, self._has_loaded = takes_changes, False
        self._failed_in: Condition | None = None

    def run(self, update: Update) -> EngineUpdate:
        server, self._failed_in = self._server_for(update), None
        condition = server.condition()
        try:
            report = self._update(server, condition, update)
        except PulseError:
            with contextlib.suppress(PulseError):
                self._failed_in = server.condition()
            raise
        self._has_loaded = True
        return report

    def why_not_serving(self, update: Update, *, is_follower: bool) -> str | None:
        try:
            condition = (server := self._server_for(update)).condition()
        except PulseError as error:
            return f"cannot be asked what it serves: {error}"
        note = self._record(update).read().note
        if condition.is_asleep:
            return None if is_follower else "is asleep"
        if condition.label not in (None, server.label_of(update.identity)):
            return f"reports version {condition.label}"
        if note and (note.life, note.mark, note.loaded) != (condition.life, condition.mark, update.identity.id):
            return "has been restarted, or reloaded by someone else"
        if is_follower:  # whoever has paused a server with the right weights may have a reason
            is_sure = note and ((note.mark and condition.marks_every_load) or self._has_loaded)
            return None if is_sure else "has only its label to show"
        return "is paused" if condition.is_paused else None

    def may_work_now(self, update: Update) -> bool:
        try:
            return self._server_for(update).condition() != self._failed_in
        except PulseError:
            return False

    def _record(self, update: Update) -> HookRecord:
        return HookRecord.of(update.hooks, self.key)

    def _update(self, server: Server, condition: Condition, update: Update) -> EngineUpdate:
        record = self._record(update)
        note = self._note_of_this_life(server, condition, update)
        if condition.is_asleep or (condition.is_asleep is None and not note.is_loading):
            raise AsleepError
        if not note.is_loading:
            note = replace(note, failures=condition.failures)
        _check_no_reload_failed(server, condition, note)
        if note.drift and (note.loaded, note.mark) == (update.identity.id, condition.mark) and not condition.is_paused:
            raise _drifted(note.drift)
        served, outline = read_outline(record.file), server.outline(update)
        if served and not outline.config:  # the server goes on with the one that it has
            outline = replace(outline, config=served.config)
        if served and (misfits := outline.misfits(served)):
            raise PulseError(
                f"version {update.identity.number} does not fit the running model",
                detail=f"{some_of(misfits)}; restart the server on {update.dest}",
            )
        _check_can_load(server, update, note, record)
        is_in_doubt = note.is_loading or condition.label == UNKNOWN or condition.is_paused
        start = time.monotonic()
        reason = _reason_to_distrust(note, is_in_doubt) or server.prepare(update)
        stalled = 0.0 if server.serves_while_it_prepares else time.monotonic() - start
        with self._pauses:
            raise_if_stopped("it waited for its turn to pause")
            report, note = self._in_a_pause(server, update, note, reason, is_in_doubt)
        if served:
            outline = self._noting_side_files(served, outline, update)
        if outline != served:
            write_outline(record.file, outline)
        if report.audited and note.drift:
            raise _drifted(note.drift)
        return replace(report, pause_seconds=round(report.pause_seconds + stalled, 4))

    def _noting_side_files(self, served: Outline, outline: Outline, update: Update) -> Outline:
        """It only warns, since a tokenizer that is saved again often has other bytes and the same meaning."""
        before = served.side_files
        if before and (names := [name for name, digest in outline.side_files.items() if before.get(name) != digest]):
            text = "version %d changes %s, which %s reads only at its start; restart it if that matters"
            log.warning(text, update.identity.number, some_of(names), self.name)
        return replace(outline, side_files=before | outline.side_files)

    def _note_of_this_life(self, server: Server, condition: Condition, update: Update) -> Note:
        record = self._record(update)
        note = record.read().note
        has_lost_label = condition.label is not None and condition.label != UNKNOWN and not condition.label.isdecimal()
        if note and note.life == condition.life and not (condition.life is None and note.loaded and has_lost_label):
            return note
        started_with = server.start_folder()
        outline = outline_at_start(started_with, condition.started, is_restart=note is not None)
        if started_with is not None and not outline:
            raise PulseError(
                f"cannot tell whether a version fits the running model, which was started on {started_with or '?'}",
                detail=f"that cannot be read here, or has changed since; restart the server on {update.dest}",
            )
        write_outline(record.file, outline)
        record.write_note(note := Note(condition.life))
        return note

    def _in_a_pause(
        self, server: Server, update: Update, note: Note, reason: str | None, is_in_doubt: bool
    ) -> tuple[EngineUpdate, Note]:
        record, label = self._record(update), server.label_of(update.identity)
        is_audit = reason is None and self._audit_every is not None and note.unaudited + 1 >= self._audit_every
        record.write_note(replace(note, is_loading=True))
        start, may_resume = time.monotonic(), not is_in_doubt
        try:
            server.pause()
            may_resume = False
            reason, drift = _load(server, update, reason, is_audit, is_in_doubt)
            server.set_label(label)
            if (after := server.condition()).is_asleep:
                raise AsleepError
            if after.label not in (None, label):
                raise PulseError(f"it reports version {after.label} after loading {label}")
            _check_no_reload_failed(server, after, note)
            if server.own_mark(update) not in (None, after.mark):
                raise PulseError("someone else may have reloaded it meanwhile", detail=_IN_DOUBT)
        except AsleepError:  # waking it resumes it
            record.write_note(replace(note, is_loading=is_in_doubt))
            raise
        except PulseError as error:
            if may_resume or (isinstance(error, _UntouchedError) and not is_in_doubt):
                with contextlib.suppress(PulseError):  # also after a pause whose answer was lost
                    _resume(server)
                record.write_note(note)
            raise
        _resume(server)
        seconds = time.monotonic() - start
        unaudited = 0 if reason or is_audit else note.unaudited + 1
        record.write_note(
            note := Note(note.life, update.identity.id, after.mark, False, unaudited, drift or note.drift)
        )
        how = server.whole_update if reason else "sparse"
        return EngineUpdate(self.name, how, reason or "the server held the version before", seconds, is_audit), note


class _UntouchedError(PulseError):
    """A load was turned away before it reached the model."""


def _check_no_reload_failed(server: Server, condition: Condition, note: Note) -> None:
    """The label tells if pulse has seen the failure, and the count if it was killed before it could."""
    has_failed = condition.is_paused and (condition.label == UNKNOWN or condition.failures > note.failures)
    if has_failed and not server.survives_a_failed_reload:
        raise PulseError("a reload has failed", detail=_WRECKED)


def _check_can_load(server: Server, update: Update, note: Note, record: HookRecord) -> None:
    if note.refusal:
        raise PulseError(note.refusal)
    try:
        server.check_can_load(update)
    except NeedsRestartError as error:
        if note.life:  # or the restart would go unnoticed
            record.write_note(replace(note, refusal=str(error)))
        raise


def _reason_to_distrust(note: Note, is_in_doubt: bool) -> str | None:
    if note.drift:
        return "an audit has found drift in this server"
    return "the server was found paused, or its last update did not end" if is_in_doubt else None


def _load(
    server: Server, update: Update, reason: str | None, is_audit: bool, is_in_doubt: bool
) -> tuple[str | None, str | None]:
    """Gives the reason for a full reload if there was one, and the drift that an audit found."""
    is_touched, drift = False, None
    try:
        if reason:
            server.reload(update)
        else:
            reason = server.commit(update)
        is_touched = True
        if is_in_doubt:
            server.check_whole()
        if is_audit:
            drift = _audit(server, update)
    except AsleepError:
        raise
    except PulseError as error:
        if isinstance(error, RequestError) and error.was_turned_away and not is_touched:
            raise _UntouchedError(error.message, detail=error.detail) from None
        if isinstance(error, RequestError) and error.status is None:
            raise PulseError(str(error), detail=_IN_DOUBT) from None
        with contextlib.suppress(PulseError):  # nothing rolls back, so the old label would lie
            server.set_label(UNKNOWN)
        advice = "it stays paused until a reload ends well" if server.survives_a_failed_reload else _WRECKED
        raise PulseError(str(error), detail=advice) from None
    return reason, drift


def _audit(server: Server, update: Update) -> str | None:
    sparse = server.checksums()
    server.reload(update)
    full = server.checksums()
    if not full:
        return "every parameter, for all that is known: the engine gave no checksums"
    return some_of([name for name in sparse | full if sparse.get(name) != full.get(name)]) or None


def _drifted(names: str) -> PulseError:
    return PulseError(
        f"an audit found that sparse updates had left other weights than a full reload, in {names}",
        detail="the server now has the right ones, and gets full reloads until it is restarted",
    )


def _resume(server: Server) -> None:
    attempts, pause = tenacity.stop_after_attempt(3), tenacity.wait_fixed(0.2)
    tenacity.Retrying(stop=attempts, wait=pause, reraise=True)(server.resume)
