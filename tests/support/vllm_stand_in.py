"""vLLM's routes, failing as the real ones do in `make test-engines`."""

import time
from collections import Counter
from pathlib import Path

import xxhash

from pulse_cli.engines.vllm_worker import PulseWorker
from tests.support.engines import StandIn, weights_in
from tests.support.models import bits


class Worker:
    def __init__(self, engine):
        self.engine = engine

    def get_model(self):
        return self.engine.model

    def reload_weights(self, weights_path, is_checkpoint_format=True):
        engine = self.engine
        if not is_checkpoint_format:
            for name, tensor in self.read(weights_path).items():
                engine.weights[name].copy_(tensor)
            return
        engine.calls.append("reload")
        was_wrecked, engine.is_wrecked = engine.is_wrecked, True  # and a good reload does not mend it
        weights = self.read(weights_path)
        engine.before.get("reload", lambda: None)()
        engine.model.load_weights(weights.items())
        engine.is_wrecked = was_wrecked

    def sleep(self, level):
        if level == 2:  # it gives up the weights' memory, and keeps no copy
            for tensor in self.engine.weights.values():
                tensor.zero_()

    def wake_up(self, tags=None):
        pass

    def read(self, path):
        if self.engine.is_blind or not Path(path).is_dir():
            raise ValueError("Repo id must be in the form 'repo_name' or 'namespace/repo_name'")
        if not any(Path(path).glob("*.safetensors")):
            raise RuntimeError(f"Cannot find any model weights with `{path}`")
        return weights_in(path)


class ExtendedWorker(Worker, PulseWorker):
    def pulse_sees(self, weights_path, digest):
        return super().pulse_sees("/nowhere" if self.engine.is_blind else weights_path, digest)


class VllmStandIn(StandIn):
    """With several `workers`, each failed call puts their answers further out of step."""

    RESUME, has_extension, takes_adapters, workers = "/resume", True, True, 1
    release, config, has_gauges, is_asleep = "0.32.0", None, True, False

    def restart(self, folder=None):
        super().restart(folder)
        self.worker = (ExtendedWorker if self.has_extension else Worker)(self)
        self.started = time.time() - 1  # the real one is up to a second early
        self.requests, self.adapters, self.failed_calls = Counter(), {}, 0

    def reload_behind_our_back(self, folder, **options):
        arguments = {"weights_path": str(folder), **options}
        self.answer("/collective_rpc", {"method": "reload_weights", "kwargs": arguments}, "")

    def answer(self, route, body, key):
        status, answer = self.answer_uncounted(route, body)
        self.requests[route, status // 100] += 1
        return status, answer

    def answer_uncounted(self, route, body):
        match route:
            case "/pause" | "/resume":
                self.is_paused = route == "/pause"
                return 200, {"status": "ok"}
            case "/sleep":
                self.is_paused = self.is_asleep = True
                return self.call_worker("sleep", {"level": int(body["level"])})
            case "/version":
                return 200, {"version": self.release}
            case "/wake_up":
                self.is_paused = self.is_asleep = False
                return self.call_worker("wake_up", {})
            case "/is_paused":
                return 200, {"is_paused": self.is_paused}
            case "/weight_info":
                return 200, {"weight_version": self.version}
            case "/update_weight_version":
                self.version = body["new_version"]
                return 200, {"success": True}
            case "/collective_rpc":
                return self.call_worker(body["method"], body.get("kwargs", {}))
            case "/weight_checker":
                return 200, {"checksums": {name: xxhash.xxh64_hexdigest(b) for name, b in bits(self.weights).items()}}
            case "/v1/models":
                adapters = [{"id": name, "root": path, "parent": "base"} for name, (path, _) in self.adapters.items()]
                return 200, {"data": [{"id": "base", "root": self.folder, "parent": None}, *adapters]}
            case "/v1/load_lora_adapter" if self.takes_adapters:
                return self.load_adapter(body["lora_name"], body["lora_path"], body.get("load_inplace"))
            case "/v1/unload_lora_adapter" if self.adapters.pop(body["lora_name"], None):
                return 200, "Success"
            case "/server_info":
                extension = "pulse_cli.engines.vllm_worker.PulseWorker" if self.has_extension else ""
                parallel = {"worker_extension_cls": extension, "world_size": self.workers}
                return 200, {"vllm_config": {"parallel_config": parallel} | (self.config or {})}
            case "/metrics/":
                counts = [
                    f'http_requests_total{{handler="{route}",method="POST",status="{status}xx"}} {count:.1f}'
                    for (route, status), count in self.requests.items()
                ]
                gauge = f'vllm:engine_sleep_state{{engine="0",sleep_state="awake"}} {1.0 - self.is_asleep}'
                counts += [gauge] * self.has_gauges
                return 200, "\n".join([f"process_start_time_seconds {self.started}", *counts, ""])
        return 404, {"detail": "Not Found"}

    def call_worker(self, method, arguments):
        try:
            if not hasattr(self.worker, method):
                raise NotImplementedError(f"Method {method!r} is not implemented.")
            return 200, {"results": [getattr(self.worker, method)(**arguments)]}
        except Exception as error:
            return 500, self.failure("collective_rpc", error)

    def load_adapter(self, name, path, may_replace):
        if name in self.adapters and not may_replace:
            return 400, {"error": {"message": f"The lora adapter '{name}' has already been loaded."}}
        if self.is_blind or not Path(path).is_dir():
            return 404, self.failure("add_lora", f"Loading lora {name} failed: No adapter found for {path}")
        self.adapters[name] = path, weights_in(path)
        return 200, "Success"

    def failure(self, call, error):
        self.failed_calls += 1
        return {"error": {"message": f"Call to {call} method failed: Worker failed with error '{error}'"}}
