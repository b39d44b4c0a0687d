import sys
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import pulse_cli
from examples.simulated import save
from tests.support.cli import eventually
from tests.support.engines import serving_engine, weights_in
from tests.support.models import bits

KINDS = {"vllm": "/collective_rpc", "vllm-sparse": "/collective_rpc", "sglang": "/update_weights_from_disk"}


@pytest.fixture
def engine(monkeypatch):
    def load(model, patches):
        for patch in patches:
            if patch.values.isnan().any():
                raise ValueError("Sparse checkpoint patches contain NaN values")
            model.weights[patch.name].view(patch.shape).view(-1)[patch.indices] = patch.values

    patch_class = namedtuple("CheckpointWeightPatch", "name shape dtype values indices")
    helper = SimpleNamespace(CheckpointWeightPatch=patch_class, load_checkpoint_weight_patches=load)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader.checkpoint_weight_patch", helper)
    with serving_engine() as engine:
        yield engine


@pytest.mark.parametrize("kind", KINDS)
def test_each_version_is_loaded_once_and_the_server_resumes(engine, steps, kind, monkeypatch):
    monkeypatch.setenv("PULSE_ENGINE_KEY", key := "admin-key")
    engine.key = key
    for number, step in enumerate(steps[:3], 1):
        pulse_cli.push(step, "stream")
        for _ in range(2):
            pulse_cli.pull("stream", "dest", engines=f"{kind}={engine.url}")
        assert (bits(engine.weights), engine.version, engine.is_paused) == (bits(weights_in(step)), str(number), False)
    assert engine.calls.count(KINDS[kind]) == 3
    assert engine.calls.count("reload") == (1 if kind == "vllm-sparse" else 3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_reload_is_retried_and_shows_and_a_restarted_server_catches_up(engine, steps, kind):
    pulse_cli.push(steps[0], "stream")
    engine.failing, stop = {KINDS[kind]}, threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            follower = pool.submit(
                list, pulse_cli.follow("stream", "dest", interval=0.02, stop=stop, engines=f"{kind}={engine.url}")
            )
            eventually(lambda: f"{KINDS[kind]} failed" in pulse_cli.status("stream", "dest").reason)
            eventually(lambda: not engine.is_paused)
            engine.failing = set()
            eventually(lambda: pulse_cli.status("stream", "dest").ready)
            engine.restart()
            eventually(lambda: engine.version == "1" and not engine.is_paused)
        finally:
            stop.set()
        follower.result()
    assert bits(engine.weights) == bits(weights_in(steps[0]))


def test_the_worker_reloads_where_it_cannot_apply_changes(engine, tmp_path):
    weights = np.full(5000, 0x3C00, np.uint16)
    for value, reloads in ((0x3C01, 1), (0x3C02, 1), (0x7FC0, 2), (0x3C03, 2), (None, 3)):
        weights[7] = value or 0
        if value is None:
            engine._pulse_digest = "of other weights"
        save(tmp_path / "model/model.safetensors", {"w": ("BF16", weights)})
        pulse_cli.push("model", "stream")
        pulse_cli.pull("stream", "dest", engines=f"vllm-sparse={engine.url}")
        assert (bits(engine.weights), engine.calls.count("reload")) == ({"w": weights.tobytes()}, reloads)


@pytest.mark.parametrize(
    "spec", ["vllm", "tgi=http://127.0.0.1:9", "vllm=127.0.0.1:9", "sglang=http://127.0.0.1:9?mode=x"]
)
def test_a_malformed_engine_is_bad_input(spec):
    with pytest.raises(pulse_cli.InputError):
        pulse_cli.pull("stream", "dest", engines=spec)


def test_a_kill_before_the_resume_is_made_good(engine, steps, monkeypatch):
    pulse_cli.push(steps[0], "stream")
    pulse_cli.pull("stream", "dest", engines=f"vllm={engine.url}")
    engine.restart()
    with monkeypatch.context() as patch:
        patch.setattr("pulse_cli.engines.servers.Vllm._resume", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            pulse_cli.pull("stream", "dest", engines=f"vllm={engine.url}")
    assert (engine.version, engine.is_paused) == ("1", True)
    pulse_cli.pull("stream", "dest", engines=f"vllm={engine.url}")
    assert not engine.is_paused
