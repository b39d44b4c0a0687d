"""Hooks that drive stock vLLM and SGLang servers: pause, reload, set the version, read it back, resume."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import ClassVar
from urllib.parse import parse_qs, urlsplit

import tenacity

from pulse_cli.engines.changes import staged_changes
from pulse_cli.engines.client import Client
from pulse_cli.folders.hooks import Update
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.waiting import uninterrupted

_UNKNOWN = "unknown"


class Engine(ABC):
    modes: ClassVar[tuple[str, ...]]  # of pausing; the first is the default
    info_route: ClassVar[str]

    def __init__(self, kind: str, url: str, timeout: float) -> None:
        self._client, self._timeout = Client(url), timeout
        self.name = self.key = f"{kind}={self._client.url}"
        self._mode = parse_qs(urlsplit(url).query).get("mode", self.modes)[0]
        if self._mode not in self.modes:
            raise InputError(f"{kind} cannot pause with mode={self._mode}", hint=f"choose {', '.join(self.modes)}")

    def run(self, update: Update) -> None:
        label = str(update.identity.number)
        with self._staged(update, self._version()) as reload:
            try:
                self._pause()
                reload()
                if (found := self._version()) != label:
                    raise PulseError(f"it reports version {found} after loading {label}")
            finally:  # also after a pause whose answer was lost
                attempts, pause = tenacity.stop_after_attempt(3), tenacity.wait_fixed(0.2)
                with uninterrupted():
                    tenacity.Retrying(stop=attempts, wait=pause, reraise=True)(self._resume)

    def has_lapsed(self, update: Update) -> bool:
        try:
            return self._version() != str(update.identity.number)
        except PulseError:
            return True

    def _version(self) -> str:
        return str(self._client.get(self.info_route).get("weight_version"))

    @contextlib.contextmanager
    def _staged(self, update: Update, held: str) -> Iterator[Callable[[], None]]:
        """Whatever can be done before the pause. Gives what is left to do in it."""
        yield lambda: self._reload(update)

    @abstractmethod
    def _pause(self) -> None: ...

    @abstractmethod
    def _reload(self, update: Update) -> None:
        """Load the weights, and set the version."""

    @abstractmethod
    def _resume(self) -> None: ...


class Vllm(Engine):
    """Its routes need VLLM_SERVER_DEV_MODE=1."""

    modes, info_route = ("keep", "wait", "abort"), "/weight_info"

    def _pause(self) -> None:
        # The pause clears the prefix cache; the reload does not.
        self._client.post(f"/pause?mode={self._mode}&clear_cache=true", {}, self._timeout)

    def _reload(self, update: Update) -> None:
        self._call_workers(update, "reload_weights", weights_path=str(update.path))

    def _resume(self) -> None:
        self._client.post("/resume", {})

    def _call_workers(self, update: Update, method: str, **arguments: str) -> None:
        try:
            self._client.post("/collective_rpc", {"method": method, "kwargs": arguments}, self._timeout)
        except PulseError:
            with contextlib.suppress(PulseError):  # nothing rolls back, so the old label would lie
                self._client.post("/update_weight_version", {"new_version": _UNKNOWN})
            raise
        self._client.post("/update_weight_version", {"new_version": str(update.identity.number)})


class SparseVllm(Vllm):
    """A vLLM server that runs `vllm_worker.PulseWorker`."""

    @contextlib.contextmanager
    def _staged(self, update: Update, held: str) -> Iterator[Callable[[], None]]:
        with staged_changes(update, held) as changes:
            arguments = {"weights_path": str(update.path), "digest": update.digest, **changes}
            yield lambda: self._call_workers(update, "pulse_update", **arguments)


class Sglang(Engine):
    """Its `in_place` pause is left out: with it the cache cannot be flushed, and a failure is ambiguous."""

    modes, info_route = ("retract", "abort"), "/model_info"

    def _pause(self) -> None:
        self._client.post("/pause_generation", {"mode": self._mode}, self._timeout)

    def _reload(self, update: Update) -> None:
        request = {"model_path": str(update.path), "weight_version": str(update.identity.number), "flush_cache": True}
        answer = self._client.post("/update_weights_from_disk", request, self._timeout)
        if not answer.get("success"):
            raise PulseError("/update_weights_from_disk failed", detail=str(answer.get("message")))

    def _resume(self) -> None:
        self._client.post("/continue_generation", {})


_KINDS: dict[str, type[Engine]] = {"vllm": Vllm, "vllm-sparse": SparseVllm, "sglang": Sglang}


def engine_hook(spec: str, timeout: float) -> Engine:
    kind, _, url = spec.partition("=")
    with contextlib.suppress(ValueError):
        if kind in _KINDS and url.startswith(("http://", "https://")) and urlsplit(url).hostname:
            return _KINDS[kind](kind, url, timeout)
    raise InputError("an engine is KIND=http://host:port", hint=f"the kinds are {', '.join(_KINDS)}")
