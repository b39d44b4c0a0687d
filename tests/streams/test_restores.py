"""After a store is restored from a backup, version numbers are given out a second time."""

import shutil
import threading
import time
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import InputError
from tests.support.files import contents


@pytest.fixture
def save():
    simulation, names = Simulation(), iter(range(100))
    return lambda: simulation.step().save(Path(f"save-{next(names)}"))


def restore():
    shutil.rmtree("stream")
    shutil.copytree("backup", "stream")


def lose_four_versions(save, **pulling):
    for number in range(1, 7):
        pulse_cli.push(save(), "stream")
        if number == 2:
            shutil.copytree("stream", "backup")
    pulse_cli.pull("stream", "dest", **pulling)
    restore()


@pytest.mark.parametrize("clock", [0, -3600])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_follower_goes_along_once_the_trainer_pushes_on(save, clock, in_place, monkeypatch):
    lose_four_versions(save, in_place=in_place, on_update="true")
    with pytest.raises(InputError, match="behind"):
        pulse_cli.pull("stream", "dest")
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + clock)
    assert not pulse_cli.status("stream", "dest", max_lag=99).ready
    for number in range(3, 8):
        assert pulse_cli.push(head := save(), "stream").version == number
        assert not pulse_cli.status("stream", "dest").ready
        assert pulse_cli.pull("stream", "dest", in_place=in_place, on_update="true").updated
        assert contents("dest") == contents(head)
        assert pulse_cli.status("stream", "dest").ready


def test_the_same_number_with_other_weights_is_not_ready(save):
    lose_four_versions(save, on_update="true")
    for _ in range(5):
        pulse_cli.push(save(), "stream")
        status = pulse_cli.status("stream", "dest", max_lag=99)
        assert (status.ready, status.version, status.lag) == (False, 6, None)
    pulse_cli.pull("stream", "dest")
    assert "on-update has a version 6 that is not in the store" in pulse_cli.status("stream", "dest", max_lag=9).reason


def test_beyond_the_known_ancestors_the_time_tells_a_restore_from_a_lag(save):
    for number in range(1, 7):
        pulse_cli.push(save(), "stream", anchor_every=1)
        if number == 2:
            shutil.copytree("stream", "backup")
    assert pulse_cli.pull("stream", "dest").anchor == 6
    restore()
    with pytest.raises(InputError, match="behind"):
        pulse_cli.pull("stream", "dest")
    pulse_cli.push(head := save(), "stream")
    pulse_cli.pull("stream", "dest")
    assert contents("dest") == contents(head)


def test_a_follower_forgets_a_prune_that_the_restore_undid(save):
    pulse_cli.push(first := save(), "stream")
    shutil.copytree("stream", "backup")
    follower = pulse_cli.follow("stream", "dest", interval=0.01)
    next(follower)
    for _ in range(3):
        pulse_cli.push(save(), "stream", anchor_every=1)
    pulse_cli.prune("stream", keep_last=1, grace=0)
    assert next(follower).version == 4
    restore()
    pulse_cli.push(first, "stream", step=9)
    assert next(follower).version == 2
    assert contents("dest") == contents(first)


def test_going_back_to_another_history_is_never_silent(save, caplog):
    lose_four_versions(save)
    pulse_cli.push(save(), "stream")
    pulse_cli.pull("stream", "dest")
    assert "going from version 6 to its version 3" in caplog.text
    caplog.clear()
    pulse_cli.push(save(), "stream")
    for version in (None, None, 3):
        pulse_cli.pull("stream", "dest", version=version)
    assert not caplog.text


def test_a_follower_runs_its_hook_in_a_folder_that_was_made_anew(save):
    pulse_cli.push(save(), "stream")
    follower = pulse_cli.follow("stream", "dest", on_update="true", interval=0.01, stop=(stop := threading.Event()))
    next(follower)
    shutil.rmtree("dest")
    pulse_cli.pull("stream", "dest")
    pulse_cli.push(save(), "stream")
    (timer := threading.Timer(30, stop.set)).start()
    assert next(follower).version == 2
    timer.cancel()
    assert [hook.version for hook in pulse_cli.status("stream", "dest").hooks] == [2]
