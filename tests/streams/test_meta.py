"""Pairs that are stored with a version."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import pulse_cli
from pulse_cli import InputError
from pulse_cli.commands.main import app

TOKEN = "hf_" + "aB3" * 11 + "c"


def stored(url="stream", **options):
    return [(version.step, version.meta) for version in pulse_cli.log(url, **options).versions]


def test_log_shows_them_and_they_do_not_steer_the_terminal(steps):
    note = "a = b\n\x1b[2J{0}"
    pairs = ["--meta", "train/reward=0.73", "--meta", f"note={note}", "--meta", "empty="]
    assert CliRunner().invoke(app, ["push", str(steps[0]), "stream", *pairs]).exit_code == 0
    pulse_cli.push(steps[1], "stream")
    _, first, second, _ = CliRunner().invoke(app, ["log", "stream"]).stdout.splitlines()
    assert first.endswith(r"  empty='' note='a = b\n\x1b[2J{0}' train/reward=0.73")
    assert "=" not in second
    versions = json.loads(CliRunner().invoke(app, ["log", "stream", "--json"]).stdout)["versions"]
    assert [version["meta"] for version in versions] == [{"train/reward": "0.73", "note": note, "empty": ""}, {}]


def test_they_are_signed_mirrored_and_rolled_back_with_their_version(steps):
    key = pulse_cli.keygen("key").public_key
    for step, meta in enumerate([{"reward": np.float32(0.5), "seen": 3}, None, {"reward": "bad"}]):
        pulse_cli.push(steps[step], "stream", meta=meta, sign_key="key")
    pulse_cli.rollback("stream", step=0, sign_key="key")
    pulse_cli.rollback("stream", version=2, sign_key="key")
    pulse_cli.mirror("stream", "copy")
    first = 0, {"reward": "0.5", "seen": "3"}
    assert stored("copy", trust=key) == [first, (1, {}), (2, {"reward": "bad"}), first, (1, {})]


@pytest.mark.parametrize("step", [0, None])
def test_only_other_pairs_make_a_repeated_push_a_version(steps, step):
    metas = [{"a": "1"}, {"a": "1"}, None, {"b": "2"}]
    pushed = [pulse_cli.push(steps[0], "stream", step=step, meta=meta).pushed for meta in metas]
    assert pushed == [True, False, False, True]
    (steps[0] / "tokenizer.json").write_text("{}")
    pulse_cli.push(steps[0], "stream", step=0)
    assert stored() == [(0, {"a": "1"}), (0, {"b": "2"}), (0, {"b": "2"})]
    assert not any(version.rewind or version.abandoned for version in pulse_cli.log("stream").versions)


@pytest.mark.parametrize(
    "words",
    [
        *([TOKEN], [f"{TOKEN}=1"], [f"hub={TOKEN}"], [f"password={TOKEN[3:]}"], [f"{TOKEN} ="], ["=1"]),
        *(["a=1", "a=2"], ["a=" + "é" * 2048]),
    ],
)
@pytest.mark.parametrize("flags", [[], ["--watch"]])
def test_bad_pairs_are_refused_at_once_and_no_secret_is_shown(steps, words, flags):
    pairs = [f"--meta={word}" for word in words]
    done = CliRunner().invoke(app, ["push", "ckpt" if flags else str(steps[0]), "stream", *flags, *pairs])
    assert done.exit_code == 2
    assert "--meta" in done.stderr
    assert TOKEN[3:] not in done.stderr
    assert not Path("stream").exists()


def test_what_is_allowed_passes(steps):
    meta = {"hub": TOKEN, "commit": "9fceb02d0ae598e95dc970b74767f19372d61af8"}
    pulse_cli.push(steps[0], "stream", meta=meta, allow_secrets="hub")
    pulse_cli.push(steps[1], "stream", meta={"a": "x" * 4095})
    assert stored() == [(0, meta), (1, {"a": "x" * 4095})]
    with pytest.raises(InputError, match="text or numbers"):
        pulse_cli.push(steps[2], "stream", meta={"a": [1]})


def test_a_publisher_stores_the_pairs_as_they_were_at_the_call():
    torch = pytest.importorskip("torch")
    from pulse_cli.torch import Publisher

    meta = {}
    with Publisher("stream") as publisher:
        for step in range(2):
            meta["reward"] = step / 2
            publisher.publish({"w": torch.full((8, 8), float(step))}, step, meta=meta)
        with pytest.raises(InputError, match="Hugging Face token"):
            publisher.publish({"w": torch.zeros(8, 8)}, 2, meta={"hub": TOKEN})
        publisher.publish({"w": torch.zeros(8, 8)}, 3)
    assert stored() == [(0, {"reward": "0.0"}), (1, {"reward": "0.5"}), (3, {})]
