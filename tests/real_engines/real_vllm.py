"""A real vLLM on the CPU, from the environment that install.sh makes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import urllib3

HERE = Path(__file__).parent
TREE = HERE.parents[1]
ENVIRONMENT = Path(os.environ.get("PULSE_ENGINES_VENV", TREE / ".venv-engines"))
PROMPT = list(range(3, 203))  # longer than a block of the prefix cache

_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCH_COMPILE_DISABLE": "1",  # or the first request waits for a C++ compiler
}
_FLAGS = (
    "--host 127.0.0.1 --served-model-name base --skip-tokenizer-init --dtype bfloat16 --enforce-eager "
    "--max-model-len 512 --max-num-seqs 4 --max-num-batched-tokens 512 --kv-cache-memory-bytes 200M "
    "--gpu-memory-utilization 0.1"
)


class RealVllm:
    """It starts in the background. `worker` is a class of cpu_workers.py, or None for the back end as it comes."""

    _unset = ()

    def __init__(self, folder, log, *flags, worker="PulseWorker"):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        self.spec = f"{'vllm-sparse' if worker == 'PulseWorker' else 'vllm'}={self.url}"
        self._flags = [*_FLAGS.split(), "--port", str(port), *flags]
        self._flags += ["--worker-extension-cls", f"cpu_workers.{worker}"] if worker else []
        self._variables = os.environ | _VARIABLES | {"PYTHONPATH": f"{TREE}:{HERE}"}
        for name in ("PYTHONDONTWRITEBYTECODE", *self._unset):
            self._variables.pop(name, None)
        self.start(folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def start(self, folder):
        command = [
            ENVIRONMENT / "bin/vllm",
            "serve",
            folder if "://" in str(folder) else Path(folder).absolute(),
            *self._flags,
        ]
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                command, env=self._variables, cwd=self.log.parent, stdout=log, stderr=log, process_group=0
            )

    @property
    def pid(self):
        return self._process.pid

    def restart(self, folder):
        self.__exit__()
        self.start(folder)
        self.wait()

    def wait(self):
        deadline = time.monotonic() + 900
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                self.ask("/health")
                return self
            time.sleep(0.2)
        raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-4000:]}")

    def ask(self, route, body=None):
        response = urllib3.request("GET" if body is None else "POST", self.url + route, json=body, timeout=300)
        assert response.status == 200, response.data
        return response.json() if response.data.startswith(b"{") else response.data.decode()

    def complete(self, tokens, model="base"):
        request = {"model": model, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return self.ask("/v1/completions", request | {"logprobs": 5, "return_tokens_as_token_ids": True})

    def logprobs(self, model="base"):
        """The first request fills the prefix cache, or finds it stale; the second always reads it."""
        return [self.complete(4, model)["choices"][0]["logprobs"]["top_logprobs"] for _ in range(2)][1]

    def reload(self, folder):
        """By vLLM's own means, and keeping the label."""
        self.ask("/pause?mode=keep&clear_cache=true", {})
        arguments = {"weights_path": str(Path(folder).absolute())}
        self.ask("/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
        self.ask("/resume", {})

    @property
    def is_paused(self):
        return self.ask("/is_paused")["is_paused"]

    @property
    def label(self):
        return self.ask("/weight_info")["weight_version"]


class FollowingVllm(RealVllm):
    """`vllm serve URL --load-format pulse`, with no development routes. `settings` go into its extra config."""

    _unset = ("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")

    def __init__(self, url, log, *flags, worker="PlainWorker", **settings):
        own = ["--load-format", "pulse", "--model-loader-extra-config", json.dumps(settings)]
        super().__init__(url, log, *own, *flags, worker=worker)

    def request(self, tokens, prompt=PROMPT, **more):
        body = {"model": "base", "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | more
        return urllib3.request("POST", f"{self.url}/v1/completions", json=body, timeout=300, preload_content=False)

    @property
    def step(self):
        """The one that answers a request now."""
        (response := self.request(1)).read()
        return int(response.headers["x-pulse-step"])
