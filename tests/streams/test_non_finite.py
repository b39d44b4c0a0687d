"""New NaN and infinity are refused, or else told of wherever a version shows."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import pulse_cli
from pulse_cli import InputError, NonFinite
from pulse_cli.kernels.non_finite import count_new
from pulse_cli.streams.writer import StreamWriter
from pulse_cli.torch import Publisher
from tests.support.cli import pulse, pulse_json
from tests.support.files import contents

DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "I16": torch.int16},
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_value_counts_as_torch_says(dtype):
    width = DTYPES[dtype].itemsize
    tops = np.arange(256, dtype="u1") if width == 1 else np.arange(0, 1 << 16, 8, dtype=f"u{width}") << 8 * width - 16
    words = np.concatenate([tops, tops - 1])
    expected = ~torch.from_numpy(words.view("u1")).view(DTYPES[dtype]).double().isfinite().numpy()
    assert [count_new(None, word, dtype) for word in words.view("u1").reshape(-1, width)] == expected.tolist()
    assert count_new(words.view("u1"), words.view("u1"), dtype) == 0


def weights(step, bad=None):
    head = torch.full((3000, 400), float(step), dtype=torch.bfloat16)
    if bad is not None:
        head[-1, -2:] = bad
    return {"mask": torch.tensor([float(step), -torch.inf]), "head.weight": head}


def saved(step, bad=None):
    (folder := Path(f"run/step-{step}")).mkdir(parents=True)
    save_file(weights(step, bad), folder / "model.safetensors")
    return folder


def test_only_what_is_new_is_told_of_and_every_command_shows_it():
    assert pulse_cli.push(saved(0), "stream").non_finite == NonFinite(1, 1, ("mask",))
    assert pulse_cli.push(saved(1), "stream", refuse_nan=True).non_finite is None
    pulse_cli.pull("stream", "model")
    said, fields = "NaN or infinity in head.weight (2 values)", {"values": 2, "tensors": 1, "names": ["head.weight"]}
    assert said in pulse("push", saved(2, torch.nan), "stream", "--quiet", "--allow-nan").stderr
    assert pulse_cli.push(saved(3, torch.nan), "stream", anchor_every=0).non_finite is None

    pulled = pulse("pull", "stream", "model", "--json")
    assert f"version 3, step 2, brought new {said}" in pulled.stderr
    assert '"names": ["head.weight"]' in pulled.stdout
    assert [version["non_finite"] for version in pulse_json("log", "stream")["versions"]][1:] == [None, fields, None]
    assert f"version 3, step 2: new {said}" in pulse("log", "stream").stdout
    assert f"step 2: new {said}" in pulse("stats", "stream").stdout


def test_a_first_version_may_have_infinities_but_no_nan():
    with pytest.raises(InputError, match=r"head\.weight"):
        pulse_cli.push(saved(0, torch.nan), "stream")
    with pytest.raises(InputError, match="mask"):
        pulse_cli.push(saved(1), "stream", refuse_nan=True)
    assert pulse_cli.push(saved(2, torch.inf), "stream").version == 1


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_a_refusal_leaves_the_store_as_it_was(bad):
    pulse_cli.push(saved(0), "stream")
    before = contents("stream")
    said = pulse("push", saved(1, bad), "stream", code=2).stderr
    assert "head.weight" in said
    assert "--allow-nan" in said
    assert contents("stream") == before


def test_a_watcher_reads_a_refused_save_once_and_goes_on(monkeypatch, caplog):
    pulse_cli.push(saved(0), "stream")
    saved(1, torch.nan)
    uploads, upload = [], StreamWriter.upload_version

    def counted(*arguments):
        if not uploads:
            threading.Timer(0.3, lambda: saved(2)).start()
        uploads.append(arguments[2].label)
        return upload(*arguments)

    monkeypatch.setattr(StreamWriter, "upload_version", counted)
    assert next(pulse_cli.watch("run", "stream", settle=0.05, interval=0.01)).step == 2
    assert uploads == ["run/step-1", "run/step-2"]
    assert "head.weight" in caplog.text


def test_a_publisher_refuses_a_step_and_publishes_the_next():
    with Publisher("stream") as publisher:
        publisher.publish({"w": torch.ones(100)}, 0)
        publisher.publish({"w": torch.ones(100).index_fill(0, torch.tensor(7), torch.nan)}, 1)
        with pytest.raises(InputError, match="NaN or infinity in w"):
            publisher.flush()
        assert publisher.publish({"w": torch.ones(100) * 2}, 2).result().non_finite is None
    assert [version.step for version in pulse_cli.log("stream").versions] == [0, 2]
    pulse_cli.verify("stream", deep=True)
