"""What diff and apply refuse to destroy, and what they keep aside."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import pulse_cli
from pulse_cli import InputError
from tests.support.files import contents, leftovers


def save(folder, step, **others):
    Path(folder).mkdir()
    weight = np.linspace(0, 1, 4096, dtype="f4") + np.float32(step / 100)
    save_file({"weight": weight, **others}, f"{folder}/model.safetensors")
    return Path(folder)


def displaced(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob(".pulse/displaced/*/*")}


@pytest.mark.parametrize("out", ["patch", "memory://losses/patch"])
def test_another_patch_is_replaced_only_by_force(steps, out):
    for _ in range(2):
        pulse_cli.diff(steps[0], steps[1], out)
    with pytest.raises(InputError, match="holds another patch"):
        pulse_cli.diff(steps[0], steps[2], out)
    pulse_cli.apply(steps[0], out, "first")
    pulse_cli.diff(steps[0], steps[2], out, force=True)
    pulse_cli.apply(steps[0], out, "second")
    assert [contents("first"), contents("second")] == [contents(steps[1]), contents(steps[2])]
    assert not leftovers(".")


def test_master_weights_are_not_rounded_away():
    pulse_cli.diff(save("a", 0), save("b", 1), "patch", cast="bf16")
    before = [contents("a"), contents("b")]
    for arguments in ({"in_place": True}, {"out": "b", "force": True}):
        with pytest.raises(InputError, match="holds master weights"):
            pulse_cli.apply("a", "patch", **arguments)
    assert [contents("a"), contents("b")] == before
    assert not leftovers(".")


def test_force_does_not_delete_training_state():
    pulse_cli.diff(save("a", 0), save("b", 1), "patch")
    (save("out", 2) / "optimizer.pt").write_bytes(b"moments")
    with pytest.raises(InputError, match=r"it holds optimizer\.pt"):
        pulse_cli.apply("a", "patch", "out", force=True)
    assert contents("out/optimizer.pt") == b"moments"


@pytest.mark.parametrize("large", [1, 10**8])
def test_in_place_keeps_what_the_patch_cannot_vouch_for(large, monkeypatch):
    monkeypatch.setattr("pulse_cli.patches.displacing.LARGE", large)
    (save("a", 0) / "removed.txt").write_text("theirs")
    (save("b", 1) / "config.json").write_text('{"a": "their setting, which is long"}')
    (Path("b") / "new.txt").write_text("theirs")
    pulse_cli.diff("a", "b", "patch")
    save("own", 0, head=np.ones(4, "f4"))
    for name in ("removed.txt", "new.txt"):
        Path("own", name).write_text("mine")
    Path("own/config.json").write_text('{"a": "my own setting, just as long"}')
    before = contents("own")
    for _ in range(2):
        pulse_cli.apply("own", "patch", in_place=True)
        assert (contents("own"), displaced("own")) == (contents("b"), before)


def test_an_ordinary_update_keeps_nothing(steps):
    pulse_cli.diff(steps[0], steps[1], "patch")
    pulse_cli.apply(shutil.copytree(steps[0], "own"), "patch", in_place=True)
    assert not Path("own/.pulse").exists()
