"""hf:// while the hub is away."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import pulse_cli
from tests.support.cli import pulse

COMMIT = "c0ffee00" * 5


@pytest.fixture
def hub_is_away():
    pytest.importorskip("huggingface_hub")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "HF_HUB_CACHE": str(Path("hub").absolute()),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }


def test_a_model_is_read_from_the_cache_once_that_has_its_weights(hub_is_away):
    root = Path("hub/models--team--model")
    (snapshot := root / "snapshots" / COMMIT).mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs/main").write_text(COMMIT)
    (snapshot / "config.json").write_text("{}")
    assert "cannot reach" in pulse("inspect", "hf://team/model", env=hub_is_away, code=6).stderr

    save_file({"w": np.arange(9, dtype=np.float32)}, snapshot / "model.safetensors")
    for url in ("hf://team/model", f"hf://team/model@{COMMIT}"):
        done = pulse("inspect", url, "--json", env=hub_is_away)
        assert json.loads(done.stdout)["digest"] == pulse_cli.inspect(snapshot).digest
        assert COMMIT in done.stderr
    assert "cannot reach" in pulse("inspect", "hf://team/model@other", env=hub_is_away, code=6).stderr
