"""Local servers that keep the HTTP contracts of vLLM and SGLang, with their failures."""

import contextlib
import http.server
import json
from pathlib import Path

from safetensors.torch import load_file

from pulse_cli.engines.vllm_worker import PulseWorker
from tests.support.servers import http_server


def weights_in(folder):
    return {
        name: value.clone() for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()
    }


class Engine(PulseWorker):
    def __init__(self):
        self.calls, self.failing, self.key = [], set(), None
        self.restart()

    def restart(self):
        self.weights, self.version, self.is_paused, self._pulse_digest = {}, "default", False, None

    def reload_weights(self, weights_path):
        self.calls.append("reload")
        self.weights = weights_in(weights_path)

    def get_model(self):
        return self

    def parameters(self):
        return iter(self.weights.values())

    def answer(self, route, body):
        self.calls.append(route)
        if route in self.failing:
            is_sglang = route == "/update_weights_from_disk"
            return (400, {"success": False, "message": "no"}) if is_sglang else (500, {"error": {"message": "no"}})
        match route:
            case "/pause" | "/pause_generation" | "/resume" | "/continue_generation":
                self.is_paused = route.startswith("/pause")
                return 200, {"status": "ok"}
            case "/weight_info" | "/model_info":
                return 200, {"weight_version": self.version}
            case "/collective_rpc" if self.is_paused:
                return 200, {"results": [getattr(self, body["method"])(**body["kwargs"])]}
            case "/update_weight_version":
                self.version = body["new_version"]
                return 200, {"success": True}
            case "/update_weights_from_disk" if self.is_paused and body["flush_cache"]:
                self.reload_weights(body["model_path"])
                self.version = body["weight_version"]
                return 200, {"success": True, "message": "", "num_paused_requests": 0}
        return 404, {"detail": "Not Found"}


@contextlib.contextmanager
def serving_engine():
    engine = Engine()

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            is_allowed = engine.key is None or self.headers["Authorization"] == f"Bearer {engine.key}"
            status, answer = engine.answer(self.path.partition("?")[0], body) if is_allowed else (401, {})
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST = respond

    with http_server(Handler) as port:
        engine.url = f"http://127.0.0.1:{port}"
        yield engine
