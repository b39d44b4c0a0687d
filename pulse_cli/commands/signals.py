"""SIGTERM and Ctrl-C: the command unwinds, and if that takes too long, the process ends anyway."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

_GRACE = 3.5  # seconds, so that the process is gone within five on a busy machine
_TIME_TO_SPEAK = 0.3
INTERRUPTED = 130


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds as Ctrl-C does."""


def exit_code(is_sigterm: bool, is_service: bool) -> int:
    """SIGTERM is how a service is meant to end."""
    return 0 if is_sigterm and is_service else INTERRUPTED


class Watchdog:
    """Unwinding waits for worker threads, and one of them may hang in a request. Any kill is safe in pulse."""

    def __init__(self) -> None:
        self._is_service = self._is_unwinding = False
        self._last_words: Callable[[], object] = lambda: None

    def start(self) -> None:
        signal.signal(signal.SIGTERM, self._unwind)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is in a shell's background job
            signal.signal(signal.SIGINT, self._unwind)
        # Python runs a handler only when the main thread is free. This pipe is written at once.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        threading.Thread(target=self._exit_after_grace, args=[reader], name="pulse-watchdog", daemon=True).start()

    @contextlib.contextmanager
    def guarding(self, is_service: bool, last_words: Callable[[], object]) -> Iterator[None]:
        """`last_words` is called if the block has not ended in time."""
        self._is_service, self._last_words = is_service, last_words
        try:
            yield
        finally:
            self._last_words = lambda: None

    def _unwind(self, number: int, _: object) -> None:
        if not self._is_unwinding:  # a second signal would cut short the resuming of an engine
            self._is_unwinding = True
            raise Terminated if number == signal.SIGTERM else KeyboardInterrupt

    def _exit_after_grace(self, reader: int) -> None:
        while (number := os.read(reader, 1)[0]) not in (signal.SIGTERM, signal.SIGINT):
            pass
        time.sleep(_GRACE)
        speaker = threading.Thread(target=self._last_words, daemon=True)  # the output may be what hangs
        speaker.start()
        speaker.join(_TIME_TO_SPEAK)
        os._exit(exit_code(number == signal.SIGTERM, self._is_service))


watchdog = Watchdog()
