"""What `force` deletes, and what it keeps."""

import errno
import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import pulse_cli
from pulse_cli import disk
from tests.support.cli import pulse
from tests.support.faults import MODES, survives_every_fault
from tests.support.files import contents

KEPT = {".git/HEAD": b"ref", ".git/objects/ab": b"blob", "module/.git": b"gitdir: elsewhere"}


@pytest.fixture
def out(steps):
    pulse_cli.diff(steps[0], steps[1], "patch")
    for name, data in (KEPT | {"notes.txt": b"mine"}).items():
        Path("work/out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("work/out", name).write_bytes(data)
    return Path("work/out").absolute()


def test_a_refusal_says_what_would_be_deleted(steps, out):
    message = pulse("apply", steps[0], "patch", "-o", out, code=2).stderr
    assert "--force would delete module/, notes.txt; .git would stay" in message
    for number in range(20):
        (out / f"log-{number:02}").touch()
    with pytest.raises(pulse_cli.InputError, match=r"force=True would delete log-00, .* and 14 more"):
        pulse_cli.apply(steps[0], "patch", out)


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
@pytest.mark.parametrize("has_links", [True, False])
def test_a_repository_goes_on(steps, has_links, monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", "-C", "clone", *identity, *arguments], text=True)

    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    pulse_cli.diff(steps[0], steps[1], "patch")
    shutil.copytree(steps[0], "clone")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(*arguments)
    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    pulse_cli.apply(steps[0], "patch", "clone", force=True)
    git("fsck")
    assert git("diff", "--name-only").split() == sorted(file.name for file in steps[0].glob("*.safetensors"))


def test_a_single_file_cannot_replace_a_repository(steps, out):
    base, target, before = min(steps[0].glob("*.safetensors")), min(steps[1].glob("*.safetensors")), contents(out)
    pulse_cli.diff(base, target, "patch", force=True)
    with pytest.raises(pulse_cli.InputError, match="cannot be kept"):
        pulse_cli.apply(base, "patch", out, force=True)
    assert contents(out) == before


@pytest.mark.parametrize(("mode", "can_exchange"), [(MODES[3], True), (MODES[1], False)])
def test_no_fault_loses_a_repository(steps, out, mode, can_exchange, monkeypatch):
    before, after = contents(out), contents(steps[1]) | KEPT
    if not can_exchange:
        monkeypatch.setattr(disk, "exchange", lambda *_: False)

    def check():
        assert (not can_exchange and not out.exists()) or contents(out) in (before, after)

    def check_done():
        assert contents(out) == after
        assert not list(out.parent.glob(".pulse-replaced*"))

    survives_every_fault(
        out.parent,
        mode,
        itertools.count(1),
        lambda: pulse_cli.apply(steps[0], "patch", out, force=True),
        check,
        check_done,
    )
