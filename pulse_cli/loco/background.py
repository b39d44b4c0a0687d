"""What a trainer leaves to a thread while it trains: the upload of its shard, and the download of merged rounds."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from pulse_cli.formats.errors import PulseError
from pulse_cli.formats.loco import Buffer
from pulse_cli.formats.records import Sign
from pulse_cli.loco.buffers import Buffers
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.shard_uploader import LateError, ShardUploader
from pulse_cli.pools import Threads
from pulse_cli.waiting import patience, wait_for

log = logging.getLogger("pulse")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # seconds between looks at the run


class Background:
    """`opened` reads the run afresh. `buffer` is the commit whose shard is to be delivered, within `wait` seconds."""

    def __init__(
        self, opened: Callable[[], Buffers], buffer: Buffer | None, sign: Sign | None, threads: Threads, wait: float
    ) -> None:
        self._opened, self._buffer, self._sign, self._threads, self._wait = opened, buffer, sign, threads, wait
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._work, name="pulse-loco", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Returns once the shard is delivered. An upload that has failed is tried again here, so that it raises."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        self._upload(is_fresh=False)

    def _work(self) -> None:
        try:
            self._upload(is_fresh=True)
        except (PulseError, OSError) as error:
            log.warning("%s; the upload is tried again at the end of the round", error)
            return
        began, known = time.monotonic(), -1
        while not self._stop.wait(min(max(_SHORTEST_PAUSE, (time.monotonic() - began) / 10), _LONGEST_PAUSE)):
            with (
                contextlib.suppress(PulseError, OSError),
                patience(None, self._stop),
            ):  # the next start fetches the rest
                known = self._fetch(known)

    def _upload(self, *, is_fresh: bool) -> None:
        if buffer := self._buffer:
            try:
                wait_for(
                    lambda: ShardUploader(self._opened(), self._sign).deliver(buffer, is_fresh=is_fresh), self._wait
                )
            except LateError as error:
                log.warning("%s", error)
            self._buffer = None

    def _fetch(self, known: int) -> int:
        """Gives the last round that is merged."""
        run = self._opened().run
        if run.head().number != known and not self._stop.is_set():
            with opened_cache(run, self._threads) as cache:
                cache.downloads.fetch(cache.downloads_to_come())
        return run.head().number
