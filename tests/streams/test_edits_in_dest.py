"""What a user changes in a pulled folder outlasts the pulls."""

import os
import shutil
from pathlib import Path

import pytest

import pulse_cli
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.formats.stream import Identity
from pulse_cli.pools import Threads
from tests.support.files import contents, flip

SHARD = "model-00001-of-00002.safetensors"
either_way = pytest.mark.parametrize("in_place", [False, True])


@pytest.fixture
def dest(steps):
    for step in steps:
        pulse_cli.push(step, "stream")
    pulse_cli.pull("stream", "dest", version=1)
    return Path("dest")


def displaced(dest):
    files = [file for file in (dest / ".pulse/displaced").rglob("*") if file.is_file()]
    return sorted((file.name, file.read_bytes()) for file in files)


@either_way
@pytest.mark.parametrize("first", [1, 2])
def test_edited_and_added_files_are_kept_once(dest, steps, in_place, first, caplog):
    (dest / "config.json").write_text("edited")
    (dest / ".pulse/current/notes").mkdir()
    (dest / ".pulse/current/notes/a.txt").write_text("added")
    for version in range(first, 6):
        pulse_cli.pull("stream", dest, version=version, in_place=in_place)
        assert contents(dest) == contents(steps[version - 1])
        assert displaced(dest) == [("a.txt", b"added"), ("config.json", b"edited")]
    assert caplog.text.count("is kept in") == 1


def test_an_edit_of_the_version_before_is_kept(dest):
    before = (dest / "config.json").resolve()
    pulse_cli.pull("stream", dest, version=2)
    before.write_text("late")
    pulse_cli.pull("stream", dest)
    assert displaced(dest) == [("config.json", b"late")]


@either_way
@pytest.mark.parametrize("change", [flip, lambda file: os.utime(file, (1, 1)), lambda file: file.resolve().unlink()])
def test_rot_and_a_new_time_are_no_edits(dest, steps, in_place, change):
    change(dest / SHARD)
    for version in (2, 3):
        pulse_cli.pull("stream", dest, version=version, in_place=in_place)
    assert (contents(dest), displaced(dest)) == (contents(steps[2]), [])


@either_way
def test_of_a_large_file_only_the_last_edit_stays(dest, steps, in_place, monkeypatch):
    monkeypatch.setattr("pulse_cli.patches.displacing.LARGE", 1000)
    for version in (2, 3, 4):
        flip(dest / SHARD, -version)
        os.utime(dest / SHARD, (version, version))
        edited = contents(dest / SHARD)
        pulse_cli.pull("stream", dest, version=version, in_place=in_place)
        assert (contents(dest), displaced(dest)) == (contents(steps[version - 1]), [(SHARD, edited)])


def test_a_copy_of_pulses_own_keeps_nothing(dest):
    folder = PulledFolder(dest, Threads(1), keep_previous=False, keeps_edits=False)
    (dest / "config.json").write_text("damage")
    with folder.locked():
        folder.stage(folder.checkpoint())
        folder.commit_as(Identity("run", 1, "id", 1))
    assert displaced(dest) == []


def test_loco_pull_keeps_an_edit(steps):
    pulse_cli.loco_init(steps[0], "run", trainers=["a"])
    pulse_cli.loco_pull("run", "dest")
    Path("dest/config.json").write_text("edited")
    assert pulse_cli.loco_pull("run", "dest").updated
    assert displaced(Path("dest")) == [("config.json", b"edited")]


def test_in_place_does_not_take_over_a_trainers_save(dest, steps):
    (shutil.copytree(steps[1], Path("save")) / "optimizer.pt").write_bytes(b"moments")
    before = contents("save")
    with pytest.raises(pulse_cli.InputError, match="trainer's save"):
        pulse_cli.pull("stream", "save", in_place=True)
    assert contents("save") == before
    assert pulse_cli.pull("stream", "new", seed="save").anchor is None
