import os
import shutil
import threading
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import ConflictError, DamagedError, InputError, PulseError
from pulse_cli.ledger.ledger import Ledger
from pulse_cli.pools import Pool
from pulse_cli.streams import mirror
from pulse_cli.streams.writer import StreamWriter
from tests.support.cli import eventually, pulse, pulse_json
from tests.support.files import contents, flip, only

pytestmark = pytest.mark.in_a_ram_disk


@pytest.fixture
def saves():
    """Steps 1 to 9 are versions 1 to 9, with anchors at 1, 4 and 7."""
    simulation = Simulation(width=64)
    saves = {step: simulation.step().save(Path(f"ckpt/step-{step}")) for step in range(1, 10)}
    for step, save in saves.items():
        pulse_cli.push(save, "stream", step=step, anchor_every=3)
    return saves


def pulled(url="stream", **options):
    shutil.rmtree("fresh", ignore_errors=True)
    pulse_cli.pull(url, "fresh", **options)
    return contents("fresh")


def prune(url="stream"):
    return pulse_cli.prune(url, keep_last=1, grace=0)


def test_a_fleet_follows_a_tag_forwards_and_back(saves):
    assert "stable is version 2, step 2" in pulse("tag", "stream", "stable", "--step", 2).stdout
    follower = pulse_cli.follow("stream", "dest", tag="stable", interval=0.01)
    for step in (2, 8, 5):
        pulse_cli.tag("stream", "stable", step=step)
        assert not pulse_cli.status("stream", "dest", tag="stable").ready
        assert next(follower).step == step
        assert contents("dest") == contents(saves[step])
        assert pulse_cli.status("stream", "dest", tag="stable").ready
    assert not pulse_cli.tag("stream", "stable", version=5).changed
    assert pulse_cli.tag("stream", "stable", delete=True).previous == 5
    assert "has no tag stable" in pulse("pull", "stream", "dest", "--tag", "stable", code=2).stderr
    for arguments in (["../x"], ["x", "--step", 1, "--delete"], ["x", "--step", 77]):
        pulse("tag", "stream", *arguments, code=2)


def test_prune_keeps_what_a_tag_needs_and_only_for_as_long(saves):
    pulse_cli.tag("stream", "old", step=2)
    pulse_cli.tag("stream", "stable", step=5)
    pulse_cli.pull("stream", "dest", tag="old")
    prune()
    assert [version.version for version in pulse_cli.log("stream").versions if version.pruned] == [3, 6]
    assert pulse_cli.verify("stream", deep=True).first_kept == 7
    pulse_cli.pull("stream", "dest", tag="stable")
    assert contents("dest") == contents(saves[5])
    assert pulled(tag="old") == contents(saves[2])
    with pytest.raises(InputError, match="pruned"):
        pulse_cli.tag("stream", "late", step=6)
    pulse_cli.tag("stream", "stable", step=8)
    pulse_cli.tag("stream", "old", delete=True)
    prune()
    assert min(file.name for file in Path("stream/objects").iterdir()).startswith("0000000007")


@pytest.mark.parametrize("outer", ["tag", "prune"])
@pytest.mark.parametrize("before", ["horizons", "tags"])
def test_of_a_racing_tag_and_prune_either_the_tag_fails_or_its_version_stays(saves, monkeypatch, outer, before):
    def tag():
        try:
            pulse_cli.tag("stream", "stable", step=2)
        except InputError:
            refusals.append(True)

    def interrupted(ledger, record, *sign):
        if ledger.key(0).startswith(before) and inner:
            inner.pop()()
        return append(ledger, record, *sign)

    refusals, append, inner = [], Ledger.append, [prune if outer == "tag" else tag]
    monkeypatch.setattr(Ledger, "append", interrupted)
    (tag if outer == "tag" else prune)()
    for rest in inner[:]:
        inner.pop()
        rest()
    assert bool(refusals) == ((outer == "tag") == (before == "horizons"))
    assert refusals or pulled(tag="stable") == contents(saves[2])
    pulse_cli.verify("stream")


