"""What holds for every kind of engine, on stand-ins."""

import json
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pulse_cli
from examples.simulated import Simulation, save
from pulse_cli import PulseError
from pulse_cli.folders.hook_states import HookRecord
from pulse_cli.formats.records import seal
from tests.support.cli import eventually, pulse, pulse_json, running
from tests.support.dead_end import DEAD_END
from tests.support.engines import weights_in

pytestmark = pytest.mark.in_a_ram_disk


def status():
    return pulse_cli.status("stream", "dest")


def pauses(engine):
    return sum(call.startswith("/pause") for call in engine.calls)


def with_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("in_place", [False, True])
def test_each_version_is_loaded_once_and_reported(engine, kind, steps, in_place):
    reports = []
    for number, step in enumerate(steps[:3], 1):
        pulse_cli.push(step, "stream")
        reports += engine.pull(in_place=in_place).engines
        assert engine.pull(in_place=in_place).engines == []
        assert (engine.serves(step), engine.version, status().ready) == (True, str(number), True)
    later = "sparse" if kind.endswith("sparse") else "full"
    assert [report.how for report in reports] == ["full", later, later]
    assert (pauses(engine), engine.calls.count("reload")) == (3, 1 if later == "sparse" else 3)
    assert all(report.name == engine.spec and report.reason and report.pause_seconds > 0 for report in reports)


def test_the_command_prints_each_update(engine, steps):
    pulse_cli.push(steps[0], "stream")
    assert f"{engine.spec}: full, paused for" in pulse("pull", "stream", "dest", "--engine", engine.spec).stdout
    pulse_cli.push(steps[1], "stream")
    (report,) = pulse_json("pull", "stream", "dest", "--engine", engine.spec)["engines"]
    assert report.keys() == {"name", "how", "reason", "pause_seconds", "audited"}


def test_two_streams_with_the_same_version_number_take_turns(engine, steps):
    pulse_cli.push(steps[0], "stream")
    pulse_cli.push(steps[1], "other")
    engine.pull()
    engine.pull("other", "elsewhere")
    assert (engine.serves(steps[1]), engine.version, status().ready) == (True, "1", False)
    engine.pull()
    assert (engine.serves(steps[0]), status().ready) == (True, True)


def test_after_someone_elses_reload_the_next_update_is_full(engine, steps):
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    engine.reload_behind_our_back(steps[3])
    assert (engine.version, status().ready) == ("1", False)
    pulse_cli.push(steps[1], "stream")
    assert (engine.pull().engines[0].how, engine.serves(steps[1])) == ("full", True)


def misfit(folder, how):
    tensors = Simulation().tensors()
    if how == "layers.2.weight is missing":
        del tensors["layers.2.weight"]
    elif how.startswith("layers.1.weight has the shape"):
        tensors["layers.1.weight"] = ("BF16", tensors["layers.1.weight"][1][:5])
    save(folder / "model.safetensors", tensors)
    return with_config(folder, rope_theta=5 if "rope_theta" in how else 7)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("how", ["layers.2.weight is missing", "layers.1.weight has the shape", "rope_theta in config"])
def test_a_version_that_does_not_fit_is_refused_before_the_pause_until_a_restart(start, kind, steps, how, is_first):
    engine = start(kind, with_config(steps[0], rope_theta=7))
    if not is_first:
        pulse_cli.push(steps[0], "stream")
        engine.pull()
    pulse_cli.push(misfit(Path("misfit"), how), "stream", allow_missing=True)
    with pytest.raises(PulseError, match=f"{how}.*restart the server"):
        engine.pull()
    assert (pauses(engine), engine.serves(steps[0])) == (not is_first, True)
    assert how in status().reason
    engine.restart("dest")
    engine.pull()
    assert (engine.serves("misfit"), status().ready) == (True, True)


def test_a_server_whose_start_folder_cannot_be_read_is_refused_until_it_is_restarted_on_dest(start, kind, steps):
    engine = start(kind, shutil.copytree(steps[0], "elsewhere"))
    shutil.rmtree("elsewhere")
    pulse_cli.push(steps[1], "stream")
    for _ in range(2):
        with pytest.raises(PulseError, match=r"started on .*elsewhere.*restart the server on .*dest"):
            engine.pull()
    assert (pauses(engine), engine.serves(steps[0]), status().ready) == (0, True, False)
    engine.restart("dest")
    engine.pull()
    assert (engine.serves(steps[1]), status().ready) == (True, True)


