import shutil
import tempfile
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation, save
from tests.support.files import contents, flip, leftovers


def inodes(folder):
    return {file.name: file.stat().st_ino for file in folder.iterdir()}


def test_the_files_themselves_change_and_twice_is_a_no_op(steps):
    patches = [f"{number}.pulse" for number in range(2)]
    for number, patch in enumerate(patches):
        pulse_cli.diff(steps[number], steps[number + 1], patch)
    before = inodes(steps[0])
    for is_repeat in (False, True):
        assert pulse_cli.apply(steps[0], patches, in_place=True).already_target == is_repeat
        assert (contents(steps[0]), inodes(steps[0])) == (contents(steps[2]), before)
    assert not leftovers(".")


def test_nothing_is_written_before_all_is_verified(steps):
    pulse_cli.diff(steps[0], steps[1], "patch")
    flip(steps[0] / "model-00002-of-00002.safetensors", -1)
    before = contents(steps[0])
    with pytest.raises(pulse_cli.WrongBaseError):
        pulse_cli.apply(steps[0], "patch", in_place=True)
    assert contents(steps[0]) == before
    assert not leftovers(".")


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_links_are_replaced_and_never_written_through(steps, link):
    pulse_cli.diff(steps[0], steps[1], "patch")
    before = contents(steps[0])
    Path("model").mkdir()
    for file in steps[0].iterdir():
        link(Path("model", file.name), file)
    pulse_cli.apply("model", "patch", in_place=True)
    assert (contents("model"), contents(steps[0])) == (contents(steps[1]), before)


def test_a_new_layout_replaces_the_old_shards_and_spares_other_files():
    simulation = Simulation()
    base, other = simulation.save(Path("base")), simulation.save(Path("other"), shards=3)
    pulse_cli.diff(base, target := simulation.step().save(Path("target"), shards=2), "patch")
    for folder in (base, other):
        (folder / "notes.txt").write_text("mine")
        pulse_cli.apply(folder, "patch", in_place=True)
        assert contents(folder) == contents(target) | {"notes.txt": b"mine"}


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no RAM disk")
def test_in_a_ram_disk():
    simulation = Simulation(layers=2, width=1100)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        pulse_cli.diff(simulation.save(Path(folder)), simulation.step().save(Path("target")), "patch")
        pulse_cli.apply(folder, "patch", in_place=True)
        assert contents(folder) == contents("target")


def test_a_single_file(steps):
    old, new = (step / "model-00001-of-00002.safetensors" for step in steps[:2])
    pulse_cli.diff(old, new, "patch")
    pulse_cli.apply(shutil.copy(old, "model.safetensors"), "patch", in_place=True)
    assert contents("model.safetensors") == contents(new)


def test_other_weights_with_the_same_names_survive_a_resharding():
    simulation = Simulation()
    pulse_cli.diff(base := simulation.save(Path("base")), simulation.step().save(Path("target"), shards=2), "patch")
    ema = contents(save(base / "ema.safetensors", Simulation(seed=1).tensors()))
    pulse_cli.apply(base, "patch", in_place=True)
    assert contents(base) == contents("target") | {"ema.safetensors": ema}


def test_a_journal_is_not_replayed_onto_restored_files(steps, monkeypatch):
    pulse_cli.diff(steps[0], steps[1], "patch")
    with monkeypatch.context() as patch:
        patch.setattr("pulse_cli.disk.edit_at", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            pulse_cli.apply(steps[0], "patch", in_place=True)
    shutil.copytree(steps[4], steps[0], dirs_exist_ok=True)
    with pytest.raises(pulse_cli.DamagedError, match="no longer the file"):
        pulse_cli.apply(steps[0], "patch", in_place=True)
    assert contents(steps[0]) == contents(steps[4])


def test_a_read_only_file_stays_so(steps):
    pulse_cli.diff(steps[0], steps[1], "patch")
    (shard := min(steps[0].glob("*.safetensors"))).chmod(0o400)
    pulse_cli.apply(steps[0], "patch", in_place=True)
    assert (contents(steps[0]), shard.stat().st_mode & 0o777) == (contents(steps[1]), 0o400)
