"""Each command is stopped at each of its operations, in each way, and again while it recovers."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from safetensors import SafetensorError, safe_open

import pulse_cli
from examples.simulated import Simulation
from tests.support import runs
from tests.support.faults import MODES, survives_every_fault
from tests.support.files import contents

pytestmark = pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="the simulated disk needs Linux")


@pytest.fixture(params=MODES)
def survive(request, tmp_path, monkeypatch, record_property):
    """All that is at stake lies under `world`."""
    (world := tmp_path / "world").mkdir()
    monkeypatch.setenv("PULSE_CACHE_DIR", str(world / "cache"))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # the simulated disk keeps its own account

    def survive(operation, check, check_done):
        record_property("faults", survives_every_fault(world, request.param, operation, check, check_done))

    return survive


@pytest.fixture
def old_and_new():
    """Shards that are edited, a file that is replaced, one that goes and one that comes."""
    simulation = Simulation(width=32, lr=1e-4)
    old, new = simulation.save(Path("old"), shards=2), simulation.step().save(Path("new"), shards=2)
    (old / "gone.txt").write_text("old")
    (new / "config.json").write_text("{}")
    (new / "sub").mkdir()
    (new / "sub/come.txt").write_text("new")
    return old, new


def holds(path, *versions):
    assert contents(path) in [contents(version) for version in versions]


def holds_or_fails_to_load(path, old, new):
    shards = {name: data for name, data in contents(path).items() if name.endswith(".safetensors")}
    with contextlib.suppress(SafetensorError):
        for name in shards:
            safe_open(Path(path, name), "np")
        assert any(shards.items() <= contents(version).items() for version in (old, new))


@contextlib.contextmanager
def observing():
    """What a check pulls and caches stays out of the world."""
    shutil.rmtree("observer", ignore_errors=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PULSE_CACHE_DIR", "observer/cache")
        yield "observer/dest"


def serves(*versions, **options):
    with observing() as dest:
        pulse_cli.pull("world/stream", dest, **options)
        holds(dest, *versions)


def test_apply(survive, old_and_new):
    old, new = old_and_new
    pulse_cli.diff(old, new, "patch")
    shutil.copytree(old, "world/out")
    survive(
        lambda: pulse_cli.apply(old, "patch", "world/out", force=True),
        lambda: holds("world/out", old, new),
        lambda: holds("world/out", new),
    )


def test_apply_in_place(survive, old_and_new):
    old, new = old_and_new
    pulse_cli.diff(old, new, "patch")
    shutil.copytree(old, "world/model")
    survive(
        lambda: pulse_cli.apply("world/model", "patch", in_place=True),
        lambda: holds_or_fails_to_load("world/model", old, new),
        lambda: holds("world/model", new),
    )


def test_push(survive, old_and_new):
    old, new = old_and_new
    pulse_cli.push(old, "world/stream", step=0)

    def check_done():
        serves(new)
        assert [bool(version.anchor_bytes) for version in pulse_cli.log("world/stream").versions] == [True, True]

    survive(lambda: pulse_cli.push(new, "world/stream", step=1, anchor_every=1), lambda: serves(old, new), check_done)


@pytest.mark.parametrize("in_place", [False, True])
def test_pull(survive, old_and_new, in_place):
    old, new = old_and_new
    pulse_cli.push(old, "stream")
    pulse_cli.pull("stream", "world/dest")
    pulse_cli.push(new, "stream")
    next(Path("stream").glob("objects/*anchor*")).unlink()  # so recovery cannot start afresh
    survive(
        lambda: pulse_cli.pull("stream", "world/dest", in_place=in_place),
        lambda: (holds_or_fails_to_load if in_place else holds)("world/dest", old, new),
        lambda: holds("world/dest", new),
    )


def test_prune(survive, steps):
    for step in steps:
        pulse_cli.push(step, "world/stream", anchor_every=3)

    def check_done():
        assert pulse_cli.verify("world/stream").first_kept == 4

    survive(
        lambda: pulse_cli.prune("world/stream", keep_last=1, grace=0),
        lambda: pulse_cli.verify("world/stream"),
        check_done,
    )


@pytest.fixture
def rounds():
    """A run after round 1, the checkpoints of rounds 2 and 3, and the weights that they must give."""
    pulse_cli.loco_init(runs.save("model", runs.initial()), "calm", trainers="a", snapshot_every=2)
    expected = {}
    for number in (1, 2, 3):
        with observing():
            runs.play("calm", number, "a")
            pulse_cli.loco_merge("calm")
            expected[number] = runs.bits(runs.pulled("calm"))
        if number == 1:
            shutil.copytree("calm", "world/run")
            shutil.copytree("state", "world/state")
    return expected


def push_round(number):
    pulse_cli.loco_push(f"a{number}", "world/run", trainer="a", round=number, state="world/state")


def run_is_at(*weights):
    with observing() as dest:
        assert runs.bits(runs.pulled("world/run", dest=dest)) in weights


def test_loco_push(survive, rounds):
    def check_done():
        with observing():
            pulse_cli.loco_merge("world/run")
            push_round(3)
            pulse_cli.loco_merge("world/run")
        run_is_at(rounds[3])

    survive(lambda: push_round(2), lambda: pulse_cli.loco_merge("world/run", dry_run=True), check_done)


def test_loco_merge(survive, rounds):
    def check_done():
        run_is_at(rounds[2])
        assert pulse_cli.verify("world/run").head == 2

    push_round(2)
    survive(lambda: pulse_cli.loco_merge("world/run"), lambda: run_is_at(rounds[1], rounds[2]), check_done)
