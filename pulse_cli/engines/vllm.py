"""vLLM's routes, which need VLLM_SERVER_DEV_MODE=1."""

import contextlib
import re
from typing import Any

from pulse_cli.engines.client import QUICK, Client, RequestError
from pulse_cli.engines.outlines import Outline
from pulse_cli.engines.server import Condition, Server
from pulse_cli.folders.hooks import Update
from pulse_cli.formats.errors import PulseError

EXTENSION = "--worker-extension-cls pulse_cli.engines.vllm_worker.PulseWorker"

_START = re.compile(r"^process_start_time_seconds (\S+)$", re.MULTILINE)
_LOADS = re.compile(
    r'^http_requests_total\{[^}]*handler="/(?:collective_rpc|\w*update_weights|\w*_weight_update)"[^}]*\} (\S+)$',
    re.MULTILINE,
)


class Vllm(Server):
    """It does not say which files it has loaded. But it counts the requests that can load any, and that is the mark."""

    modes = ("keep", "wait", "abort")

    def condition(self) -> Condition:
        try:
            label = str(self._client.get("/weight_info").get("weight_version"))
        except RequestError as error:
            if error.status == 404:
                raise PulseError(str(error), detail="start the server with VLLM_SERVER_DEV_MODE=1") from None
            raise
        metrics = ""
        with contextlib.suppress(RequestError):
            metrics = self._client.text("GET", "/metrics/")
        started = float(found[1]) if (found := _START.search(metrics)) else None
        is_paused = bool(self._client.get("/is_paused").get("is_paused"))
        return Condition(label, self._mark(metrics), found and found[1], started, is_paused)

    def start_folder(self) -> str | None:
        return next((model.get("root") for model in self._models() if not model.get("parent")), None)

    def check_can_load(self, update: Update) -> None:
        pass

    def pause(self) -> None:
        # The pause clears the prefix cache; the reload does not.
        self._client.post(f"/pause?mode={self._mode}&clear_cache=true", {}, self._timeout)

    def reload(self, update: Update) -> None:
        self._call_workers("reload_weights", weights_path=str(update.path))

    def checksums(self) -> dict[str, Any]:
        return dict(self._client.post("/weight_checker", {"action": "checksum"}, self._timeout).get("checksums", {}))

    def check_whole(self) -> None:
        self.checksums()  # a failed reload leaves parameters without memory, which cannot be hashed

    def set_label(self, label: str) -> None:
        self._client.post("/update_weight_version", {"new_version": label})

    def resume(self) -> None:
        self._client.post("/resume", {})

    def _mark(self, metrics: str) -> str | None:
        return f"{sum(map(float, counts)):.0f} loads" if (counts := _LOADS.findall(metrics)) else None

    def _models(self) -> list[dict[str, Any]]:
        return list(self._client.get("/v1/models").get("data", []))

    def _call_workers(self, method: str, timeout: float | None = None, /, **arguments: str) -> list[Any]:
        request = {"method": method, "kwargs": arguments}
        return list(self._client.post("/collective_rpc", request, timeout or self._timeout).get("results", []))


class SparseVllm(Vllm):
    """A vLLM server that runs `vllm_worker.PulseWorker`. Its mark is the digest that the workers hold."""

    def check_can_load(self, update: Update) -> None:
        if not all(answer["sees"] for answer in self._call_workers("pulse_sees", **self._arguments(update))):
            raise self._cannot_see(update)

    def prepare(self, update: Update) -> str | None:
        answers = self._call_workers("pulse_prepare", changes_path=str(update.changes), **self._arguments(update))
        return next(filter(None, answers), None)

    def commit(self, update: Update) -> str | None:
        return next(filter(None, self._call_workers("pulse_commit", **self._arguments(update))), None)

    def reload(self, update: Update) -> None:
        self._call_workers("pulse_update", **self._arguments(update))

    def _mark(self, metrics: str) -> str:
        try:
            return " ".join(sorted(set(map(str, self._call_workers("pulse_digest", QUICK)))))
        except RequestError as error:
            if error.status == 500 and "not implemented" in str(error):
                raise PulseError(
                    "the server lacks pulse's worker extension", detail=f"start it with {EXTENSION}"
                ) from None
            raise

    def _arguments(self, update: Update) -> dict[str, str]:
        return {"weights_path": str(update.path), "digest": update.digest}


class VllmAdapter(Vllm):
    """One LoRA adapter of a server. The base, and the label that describes it, stay as they are."""

    whole_update, survives_a_failed_reload = "adapter", True

    def __init__(self, client: Client, mode: str, timeout: float, name: str) -> None:
        super().__init__(client, mode, timeout)
        self._name = name

    def condition(self) -> Condition:
        path = next((model.get("root") for model in self._models() if model.get("id") == self._name), None)
        return super().condition()._replace(label=None, mark=path or "not loaded")

    def start_folder(self) -> None:
        return None

    def outline(self, update: Update) -> Outline:
        return Outline({}, {})  # each adapter brings its own

    def prepare(self, update: Update) -> str:
        return "the version is a LoRA adapter"

    def reload(self, update: Update) -> None:
        request = {"lora_name": self._name, "lora_path": str(update.path), "load_inplace": True}
        self._client.text("POST", "/v1/load_lora_adapter", request, self._timeout)

    def check_whole(self) -> None:
        pass

    def set_label(self, label: str) -> None:
        pass
