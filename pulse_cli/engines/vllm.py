"""vLLM's routes, which need VLLM_SERVER_DEV_MODE=1.

With several ranks, vLLM stops reading their answers at the first failure, and from then on takes each of the
others' answers for that of the next call. So a call that has failed in the ranks is never repeated.
"""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any

from pulse_cli import disk, staging
from pulse_cli.checkpoints.configs import ADAPTER_CONFIG, base_alteration, parsed_config
from pulse_cli.engines.client import QUICK, Client, RequestError
from pulse_cli.engines.outlines import Outline
from pulse_cli.engines.server import AsleepError, Condition, NeedsRestartError, Server
from pulse_cli.engines.vllm_setup import Setup
from pulse_cli.folders.hooks import Update
from pulse_cli.formats.errors import PulseError
from pulse_cli.waiting import patience, wait_until

EXTENSION = "--worker-extension-cls pulse_cli.engines.vllm_worker.PulseWorker"
ASLEEP, PREPARING = "asleep", "preparing"  # what a worker may answer

_START = re.compile(r"^process_start_time_seconds (\S+)$", re.MULTILINE)
_AWAKE = re.compile(r'^vllm:engine_sleep_state\{[^}]*sleep_state="awake"[^}]*\} (\S+)$', re.MULTILINE)
_LOADS = re.compile(
    r'^http_requests_total\{[^}]*handler="/(?:collective_rpc|wake_up|\w*update_weights|\w*_weight_update)"'
    r"[^}]*\} (\S+)$",
    re.MULTILINE,
)
_FIRST_INFO = 180.0  # seconds; the server lists its packages for the first answer, which takes long on a busy machine
_NO_TENSORS = (8).to_bytes(8, "little") + b"{}".ljust(8)
_NO_SUCH_FOLDER = ("Repo id must be", "No adapter found")  # it takes such a path for a name on the hub


