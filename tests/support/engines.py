"""A local server with an engine's routes, and the model behind it. The routes are in the two files beside this."""

import contextlib
import http.server
import json
import threading
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
from safetensors.torch import load_file

from tests.support.servers import http_server


def weights_in(folder):
    return {
        name: value.clone() for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()
    }


class Model(torch.nn.Module):
    """As in both engines, the loader passes over a tensor that is missing, and fails at a wrong shape."""

    def __init__(self, folder):
        super().__init__()
        self.weights = {name: torch.nn.Parameter(w, requires_grad=False) for name, w in weights_in(folder).items()}
        self.held = torch.nn.ParameterList(self.weights.values())

    def load_weights(self, weights):
        for name, tensor in weights:
            assert self.weights[name].shape == tensor.shape, f"{name} has another shape"
            self.weights[name].data.copy_(tensor)


class StandIn:
    """`failing` maps a route to a status that it answers with. `before` maps one to a function that runs first."""

    def __init__(self, folder):
        self.calls, self.failing, self.before, self.is_blind, self.is_down = [], {}, {}, False, False
        self.lock = threading.Lock()  # an engine does one thing at a time
        self.restart(folder)

    def restart(self, folder=None):
        self.folder = str(Path(folder).absolute()) if folder else self.folder
        self.model, self.version, self.is_paused, self.is_wrecked = Model(self.folder), "default", False, False

    @property
    def weights(self):
        return {name: parameter.data for name, parameter in self.model.weights.items()}

    def answer(self, route, body, key):
        """Gives a status, and JSON or text."""
        raise NotImplementedError


@contextlib.contextmanager
def serving(engine):
    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            url = urlsplit(self.path)
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            if engine.is_down:
                return
            engine.calls.append(url.path)
            engine.before.get(url.path, lambda: None)()
            key = self.headers.get("Authorization", "").removeprefix("Bearer ")
            with engine.lock:
                if url.path in engine.failing:
                    status, answer = engine.failing[url.path], {"error": {"message": "no"}}
                else:
                    status, answer = engine.answer(url.path, body | dict(parse_qsl(url.query)), key)
            with contextlib.suppress(ConnectionError):  # the follower was killed
                self.send_response(status)
                self.end_headers()
                self.wfile.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    with http_server(Handler) as port:
        engine.url = f"http://127.0.0.1:{port}"
        yield engine