@pytest.mark.parametrize(("in_place", "versions_missed"), [(False, 0), (False, 2), (True, 0)])
def test_a_server_that_was_started_on_dest_keeps_the_config_of_that_time(start, steps, in_place, versions_missed):
    pulse_cli.push(with_config(steps[0], rope_theta=7), "stream")
    pulse_cli.pull("stream", "dest", in_place=in_place)
    engine = start("vllm", "dest")
    time.sleep(0.02)  # a file's time is coarse
    for step in steps[1 : 2 + versions_missed]:
        pulse_cli.push(with_config(step, rope_theta=5), "stream")
        pulse_cli.pull("stream", "dest", in_place=in_place)
    with pytest.raises(PulseError, match=r"config\.json.*restart the server"):
        engine.pull(in_place=in_place)
    assert pauses(engine) == 0


def test_a_server_that_took_long_to_start_on_dest_is_not_refused(start, steps):
    pulse_cli.push(steps[0], "stream")
    pulse_cli.pull("stream", "dest")
    engine = start("vllm", "dest")
    time.sleep(0.02)
    for step in steps[1:4]:
        pulse_cli.push(step, "stream")
        pulse_cli.pull("stream", "dest")
    engine.pull()
    assert engine.serves(steps[3])


def test_a_failed_reload_never_serves_and_a_restart_mends_it(engine, steps, following):
    pulse_cli.push(steps[0], "stream")
    engine.before["reload"] = lambda: 1 / 0
    with following("stream", "dest", engines=engine.spec):
        eventually(lambda: "stays paused" in (status().reason or ""))
        assert (engine.is_paused, engine.version) == (True, "unknown")
        engine.before.clear()
        with engine.lock:
            assert engine.is_paused or not engine.is_wrecked
            engine.restart()
        eventually(lambda: status().ready)
    assert engine.serves(steps[0])


def test_a_restarted_server_waits_for_no_back_off(engine, steps, following, monkeypatch):
    monkeypatch.setattr("pulse_cli.folders.hook_runner._FIRST_PAUSE", 3600)
    pulse_cli.push(steps[0], "stream")
    with following("stream", "dest", engines=engine.spec):
        eventually(lambda: status().ready)
        engine.is_down = True
        eventually(lambda: status().hooks[0].error)
        engine.restart()
        engine.is_down = False
        eventually(lambda: engine.serves(steps[0]))


def test_a_restarted_server_waits_for_no_store(start, steps, following, monkeypatch):
    engine, backing_off = start("vllm"), threading.Event()
    monkeypatch.setattr("pulse_cli.waiting._pauses_after_faults", lambda _: iter(lambda: backing_off.set() or 3600, 0))
    pulse_cli.push(steps[0], "stream")
    with following("stream", "dest", engines=engine.spec):
        eventually(lambda: status().ready)
        monkeypatch.setattr("pulse_cli.streams.stream.Stream.select", outage)
        assert backing_off.wait(90)
        engine.restart()
        eventually(lambda: engine.serves(steps[0]))


def outage(*_, **__):
    raise pulse_cli.formats.errors.OutageError("the store is down")


def test_a_follower_that_was_killed_in_the_pause_resumes_at_its_start_without_the_store(engine, steps):
    pulse_cli.push(steps[0], "stream")
    with running("pull", "stream", "dest", "--follow", "--engine", engine.spec) as follower:
        engine.before["reload"] = follower.kill
        follower.wait(90)
    engine.before.clear()
    assert (engine.is_paused, status().ready) == (True, False)
    shutil.rmtree("stream")
    with pytest.raises(PulseError):
        engine.pull()
    assert engine.serves(steps[0])


