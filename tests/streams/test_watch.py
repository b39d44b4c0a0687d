import errno
import logging
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli import InputError, disk
from pulse_cli.formats.errors import OutageError
from pulse_cli.inputs import series
from pulse_cli.saves import step_names
from pulse_cli.stores.store import Store
from tests.support.cli import eventually
from tests.support.files import contents
from tests.support.servers import http_server, static_files


def save(name, seed, shards=1):
    time.sleep(0.02)  # file times move in ticks
    return Simulation(seed=seed).save(Path("saves", name), shards)


class Watching:
    """A watcher that looks only when the test says so, so that a test can tell that nothing happened."""

    def __init__(self, monkeypatch, caplog, **options):
        def by_hand(attempt, interval, stop):
            while True:
                yield attempt()

        monkeypatch.setattr("pulse_cli.sync.watch.poll", by_hand)
        caplog.set_level(logging.INFO, "pulse")
        self._caplog, self._looks = caplog, pulse_cli.watch("saves", "stream", settle=0, **options)

    def pushed(self):
        """The steps that it publishes until it is idle."""
        self._caplog.clear()
        steps, idle = [], 0
        while idle < 3:
            result = next(self._looks)
            steps, idle = ([*steps, result.step], 0) if result else (steps, idle + 1)
            assert len(steps) < 20
        return steps

    def said(self, level=logging.WARNING):
        return "\n".join(record.getMessage() for record in self._caplog.records if record.levelno == level)


@pytest.fixture
def watching(monkeypatch, caplog):
    return lambda **options: Watching(monkeypatch, caplog, **options)


def is_served(folder):
    pulse_cli.pull("stream", "dest")
    return contents("dest") == contents(folder)


@pytest.mark.parametrize(
    "name",
    [
        *("120", "000120", "checkpoint-120", "step_120", "global_step120", "iter_0000120", "model120", "120steps"),
        *("global_step=120.0", "epoch=3-step=120-val_loss=0.91.ckpt", "epoch=3-step=120-v1.ckpt", "ep3-ba120-rank0"),
        *("gpt--val_loss=2.00-step=120-consumed_samples=7680.0-last", "step-120-lr1e-05", "Step 120", "epoch_120"),
        *("checkpoint-120-2026-03-14_15-09-26", "20260314T150926Z-120", "ckpt_120_1773500966", "120-9f3a77c1"),
        *("checkpoint-2026-03-14-120", "qwen2.5-7b-120", "120_loss_0.75", "epoch_3_120", "run-7-120-bf16"),
    ],
)
def test_steps_are_read_as_trainers_write_them(name):
    assert step_names.step_in(name) == 120
    assert not step_names.is_temporary(name)
    assert step_names.family_of(name) == step_names.family_of(name.replace("120", "9"))


@pytest.mark.parametrize(
    "name", ["final", "3-120", "step-1.5", "step-10k", "2026-03-14", "ckpt-1773500966", "loss=0.91", "qwen-7b", "run-3"]
)
def test_a_step_is_never_guessed(name):
    with pytest.raises(InputError):
        step_names.step_in(name)


def test_whole_folders_go_in_order_and_what_is_published_is_skipped(steps):
    pulse_cli.push(steps[1], "stream", step=1)
    shard = min(steps[4].glob("*.safetensors"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:1000])
    watcher = pulse_cli.watch("ckpt", "stream", interval=0.01, settle=0.02)
    assert [next(watcher).step, next(watcher).step] == [2, 3]
    threading.Timer(0.3, shard.write_bytes, [whole]).start()
    assert next(watcher).step == 4
    assert is_served(steps[4])


def test_every_folder_that_is_skipped_is_named_once(watching):
    temporary = ["tmp-checkpoint-900", "checkpoint-900.orbax-checkpoint-tmp-1700000000", ".checkpoint-900"]
    strays = ["final", "sft-5000", "checkpoint-700-merged"]
    for seed, name in enumerate(["checkpoint-10", "checkpoint-20", *temporary, *strays]):
        save(name, seed)
    for name in ("runs", "eval-1", "eval-2", "eval-3"):
        Path("saves", name).mkdir()
    shutil.copy("saves/final/model.safetensors", "saves/step-30.safetensors")
    watcher = watching()
    assert watcher.pushed() == [10, 20]
    assert [watcher.said().count(f"{name}:") for name in [*strays, "step-30.safetensors"]] == [1] * 4
    assert [watcher.said(logging.INFO).count(f"/{name}:") for name in [*temporary, "runs", "eval-3"]] == [1] * 5
    for name in ("checkpoint-10", "checkpoint-20"):  # the series stays when the trainer has deleted all of it
        shutil.rmtree(f"saves/{name}")
    assert watcher.pushed() == []
    assert "no save with a step" in watcher.said()


