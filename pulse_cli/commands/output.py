"""All that a command prints: results, notes, progress and errors, for people or as JSON."""

import contextlib
import dataclasses
import errno
import importlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

import typer

from pulse_cli.commands.text import printable
from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.wording import naming_flags
from pulse_cli.stores.urls import redacted

if TYPE_CHECKING:
    import rich.progress

_QUICK = 0.3  # seconds; work that is done sooner needs no progress bar


class InterruptedCommandError(PulseError):
    exit_code = 130
    kind = "interrupted"


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


class Output(logging.Handler):
    def __init__(self, as_json: bool, quiet: bool) -> None:
        super().__init__()
        self._as_json, self._quiet = as_json, quiet
        self.stream: TextIO = sys.stdout
        self.progress = self._show_progress if sys.stderr.isatty() and not quiet else None
        self._bar: rich.progress.Progress | None = None
        self._phase, self._started = "", time.monotonic()

    def result(self, value: Any, lines: Callable[[], Iterable[str]]) -> None:
        self.clear_progress()
        if self._as_json:
            print(json.dumps({"ok": True, **vars(value)}, default=_fields), file=self.stream, flush=True)
        elif not self._quiet:
            print("\n".join(map(printable, lines())), file=self.stream, flush=True)

    def notes(self, notes: Iterable[str]) -> None:
        if not self._quiet and not self._as_json:
            for note in notes:
                print(printable(f"note: {note}"), file=sys.stderr)

    def emit(self, record: logging.LogRecord) -> None:
        self.clear_progress()
        print(printable(redacted(f"warning: {record.getMessage()}")), file=sys.stderr, flush=True)

    def error(self, error: PulseError) -> None:
        self.clear_progress()
        message, detail, hint = (text and redacted(text) for text in (error.message, error.detail, error.hint))
        if self._as_json:
            fields = {
                "kind": error.kind,
                "exit_code": error.exit_code,
                "message": message,
                "detail": detail,
                "hint": hint,
            }
            print(json.dumps({"ok": False, "error": fields}), file=self.stream, flush=True)
            return
        lines = [f"error: {message}", *(f"  {line}" for line in (detail.split("\n") if detail else []))]
        print("\n".join(map(printable, [*lines, f"  hint: {hint}"] if hint else lines)), file=sys.stderr)

    def clear_progress(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._phase = None, ""

    def _show_progress(self, phase: str, done: int, total: int) -> None:
        if done >= total or time.monotonic() - self._started < _QUICK:
            self.clear_progress()  # a hook may print next
            return
        if self._bar is None:
            self._bar = _progress_bar()
        if phase != self._phase or not done:
            self._phase = phase
            self._bar.reset(self._bar.task_ids[0], description=phase, completed=done, total=total)
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)


def _fields(value: Any) -> Any:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)


def _progress_bar() -> "rich.progress.Progress":
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(
        "{task.description}", *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    )
    bar.add_task("")
    bar.start()
    return bar


@contextlib.contextmanager
def reporting(as_json: bool, quiet: bool, *, is_service: bool = False) -> Iterator[Output]:
    """Turns every failure into a message and an exit code. A service ends with 0 on SIGTERM."""
    output, logger = Output(as_json, quiet), logging.getLogger("pulse")
    logger.addHandler(output)
    try:
        _load_numpy()
        with naming_flags():
            yield output
    except typer.Exit:
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        raise typer.Exit(1) from None
    except (Exception, KeyboardInterrupt) as failure:
        if is_service and isinstance(failure, KeyboardInterrupt):
            raise typer.Exit(0 if isinstance(failure, Terminated) else InterruptedCommandError.exit_code) from None
        if os.environ.get("PULSE_TRACEBACK"):
            raise
        error = _as_pulse_error(failure)
        output.error(error)
        raise typer.Exit(error.exit_code) from None
    finally:
        output.clear_progress()
        logger.removeHandler(output)


def _load_numpy() -> None:
    """Without OpenBLAS's threads, which pulse never uses, and which spin on every core as they start."""
    is_unset = "OPENBLAS_NUM_THREADS" not in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    importlib.import_module("numpy")
    if is_unset:  # hooks must not inherit it
        del os.environ["OPENBLAS_NUM_THREADS"]


def _as_pulse_error(failure: BaseException) -> PulseError:
    if isinstance(failure, PulseError):
        return failure
    if isinstance(failure, KeyboardInterrupt):
        return InterruptedCommandError("interrupted", hint="running it again finishes the job")
    if isinstance(failure, OSError) and failure.strerror:
        hint = "free some space, and run it again" if failure.errno in (errno.ENOSPC, errno.EDQUOT) else None
        return PulseError(failure.strerror, detail=str(failure.filename2 or failure.filename or "") or None, hint=hint)
    hint = "this is a bug in pulse; PULSE_TRACEBACK=1 shows where"
    return PulseError(f"unexpected {type(failure).__name__}", detail=str(failure) or None, hint=hint)
