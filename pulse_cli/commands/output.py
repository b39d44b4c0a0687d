"""All that a command prints: results, notes, progress and errors, for people or as JSON."""

import contextlib
import dataclasses
import errno
import gc
import importlib
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

import typer

from pulse_cli.commands.signals import INTERRUPTED, Terminated, exit_code, watchdog
from pulse_cli.commands.text import printable
from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.wording import naming_flags
from pulse_cli.stores.urls import redacted

if TYPE_CHECKING:
    import rich.progress

_QUICK = 0.3  # seconds; work that is done sooner needs no progress bar
_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)


class InterruptedCommandError(PulseError):
    exit_code = INTERRUPTED
    kind = "interrupted"


class Output(logging.Handler):
    def __init__(self, as_json: bool, quiet: bool, is_service: bool = False) -> None:
        super().__init__()
        self._as_json, self._quiet, self._is_service = as_json, quiet, is_service
        self.stream: TextIO = sys.stdout
        self.progress = self._show_progress if sys.stderr.isatty() and not quiet else None
        self._bar: rich.progress.Progress | None = None
        self._phase, self._started = "", time.monotonic()

    def result(self, value: Any, lines: Callable[[], Iterable[str]]) -> None:
        self.clear_progress()
        if self._as_json:
            self._print_json({"ok": True, **_attributes(value)})
        elif not self._quiet:
            self._print(map(printable, lines()), self.stream)

    def notes(self, notes: Iterable[str]) -> None:
        """Those of a result, which its JSON holds too."""
        if not self._quiet and not self._as_json:
            self._print((printable(f"note: {note}") for note in notes), sys.stderr)

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        if self._quiet and not is_warning:
            return
        self.clear_progress()
        label = "warning" if is_warning else "note"
        self._print([printable(redacted(f"{label}: {record.getMessage()}"))], sys.stderr)
        if self._as_json and self._is_service and (fault := getattr(record, "fault", None)):
            self._print_json({"ok": False, "error": _error_fields(_as_pulse_error(fault)), "retrying": True})

    def error(self, error: PulseError) -> None:
        self.clear_progress()
        fields = _error_fields(error)
        if self._as_json:
            self._print_json({"ok": False, "error": fields})
            return
        lines = [f"error: {fields['message']}"]
        lines += [f"  {line}" for line in fields["detail"].split("\n")] if fields["detail"] else []
        lines += [f"  hint: {fields['hint']}"] if fields["hint"] else []
        self._print(map(printable, lines), sys.stderr)

    def interrupted(self) -> None:
        self.clear_progress()
        if not self._is_service:
            self.error(InterruptedCommandError("interrupted", hint="running it again finishes the job"))

    def _print_json(self, fields: dict[str, Any]) -> None:
        self._print([json.dumps(fields, default=_fields)], self.stream)

    def _print(self, lines: Iterable[str], stream: TextIO) -> None:
        try:
            print("".join(f"{line}\n" for line in lines), end="", file=stream, flush=True)
        except OSError as error:
            if not self._is_service or error.errno not in _DISK_IS_FULL:  # a service's log may be on that disk
                raise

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


def _attributes(value: Any) -> dict[str, Any]:
    """Like `vars`, with the fields that are made on demand."""
    return {name: getattr(value, name) for name in vars(value)}


def _fields(value: Any) -> Any:
    return _attributes(value) if dataclasses.is_dataclass(value) else str(value)


def _error_fields(error: PulseError) -> dict[str, Any]:
    texts = {"message": error.message, "detail": error.detail, "hint": error.hint}
    shown = {name: text and redacted(text) for name, text in texts.items()}
    return {"kind": error.kind, "exit_code": error.exit_code, **shown}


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
    output, logger = Output(as_json, quiet, is_service), logging.getLogger("pulse")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(output)
    if is_service:  # a command that ends soon hardly ever collects garbage
        gc.set_threshold(100_000)
    try:
        with watchdog.guarding(is_service, output.interrupted), naming_flags():
            _load_numpy()
            yield output
    except typer.Exit:
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        raise typer.Exit(1) from None
    except KeyboardInterrupt as interruption:
        if os.environ.get("PULSE_TRACEBACK") and not is_service:
            raise
        output.interrupted()
        raise typer.Exit(exit_code(isinstance(interruption, Terminated), is_service)) from None
    except Exception as failure:
        if os.environ.get("PULSE_TRACEBACK"):
            raise
        error = _as_pulse_error(failure)
        output.error(error)
        raise typer.Exit(error.exit_code) from None
    finally:
        output.clear_progress()
        logger.removeHandler(output)
        logger.setLevel(level)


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
    if isinstance(failure, OSError) and failure.strerror:
        hint = "free some space, and run it again" if failure.errno in _DISK_IS_FULL else None
        return PulseError(failure.strerror, detail=str(failure.filename2 or failure.filename or "") or None, hint=hint)
    hint = "this is a bug in pulse; PULSE_TRACEBACK=1 shows where"
    return PulseError(f"unexpected {type(failure).__name__}", detail=str(failure) or None, hint=hint)
