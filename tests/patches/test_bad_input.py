import io
import json
import os
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import DamagedError, InputError, PulseError, WrongBaseError, disk
from pulse_cli.formats.container import ContainerWriter, read_table
from pulse_cli.formats.patch import PATCH
from tests.support.files import contents, flip, leftovers

SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture
def patch(steps):
    pulse_cli.diff(steps[0], steps[1], "patch")
    return Path("patch")


def rewritten(patch, change=bytes, format=1):
    """The patch with another manifest or version, and a checksum that is right."""
    data, out = patch.read_bytes(), io.BytesIO()
    table, end, _ = read_table(PATCH, lambda at, size: data[at : at + size], len(data), "")
    writer = ContainerWriter(PATCH, out.write, format)
    writer.add(data[12:end])
    writer.finish(change(table))
    return io.BytesIO(out.getvalue())


@pytest.mark.parametrize("codec", ["context", "plain"])
def test_a_wrong_base_names_its_tensors_and_leaves_nothing(steps, codec):
    pulse_cli.diff(steps[0], steps[1], "patch", codec=codec)
    flip(steps[0] / SHARD, -1)
    with pytest.raises(WrongBaseError, match=r"1 of 4 tensors .*layers\.2\.weight"):
        pulse_cli.apply(steps[0], "patch", "out")
    with pytest.raises(WrongBaseError):
        pulse_cli.verify("patch", base=steps[3])
    assert not Path("out").exists()
    assert not leftovers(".")


def test_a_dense_patch_still_needs_its_base():
    a, b, c = (Simulation(seed=seed).save(Path(str(seed))) for seed in range(3))
    pulse_cli.diff(a, b, "patch")
    with pytest.raises(WrongBaseError):
        pulse_cli.apply(c, "patch", "out")


def test_every_flipped_byte_and_every_cut_is_damage(patch):
    data = patch.read_bytes()
    for place in range(len(data)):
        for damaged in (data[:place], data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]):
            with pytest.raises(DamagedError):
                pulse_cli.verify(io.BytesIO(damaged))


def test_a_newer_format_says_to_upgrade(patch):
    with pytest.raises(InputError, match="newer format") as raised:
        pulse_cli.inspect(rewritten(patch, format=PATCH.newest + 1))
    assert "upgrade" in raised.value.hint


@pytest.mark.parametrize(
    "path", ["../escape", "/tmp/escape", "a/../../escape", ".pulse/current", ".git/config", "a\0b", "", SHARD + "/x"]
)
def test_no_path_leads_outside(steps, patch, path):
    hostile = rewritten(patch, lambda table: table.replace(b'"config.json"', json.dumps(path).encode()))
    with pytest.raises(DamagedError, match="malformed"):
        pulse_cli.apply(steps[0], hostile, "deep/out")
    assert not Path("deep").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: os.truncate(file, 5000), "truncated"),
        (lambda file: os.truncate(file, 20), "truncated"),
        (lambda file: os.truncate(file, 0), "truncated"),
        (lambda file: file.write_bytes(file.read_bytes() + b"x"), "stray bytes"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda file: file.write_bytes(b"\xff" * 100), "limit"),
        (lambda file: file.write_bytes((200_000).to_bytes(8, "little") + b"[" * 200_000), "nested"),
        (lambda file: file.unlink(), f"missing: {SHARD}"),
        (lambda file: (file.unlink(), file.symlink_to("nowhere")), "broken link"),
        (lambda file: (file.unlink(), os.mkfifo(file)), "special file"),
        (lambda file: file.with_name("loop").symlink_to("."), "link to a folder that holds it"),
        (lambda file: [other.unlink() for other in file.parent.iterdir()], "empty folder"),
    ],
)
def test_an_unusable_checkpoint_names_the_cause(steps, spoil, cause):
    spoil(steps[1] / SHARD)
    with pytest.raises(InputError, match=cause):
        pulse_cli.diff(steps[0], steps[1], "patch")
    assert not Path("patch").exists()


def test_a_missing_shard_can_be_allowed(steps):
    (steps[1] / SHARD).unlink()
    assert SHARD not in pulse_cli.diff(steps[0], steps[1], "patch", allow_missing=True).files


@pytest.mark.parametrize(
    "change", [lambda file: os.truncate(file, 100), lambda file: file.write_bytes(file.read_bytes())]
)
def test_a_file_that_changes_while_it_is_read_is_an_error(steps, change):
    os.utime(steps[1] / SHARD, (0, 0))
    with pytest.raises(InputError, match="changed while it was read"):
        pulse_cli.diff(steps[0], steps[1], "patch", progress=lambda *_: change(steps[1] / SHARD))
    assert not Path("patch").exists()


def test_an_existing_output_needs_force_and_inputs_are_never_written(steps, patch):
    before = contents("ckpt")
    Path("out").mkdir()
    Path("out", SHARD).hardlink_to(steps[0] / SHARD)
    Path("link").symlink_to(steps[0])
    with pytest.raises(InputError, match="exists"):
        pulse_cli.apply(steps[0], patch, "out")
    for out in (steps[0], "link", "link/inside", "ckpt", patch, "."):
        with pytest.raises(InputError):
            pulse_cli.apply(steps[0], patch, out, force=True)
    with pytest.raises(InputError):
        pulse_cli.diff(steps[0], steps[1], f"link/{SHARD}", force=True)
    pulse_cli.apply(steps[0], patch, "out", force=True)
    assert (contents("ckpt"), contents("out")) == (before, contents(steps[1]))


def test_free_space_is_checked_before_writing(steps, patch, monkeypatch):
    monkeypatch.setattr(disk, "has_space", lambda *_: False)
    with pytest.raises(PulseError, match="no space left"):
        pulse_cli.apply(steps[0], patch, "out")
