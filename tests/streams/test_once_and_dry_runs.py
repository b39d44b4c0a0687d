"""A watcher that ends, and a push or a pull that only says what it would do."""

import json
import os
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import pulse_cli
from examples import simulated
from pulse_cli import ConflictError, DamagedError, InputError
from pulse_cli.commands.main import app
from pulse_cli.stores.store import Store
from tests.support.files import contents, only

SECRET = "hf_" + "aB3" * 11 + "c"


def run(command, code=0):
    done = CliRunner().invoke(app, command.split())
    assert done.exit_code == code, done.stderr
    return done


def save(step, seed=None, shards=1):
    time.sleep(0.02)  # file times move in ticks
    return simulated.Simulation(seed=step if seed is None else seed).save(Path(f"saves/step-{step}"), shards)


class Meanwhile(threading.Event):
    """A `stop` that is never set, and acts as the trainer while a save is to settle."""

    def __init__(self, act):
        super().__init__()
        self._act = act

    def wait(self, timeout=None):
        self._act()
        return False


def once(**options):
    """The steps that a new process would publish."""
    shutil.rmtree(os.environ["PULSE_CACHE_DIR"], ignore_errors=True)
    return [result.step for result in pulse_cli.watch("saves", "stream", once=True, **{"settle": 0} | options)]


def is_served(folder):
    pulse_cli.pull("stream", "dest")
    return contents("dest") == contents(folder)


def state(top):
    """All that a write would change."""
    paths = [Path(top), *Path(top).rglob("*")]
    return {path: ((own := path.lstat()).st_ino, own.st_size, own.st_mtime_ns) for path in paths}


def test_each_pass_publishes_what_is_new_and_follows_a_restart():
    save(1), save(2)
    assert once(settle=0.05, meta={"run": "a"}) == [1, 2]
    assert once() == []
    last = save(3)
    assert once() == [3]
    time.sleep(0.02)
    (last / "tokenizer.json").write_text("{}")
    assert (once(), once(), is_served(last)) == ([3], [], True)
    again = save(2, seed=7)
    assert (once(), once(), is_served(again)) == ([2], [], True)
    assert [version.meta for version in pulse_cli.log("stream").versions[:3]] == [{"run": "a"}, {"run": "a"}, {}]


def test_a_save_that_is_being_written_waits_and_is_not_overtaken():
    save(1), save(2), save(3)
    assert once(stop=Meanwhile(lambda: save(2, seed=7))) == [1]
    assert (once(), once()) == ([2, 3], [])
    Path("saves/step-4").mkdir()
    (save(5) / "incomplete").touch()
    late = save(6) / "tokenizer.json"
    assert once(stop=Meanwhile(late.touch)) == []
    assert once() == [6]


def test_a_pass_ends_although_the_trainer_goes_on_and_sends_a_file_that_came_during_its_upload():
    first, steps = save(1), iter(range(2, 9))

    def trainer(phase, *_):
        if phase == "encode":
            (first / "tokenizer.json").exists() or (first / "tokenizer.json").write_text("{}")
            save(next(steps, 9))

    assert once(progress=trainer) == [1, 1]
    assert is_served(first)


@pytest.mark.parametrize(
    "spoil", [lambda save: (save / "notes.txt").write_text(SECRET), lambda save: min(save.glob("model-*")).unlink()]
)
def test_it_fails_for_as_long_as_the_newest_save_is_refused(spoil):
    save(1)
    spoil(save(2, shards=2))
    command = "push saves stream --watch --once --settle 0 --json"
    published, error = map(json.loads, run(command, code=2).stdout.splitlines())
    assert (published["step"], "step-2" in error["error"]["message"], "retrying" in error) == (1, True, False)
    run(command, code=2)
    save(3)
    assert json.loads(run(command).stdout)["step"] == 3
    assert run(f"{command} --quiet").output == ""


def test_it_fails_while_the_stream_is_held():
    save(1), save(2)
    once()
    pulse_cli.rollback("stream", step=1)
    for flags in ("", "--rewind"):
        assert "pulse resume" in run(f"push saves stream --watch --once --settle 0 {flags}", code=5).stderr
    pulse_cli.resume("stream")
    assert once() == []
    save(3)
    assert once() == [3]


@pytest.mark.parametrize(
    "command",
    [
        *("push typo stream --watch --once", "push saves/step-1 stream --once"),
        *("push saves stream --watch --dry-run", "pull stream dest --follow --dry-run"),
    ],
)
def test_what_cannot_work_is_refused(command):
    save(1)
    run(command, code=2)


