import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import ConflictError, DamagedError, InputError
from pulse_cli.streams import routes
from tests.support.files import contents, flip, only


def test_push_needs_neither_the_last_checkpoint_nor_its_cache(steps):
    cache = Path(os.environ["PULSE_CACHE_DIR"])
    spoilers = [lambda: None, lambda: shutil.rmtree(cache), lambda: flip(min(cache.rglob("versions/*/*.safetensors")))]
    pulse_cli.push(steps[0], "stream")
    for before, step, spoil in zip(steps, steps[1:], spoilers, strict=False):
        shutil.rmtree(before)
        spoil()
        assert pulse_cli.push(step, "stream").patch_bytes < 2000
        pulse_cli.pull("stream", "dest")
        assert contents("dest") == contents(step)


def test_a_repeat_is_a_no_op_and_going_back_needs_rewind(steps):
    for number in range(3):
        pulse_cli.push(steps[number], "stream", step=10 * number)
    pulse_cli.pull("stream", "dest")
    assert not pulse_cli.push(steps[2], "stream", step=20).pushed
    assert not pulse_cli.push(steps[2], "stream").pushed
    for step in (20, 10):
        with pytest.raises(ConflictError):
            pulse_cli.push(steps[3], "stream", step=step)
    assert pulse_cli.push(steps[3], "stream", step=10, rewind=True).version == 4
    for step, expected in ((None, 3), (20, 2), (10, 3), (0, 0)):
        pulse_cli.pull("stream", "dest", step=step)
        assert contents("dest") == contents(steps[expected])


def test_training_state_is_left_out_unless_asked_for(steps):
    for name in ("optimizer.pt", "rng_state_0.pth", "scheduler.pt"):
        (steps[0] / name).write_text("state")
    assert len(pulse_cli.push(steps[0], "stream").left_out) == 3
    assert not pulse_cli.push(steps[0], "stream", training_state=True).left_out
    pulse_cli.pull("stream", "dest")
    assert contents("dest") == contents(steps[0])


def test_anchors_come_when_they_pay_or_the_chain_is_long(steps, monkeypatch):
    monkeypatch.setattr(routes, "LONGEST_CHAIN", 3)
    others = [Simulation(seed=seed).save(Path(str(seed))) for seed in (1, 2)]
    anchored = [bool(pulse_cli.push(step, "stream").anchor_bytes) for step in [*steps, *others]]
    assert anchored[:5] == [True, False, False, True, False]
    assert any(anchored[5:])
    assert pulse_cli.log("stream").versions[0].anchor_bytes < 0.71 * pulse_cli.inspect(steps[0]).bytes


def test_of_racing_pushes_each_version_has_one_winner(steps, monkeypatch, tmp_path):
    monkeypatch.setattr("pulse_cli.sync.push.cache_folder", lambda *_: tmp_path / f"cache-{threading.get_ident()}")

    def push(number):
        try:
            return pulse_cli.push(steps[number], "stream", step=number // 2)
        except ConflictError:
            return None

    with ThreadPoolExecutor(5) as pool:
        winners = [(result, step) for result, step in zip(pool.map(push, range(5)), steps, strict=True) if result]
    assert sorted(result.version for result, _ in winners) == list(
        range(1, pulse_cli.verify("stream", deep=True).head + 1)
    )
    for result, step in winners:
        pulse_cli.pull("stream", "dest", version=result.version)
        assert contents("dest") == contents(step)


def test_only_signed_records_are_trusted(steps):
    ours, theirs = pulse_cli.keygen("ours"), pulse_cli.keygen("theirs")
    assert Path("ours").stat().st_mode & 0o077 == 0
    for step in steps[:2]:
        pulse_cli.push(step, "stream", sign_key="ours")
    pulse_cli.mirror("stream", "mirror")
    pulse_cli.pull("mirror", "dest", trust=ours.public_key)
    pulse_cli.push(steps[0], "unsigned")
    with pytest.raises(InputError, match="is signed"):
        pulse_cli.push(steps[2], "stream")
    pulse_cli.rekey("stream", "theirs", force=True)
    pulse_cli.push(steps[2], "stream", sign_key="theirs")
    for url in ("stream", "unsigned"):
        with pytest.raises(DamagedError, match="not signed by a trusted key"):
            pulse_cli.pull(url, "dest", trust=ours.public_key_file)
    assert contents("dest") == contents(steps[1])
    assert pulse_cli.pull("stream", "fresh", trust=theirs.public_key_file).anchor == 3

    pulse_cli.diff(steps[0], steps[4], only(Path("mirror/objects").glob("*patch*")), force=True)
    with pytest.raises(DamagedError):
        pulse_cli.pull("mirror", "victim", trust=ours.public_key)


def test_after_a_change_of_key_the_new_one_suffices(steps):
    for number, key in enumerate([pulse_cli.keygen("old")] * 4 + [pulse_cli.keygen("new")]):
        if number == 4:
            pulse_cli.rekey("stream", "new", force=True)
        pulse_cli.push(steps[number], "stream", sign_key=key.private_key_file)
    pulse_cli.mirror("stream", "mirror", trust="new.pub")
    assert pulse_cli.pull("mirror", "dest", step=4, trust="new.pub").version == 5


def test_likely_slips_are_refused_or_pointed_out(steps, caplog):
    pulse_cli.push(steps[0], "stream")
    before = contents("ckpt")
    for source, url in (
        ("stream", "new"),
        (steps[0], steps[1]),
        (steps[0] / "config.json", "new"),
        (steps[0], "s3:/b"),
    ):
        with pytest.raises(InputError):
            pulse_cli.push(source, url)
    for slip in (
        lambda: pulse_cli.mirror("stream", steps[1]),
        lambda: pulse_cli.keygen("keys/"),
        lambda: pulse_cli.diff(*steps[:2], "new/"),
    ):
        with pytest.raises(InputError):
            slip()
    assert (contents("ckpt"), sorted(map(str, Path().iterdir()))) == (before, ["ckpt", "stream"])

    pulse_cli.mirror("stream", "mirror")
    pulse_cli.push(steps[1], "mirror", cast="bf16", keep="typo")
    with pytest.raises(ConflictError, match="ahead"):
        pulse_cli.mirror("stream", "mirror")
    assert "matches no tensor" in caplog.text


def test_a_push_uses_its_cache_after_early_records_have_expired(steps, monkeypatch):
    for step in steps[:3]:
        pulse_cli.push(step, "stream", anchor_every=1)
    pulse_cli.prune("stream", keep_last=1, grace=0)
    Path("stream/versions/0000000001.json").unlink()
    monkeypatch.delattr("pulse_cli.stores.store.Store.chunks")
    assert [pulse_cli.push(step, "stream").version for step in steps[3:]] == [4, 5]