def test_a_mirror_gets_the_tags_with_all_that_they_need(saves):
    pulse_cli.mirror("stream", "early")
    prune("early")
    pulse_cli.tag("stream", "stable", step=3)
    pulse_cli.tag("stream", "stable", step=5)
    prune()
    for copy in ("early", "late"):
        assert pulse_cli.mirror("stream", copy).tags_changed
        assert not pulse_cli.mirror("stream", copy).tags_changed
        prune(copy)
        assert pulled(copy, tag="stable") == contents(saves[5])
        pulse_cli.verify(copy, deep=True)
    pulse_cli.tag("late", "own")
    pulse_cli.tag("stream", "other")
    with pytest.raises(ConflictError, match="tags of its own"):
        pulse_cli.mirror("stream", "late")


def test_trust_covers_tags_and_rollbacks(steps):
    trust, _ = pulse_cli.keygen("key").public_key, pulse_cli.keygen("stranger")
    for save in steps[:3]:
        pulse_cli.push(save, "stream", sign_key="key")
    for verb in (lambda: pulse_cli.tag("stream", "stable"), lambda: pulse_cli.rollback("stream", step=0)):
        with pytest.raises(InputError, match="is signed"):
            verb()
    pulse_cli.tag("stream", "stable", step=1, sign_key="key")
    assert pulled(tag="stable", trust=trust) == contents(steps[1])

    with pytest.raises(InputError, match="another key"):
        pulse_cli.tag("stream", "stable", step=2, sign_key="stranger", trust=trust)
    with mock.patch.object(StreamWriter, "check_may_follow"):
        pulse_cli.tag("stream", "stable", step=2, sign_key="stranger", trust=trust)
    with pytest.raises(DamagedError, match="not signed by a trusted key"):
        pulled(tag="stable", trust=trust)
    with pytest.raises(DamagedError, match="not signed by a trusted key"):
        pulse_cli.tag("stream", "other", sign_key="key", trust=trust)
    pulse_cli.tag("stream", "other", sign_key="key", force=True)
    pulse_cli.rollback("stream", tag="stable", sign_key="key")
    assert pulled(trust=trust) == contents(steps[1])


def test_a_rollback_needs_no_checkpoint_and_costs_a_follower_one_small_patch(saves):
    pulse_cli.pull("stream", "dest")
    shutil.rmtree(os.environ["PULSE_CACHE_DIR"])
    results = [pulse_json("rollback", "stream", "--step", 7) for _ in range(2)]
    assert [(r["version"], r["step"], r["pushed"]) for r in results] == [(10, 7, True), (10, 7, False)]
    followed = pulse_cli.pull("stream", "dest")
    assert (followed.anchor, followed.patches, contents("dest")) == (None, 1, contents(saves[7]))
    assert pulse_cli.push(saves[9], "stream", step=8, rewind=True).patch_bytes < followed.downloaded_bytes * 2
    pulse_cli.tag("stream", "stable", version=7)
    versions = pulse_cli.log("stream").versions
    assert [v.version for v in versions if v.abandoned] == [8, 9]
    assert [(v.version, v.restores) for v in versions if v.rewind] == [(10, 7)]
    text = pulse("log", "stream").stdout
    assert all(mark in text for mark in ("rollback to 7", "abandoned", "tag stable"))

    pulse_cli.rollback("stream", version=9)
    assert [v.version for v in pulse_cli.log("stream").versions if v.abandoned] == [10, 11]
    assert pulled() == contents(saves[9])
    pulse("rollback", "stream", code=2)


def test_a_rollback_passes_a_head_that_cannot_be_rebuilt(saves):
    flip(only(Path("stream/objects").glob("0000000009-patch*")))
    pulse_cli.rollback("stream", step=8)
    assert pulled() == contents(saves[8])