def test_a_pattern_reads_the_other_names(watching):
    for seed, name in enumerate(["10-3", "20-1", "other-30"]):
        save(name, seed)
    assert watching(step_pattern=r"^(?P<step>\d+)-(\d)$").pushed() == [10, 20]
    for pattern in ("(", r"\d+", r"(\d+)-(\d+)"):
        with pytest.raises(InputError, match="step_pattern"):
            next(pulse_cli.watch("saves", "stream", step_pattern=pattern))


@pytest.mark.parametrize(
    "marker", ["step=2-unfinished", "step=2.ckpt/.incomplete", "step=2.ckpt/a.tmp", "latest_checkpointed_iteration.txt"]
)
def test_a_save_that_is_marked_unfinished_waits(watching, marker):
    save("step=1.ckpt", 1)
    last = save("step=2.ckpt", 2)
    Path("saves", marker).write_text("1")
    watcher = watching()
    assert watcher.pushed() == [1]
    assert Path(marker).name in watcher.said()
    Path("saves", marker).unlink()
    assert watcher.pushed() == [2]
    assert is_served(last)


def test_a_folder_that_never_settles_is_named(watching, monkeypatch, caplog):
    log = save("step-1", 1) / "metrics.csv"
    monkeypatch.setattr(series, "_LONG_UNSETTLED", 0)
    watcher = watching()
    for size in range(3):
        log.write_text("x" * size)
        assert next(watcher._looks) is None
    assert "keeps changing" in watcher.said()
    log = log.rename(log.with_name("train.log"))  # which is not sent, and so holds up nothing
    assert next(watcher._looks) is None
    log.write_text("more")
    assert next(watcher._looks).step == 1


@pytest.mark.parametrize("is_running", [True, False])
def test_late_files_are_sent(watching, is_running):
    folder = save("step-5", 5, shards=2)
    index = (folder / "model.safetensors.index.json").rename("index")
    watcher = watching()
    assert watcher.pushed() == [5]
    index.rename(folder / "model.safetensors.index.json")
    (folder / "tokenizer.json").write_text("{}")
    watcher = watcher if is_running else watching()
    assert (watcher.pushed(), watcher.said()) == ([5], "")
    assert is_served(folder)
    following = save("step-7", 7)
    save("step-6", 6)  # saves that overlap may end out of order, and a late file is no rewind
    assert watcher.pushed() == [6, 7]
    assert is_served(following)


@pytest.mark.parametrize("training_state", [False, True])
def test_tidying_old_saves_never_rewinds(watching, training_state):
    for step in (100, 200, 300):
        (save(f"checkpoint-{step}", step) / "optimizer.pt").write_text("state")
    watcher = watching(training_state=training_state)
    assert watcher.pushed() == [100, 200, 300]
    old = Path("saves/checkpoint-100")
    for tidy in (
        (old / "optimizer.pt").unlink,
        Path("saves/checkpoint-300/optimizer.pt").unlink,
        (old / "eval.json").touch,
        lambda: shutil.copy(old / "model.safetensors", old / "export.bin"),
        (old / "export.bin").unlink,
        (old / "model.safetensors").touch,
        lambda: Path("saves/checkpoint-200").rename("saves/checkpoint-250"),
        Path("saves/checkpoint-300/config.json").unlink,
        lambda: shutil.rmtree("saves/checkpoint-300"),
    ):
        tidy()
        assert watcher.pushed() == []
    assert watching(training_state=training_state).pushed() == []


@pytest.mark.parametrize("step", [100, 150, 300])
@pytest.mark.parametrize("is_running", [True, False])
def test_a_restart_is_followed(watching, step, is_running):
    for old in (100, 200, 300):
        save(f"checkpoint-{old}", old)
    watcher = watching()
    assert watcher.pushed() == [100, 200, 300]
    again = save(f"checkpoint-{step}", 1)
    watcher = watcher if is_running else watching()
    assert watcher.pushed() == [step]
    assert "restarted" in watcher.said()
    assert watching().pushed() == []  # the old run's later steps are still there
    assert is_served(again)
    following = save("checkpoint-200", 2)
    assert watcher.pushed() == [200]
    assert is_served(following)


def test_a_save_that_is_half_overwritten_is_not_published(watching):
    old, new = save("step-1", 1, shards=2), Simulation(seed=2).save(Path("new"), 2)
    watcher = watching()
    assert watcher.pushed() == [1]
    for shard, expected in zip(sorted(new.glob("*.safetensors")), ([], [1]), strict=True):
        shutil.copy(shard, old)
        assert watcher.pushed() == expected
    assert is_served(new)