class Vllm(Server):
    """It does not say which files it has loaded. But it counts the requests that can load any, and that is the mark."""

    modes = ("keep", "wait", "abort")
    _life: str | None = None
    _sees_dest_in: str | None = None  # a life
    _loads_before: int | None = None
    _known_setup: tuple[str | None, Setup] | None = None  # in a life

    def condition(self) -> Condition:
        try:
            label = str(self._client.get("/weight_info").get("weight_version"))
        except RequestError as error:
            if error.status == 404:
                raise PulseError(str(error), detail="start the server with VLLM_SERVER_DEV_MODE=1") from None
            raise
        metrics = self._metrics()
        self._life = life = found[1] if (found := _START.search(metrics)) else None
        is_paused = bool(self._client.get("/is_paused").get("is_paused"))
        started = float(life) + 1 if life else None  # it counts from the boot, whose time is rounded down to a second
        mark, failures = self._mark(metrics), _count_of_loads(metrics, "5xx") or 0
        is_asleep = ASLEEP in str(mark) or (is_paused and _is_asleep(metrics))
        return Condition(label, mark, life, started, is_paused, failures, is_asleep=is_asleep)

    def start_folder(self) -> str | None:
        return next((model.get("root") or "" for model in self._models() if not model.get("parent")), "")

    def check_can_load(self, update: Update) -> None:
        """Have it load a file without tensors. In the kernels' format, a reload touches only what it is given."""
        self._setup().check()
        self._setup().check_reloads_by_itself(self.outline(update).config)
        if self._life and self._life == self._sees_dest_in:
            return
        disk.ensure_folder(probe := update.hooks.absolute() / "probe")
        if not (file := probe / "nothing.safetensors").exists():
            staging.replace_file(file, _NO_TENSORS)
        with self._paused_if_a_reset_could_hurt(update), self._checking(update):
            self._call_ranks("reload_weights", weights_path=str(probe), is_checkpoint_format=False)
        self._sees_dest_in = self._life

    def pause(self) -> None:
        # The pause clears the prefix cache; the reload does not.
        self._client.post(f"/pause?mode={self._mode}&clear_cache=true", {}, self._timeout)

    def reload(self, update: Update) -> None:
        if _is_asleep(metrics := self._metrics()):
            raise AsleepError
        self._loads_before = _count_of_loads(metrics)
        self._call_ranks("reload_weights", weights_path=str(update.path))

    def own_mark(self, update: Update) -> str | None:
        return None if self._loads_before is None else f"{self._loads_before + 1} loads"

    def checksums(self) -> dict[str, Any]:
        return dict(self._client.post("/weight_checker", {"action": "checksum"}, self._timeout).get("checksums", {}))

    def check_whole(self) -> None:
        self.checksums()  # a failed reload may leave parameters without memory, which cannot be hashed

    def set_label(self, label: str) -> None:
        self._client.post("/update_weight_version", {"new_version": label})

    def resume(self) -> None:
        self._client.post("/resume", {})
        with contextlib.suppress(RequestError):  # its answer comes after the step that recomputes the running requests
            self._client.get("/is_paused")

    def _mark(self, metrics: str) -> str | None:
        return None if (count := _count_of_loads(metrics)) is None else f"{count} loads"

    def _setup(self) -> Setup:
        if not self._life or not self._known_setup or self._known_setup[0] != self._life:
            config = self._client.get("/server_info?config_format=json", _FIRST_INFO).get("vllm_config", {})
            self._known_setup = self._life, Setup(config, str(self._client.get("/version").get("version")))
        return self._known_setup[1]

    def _metrics(self) -> str:
        with contextlib.suppress(RequestError):
            return self._client.text("GET", "/metrics/")
        return ""

    @contextlib.contextmanager
    def _checking(self, update: Update) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            is_blind = any(words in str(error) for words in _NO_SUCH_FOLDER)
            refusal = self._cannot_see(update) if is_blind else error
            if "Worker failed" in str(error) and self._setup().get("parallel_config.world_size") != 1:
                raise NeedsRestartError(str(refusal), detail="restart the server once that is mended") from None
            raise refusal from None

    @contextlib.contextmanager
    def _paused_if_a_reset_could_hurt(self, update: Update) -> Iterator[None]:
        """Even an empty reload drops the ranks' adapters and encoded images, which running requests may need."""
        has_encoder = any(key.endswith(("vision_config", "audio_config")) for key in self.outline(update).config)
        has_adapters = any(model.get("parent") for model in self._models())
        if not (has_encoder or has_adapters) or self._client.get("/is_paused").get("is_paused"):
            yield
            return
        try:
            self.pause()
            yield
        finally:
            self.resume()

    def _models(self) -> list[dict[str, Any]]:
        return list(self._client.get("/v1/models").get("data", []))

    def _call_ranks(self, method: str, timeout: float | None = None, /, **arguments: object) -> list[Any]:
        request = {"method": method, "kwargs": arguments}
        return list(self._client.post("/collective_rpc", request, timeout or self._timeout).get("results", []))


def _is_asleep(metrics: str) -> bool | None:
    """A sleeping server is paused too. Only this gauge tells them apart, and --disable-log-stats removes it."""
    awake = _AWAKE.findall(metrics)
    return not all(map(float, awake)) if awake else None


def _count_of_loads(metrics: str, status: str = "") -> int | None:
    counts = [found[1] for found in _LOADS.finditer(metrics) if status in found[0]]
    return round(sum(map(float, counts))) if counts or "http_requests_total" in metrics else None