def test_status_sees_an_interrupted_update_and_bears_with_a_running_one(engine, steps):
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    pulse_cli.push(steps[1], "stream")
    seen = []
    engine.before[engine.RESUME] = lambda: (
        seen.append(pulse_cli.status("stream", "dest", max_lag=1).ready) or follower.kill()
    )
    with running("pull", "stream", "dest", "--engine", engine.spec) as follower:
        follower.wait(90)
    assert seen == [True]
    assert "was interrupted" in pulse_cli.status("stream", "dest", max_lag=1).reason


@pytest.mark.parametrize("limit", [1, 2])
def test_servers_update_side_by_side_within_the_limit(start, steps, limit):
    engines, counts, company = [start("vllm") for _ in range(4)], [], threading.Barrier(limit, timeout=60)

    def count_the_paused():
        company.wait()
        counts.append(sum(engine.is_paused for engine in engines))
        company.wait()

    for engine in engines:
        engine.before["reload"] = count_the_paused
    pulse_cli.push(steps[0], "stream")
    pulse_cli.pull("stream", "dest", engines=[engine.spec for engine in engines], max_paused=limit)
    assert counts == [limit] * 4
    assert all(engine.serves(steps[0]) for engine in engines)


def test_one_servers_failure_holds_back_no_other(start, steps):
    broken, sound = start("vllm"), start("vllm")
    broken.before["reload"] = lambda: 1 / 0
    pulse_cli.push(steps[0], "stream")
    with pytest.raises(PulseError, match="restart the server"):
        pulse_cli.pull("stream", "dest", engines=[broken.spec, sound.spec])
    assert (broken.is_paused, broken.calls.count("reload"), sound.serves(steps[0])) == (True, 1, True)


@pytest.fixture
def sparse(start, sparse_kind, steps):
    engine = start(sparse_kind)
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    return engine


def test_a_dense_step_is_a_full_reload_and_leaves_no_large_file(sparse):
    pulse_cli.push(dense := Simulation(seed=1).save(Path("dense"), shards=2), "stream")
    (report,) = sparse.pull().engines
    assert (report.how, "5% of the weights" in report.reason, sparse.serves(dense)) == ("full", True, True)
    assert Path("dest/.pulse/changes").stat().st_size < 0.25 * sum(w.nbytes for w in weights_in(dense).values())


def test_several_versions_in_one_pull_are_one_sparse_update_and_so_is_the_way_back(sparse, steps):
    for step in steps[1:3]:
        pulse_cli.push(step, "stream")
    assert (sparse.pull().engines[0].how, sparse.serves(steps[2])) == ("sparse", True)
    assert (sparse.pull(version=2).engines[0].how, sparse.serves(steps[1])) == ("sparse", True)


def test_a_server_that_has_missed_a_version_is_reloaded(sparse, steps):
    pulse_cli.push(steps[1], "stream")
    pulse_cli.pull("stream", "dest")
    pulse_cli.push(steps[2], "stream")
    assert (sparse.pull().engines[0].how, sparse.serves(steps[2])) == ("full", True)


def test_an_audit_passes_and_then_finds_drift(sparse, steps):
    audits = []
    for step in steps[1:3]:
        pulse_cli.push(step, "stream")
        audits += [(report.how, report.audited) for report in sparse.pull(audit_every=2).engines]
    assert audits == [("sparse", False), ("sparse", True)]
    before, after = (weights_in(step)["layers.1.weight"].view(-1) for step in steps[2:4])
    sparse.weights["layers.1.weight"].view(-1)[int(np.flatnonzero(before == after)[0])] += 1
    pulse_cli.push(steps[3], "stream")
    with pytest.raises(PulseError, match=r"audit.*layers\.1\.weight"):
        sparse.pull(audit_every=1)
    assert (sparse.serves(steps[3]), status().ready) == (True, False)
    pulse_cli.push(steps[4], "stream")
    assert (sparse.pull(audit_every=1).engines[0].how, status().ready) == ("full", True)


@pytest.mark.parametrize("spec", ["vllm", "tgi=http://{}", "vllm={}", "sglang=http://{}?mode=x"])
def test_a_malformed_engine_is_bad_input(spec):
    with pytest.raises(pulse_cli.InputError):
        pulse_cli.pull("stream", "dest", engines=spec.format(DEAD_END))


