"""What an operator decides, stands: holds, keys, what a folder follows, and who is ready."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import ConflictError, DamagedError, InputError, TimedOutError
from pulse_cli.stores.store import Store
from tests.support import runs
from tests.support.cli import eventually, pulse, running
from tests.support.files import contents


def pushed(steps, count=3, url="stream", **options):
    for step in range(count):
        pulse_cli.push(steps[step], url, step=step, **options)


def served(dest="dest", url="stream", **options):
    pulse_cli.pull(url, dest, **options)
    return contents(dest)


@pytest.mark.parametrize("back_to", [1, 2])
def test_a_rollback_holds_until_it_is_resumed(steps, back_to):
    pushed(steps)
    assert pulse_cli.rollback("stream", step=back_to).pushed
    assert not pulse_cli.rollback("stream", step=back_to).pushed
    assert "pulse resume" in pulse("push", steps[3], "stream", code=5).stderr
    assert served() == contents(steps[back_to])
    assert all("held" in pulse(*command).stdout for command in (["log", "stream"], ["status", "stream", "dest"]))
    assert [pulse_cli.resume("stream").resumed for _ in range(2)] == [True, False]
    assert not pulse_cli.log("stream").held
    assert pulse_cli.push(steps[3], "stream", step=3).patch_bytes
    assert served() == contents(steps[3])


@pytest.mark.parametrize("step", [1, None])
def test_a_rewind_to_the_restored_weights_lifts_the_hold(steps, step):
    pushed(steps)
    pulse_cli.rollback("stream", step=1)
    pulse_cli.push(steps[1], "stream", step=step, rewind=True)
    assert pulse_cli.push(steps[3], "stream").pushed


def test_a_rollback_during_an_upload_holds(steps, monkeypatch):
    pushed(steps)
    put = Store.put

    def put_after_a_rollback(store, key, data):
        monkeypatch.setattr(Store, "put", put)
        pulse_cli.rollback("stream", step=1)
        put(store, key, data)

    monkeypatch.setattr(Store, "put", put_after_a_rollback)
    with pytest.raises(ConflictError, match="held"):
        pulse_cli.push(steps[3], "stream", step=3)
    assert served() == contents(steps[1])


def test_a_merge_goes_on_under_a_hold_and_never_brings_back_a_round():
    runs.start()
    for number in (1, 2):
        runs.play("run", number)
        pulse_cli.loco_merge("run", publish="stream")
    pulse_cli.rollback("stream", step=1)
    assert pulse_cli.loco_merge("run", publish="stream").published == []
    runs.play("run", 3)
    with pytest.raises(ConflictError, match="round 3 is merged, but not published"):
        pulse_cli.loco_merge("run", publish="stream", wait=5)
    pulse_cli.resume("stream")
    assert pulse_cli.loco_merge("run", publish="stream").published == [3]
    runs.play("run", 4)
    pulse_cli.loco_merge("run")
    pulse_cli.rollback("stream", step=1)
    pulse_cli.push(runs.save("fix", runs.initial()), "stream", step=1, rewind=True)
    assert pulse_cli.loco_merge("run", publish="stream").published == []


@pytest.fixture
def keys():
    for name in ("old", "new", "next"):
        pulse_cli.keygen(name)


def test_a_change_of_key_strands_no_reader(steps, keys):
    pushed(steps, 2, sign_key="old")
    pulse_cli.tag("stream", "stable", step=0, sign_key="old")
    served("following", trust="old.pub")
    with pytest.raises(InputError, match="another key"):
        pulse_cli.push(steps[2], "stream", sign_key="new")
    assert [pulse_cli.rekey("stream", "new", sign_key="old").changed for _ in range(2)] == [True, False]
    with pytest.raises(InputError, match="another key"):
        pulse_cli.push(steps[2], "stream", sign_key="old")
    pulse_cli.push(steps[2], "stream", sign_key="new")
    pulse("rekey", "stream", "next", "--sign-key", "new")
    pulse_cli.rollback("stream", step=1, sign_key="next")
    assert served("following") == contents(steps[1])
    for key in ("old", "new", "next"):
        assert served(f"head-{key}", trust=f"{key}.pub") == contents(steps[1])
        assert served(f"tag-{key}", trust=f"{key}.pub", tag="stable") == contents(steps[0])
        pulse_cli.verify("stream", trust=f"{key}.pub")


def test_a_retired_key_signs_nothing_new_and_a_stranger_takes_nothing_over(steps, keys):
    pushed(steps, 2, sign_key="old")
    shutil.copytree("stream", "fork")
    pulse_cli.rekey("stream", "new", sign_key="old")
    pulse_cli.push(steps[2], "fork", sign_key="old")
    shutil.copytree("stream/keys", "fork/keys")
    with pytest.raises(DamagedError, match="not signed by a trusted key"):
        served(url="fork", trust="new.pub")
    with pytest.raises(InputError, match="another key"):
        pulse_cli.rekey("stream", "next", sign_key="old")
    pulse_cli.rekey("stream", "next", force=True)
    pulse_cli.push(steps[3], "stream", sign_key="next")
    with pytest.raises(DamagedError, match="not signed by a trusted key"):
        served(trust="new.pub")
    assert served(trust="next.pub") == contents(steps[3])
    pulse_cli.rekey("stream", "next", sign_key="new")
    assert served("mended", trust="new.pub") == contents(steps[3])


def test_a_folder_remembers_its_keys(steps, keys):
    pushed(steps, 1, sign_key="old")
    served(trust="old.pub")
    Path("old.pub").unlink()
    pulse_cli.push(steps[1], "stream", sign_key="old")
    assert served() == contents(steps[1])
    pulse_cli.push(steps[2], "stream", sign_key="old")
    record = Path("stream/versions/0000000003.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"signature": None}))
    for command in ("pull", "status"):
        assert "trusted key" in pulse(command, "stream", "dest", code=4).stderr
    assert contents("dest") == contents(steps[1])
    with pytest.raises(DamagedError):
        served(switch=True)
    Path("dest/.pulse/following.json").unlink()
    assert served() == contents(steps[2])


def test_a_folder_remembers_its_stream_and_takes_a_mirror_for_it(steps):
    pushed(steps, 1)
    served()
    pulse_cli.push(steps[4], "other")
    assert "--switch" in pulse("pull", "other", "dest", code=5).stderr
    pulse_cli.push(steps[1], "stream")
    pulse_cli.mirror("stream", "mirror")
    assert served(url="mirror") == contents(steps[1])
    runs.start()
    with pytest.raises(ConflictError, match="another stream or run"):
        pulse_cli.loco_pull("run", "dest")
    assert served(url="other", switch=True) == served(url="other") == contents(steps[4])


def test_a_seed_that_has_served_may_be_deleted(steps):
    pushed(steps, 2)
    served(seed=steps[0])
    shutil.rmtree(steps[0])
    pulse_cli.push(steps[2], "stream")
    assert served(seed=steps[0]) == contents(steps[2])
    with pytest.raises(InputError, match="does not exist"):
        served("fresh", seed=steps[0])


def test_a_silent_worker_is_not_ready_unless_it_has_left(steps):
    pushed(steps, 1)
    served(report="stays")
    for name in ("dies", "leaves"):
        with running("pull", "stream", name, "--follow", "--report", name) as worker:
            eventually(lambda name=name: name in [w.name for w in pulse_cli.workers("stream").workers if w.version])
            worker.kill() if name == "dies" else worker.terminate()
            worker.wait()
        os.utime(f"stream/workers/{name}.json", (time.time() - 600,) * 2)
    assert pulse_cli.workers("stream", max_lag=0).reason.startswith("silent: dies;")
    pulse_cli.push(steps[1], "stream")
    served(report="stays")
    assert pulse_cli.workers("stream", max_lag=0, ignore_silent=True).ready
    Path("stream/workers/dies.json").unlink()
    assert pulse_cli.workers("stream", max_lag=0).ready
    Path("stream/workers/stays.json").unlink()
    assert not pulse_cli.workers("stream", max_lag=9).ready


def test_a_wait_for_a_step_ends_on_that_step_alone(steps):
    def is_ready(step):
        return pulse_cli.workers("stream", step=step).ready

    pushed(steps, 2)
    assert not is_ready(1)
    served(report="worker")
    assert list(map(is_ready, range(3))) == [False, True, False]
    with pytest.raises(TimedOutError):
        pulse_cli.workers("stream", step=2, wait=0.05)
    later = threading.Timer(0.1, lambda: (pulse_cli.push(steps[2], "stream"), served(report="worker")))
    later.start()
    assert pulse_cli.workers("stream", step=2, wait=60).workers[0].step == 2
    later.join()
    pulse_cli.push(steps[4], "stream", step=2, rewind=True)
    assert not is_ready(2)
    served(report="worker")
    assert is_ready(2)
    pulse_cli.rollback("stream", step=1)
    assert not is_ready(2)


def test_a_tag_on_an_abandoned_version_makes_no_worker_ready(steps):
    def verdicts():
        served(tag="stable", report="worker")
        statuses = [pulse_cli.status("stream", "dest", **how) for how in ({"tag": "stable"}, {"local": True})]
        return {result.ready for result in [pulse_cli.workers("stream", max_lag=5), *statuses]}

    pushed(steps)
    pulse_cli.tag("stream", "stable")
    assert verdicts() == {True}
    pulse_cli.rollback("stream", step=1)
    assert verdicts() == {False}
    pulse_cli.tag("stream", "stable")
    assert verdicts() == {True}


def test_a_step_is_found_by_bisection_although_each_came_twice(monkeypatch):
    simulation, get, asked = Simulation(layers=1, width=8, lr=1e-2), Store.get, []
    for step in range(32):
        folder = simulation.step().save(Path(f"step-{step}"))
        pulse_cli.push(folder, "stream", step=step)
        (folder / "late.json").write_text("{}")
        pulse_cli.push(folder, "stream", step=step)
    monkeypatch.setattr(Store, "get", lambda store, key, *more: asked.append(key) or get(store, key, *more))
    assert served(step=1) == contents("step-1")
    assert len(set(asked)) < 20