def test_a_save_that_finishes_after_the_next_is_no_restart(watching):
    (save("step-1", 1) / "model.safetensors").write_bytes(b"cut")
    save("step-2", 2)
    watcher = watching()
    assert watcher.pushed() == [2]
    save("step-1", 1)
    assert watcher.pushed() == []
    assert "finished only after" in watcher.said()


def test_a_rollback_by_hand_stands_and_a_restored_store_is_filled_again(watching):
    first, watcher = save("step-1", 1), watching()
    assert watcher.pushed() == [1]
    shutil.copytree("stream", "backup")
    last = save("step-2", 2)
    assert watcher.pushed() == [2]
    pulse_cli.push(first, "stream", step=1, rewind=True)
    assert watcher.pushed() == []
    shutil.rmtree("stream")
    Path("backup").rename("stream")
    assert watcher.pushed() == [2]
    assert is_served(last)


def aged(folder, seconds):
    for file in folder.iterdir():
        os.utime(file, (time.time() - seconds,) * 2)
    return folder


def test_a_restart_that_no_watcher_saw_leaves_the_old_run_unpublished(watching):
    aged(save("step-300", 3), 60)
    newest, watcher = save("step-200", 2), watching()
    assert watcher.pushed() == [200]
    assert "given up" in watcher.said()
    assert is_served(newest)


def test_a_stream_that_is_past_all_saves_is_warned_of(watching):
    save("step-200", 2)
    pulse_cli.push(Simulation().save(Path("other")), "stream", step=300)
    watcher = watching()
    assert watcher.pushed() == []
    assert "already at step 300" in watcher.said()


@pytest.mark.parametrize("rewind", [False, True])
def test_neither_a_new_save_nor_a_restart_lifts_a_hold(watching, rewind):
    first, watcher = save("step-1", 1), watching(rewind=rewind)
    save("step-2", 2)
    assert watcher.pushed() == [1, 2]
    pulse_cli.rollback("stream", step=1)
    save("step-3", 3)
    assert (watcher.pushed(), "pulse resume" in watcher.said()) == ([], True)
    assert is_served(first)
    restarted = save("step-2", 4)
    assert watcher.pushed() == watching().pushed() == []
    shutil.rmtree("saves/step-3")
    if rewind:
        watcher = watching(rewind=True)
    else:
        pulse_cli.resume("stream")
        assert watcher.pushed() == []
        restarted = save("step-2", 5)
    assert watcher.pushed() == [2]
    assert is_served(restarted)


@pytest.mark.parametrize("is_running", [True, False])
def test_a_mended_file_is_sent_although_it_is_shorter(watching, is_running):
    folder, watcher = save("step-1", 1), watching()
    (folder / "generation_config.json").write_text('{"eos_token_id": 151643}')
    assert watcher.pushed() == [1]
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    assert (watcher if is_running else watching()).pushed() == [1]
    assert is_served(folder)


def test_a_new_watcher_leaves_what_was_mended_by_hand(watching):
    mended = shutil.copytree(save("step-1", 1), "mended")
    Path(mended, "config.json").write_text("{}")
    pulse_cli.push(mended, "stream", step=1)
    assert watching().pushed() == []
    assert is_served(mended)


def test_another_model_is_no_restart(watching):
    pulse_cli.push(Simulation(layers=9).save(Path("other")), "stream", step=5000)
    save("step-1", 1)
    watcher = watching()
    assert (watcher.pushed(), "another model" in watcher.said()) == ([], True)


def test_a_restart_at_a_step_that_was_refused_is_followed(watching):
    (save("step-2", 2) / "notes").write_text("hf_" + "a1" * 17)
    save("step-3", 3)
    watcher = watching()
    assert watcher.pushed() == [3]
    shutil.rmtree("saves/step-2")
    restarted = save("step-2", 4)
    assert watcher.pushed() == [2]
    assert is_served(restarted)


def test_an_idle_look_reads_a_bounded_number_of_saves_and_misses_none(watching, monkeypatch):
    for step in range(1, 301):
        aged(Simulation(layers=1, width=4, seed=step).save(Path(f"saves/step-{step}")), 1000 - step)
    pulse_cli.push("saves/step-300", "stream", step=300)
    watcher, listed, list_files = watching(), [], series.list_files
    assert watcher.pushed() == []
    monkeypatch.setattr(series, "list_files", lambda folder: listed.append(folder) or list_files(folder))
    assert next(watcher._looks) is None
    assert 0 < len(listed) < 100
    restarted = Simulation(layers=1, width=4).save(Path("saves/step-7"))
    assert watcher.pushed() + watcher.pushed() + watcher.pushed() == [7]
    assert is_served(restarted)