@pytest.mark.parametrize("rewind", [False, True])
@pytest.mark.parametrize("skew", [0, 3600])
def test_a_rollback_holds_against_a_watcher(saves, rewind, skew, caplog):
    """With a skew, the clock of the machine that rolls back is slow."""
    for save in saves.values():
        os.utime(save / "model.safetensors", (time.time() + skew,) * 2)
    for step in (8, 6):
        pulse_cli.rollback("stream", step=step)

    if not rewind:
        pulse_cli.resume("stream")

    def save_anew():
        eventually(lambda: "step-9: it is from before the rollback" in caplog.text)
        anew = Simulation(width=64, seed=1).save(Path("anew")) / "model.safetensors"
        os.utime(anew, (time.time() + skew + 1,) * 2)
        anew.rename(saves[7] / anew.name)

    threading.Thread(target=save_anew).start()
    pushes = pulse_cli.watch("ckpt", "stream", interval=0.02, settle=0.05, rewind=rewind)
    assert (next(pushes).step, pulled()) == (7, contents(saves[7]))
    pushes.close()
    assert len(pulse_cli.log("stream").versions) == 12


def test_a_version_that_fails_the_check_is_never_visible(saves):
    check = 'test "$PULSE_STEP" != 9 && cmp "$PULSE_PATH/model.safetensors" ckpt/step-$PULSE_STEP/model.safetensors'
    pulse("pull", "stream", "dest", "--step", 8, "--check", f'{check} && touch "$PULSE_PATH/litter"')
    error = pulse_json("pull", "stream", "dest", "--check", check, "--on-update", "touch ran", code=1)["error"]
    assert "failed the check" in error["message"]
    with pytest.raises(PulseError, match="changed the files"):
        pulse_cli.pull("stream", "dest", check='echo >> "$PULSE_PATH/model.safetensors"')
    assert contents("dest/.pulse/current/.") == contents(saves[8]) == contents("dest")
    assert not Path("ran").exists()
    pulse("pull", "stream", "dest", "--check", "true", "--in-place", code=2)
    pulse("pull", "stream", "dest", "--check", "", code=2)
    assert "not checked" in pulse("pull", "stream", "dest", "--step", 8, "--check", "false").stderr


def test_a_follower_checks_a_bad_version_once_and_waits_for_the_next(saves, caplog):
    def push_next():
        eventually(lambda: "waiting for the next version" in caplog.text)
        time.sleep(0.3)
        pulse_cli.push(saves[1], "stream")

    threading.Thread(target=push_next).start()
    check = 'echo $PULSE_STEP >> checked; test "$PULSE_STEP" != 9'
    assert next(pulse_cli.follow("stream", "dest", interval=0.01, check=check)).step == 10
    assert Path("checked").read_text().split() == ["9", "10"]


def test_a_seed_that_matches_nothing_is_reported(saves, caplog):
    pulse_cli.pull("stream", "a", seed=saves[8])
    assert not caplog.text
    pulse_cli.pull("stream", "b", seed=Simulation(width=64, seed=5).save(Path("stranger")))
    assert "the seed matches no version" in caplog.text


def test_what_a_rollback_has_abandoned_is_neither_ready_nor_chosen_by_its_step(saves, caplog):
    pulse_cli.tag("stream", "stable")
    pulse_cli.pull("stream", "bad", report="bad")
    pulse_cli.pull("stream", "good", step=6)
    pulse_cli.rollback("stream", step=7)
    assert "the tag stable still names the abandoned version 9" in caplog.text
    pulse_cli.push(saves[1], "stream", step=20, rewind=True)
    assert pulse_cli.status("stream", "good", max_lag=9).ready
    assert "abandoned" in pulse_cli.status("stream", "bad", max_lag=9).reason
    assert "rolled back" in pulse_cli.workers("stream", max_lag=9).reason
    for verb in (partial(pulse_cli.tag, name="stable"), pulse_cli.rollback):
        with pytest.raises(InputError, match="abandoned"):
            verb("stream", step=8)
        assert verb("stream", step=6).step == 6


def test_a_mirror_reads_the_tags_however_late_its_thread_starts(saves, monkeypatch):
    monkeypatch.setattr(mirror, "Pool", lambda _: Pool(1))
    pulse_cli.tag("stream", "stable")
    assert all(pulse_cli.mirror("stream", f"mirror-{number}").tags_changed for number in range(5))
