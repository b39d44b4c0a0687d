"""Prometheus metrics of a service, with routes for health and readiness."""

import contextlib
import math
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from pulse_cli.fleet.lag import seconds_since
from pulse_cli.formats.errors import PulseError, SetupError

try:
    from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, MetricsHandler
except ImportError:
    hint = "pip install 'pulse-delta[metrics]'"
    raise SetupError("metrics need a package that is not installed", hint=hint) from None

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
_KINDS_OF_FAILURE = ("store", "damaged", "missing", "input", "failure", "hook", "check")

WhyNotReady = Callable[[], str | None]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "pulse", "registry": self.registry}
        self._version = Gauge("version", "The version that was last pulled or pushed.", **own)
        self._step = Gauge("step", "The step of that version.", **own)
        self._lag = Gauge("lag_versions", "The versions, or saves, that are still to be pulled or pushed.", **own)
        lag_seconds = Gauge("lag_seconds", "How long the oldest of those has been waiting.", **own)
        self._contact = Gauge("last_contact_timestamp_seconds", "When the store last answered.", **own)
        self._updates = Counter("updates", "The versions that were pulled or pushed.", **own)
        self._bytes = Counter("bytes", "The bytes that were downloaded or uploaded.", **own)
        self._phases = Histogram("phase_seconds", "The phases of an update.", ["phase"], buckets=_SECONDS, **own)
        self._pauses = Histogram("pause_seconds", "The pauses of an engine.", ["engine"], buckets=_SECONDS, **own)
        self._failures = Counter("failures", "The attempts that have failed.", ["kind"], **own)
        self._behind_since: float | None = None
        self._lag.set(math.nan)  # it is not known before the store has answered
        lag_seconds.set_function(lambda: seconds_since(self._behind_since))
        for kind in _KINDS_OF_FAILURE:  # or Prometheus would miss the first failure of each
            self._failures.labels(kind)

    def saw(self, lag: int, behind_since: float | None) -> None:
        self._contact.set(time.time())
        self._lag.set(lag)
        self._behind_since = behind_since

    def holds(self, version: int, step: int) -> None:
        self._version.set(version)
        self._step.set(step)

    def transferred(self, size: int) -> None:
        self._bytes.inc(size)

    def updated(self, seconds: Mapping[str, float]) -> None:
        self._updates.inc()
        for phase, length in seconds.items():
            self._phases.labels(phase).observe(length)

    def paused(self, engine: str, seconds: float) -> None:
        self._pauses.labels(engine).observe(seconds)

    def failed(self, kind: str) -> None:
        self._failures.labels(kind).inc()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def handle_error(self, *_: object) -> None:
        """A scraper that hangs up is no fault of the service."""


@contextlib.contextmanager
def serving(address: str, why_not_ready: WhyNotReady) -> Iterator[Metrics]:
    metrics, (host, port) = Metrics(), _parsed(address)

    class Routes(MetricsHandler):
        registry, timeout = metrics.registry, 30

        def do_GET(self) -> None:
            route = urlsplit(self.path).path
            if route == "/metrics":
                super().do_GET()
            elif route == "/healthz":
                self._answer(200, "alive")
            elif route == "/readyz":
                reason = _asked(why_not_ready)
                self._answer(503 if reason else 200, reason or "ready")
            else:
                self._answer(404, "the routes are /metrics, /healthz and /readyz")

        def _answer(self, status: int, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode(errors="replace"))

    class Server(_Server):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Routes)
    except OSError as error:
        raise SetupError(f"cannot serve metrics on {address}", detail=error.strerror) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="pulse-metrics", daemon=True).start()
        try:
            yield metrics
        finally:
            server.shutdown()


def _asked(why_not_ready: WhyNotReady) -> str | None:
    try:
        return why_not_ready()
    except (PulseError, OSError) as error:
        return str(error)


def _parsed(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise SetupError(f"{address!r} is not an address for metrics", hint="write it as 127.0.0.1:9400")
    return host.strip("[]"), int(port)
