"""vLLM's plug-in without vLLM. tests/real_engines/test_vllm_plugin.py has the real thing."""

import asyncio
import contextlib
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import pulse_cli
from pulse_cli.plugins import vllm_server, vllm_start
from tests.support.cli import eventually


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, steps):
    for module in (vllm_start, vllm_server):
        monkeypatch.setattr(module, "show_messages", tuple)
    for step in steps:
        (step / "config.json").write_text("{}")
    with contextlib.ExitStack() as at_exit:
        monkeypatch.setattr(vllm_start, "atexit", SimpleNamespace(register=at_exit.callback))
        yield


def parsed(url, **settings):
    arguments = Namespace(model=url, model_loader_extra_config={"folder": ".", "wait": 0} | settings)
    vars(arguments).update(middleware=[], served_model_name=None, worker_extension_cls="")
    vllm_start.set_secrets_aside(arguments)
    return arguments


def started(url="stream", **settings):
    vllm_start.start_from_stream(arguments := parsed(url, **settings))
    return arguments


def damage(version):
    for file in Path("stream/objects").glob(f"{version:010}-*"):
        file.write_bytes(file.read_bytes()[::-1])


def test_secrets_are_kept_from_vllm_and_reach_the_store(monkeypatch):
    monkeypatch.setattr(vllm_start, "_pulled", pulled := mock.Mock())
    monkeypatch.setenv("PULSE_STORAGE_OPTION", "key=123 secret=old")
    arguments = parsed(url := "https://hush@host/policy?signature=hush", storage_options={"secret": "hush"})
    assert "hush" not in str([arguments.model, arguments.model_loader_extra_config])
    vllm_start.start_from_stream(arguments)
    given, settings = pulled.call_args.args
    assert (given, settings.storage_options) == (url, {"key": "123", "secret": "hush"})
    assert "hush" not in str(arguments)


@pytest.mark.parametrize("setting", [{"trust": ""}, {"trust": []}, {"audit_every": 0}])
def test_an_empty_setting_is_refused(steps, caplog, setting):
    pulse_cli.push(steps[0], "stream")
    with pytest.raises(SystemExit):
        started(**setting)
    assert next(iter(setting)) in caplog.text


@pytest.mark.parametrize("name", ["latest", "1"])
def test_a_tag_is_never_taken_for_the_head_or_a_step(steps, caplog, name):
    for number in (0, 1):
        pulse_cli.push(steps[number], "stream", step=number)
    started(f"stream@{name}")
    pulse_cli.tag("stream", name, step=0)
    started()
    with pytest.raises(SystemExit):
        started(f"stream@{name}")
    assert "two meanings" in caplog.text


def test_it_never_falls_back_on_what_was_rolled_back(steps):
    digests = [pulse_cli.push(steps[number], "stream", step=number).digest for number in range(3)]
    pulse_cli.rollback("stream", step=1)
    pulse_cli.push(steps[3], "stream", step=2, rewind=True)
    damage(5)
    assert pulse_cli.inspect(started().model).digest == digests[1]


def test_it_never_falls_back_on_an_abandoned_run(steps):
    pulse_cli.push(steps[0], "stream", step=500)
    pulse_cli.push(steps[1], "stream", step=0, rewind=True)
    damage(2)
    with pytest.raises(SystemExit):
        started()


class Engine:
    """The engine client of a vLLM whose second reload fails."""

    vllm_config, generate = SimpleNamespace(parallel_config=SimpleNamespace(_api_process_rank=0)), tuple
    label, digest, paused = "default", None, False

    async def get_weight_version(self):
        return self.label

    async def update_weight_version(self, label):
        self.label = label

    async def is_paused(self):
        return self.paused

    async def pause_generation(self, **_):
        self.paused = True

    async def resume_generation(self):
        self.paused = False

    async def collective_rpc(self, method, kwargs=None):
        if method == "pulse_update":
            if self.digest:
                raise RuntimeError("out of memory")
            self.digest = kwargs["digest"]
        answers = {"pulse_digest": self.digest, "pulse_sees": {"sees": True}, "pulse_prepared": "it always reloads"}
        return [answers.get(method)]


def test_a_server_that_a_reload_has_wrecked_is_not_healthy(steps, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.32.0"))
    pulse_cli.push(steps[0], "stream")
    state, seen = SimpleNamespace(engine_client=(engine := Engine()), args=started()), []

    async def vllm(scope, receive, send):
        if scope["type"] == "http":
            return await send({"status": 200})
        seen.append(await health())
        pulse_cli.push(steps[1], "stream")
        await asyncio.to_thread(eventually, lambda: engine.label == "unknown")
        seen.append(await health())
        await receive()

    async def health():
        await app({"type": "http", "method": "GET", "path": "/health"}, None, send := mock.AsyncMock())
        return send.call_args_list[0].args[0]["status"]

    app, shutdown = vllm_server.Following(vllm), mock.AsyncMock(return_value={"type": "lifespan.shutdown"})
    asyncio.run(app({"type": "lifespan", "app": SimpleNamespace(state=state)}, shutdown, None))
    assert seen == [200, 503]
