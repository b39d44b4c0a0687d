"""URL@41, wherever a checkpoint stands."""

import getpass
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import fsspec
import pytest
from typer.testing import CliRunner

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import ConflictError, DamagedError, InputError
from pulse_cli.commands.main import app
from pulse_cli.stores.store import Store
from pulse_cli.stores.urls import redacted, split_selector
from tests.support import runs
from tests.support.files import contents, flip, leftovers, only
from tests.support.servers import http_server, static_files


@pytest.fixture(autouse=True)
def temporary_files(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert not leftovers(tmp_path)


def published(steps, url="stream", **options):
    """As steps 40 and up, with the tag stable on 41."""
    for step, folder in enumerate(steps, 40):
        pulse_cli.push(folder, url, step=step, **options)
    pulse_cli.tag(url, "stable", step=41, **options)


def run(command, code=0, **variables):
    done = CliRunner().invoke(app, command.split(), env=variables)
    assert done.exit_code == code, done.stderr
    return done.stdout + done.stderr


def digest(checkpoint, **options):
    return pulse_cli.inspect(checkpoint, **options).files_digest


@pytest.mark.parametrize(
    ("name", "parts"),
    {
        "dir@41": ("dir", "41"),
        "a@b/dir/@v1.2": ("a@b/dir/", "v1.2"),
        "a@b@latest": ("a@b", "latest"),
        "file:///dir@41": ("file:///dir", "41"),
        "s3://bucket@41": ("s3://bucket", "41"),
        "ssh://user@host:22/path@41": ("ssh://user@host:22/path", "41"),
        "ssh://user:p@ss@host/path@41": ("ssh://user:p@ss@host/path", "41"),
        "http://[::1]:8000/path@41": ("http://[::1]:8000/path", "41"),
        "https://host/path@41?token=a@b": ("https://host/path?token=a@b", "41"),
        "https://host/path?token=a@41": ("https://host/path?token=a", "41"),
        **dict.fromkeys(["dir", "@41", "dir@", "dir@41/", "a@b/dir", "user@host:dir", "dir@-1", "dir@٤"]),
        **dict.fromkeys(["ssh://user@host", "ssh://user@host/path", "ssh://user:p@ss@host", "ssh://user:p/w@host"]),
        **dict.fromkeys(["hf://org/model@main", "hf://org/model@41", "abfs://container@account", "s3://a:b@bucket"]),
    }.items(),
)
def test_only_an_at_sign_that_ends_the_path_starts_a_selector(name, parts):
    assert split_selector(name) == parts


def test_a_selector_is_not_taken_for_a_login():
    assert redacted("http://[::1]:8000/path@41") == "http://[::1]:8000/path@41"
    assert redacted("http://user:secret@[::1]:8000/path@41") == "http://[::1]:8000/path@41"


def test_every_command_takes_a_version(steps):
    published(steps[:3])
    run("diff stream@40 stream@stable -o patch")
    assert pulse_cli.inspect("patch") == pulse_cli.diff(*steps[:2], "patch")
    run("verify patch --base stream@40")
    assert "than stream@latest" in run("verify patch --base stream@latest", code=3)
    run("apply stream@40 patch -o applied")
    run("export stream@latest -o exported")
    assert (contents("applied"), contents("exported")) == (contents(steps[1]), contents(steps[2]))
    assert digest("stream@42") == digest(Path("stream@latest")) == digest(steps[2])
    assert pulse_cli.pull("stream", "dest", seed="stream@40").anchor is None
    assert contents("dest") == contents(steps[2])
    compared = pulse_cli.stats(["stream@40", steps[1], "stream@latest"]).steps
    assert (compared[0].base, compared[1].target) == ("stream@40", "stream@latest")
    assert [step.patch_bytes for step in compared] == [step.patch_bytes for step in pulse_cli.stats(steps[:3]).steps]

    Simulation().save(Path("bare")).joinpath("config.json").unlink()
    run("export bare --files stream@41 -o whole")
    assert contents("whole") == contents("bare") | {"config.json": contents(steps[1])["config.json"]}


def test_loco_takes_versions():
    weights = [runs.initial(), *(runs.trained(runs.initial(), seed) for seed in (1, 2))]
    for step, own in enumerate(weights):
        pulse_cli.push(runs.save(f"saved-{step}", own), "stream", step=step)
    for url, name in {"run": "stream@{}", "plain": "saved-{}"}.items():
        pulse_cli.loco_init(name.format(0), url, trainers="a,b")
        pulse_cli.loco_push(name.format(1), url, trainer="a", round=1, state=f"state-{url}")
        pulse_cli.loco_merge(url, checkpoints={"b": name.format(2)}, round=1)
    assert runs.bits(runs.pulled("run", 1)) == runs.bits(runs.pulled("plain", 1))


def test_in_a_bucket(s3, steps):
    published(steps[:2], s3)
    assert digest(f"{s3}@stable") == digest(steps[1])
    assert f"{s3}@latest" in run(f"inspect {s3}", code=2)
    assert "has no step 7" in run(f"inspect {s3}@7", code=2)
    assert "does not exist" in run(f"inspect {s3}-typo@40", code=2)
    fsspec.filesystem("s3", skip_instance_cache=True).mkdir(bucket := s3.rpartition("/")[2])
    pulse_cli.push(f"{s3}@40", f"s3://{bucket}")
    assert digest(f"s3://{bucket}@40") == digest(steps[0])


def test_over_ssh_with_a_user_and_beside_paths_that_hold_an_at_sign(ssh, steps):
    published(steps[:2], "remote")
    url = ssh.replace("://", f"://{getpass.getuser()}@")
    for name in ("remote@41", "remote@copy"):
        shutil.copytree(steps[3], name)
    assert [digest(url + end) for end in ("@40", "@copy", "@41/", "/@41")] == [digest(steps[n]) for n in (0, 3, 3, 1)]
    assert "both a path and a version" in run(f"inspect {url}@41", code=2)


def test_on_a_web_server_and_without_its_credentials(steps, tmp_path):
    published(steps[:2])
    with http_server(static_files(tmp_path)) as port:
        url, shown = f"http://user:p@ssword@127.0.0.1:{port}/stream", f"http://127.0.0.1:{port}/stream"
        step = only(pulse_cli.stats([f"{url}@40?key=secret", f"{url}?key=secret@latest"]).steps)
        assert (step.base, step.target) == (f"{shown}@40", f"{shown}@latest")
        assert digest(f"{url}@41") == digest(steps[1])
        assert f"there is no stream at {shown}s\n" in run(f"export {url}s@41 -o out", code=2)


@pytest.mark.parametrize(
    "command",
    ["diff stream@40 stream@42 -o p", "diff stream@42 stream@40 -o p", "stats stream@42 stream@stable stream@40"],
)
def test_no_object_is_downloaded_twice_and_no_second_anchor(steps, monkeypatch, command):
    for step in range(3):
        pulse_cli.push(steps[step], "stream", step=40 + step, anchor_every=1)
    pulse_cli.tag("stream", "stable", step=41)
    keys, chunks = [], Store.chunks
    monkeypatch.setattr(Store, "chunks", lambda store, key, *span: keys.append(key) or chunks(store, key, *span))
    run(command)
    assert sorted(key.split("-")[1] for key in keys) == ["anchor", "patch", "patch"]


def test_export_gives_exactly_the_files_of_a_version(steps):
    for name in (".hidden", "logs/train.log", "optimizer.pt", "deep/er/empty"):
        (steps[0] / name).parent.mkdir(parents=True, exist_ok=True)
        (steps[0] / name).write_text(name * ("empty" not in name))
    pushed = pulse_cli.push(steps[0], "stream", allow_files="*", training_state=True)
    result = pulse_cli.export("stream@0", "new/out")
    assert (result.digest, result.files) == (pushed.digest, sorted(contents(steps[0])))
    assert contents("new/out") == contents(steps[0])
    for path in Path("new/out").rglob("*"):
        assert not path.is_symlink()
        assert not path.name.startswith(".pulse")
        assert path.is_dir() or path.stat().st_nlink == 1


def test_export_casts_a_version():
    pulse_cli.push(Simulation().save(Path("masters"), dtype="F32"), "stream")
    pulse_cli.export("stream@0", "out", cast="bf16")
    assert pulse_cli.inspect("out").digest == pulse_cli.inspect(Simulation().save(Path("halves"))).digest


def test_a_push_from_a_version_has_its_step_and_meta(steps):
    pulse_cli.push(steps[0], "stream", step=40, meta={"reward": 1})
    for options in ({}, {}, {"step": 50, "meta": {"by": "me"}}):
        pulse_cli.push("stream@latest", "other", **options)
    assert [(v.step, v.meta) for v in pulse_cli.log("other").versions] == [(40, {"reward": "1"}), (50, {"by": "me"})]
    assert digest("other@40") == digest(steps[0])


READERS = [
    *("diff {0} ckpt/step-1 -o out", "diff ckpt/step-1 {0} -o out --cast bf16", "apply {0} patch -o out"),
    *("inspect {0}", "verify patch --base {0}", "stats {0} ckpt/step-1", "push {0} out", "export {0} -o out"),
    *("export ckpt/step-0 --files {0} -o out", "pull signed dest --seed {0}", "loco-init {0} out --trainers a"),
]


@pytest.mark.parametrize("url", ["stream", "run"])
def test_a_stream_or_run_is_never_read_as_files(steps, url):
    published(steps[:2])
    shutil.copytree("stream", "signed")
    runs.start("run")
    pulse_cli.diff(*steps[:2], "patch")
    before, hint = contents(url), "stream@latest" if url == "stream" else "loco-pull"
    for command in [*READERS, "apply {0} patch --in-place", "push {0} out --watch --once"]:
        assert hint in run(command.format(url), code=2)
    assert "LoCo run" in run("inspect run@0", code=2)
    assert contents(url) == before
    assert not Path("out").exists()


def test_trusted_keys_hold_in_every_command(steps):
    pulse_cli.keygen("key")
    published(steps[:2])
    published(steps[:2], "signed", sign_key="key")
    pulse_cli.diff(*steps[:2], "patch")
    for number, command in enumerate(READERS):
        assert "not signed" in run(command.format("stream@40"), code=4, PULSE_TRUST="key.pub")
        assert not Path("out").exists()
        said = run(f"{command} --trust key.pub".format("signed@40").replace(" out", f" out-{number}"))
        assert "--trust" not in said
    run("diff ckpt/step-0 ckpt/step-1 -o patch", PULSE_TRUST="missing.pub")


def test_a_key_signs_no_version_that_it_has_not_verified(steps):
    for name in ("key", "own"):
        pulse_cli.keygen(name)
    published(steps[:2])
    published(steps[:2], "signed", sign_key="key")
    for source in ("stream@40", "signed@40"):
        assert "--trust" in run(f"push {source} other --sign-key own", code=4)
    run("push signed@40 other --sign-key own --trust key.pub")
    run("push other@40 third --sign-key own")
    assert digest("third@40", trust="own.pub") == digest(steps[0])


def test_a_name_with_two_meanings_is_refused(steps):
    published(steps[:2])
    for name in ("stream@41", "stream@99", "stream@copy", "alone@41"):
        shutil.copytree(steps[3], name)
    assert "write stream@41/ for the path, or stream/@41 for" in run("inspect stream@41", code=2)
    assert set(map(digest, ["stream@41/", "stream@99", "stream@copy", "alone@41"])) == {digest(steps[3])}
    assert digest("stream/@41") == digest(steps[1])
    assert pulse_cli.diff("stream@40", "stream@stable", "stream@40.pulse") == pulse_cli.inspect("stream@40.pulse")

    for name in ("2026", "latest", "40"):
        pulse_cli.tag("stream", name, step=40)
    assert digest("stream@2026") == digest("stream@40") == digest(steps[0])
    with pytest.raises(ConflictError, match="two meanings"):
        digest("stream@latest")


def test_nothing_writes_to_a_version_or_its_stream(steps):
    published(steps[:2])
    pulse_cli.diff(*steps[:2], "patch")
    before = contents("stream")
    assert "never changes" in run("apply stream@40 patch --in-place", code=2)
    assert "no saves" in run("push stream@40 other --watch", code=2)
    assert "--step" in run("pull stream@40 dest", code=2)
    for command in ("export stream@40 -o stream", "apply stream@40 patch -o stream/objects"):
        assert "would change the input" in run(f"{command} --force", code=2)
    assert "would change the input" in run("diff stream@40 stream@41 -o stream/probe --force", code=2)
    assert contents("stream") == before


def test_what_is_missing_damaged_or_abandoned_is_named(steps):
    published(steps[:3])
    assert "its tags are stable" in run("inspect stream@typo", code=2)
    assert "typo@40 does not exist" in run("inspect typo@40", code=2)
    pulse_cli.rollback("stream", step=41)
    assert "stream@42 is version 3, which a rewind or a rollback has abandoned" in run("inspect stream@42")
    assert "abandoned" not in run("inspect stream@41")
    flip(only(Path("stream/objects").glob("*2-patch*")))
    with pytest.raises(DamagedError):
        pulse_cli.export("stream@42", "out")
    assert not Path("out").exists()
    pulse_cli.push(steps[3], "stream", anchor_every=1, rewind=True)
    pulse_cli.tag("stream", "stable", delete=True)
    pulse_cli.prune("stream", keep_last=1, grace=0)
    with pytest.raises(InputError, match="pruned"):
        digest("stream@40")


def test_a_follower_keeps_no_copy_of_its_seed(steps, temporary_files):
    published(steps[:2])
    following = pulse_cli.follow("stream", "dest", seed="stream@40", stop=threading.Event())
    assert next(following).anchor is None
    assert not list(temporary_files.iterdir())
    following.close()


def test_the_next_command_clears_up_after_a_kill(steps, temporary_files):
    published(steps[:2])
    kill = "lambda phase, *_: phase == 'encode' and os.kill(os.getpid(), 9)"
    program = f"import os, pulse_cli; pulse_cli.diff('stream@40', 'stream@41', 'patch', progress={kill})"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(temporary_files)})
    assert done.returncode == -signal.SIGKILL
    assert leftovers(temporary_files)
    pulse_cli.diff("stream@40", "stream@41", "patch")
    assert not list(temporary_files.iterdir())
