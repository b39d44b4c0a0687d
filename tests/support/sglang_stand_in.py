"""SGLang's routes, failing as its source says. `make test-engines` checks the rules here against that source."""

import base64
import pickle
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import xxhash

from pulse_cli.engines import sglang_worker
from pulse_cli.engines.sglang import LOADER
from tests.support.engines import StandIn, weights_in
from tests.support.models import bits

ADMIN_KEY = "dummy-admin-key"
OPEN_ROUTES, READING_ROUTES = ("/ready", "/metrics/"), ("/model_info", "/server_info")

# What pulse's worker imports from SGLang, for a single rank.
_LOADER = SimpleNamespace(
    load_weights_only=lambda model, weights, device, validate_complete: model.load_weights(weights)
)
_GROUP = SimpleNamespace(control_request_all_gather_object=lambda answer: [answer])
sys.modules.setdefault("sglang.srt.model_loader.loader", SimpleNamespace(DefaultModelLoader=_LOADER))
sys.modules.setdefault("sglang.srt.distributed.communication_op", _GROUP)


def refusal(route, key, api_key, admin_key):
    """The status with which the server turns this key away, if it does."""
    if route in OPEN_ROUTES:
        return None
    if route in READING_ROUTES:
        return 401 if api_key and key != api_key else None
    return 403 if not admin_key else 401 if key != admin_key else None


def outcome(success, message=""):
    return 200 if success else 400, {"success": success, "message": message}


class SglangStandIn(StandIn):
    """`after_loading` is what the engine does to a model at the end of a load, such as repacking it."""

    RESUME, api_key, admin_key = "/continue_generation", None, ADMIN_KEY

    def __init__(self, folder):
        self.settings = {"custom_weight_loader": [LOADER], "enable_metrics": True, "nnodes": 1, "tp_size": 1}
        self.after_loading = lambda: None
        super().__init__(folder)

    def restart(self, folder=None):
        super().restart(folder)
        self.path, self.startup_time, self.load_times = self.folder, {"tokenizer_e2e": time.perf_counter()}, {}
        self.is_in_session = self.has_stale_cache = self.has_aborted = False
        load_weights = self.model.load_weights

        def counted(weights):
            self.calls.append("reload")
            self.is_wrecked = True
            self.before.get("reload", lambda: None)()
            load_weights(weights)
            self.is_wrecked = False

        self.model.load_weights = counted

    def reload_behind_our_back(self, folder):
        self.answer("/update_weights_from_disk", {"model_path": str(folder)}, self.admin_key)

    def answer(self, route, body, key):
        if status := refusal(route, key, self.api_key, self.admin_key):
            return status, {"error": "Unauthorized" if status == 401 else "there is no admin key"}
        match route:
            case "/ready":
                return 503 if self.is_paused else 200, ""
            case "/model_info":
                return 200, {"model_path": self.path, "weight_version": self.version}
            case "/server_info":
                return 200, self.settings | {"model_path": self.folder, "startup_time": self.startup_time}
            case "/metrics/" if self.settings["enable_metrics"]:
                gauge = "sglang:weight_load_duration_seconds"
                return 200, "".join(f'{gauge}{{source="{kind}"}} {took}\n' for kind, took in self.load_times.items())
            case "/pause_generation" | "/continue_generation":
                self.is_paused = route == "/pause_generation"
                return 200, {"status": "ok"}
            case "/update_weight_version":
                self.version = body["new_version"]
                self.has_aborted |= body.get("abort_all_requests", True)
                return outcome(True)
            case "/update_weights_from_disk":
                return self.load_from_disk(body)
            case "/begin_weight_update" | "/end_weight_update":
                return self.set_session(route == "/begin_weight_update")
            case "/update_weights_from_tensor":
                return self.load_from_tensors(body)
            case "/get_weights_by_name":
                numbers = getattr(self.model, "get_weights_by_name", lambda *_, **__: None)(
                    body["name"], 100, tp_size=1
                )
                return (200, numbers) if numbers else (400, {"error": {"message": "no such parameter"}})
            case "/weights_checker":
                checksums = {name: xxhash.xxh64_hexdigest(b) for name, b in bits(self.weights).items()}
                return 200, {"success": True, "ranks": [{"checksums": checksums}]}
        return 404, {"detail": "Not Found"}

    def load_from_disk(self, body):
        folder, self.load_times["disk"] = Path(body["model_path"]), time.perf_counter()
        if self.is_blind or not folder.is_dir():
            return outcome(False, "Failed to get weights iterator: Repo id must be in the form 'repo_name'.")
        if not (weights := weights_in(folder)):
            return outcome(False, f"Failed to get weights iterator: Cannot find any model weights with `{folder}`.")
        try:
            self.model.load_weights(weights.items())
        except Exception as error:
            return outcome(False, f"Failed to update weights: {error}. Rollback failed.")
        self.after_loading()
        self.path, self.has_stale_cache = str(folder), not body.get("flush_cache", True)
        return outcome(True)

    def set_session(self, is_open):
        if is_open == self.is_in_session:
            return outcome(False, "a session is already open" if is_open else "no session is open")
        self.is_in_session = is_open
        if not is_open:
            self.after_loading()
        return outcome(True)

    def load_from_tensors(self, body):
        if len(body["serialized_named_tensors"]) != self.settings["tp_size"] or not self.is_in_session:
            return outcome(False, "it takes an open session, and one payload for each rank")
        self.load_times["tensor"] = time.perf_counter()
        try:
            named_tensors = pickle.loads(base64.b64decode(body["serialized_named_tensors"][0]))
            if body["load_format"] not in self.settings["custom_weight_loader"]:
                raise NotImplementedError(body["load_format"])
            sglang_worker.load(self.model, [(name, tensor.to("cpu")) for name, tensor in named_tensors])
        except Exception:
            self.is_down = True  # nothing in the scheduler catches it
            raise
        self.has_stale_cache = not body.get("flush_cache", True)
        return outcome(True)
