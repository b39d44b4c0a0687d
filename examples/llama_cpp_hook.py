"""An --on-update hook that makes llama.cpp's server load the version that pulse has just pulled.

    llama-server --models-dir "$PWD/model"
    pulse pull URL model --follow --on-update 'python llama_cpp_hook.py http://127.0.0.1:8080 policy'

The server runs each model in a process of its own, so the hook ends that process and has a new one started.
It exits 0 only once the new one serves. If the server wants a key, put it in LLAMA_API_KEY.
With `pulse pull --in-place`, the server needs --no-mmap, or its weights change under running requests.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3


class HookError(Exception):
    pass


class Model:
    def __init__(self, url: str, name: str, timeout: float) -> None:
        self.url, self.name, self.timeout = url.rstrip("/"), name, timeout

    def reload(self) -> None:
        old = self.status()
        # A load that is under way is ended too: it may have opened the old file, or have died unnoticed.
        if old["value"] not in ("unloaded", "loading"):
            self.wait("running requests", self.is_drained)
        if old["value"] != "unloaded":
            self.ask("POST", "/models/unload", json={"model": self.name})
            self.wait("the old process to end", lambda: self.has_ended(old))
        try:
            self.ask("POST", "/models/load", json={"model": self.name})
        except HookError:
            if self.status()["value"] == "unloaded":  # or else a client's request has just started the load
                raise
        self.wait("the load", lambda: self.status()["value"] != "loading")
        new = self.status()
        if new["value"] not in ("loaded", "sleeping"):
            raise HookError(f"{self.name} did not load (exit code {new.get('exit_code')}); the server's log says why")

    def check_source(self, version: Path, dest: Path) -> None:
        arguments = self.status()["args"]
        file = Path(arguments[arguments.index("--model") + 1])
        if not (file.is_absolute() and file.resolve().is_relative_to(version.resolve()) and file.exists()):
            raise HookError(f"the server reads {file}, which is not of this version; start it with --models-dir {dest}")

    def status(self) -> Any:
        for model in self.ask("GET", "/models")["data"]:
            if model["id"] == self.name and "status" in model:
                return model["status"]
        raise HookError(f"the server has no model {self.name}; start it with --models-dir, after the first pull")

    def has_ended(self, old: Any) -> bool:
        """A client's request may start the next process at once. That one has another port in its arguments."""
        status = self.status()
        return status["value"] == "unloaded" or status["args"] != old["args"]

    def is_drained(self) -> bool:
        """It looks twice, since a slot is free a moment before its reply has left the server."""
        for _ in range(2):
            time.sleep(0.1)
            slots = self.ask("GET", "/slots", fields={"model": self.name, "autoload": "false"})
            if any(slot["is_processing"] for slot in slots):
                return False
        return True

    def wait(self, what: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self.timeout
        while not condition():
            if time.monotonic() > deadline:
                raise HookError(f"gave up waiting for {what} after {self.timeout:g} s")
            time.sleep(0.05)

    def ask(self, method: str, route: str, **request: Any) -> Any:
        key = os.environ.get("LLAMA_API_KEY", "").split(",")[0].strip()  # the server takes a list
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        reply = urllib3.request(method, self.url + route, headers=headers, timeout=60, retries=False, **request)
        if reply.status != 200:
            raise HookError(f"{route} answered {reply.status}: {reply.data[:300].decode(errors='replace')}")
        return reply.json()


def main() -> None:
    parser = argparse.ArgumentParser(description="Make llama-server load the version that pulse has pulled.")
    parser.add_argument("url", help="the server, such as http://127.0.0.1:8080")
    parser.add_argument("model", help="the name of the GGUF file, without .gguf")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each wait (default: 300)")
    options = parser.parse_args()
    if "PULSE_PATH" not in os.environ:
        parser.error("run this through `pulse pull --on-update`")
    version, dest = Path(os.environ["PULSE_PATH"]), Path(os.environ["PULSE_DEST"])
    model = Model(options.url, options.model, options.timeout)
    try:
        model.check_source(version, dest)
        model.reload()
        model.check_source(version, dest)  # DEST may have moved on meanwhile
    except (HookError, urllib3.exceptions.HTTPError) as error:
        sys.exit(f"llama.cpp: {error}")
    except (ValueError, LookupError, TypeError) as error:
        sys.exit(f"llama.cpp: the answer is not that of `llama-server --models-dir` ({type(error).__name__})")


if __name__ == "__main__":
    main()
