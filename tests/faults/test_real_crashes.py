import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from tests.support.cli import eventually, pulse, running
from tests.support.files import contents, leftovers


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, simulation = tmp_path_factory.mktemp("pair"), Simulation(layers=8, width=1024)
    old, new = simulation.save(folder / "old", shards=2), simulation.step().save(folder / "new", shards=2)
    pulse_cli.diff(old, new, folder / "patch")
    return old, new, folder / "patch"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("command", ["apply", "in place", "push", "pull"])
def test_a_signal_in_the_middle_and_then_a_second_run(pair, command, how, monkeypatch):
    old, new, patch = pair
    pulse_cli.push(old, "stream", step=0)
    if command == "pull":
        pulse_cli.pull("stream", "out")
        pulse_cli.push(new, "stream", step=1)
    elif command == "in place":
        shutil.copytree(old, "out")
    arguments, sign_of_work = {
        "apply": (["apply", old, patch, "-o", "out", "--force"], ".pulse-tmp-*/out"),
        "in place": (["apply", "out", patch, "--in-place"], "out/.pulse-journal"),
        "push": (["push", new, "stream", "--step", 1, "--anchor-every", 1], "stream/versions/*2.json"),
        "pull": (["pull", "stream", "out"], "out/.pulse/.pulse-tmp-*/version"),
    }[command]
    with monkeypatch.context() as slow:
        slow.setenv("PULSE_KERNEL", "numpy")
        with running(*arguments) as process:
            eventually(lambda: any(Path().glob(sign_of_work)), pause=0.001)
            process.send_signal(how)
            assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (130 if how == signal.SIGINT else -how)
    assert how == signal.SIGKILL or not leftovers(".")

    pulse(*arguments)
    if command == "push":
        pulse_cli.pull("stream", "out")
    assert contents("out") == contents(new)
    assert not leftovers(".")


def test_a_full_disk_and_a_dest_that_is_a_mount_point(pair, monkeypatch):
    old, new, _ = pair
    Path("dest").mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=30m", "tmpfs", "dest"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    try:
        pulse_cli.push(old, "stream")
        pulse_cli.pull("stream", "dest")
        pulse_cli.push(new, "stream")
        assert "no space left" in pulse("pull", "stream", "dest", code=1).stderr
        monkeypatch.setattr("pulse_cli.disk.has_space", lambda *_: True)  # as if it filled up meanwhile
        with pytest.raises(OSError, match="No space"):
            pulse_cli.pull("stream", "dest")
        assert (contents("dest"), leftovers("dest")) == (contents(old), [])
        pulse("pull", "stream", "dest", "--in-place")
        assert contents("dest") == contents(new)
    finally:
        subprocess.run(["umount", "dest"], check=True)


def test_ctrl_c_while_a_workspace_is_being_removed_leaves_nothing():
    program = """
import pathlib, signal
from pulse_cli import disk, staging

def interrupted_once(*_, perform=disk.perform):
    disk.perform = perform
    signal.default_int_handler(signal.SIGINT, None)

with staging.workspace(pathlib.Path()):
    disk.perform = interrupted_once
"""
    assert "KeyboardInterrupt" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert not leftovers(".")