def test_folders_may_vanish_at_any_moment(watching):
    doomed = save("step-1", 1)
    watcher = watching(progress=lambda *_: shutil.rmtree(doomed, ignore_errors=True))
    assert watcher.pushed() == []
    assert "deleted" in watcher.said()
    Path("saves").rmdir()
    assert watcher.pushed() == []
    last = save("step-2", 2)
    assert watcher.pushed() == [2]
    assert is_served(last)


@pytest.mark.parametrize(
    ("owner", "seam", "fault"),
    [(disk, "perform", OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))), (Store, "attempt", OutageError("down"))],
)
def test_it_outlives_a_full_disk_and_an_outage(monkeypatch, caplog, owner, seam, fault):
    def fail(*_):
        raise fault

    save("step-1", 1)
    stop = threading.Event()
    watcher = pulse_cli.watch("saves", "stream", interval=0.01, settle=0, stop=stop)
    assert next(watcher).step == 1
    last = save("step-2", 2)
    with ThreadPoolExecutor(1) as pool:
        try:
            with monkeypatch.context() as broken:
                broken.setattr(owner, seam, fail)
                coming = pool.submit(next, watcher)
                eventually(lambda: "trying again" in caplog.text or coming.done())
            assert coming.result(60).step == 2
        finally:
            stop.set()
    assert is_served(last)


def test_it_ends_on_a_fault_that_no_later_save_would_mend():
    pulse_cli.keygen("key")
    pulse_cli.push(save("step-1", 1), "signed", step=1, sign_key="key")
    model = Simulation().save(Path("model"))
    save("step-2", 2)
    with http_server(static_files(Path.cwd())) as port:
        slips = {"signed": "is signed", model: "holds a model", f"http://127.0.0.1:{port}/new": "reading only"}
        for url, message in slips.items():
            with pytest.raises(InputError, match=message):
                next(pulse_cli.watch("saves", url, interval=0.01, settle=0))


def test_a_slow_anchor_does_not_hold_up_the_next_save(steps, monkeypatch):
    put = Store.put

    def slow(store, key, data):
        if "0003-anchor" in key:
            eventually(Path("stream/versions/0000000005.json").exists)
        put(store, key, data)

    monkeypatch.setattr(Store, "put", slow)
    watcher = pulse_cli.watch("ckpt", "stream", interval=0.01, settle=0, anchor_every=2)
    results = [next(watcher) for _ in steps]
    assert [(result.step, bool(result.anchor_bytes)) for result in results] == [(n, n % 2 == 0) for n in range(5)]


def test_a_disk_that_is_full_from_the_start_is_outlived(steps, monkeypatch):
    perform, faults = disk.perform, [OSError(errno.ENOSPC, "full")] * 3

    def full_at_first(*operation):
        if faults:
            raise faults.pop()
        perform(*operation)

    monkeypatch.setattr(disk, "perform", full_at_first)
    assert next(pulse_cli.watch("ckpt", "stream", interval=0.01, settle=0)).step == 0


@pytest.mark.parametrize("last_step", [200, 300])
def test_a_restart_that_a_restore_undid_is_followed_again(watching, last_step):
    for step in (100, 200, 300):
        save(f"checkpoint-{step}", step)
    watcher = watching()
    assert watcher.pushed() == [100, 200, 300]
    shutil.copytree("stream", "backup")
    for step in range(200, last_step + 1, 100):
        newest = save(f"checkpoint-{step}", step + 1)
        assert watcher.pushed() == [step]
    shutil.rmtree("stream")
    shutil.copytree("backup", "stream")
    assert watcher.pushed()[-1:] == [last_step]
    assert "restored from a backup" in watcher.said()
    assert is_served(newest)


def test_a_late_file_that_a_restore_lost_is_sent_again(watching):
    folder, watcher = save("checkpoint-1", 1), watching()
    assert watcher.pushed() == [1]
    shutil.copytree("stream", "backup")
    (folder / "tokenizer.json").write_text("{}")
    assert watcher.pushed() == [1]
    shutil.rmtree("stream")
    shutil.copytree("backup", "stream")
    assert watcher.pushed() == [1]
    assert is_served(folder)


def test_an_anchors_record_that_outlived_its_version_stops_no_later_save(watching):
    pulse_cli.push(save("checkpoint-1", 1), "stream", step=1)
    pulse_cli.push(Simulation(seed=9).save(Path("lost")), "stream", step=2, anchor_every=1)
    Path("stream/versions/0000000002.json").unlink()
    save("checkpoint-2", 2)
    newest, watcher = save("checkpoint-3", 3), watching(anchor_every=1)
    assert watcher.pushed() == [2, 3]
    assert "version 2 has no anchor" in watcher.said()
    assert pulse_cli.pull("stream", "dest").anchor == 3
    assert is_served(newest)