def test_a_dry_push_gives_the_result_of_the_real_one(steps, monkeypatch):
    assert run(f"push {steps[0]} stream --dry-run").stdout.startswith("would publish version 1, step 0: anchor")
    assert not Path("stream").exists()
    Path("stream").mkdir()
    downloads, chunks = [], Store.chunks
    monkeypatch.setattr(Store, "chunks", lambda store, key, *span: downloads.append(key) or chunks(store, key, *span))
    single = {"storage_options": {"single_writer": True}}
    for folder, options in [(0, {}), (1, single), (2, {"anchor_every": 1}), (2, {}), (2, {"step": 2})]:
        before = state("stream")
        dry = pulse_cli.push(steps[folder], "stream", dry_run=True, **options)
        assert state("stream") == before
        assert dry == replace(pulse_cli.push(steps[folder], "stream", **options), dry_run=True)
    assert downloads == []  # so the base in the cache has stayed the head


def test_a_dry_push_is_refused_as_the_real_one_is(steps):
    pulse_cli.push(steps[0], "stream", step=5)
    (steps[1] / "notes.txt").write_text(SECRET)
    tensors = simulated.Simulation().tensors()
    simulated.save(
        Path("nan/model.safetensors"), tensors | {"layers.0.weight": ("BF16", np.full((96, 96), 0x7FC0, "u2"))}
    )
    before = state("stream")
    assert "token" in run(f"push {steps[1]} stream --dry-run", code=2).stderr
    assert "NaN" in run("push nan stream --dry-run", code=2).stderr
    run(f"push {steps[2]} stream --step 4 --dry-run", code=5)
    assert state("stream") == before


def test_a_dry_pass_judges_each_save_against_the_one_before(steps):
    tensors = simulated.Simulation().tensors()
    del tensors["layers.1.weight"]
    for folder in [*steps, simulated.save(Path("ckpt/step-9/model.safetensors"), tensors).parent]:
        (folder / "config.json").write_text('{"num_hidden_layers": 4}')

    def results(**options):
        passing = pulse_cli.watch("ckpt", "stream", once=True, settle=0, anchor_every=3, **options)
        published = [next(passing) for _ in steps]
        with pytest.raises(InputError, match="step-9 lacks"):
            next(passing)
        return published

    dry = results(dry_run=True)
    assert not Path("stream").exists()
    assert dry == [replace(result, dry_run=True) for result in results()]


def test_a_dry_pull_gives_the_route_of_the_real_one(steps):
    for folder in steps:
        pulse_cli.push(folder, "stream")
    assert run("pull stream model --dry-run").stdout.startswith("would pull version 5, step 4: anchor 1 and 4 patches")
    shutil.copytree(steps[1], "own")
    cases = [("model", {"step": 1}), ("model", {}), ("model", {}), ("seeded", {"seed": steps[2]})]
    for dest, options in [*cases, ("own", {"in_place": True})]:
        before = state(".")
        noisy = {"report": "worker", "on_update": "touch hooked"} | (
            {} if dest == "own" else {"check": "touch checked"}
        )
        dry = pulse_cli.pull("stream", dest, dry_run=True, **noisy, **options)
        assert state(".") == before
        assert replace(dry, seconds={}) == replace(pulse_cli.pull("stream", dest, **options), seconds={}, dry_run=True)


def test_a_dry_pull_counts_only_what_a_broken_download_has_left_to_do(steps):
    pulse_cli.push(steps[0], "stream")

    def interrupt(phase, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pulse_cli.pull("stream", "model", progress=interrupt)
    part = only(Path("model/.pulse/downloads").iterdir())
    os.truncate(part, part.stat().st_size - 100)
    assert pulse_cli.pull("stream", "model", dry_run=True).downloaded_bytes == 100
    assert pulse_cli.pull("stream", "model").downloaded_bytes == 100


def test_a_dry_pull_is_refused_as_the_real_one_is(steps):
    for url in ("stream", "other"):
        pulse_cli.push(steps[0], url)
    pulse_cli.pull("other", "taken")
    with pytest.raises(ConflictError, match="another stream"):
        pulse_cli.pull("stream", "taken", dry_run=True)
    with pytest.raises(InputError, match="in the way"):
        pulse_cli.pull("stream", steps[1], dry_run=True)
    with pytest.raises(DamagedError, match="not signed"):
        pulse_cli.pull("stream", "model", trust=pulse_cli.keygen("key").public_key, dry_run=True)
