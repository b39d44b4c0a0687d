"""From `KIND=URL` to a hook."""

import contextlib
import threading
from collections.abc import Iterable
from urllib.parse import parse_qsl, urlencode, urlsplit

from pulse_cli.engines.client import Client
from pulse_cli.engines.hook import EngineHook
from pulse_cli.engines.server import Server
from pulse_cli.engines.sglang import Sglang, SparseSglang
from pulse_cli.engines.vllm import SparseVllm, Vllm, VllmAdapter
from pulse_cli.folders.hooks import Update
from pulse_cli.formats.errors import InputError, PulseError
from pulse_cli.formats.wording import option

_KINDS: dict[str, type[Server]] = {
    "vllm": Vllm,
    "vllm-sparse": SparseVllm,
    "sglang": Sglang,
    "sglang-sparse": SparseSglang,
}


def engine_hooks(
    specs: Iterable[str], timeout: float = 0.0, max_paused: int = 1, audit_every: int | None = None
) -> list[EngineHook]:
    for name, number in (("max_paused", max_paused), ("audit_every", audit_every)):
        if number is not None and number < 1:
            raise InputError(f"{option(name)} must be 1 or more")
    pauses = threading.Semaphore(max_paused)
    return [_hook(spec, timeout, pauses, audit_every) for spec in specs]


def _hook(spec: str, timeout: float, pauses: threading.Semaphore, audit_every: int | None) -> EngineHook:
    kind, url, query = _parsed(spec)
    client, modes = Client(url), _KINDS[kind].modes
    if (mode := query.get("mode", modes[0])) not in modes:
        raise InputError(f"{kind} cannot pause with mode={mode}", hint=f"choose {', '.join(modes)}")
    model_server, adapter = _KINDS[kind](client, mode, timeout), query.get("adapter")

    def server_for(update: Update) -> Server:
        if not (update.path / "adapter_config.json").exists() or (update.path / "config.json").exists():
            if adapter:
                raise PulseError(f"version {update.identity.number} is a whole model, and no adapter")
            return model_server
        if not isinstance(model_server, Vllm):
            raise PulseError(f"{kind} cannot take an adapter", detail="publish the merged model instead")
        return VllmAdapter(client, mode, timeout, adapter or update.dest.resolve().name)

    name = f"{kind}={client.url}" + (f"?{urlencode({'adapter': adapter})}" if adapter else "")
    return EngineHook(name, server_for, pauses, audit_every, takes_changes=kind.endswith("-sparse"))


def _parsed(spec: str) -> tuple[str, str, dict[str, str]]:
    kind, _, url = spec.partition("=")
    with contextlib.suppress(ValueError):
        if kind in _KINDS and url.startswith(("http://", "https://")) and urlsplit(url).hostname:
            return kind, url, dict(parse_qsl(urlsplit(url).query))
    raise InputError("an engine is KIND=http://host:port", hint=f"the kinds are {', '.join(_KINDS)}")
