"""Each command is stopped at each of its operations, in each way, and again while it recovers."""

import contextlib
import itertools
import os
import random
import shutil
from pathlib import Path

import pytest
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

import pulse_cli
from examples.simulated import Simulation
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.formats.layout import block_count
from tests.support import runs
from tests.support.faults import MODES, survives_every_fault
from tests.support.files import contents

pytestmark = [
    pytest.mark.in_a_ram_disk,
    pytest.mark.skipif(not hasattr(os, "O_PATH"), reason="the simulated disk needs Linux"),
]


in_pieces_only = pytest.mark.parametrize("stride", ["in pieces"], indirect=True)
one_way_each = pytest.mark.parametrize("stride", ["whole, in turn", "in pieces"], indirect=True)


@pytest.fixture(params=["whole", "in pieces"])
def stride(request):
    """A model in several blocks, parts and pages takes many operations, so each mode stops at its own sample."""
    if request.param == "whole":
        return 1
    if is_in_pieces := request.param == "in pieces":
        request.getfixturevalue("small_pieces")
    return int(os.environ.get("PULSE_TEST_STRIDE", 24 if is_in_pieces else len(MODES)))


@pytest.fixture(params=MODES)
def survive(request, tmp_path, monkeypatch, record_property, stride):
    """All that is at stake lies under `world`."""
    (world := tmp_path / "world").mkdir()
    monkeypatch.setenv("PULSE_CACHE_DIR", str(world / "cache"))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # the simulated disk keeps its own account

    def survive(operation, check, check_done):
        places = itertools.count(1 + MODES.index(request.param) * stride // len(MODES), stride)
        record_property("faults", survives_every_fault(world, request.param, places, operation, check, check_done))

    return survive


@pytest.fixture
def old_and_new():
    """Shards that are edited, a file that is replaced, one that goes and one that comes."""
    simulation = Simulation(width=32, lr=1e-4)
    old, new = simulation.save(Path("old"), shards=2), simulation.step().save(Path("new"), shards=2)
    (old / "gone.txt").write_text("old")
    (new / "config.json").write_text("{}")
    (new / "sub").mkdir()
    (new / "sub/come.bin").write_bytes(random.Random(0).randbytes(2500))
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


def serves(*versions):
    with observing() as dest:
        pulse_cli.pull("world/stream", dest)
        holds(dest, *versions)


@contextlib.contextmanager
def or_is_not_there(what):
    try:
        yield
    except pulse_cli.InputError as error:
        if f"there is no {what}" not in error.message:
            raise


@in_pieces_only
def test_the_models_here_have_several_blocks_parts_and_pages(stride, old_and_new, rounds):
    for folder in old_and_new:
        pulse_cli.push(folder, "stream")
    assert len(list(Path("stream").glob("objects/*anchor*"))) > 2
    assert len(list(Path("stream").glob("objects/*patch*"))) > 1
    assert len(list(Path("calm").glob("snapshots/0000000000-*-weights-*"))) == 3
    assert len(list(Path("calm").glob("shards/0000000002-*"))) > 1
    assert all(block_count(tensor.spec.size) > 1 for tensor in open_checkpoint(folder).tensors().values())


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


@in_pieces_only
def test_first_push(survive, old_and_new):
    old, new = old_and_new

    def check():
        with or_is_not_there("stream"):
            serves(old)

    def check_done():
        """The next push starts from the copy that this one has kept."""
        assert pulse_cli.push(new, "world/stream", step=1).version == 2
        serves(new)

    survive(lambda: pulse_cli.push(old, "world/stream", step=0), check, check_done)


def test_push(survive, old_and_new):
    old, new = old_and_new
    pulse_cli.push(old, "world/stream", step=0)

    def check_done():
        serves(new)
        assert [bool(version.anchor_bytes) for version in pulse_cli.log("world/stream").versions] == [True, True]

    survive(lambda: pulse_cli.push(new, "world/stream", step=1, anchor_every=1), lambda: serves(old, new), check_done)


def lose_anchor():
    """So that a recovery cannot start afresh."""
    next(Path("stream").glob("objects/*anchor*")).unlink()


@pytest.mark.parametrize("in_place", [False, True])
def test_pull(survive, old_and_new, in_place):
    old, new = old_and_new
    pulse_cli.push(old, "stream")
    pulse_cli.pull("stream", "world/dest")
    pulse_cli.push(new, "stream")
    lose_anchor()
    survive(
        lambda: pulse_cli.pull("stream", "world/dest", in_place=in_place),
        lambda: (holds_or_fails_to_load if in_place else holds)("world/dest", old, new),
        lambda: holds("world/dest", new),
    )


@in_pieces_only
def test_adopting_a_copy(survive, old_and_new):
    old, new = old_and_new
    for folder in old_and_new:
        pulse_cli.push(folder, "stream")
    shutil.copytree(old, "world/dest")
    lose_anchor()

    def check_done():
        assert contents("world/dest") == contents(new) | {"gone.txt": b"old"}  # it is the user's, so it stays
        assert pulse_cli.status("stream", "world/dest").ready

    survive(
        lambda: pulse_cli.pull("stream", "world/dest", in_place=True),
        lambda: holds_or_fails_to_load("world/dest", old, new),
        check_done,
    )


@pytest.mark.parametrize("is_pruned", [False, True])
@in_pieces_only
def test_mirror(survive, old_and_new, is_pruned):
    """A new mirror of a whole stream, and one that has to skip what its source has pruned."""
    old, new = old_and_new
    pulse_cli.push(old, "source")
    if is_pruned:
        pulse_cli.mirror("source", "world/stream")
        for folder in (new, old):
            pulse_cli.push(folder, "source", anchor_every=0)
    head = pulse_cli.push(new, "source", anchor_every=1).version
    if is_pruned:
        assert pulse_cli.prune("source", keep_last=1, grace=0).first_kept == head

    def check():
        with or_is_not_there("stream"):
            serves(old, new)

    def check_done():
        serves(new)
        assert pulse_cli.verify("world/stream").head == head
        assert contents("world/stream/anchors") == contents("source/anchors")

    survive(lambda: pulse_cli.mirror("source", "world/stream"), check, check_done)


def test_prune(survive):
    simulation = Simulation(width=32)
    for _ in range(5):
        pulse_cli.push(simulation.step().save(Path("model"), shards=2), "world/stream", anchor_every=3)

    def check_done():
        assert pulse_cli.verify("world/stream").first_kept == 4

    survive(
        lambda: pulse_cli.prune("world/stream", keep_last=1, grace=0),
        lambda: pulse_cli.verify("world/stream"),
        check_done,
    )


@pytest.fixture
def model():
    """Three pages, and a tensor that is cut between two of them."""
    return runs.initial(shapes={"a": (1100,), "b": (20, 25), "c": (600,)})


@pytest.fixture
def rounds(stride, model):
    """A run after round 1, the checkpoints of rounds 2 and 3, and the weights that they must give."""
    pulse_cli.loco_init(runs.save("model", model), "calm", trainers="a", snapshot_every=2, value_bits=23, gate_gain=16)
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


@in_pieces_only
def test_loco_init(survive, model):
    def check():
        with or_is_not_there("LoCo run"):
            run_is_at(runs.bits(model))

    runs.save("model", model)
    survive(lambda: pulse_cli.loco_init("model", "world/run", trainers="a"), check, lambda: run_is_at(runs.bits(model)))


@in_pieces_only
def test_loco_pull(survive, rounds):
    """From the cached state of round 1, which it replaces with that of round 2."""
    pulse_cli.loco_pull("calm", "world/dest", round=1)

    def dest_is_at(*weights):
        assert runs.bits(load_file("world/dest/model.safetensors")) in weights

    survive(
        lambda: pulse_cli.loco_pull("calm", "world/dest", round=2),
        lambda: dest_is_at(rounds[1], rounds[2]),
        lambda: dest_is_at(rounds[2]),
    )


@one_way_each
def test_loco_push(survive, rounds):
    def check_done():
        with observing():
            pulse_cli.loco_merge("world/run")
            push_round(3)
            pulse_cli.loco_merge("world/run")
        run_is_at(rounds[3])

    survive(lambda: push_round(2), lambda: pulse_cli.loco_merge("world/run", dry_run=True), check_done)


@in_pieces_only
def test_a_trainers_round_with_the_rounding_gate(survive, model):
    """Its pull records a start that lies ahead, and its push takes that start."""
    runs.start("world/run", "a", model, send=0.1)
    own = {"trainer": "a", "state": "world/state"}

    def play(number):
        if not Path(f"world/state/a/commits/{number:010}.json").exists():
            runs.save(f"a{number}", runs.trained(runs.pulled("world/run", dest="world/start", **own), number))
        pulse_cli.loco_push(f"a{number}", "world/run", round=number, **own)

    def merged():
        with observing() as dest:
            pulse_cli.loco_merge("world/run")
            return runs.bits(runs.pulled("world/run", dest=dest))

    play(1)
    merged()
    shutil.copytree("world", "before", symlinks=True)
    play(2)
    expected = merged()
    shutil.rmtree("world")
    Path("before").rename("world")

    def check_done():
        assert merged() == expected

    survive(lambda: play(2), lambda: pulse_cli.loco_merge("world/run", dry_run=True), check_done)


@one_way_each
def test_loco_merge(survive, rounds):
    def check_done():
        run_is_at(rounds[2])
        assert pulse_cli.verify("world/run").head == 2

    push_round(2)
    survive(lambda: pulse_cli.loco_merge("world/run"), lambda: run_is_at(rounds[1], rounds[2]), check_done)