def test_a_server_that_has_lost_its_weights_is_not_ready_while_it_gets_them_back(engine, steps):
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    engine.restart()
    seen = []
    engine.before["/pause"] = engine.before["/pause_generation"] = lambda: seen.append(status().ready)
    engine.pull()
    assert (seen, status().ready) == ([False], True)


def test_damaged_files_are_not_loaded_while_the_store_is_down(start, steps, following, monkeypatch):
    engine, polls = start("vllm"), []
    pulse_cli.push(steps[0], "stream")
    with following("stream", "dest", engines=engine.spec):
        eventually(lambda: status().ready)
        with monkeypatch.context() as patch:
            patch.setattr("pulse_cli.waiting._LONGEST_BACK_OFF", 0.01)
            patch.setattr("pulse_cli.streams.stream.Stream.select", lambda *_, **__: polls.append(1) or outage())
            eventually(lambda: polls)
            shard = next(Path("dest").glob("*.safetensors"))
            shard.write_bytes(shard.read_bytes()[:-8] + b"damaged!")
            engine.restart()
            polls.clear()
            eventually(lambda: len(polls) > 2)
        eventually(lambda: status().ready)
    assert engine.serves(steps[0])


@pytest.mark.parametrize("lacks", ["lm_head.weight", "nothing"])
def test_a_version_without_a_config_is_judged_by_that_of_the_server(start, lacks):
    def model(name, tensors, **config):
        save(Path(name, "model.safetensors"), {tensor: ("BF16", np.ones(4, np.uint16)) for tensor in tensors})
        return with_config(Path(name), **config) if config else Path(name)

    both = ["embed.weight", "lm_head.weight"]
    engine = start("vllm", model("base", both, tie_word_embeddings=False, rope_theta=7))
    pulse_cli.push(model("bare", both), "stream")
    engine.pull()
    config = {"tie_word_embeddings": False, "rope_theta": 5} if lacks == "nothing" else {}
    pulse_cli.push(model("next", [name for name in both if name != lacks], **config), "stream", allow_missing=True)
    with pytest.raises(PulseError, match="rope_theta" if config else "lm_head.weight is missing"):
        engine.pull()


def find_drift(sparse, steps):
    before, after = (weights_in(step)["layers.1.weight"].view(-1) for step in steps[:2])
    sparse.weights["layers.1.weight"].view(-1)[int(np.flatnonzero(before == after)[0])] += 1
    pulse_cli.push(steps[1], "stream")
    with pytest.raises(PulseError, match="audit"):
        sparse.pull(audit_every=1)
    pulse_cli.push(steps[2], "stream")


def test_an_engine_that_was_left_out_of_a_pull_does_not_count_and_its_drift_is_remembered(sparse, steps):
    find_drift(sparse, steps)
    pulse_cli.pull("stream", "dest", on_update="true")
    assert ([hook.name for hook in status().hooks], status().ready) == (["on-update"], True)
    assert "drift" in sparse.pull().engines[0].reason
    assert [hook.name for hook in status().hooks] == [sparse.spec]


@pytest.mark.parametrize("has_state", [True, False])
def test_a_note_in_a_file_of_its_own_joins_the_hooks_record(sparse, steps, has_state):
    """As 0.1.0 stored it."""
    find_drift(sparse, steps)
    (record,) = HookRecord.all_in(Path("dest/.pulse/hooks"))
    state = record.read()
    record.file.with_suffix(".note").write_bytes(seal(state.note))
    record.file.write_bytes(seal(replace(state, note=None)))
    if not has_state:
        record.file.unlink()
    assert "drift" in sparse.pull().engines[0].reason
    assert (record.read().note.drift, record.file.with_suffix(".note").exists()) == (state.note.drift, False)


def test_a_new_chat_template_is_warned_of_once(start, kind, steps, caplog):
    for step, template in zip(steps, ["old", "old", None, "new", "new"], strict=True):
        if template:
            (step / "chat_template.jinja").write_text(template)
    engine = start(kind, steps[0])
    for step in steps:
        pulse_cli.push(step, "stream", allow_missing=True)
        engine.pull()
    (warning,) = [message for message in caplog.messages if "only at its start" in message]
    assert "version 4 changes chat_template.jinja" in warning