class SparseVllm(Vllm):
    """A vLLM server that runs `vllm_worker.PulseWorker`. Its mark is the digest that the ranks hold."""

    _lacks_it_in: str | None = None  # a life

    def check_can_load(self, update: Update) -> None:
        self._setup().check()
        if not self._life or self._life != self._sees_dest_in:
            if not all(answer["sees"] for answer in self._call_ranks("pulse_sees", **self._arguments(update))):
                raise self._cannot_see(update)
            self._sees_dest_in = self._life

    def prepare(self, update: Update) -> str | None:
        if self._setup().has_draft_in_the_checkpoint:
            return "only a full reload renews the draft model"
        answers = self._call_ranks("pulse_prepare", changes_path=str(update.changes), **self._arguments(update))

        def is_prepared() -> bool:
            answers[:] = self._call_ranks("pulse_prepared")
            return PREPARING not in answers

        with patience(self._timeout):
            wait_until(is_prepared, "the workers to take the changes", logging.INFO)
        return next(filter(None, answers), None)

    def commit(self, update: Update) -> str | None:
        return self._write("pulse_commit", update)

    def reload(self, update: Update) -> None:
        self._write("pulse_update", update)

    def own_mark(self, update: Update) -> str:
        return update.digest

    def _write(self, method: str, update: Update) -> str | None:
        if ASLEEP in (answers := self._call_ranks(method, **self._arguments(update))):
            raise AsleepError
        return next(filter(None, answers), None)

    def _mark(self, metrics: str) -> str:
        # The server is asked first, and its ranks only once, since each failed call puts them out of step.
        is_known_to_lack = self._life is not None and self._life == self._lacks_it_in
        if not is_known_to_lack and self._setup().get("parallel_config.worker_extension_cls"):
            try:
                return " ".join(sorted(set(map(str, self._call_ranks("pulse_digest", QUICK)))))
            except RequestError as error:
                if "'pulse_digest'" not in str(error):  # someone else's extension
                    raise
        self._lacks_it_in = self._life
        raise PulseError("the server lacks pulse's worker extension", detail=f"start it with {EXTENSION}")

    def _arguments(self, update: Update) -> dict[str, str]:
        return {"weights_path": str(update.path), "digest": update.digest}


class VllmAdapter(Vllm):
    """One LoRA adapter of a server. The base, and the label that describes it, stay as they are."""

    whole_update, survives_a_failed_reload = "adapter", True

    def __init__(self, client: Client, mode: str, timeout: float, name: str) -> None:
        super().__init__(client, mode, timeout)
        self._name, self._path = name, ""

    def condition(self) -> Condition:
        return super().condition()._replace(label=None, mark=self._loaded_from() or "not loaded")

    def start_folder(self) -> None:
        return None

    def outline(self, update: Update) -> Outline:
        return Outline({}, {})  # each adapter brings its own

    def check_can_load(self, update: Update) -> None:
        if alteration := base_alteration(parsed_config((update.path / ADAPTER_CONFIG).read_bytes())):
            raise PulseError(
                f"this adapter needs a base that {alteration} has altered, and vLLM does not alter its own",
                hint="publish it merged; or serve the altered base, and set init_lora_weights to true in its config",
            )
        trial = f"{self._name}.pulse-trial"
        with self._checking(update):
            try:
                self._load(trial, str(update.path), load_inplace=True)  # a kill may have left one
            except RequestError as error:
                if error.status == 404 and not any(words in str(error) for words in _NO_SUCH_FOLDER):
                    advice = "start the server with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
                    raise PulseError(str(error), detail=advice) from None
                raise
        self._unload(trial)

    def prepare(self, update: Update) -> str:
        return "the version is a LoRA adapter"

    def reload(self, update: Update) -> None:
        """Not with `load_inplace`: vLLM would read the files again at every step, for old requests the old ones."""
        if old := self._loaded_from():
            self._unload(self._name)
        # The prefix cache tells adapters apart by how their path is spelt, and requests for the old one may go on.
        self._path = f"{update.path}/" if old == str(update.path) else str(update.path)
        self._load(self._name, self._path)

    def own_mark(self, update: Update) -> str:
        return self._path

    def check_whole(self) -> None:
        pass

    def set_label(self, label: str) -> None:
        pass

    def _loaded_from(self) -> str | None:
        return next((model.get("root") for model in self._models() if model.get("id") == self._name), None)

    def _load(self, name: str, path: str, **options: bool) -> None:
        request = {"lora_name": name, "lora_path": path, **options}
        self._client.text("POST", "/v1/load_lora_adapter", request, self._timeout)

    def _unload(self, name: str) -> None:
        self._client.text("POST", "/v1/unload_lora_adapter", {"lora_name": name})
