"""What is peculiar to vLLM, on its stand-in."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
import urllib3

import pulse_cli
from pulse_cli import PulseError
from pulse_cli.engines.inside.live_weights import LiveWeights
from pulse_cli.engines.vllm import EXTENSION
from pulse_cli.engines.vllm_setup import Setup
from tests.support.engines import weights_in
from tests.support.models import bits
from tests.support.vllm_stand_in import Worker

pytestmark = pytest.mark.in_a_ram_disk

either_kind = pytest.mark.parametrize("kind", ["vllm", "vllm-sparse"])


def is_untouched(engine, steps):
    return engine.serves(steps[-1]) and (engine.version, engine.is_wrecked) == ("default", False)


@pytest.fixture
def adapters(steps):
    for step in steps[:3]:
        (step / "config.json").unlink(missing_ok=True)
        (step / "adapter_config.json").write_text("{}")
    return steps[:3]


@either_kind
def test_a_dest_that_it_cannot_see_is_refused_before_the_pause_until_it_can(engine, kind, steps):
    pulse_cli.push(steps[0], "stream")
    engine.is_blind = True
    with pytest.raises(PulseError, match=r"the server cannot see .*dest"):
        engine.pull()
    assert (is_untouched(engine, steps), "/pause" in engine.calls) == (True, False)
    engine.is_blind = False
    engine.pull()
    assert engine.serves(steps[0])


def test_a_check_that_has_failed_in_several_workers_waits_for_a_restart(start, steps):
    engine = start("vllm")
    engine.workers, engine.is_blind = 2, True
    pulse_cli.push(steps[0], "stream")
    for _ in range(2):
        with pytest.raises(PulseError, match=r"the server cannot see .*restart the server"):
            engine.pull()
    assert (engine.failed_calls, is_untouched(engine, steps)) == (1, True)
    engine.is_blind = False
    engine.restart()
    engine.pull()
    assert engine.serves(steps[0])


@pytest.mark.parametrize("has", ["an adapter", "an encoder"])
def test_the_check_has_a_pause_of_its_own_where_it_would_disturb_requests(start, steps, has):
    engine, seen = start("vllm"), []
    if has == "an adapter":
        engine.load_adapter("theirs", str(steps[1]), False)
    else:
        (steps[0] / "config.json").write_text(json.dumps({"vision_config": {}}))
    engine.is_blind, engine.before["/collective_rpc"] = True, lambda: seen.append(engine.is_paused)
    pulse_cli.push(steps[0], "stream")
    with pytest.raises(PulseError, match="the server cannot see"):
        engine.pull()
    assert (set(seen), is_untouched(engine, steps)) == ({True}, True)


@pytest.mark.parametrize("has_another", [False, True])
def test_without_the_extension_the_flag_is_named(start, steps, has_another):
    engine = start("vllm-sparse")
    engine.worker, engine.has_extension = Worker(engine), has_another
    pulse_cli.push(steps[0], "stream")
    with pytest.raises(PulseError, match=EXTENSION):
        engine.pull()
    assert (engine.failed_calls, is_untouched(engine, steps), "/pause" in engine.calls) == (has_another, True, False)


@either_kind
def test_someone_elses_reload_in_the_pause_is_noticed(engine, kind, steps):
    def once():
        engine.before.clear()
        engine.reload_behind_our_back(steps[3])

    engine.before["/update_weight_version"] = once
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    assert (engine.serves(steps[0]), engine.calls.count("reload")) == (True, 3)


@either_kind
def test_a_reload_that_failed_while_pulse_could_not_say_so_is_not_forgotten(engine, kind, steps):
    pulse_cli.push(steps[0], "stream")
    engine.before["reload"], engine.failing["/update_weight_version"] = lambda: 1 / 0, 503
    with pytest.raises(PulseError):
        engine.pull()
    engine.before.clear()
    engine.failing.clear()
    with pytest.raises(PulseError, match="restart the server"):
        engine.pull()
    assert (engine.is_paused, engine.version) == (True, "default")


def test_a_server_that_starts_on_dest_right_after_a_pull_is_not_refused(start, steps):
    (steps[0] / "config.json").write_text("{}")
    pulse_cli.push(steps[0], "stream")
    pulse_cli.pull("stream", "dest")
    assert start("vllm", "dest").pull().engines


@either_kind
@pytest.mark.parametrize("in_place", [False, True])
def test_adapters_are_swapped_and_the_base_stays(engine, kind, steps, adapters, in_place):
    paths = [None]
    for adapter in adapters:
        pulse_cli.push(adapter, "stream")
        assert engine.pull(in_place=in_place).engines[0].how == "adapter"
        ((name, (path, weights)),) = engine.adapters.items()
        assert (name, bits(weights), is_untouched(engine, steps)) == ("dest", bits(weights_in(adapter)), True)
        assert path != paths[-1], "the prefix cache would take it for the one before"
        paths.append(path)
    assert pulse_cli.status("stream", "dest").ready
    engine.adapters.clear()
    assert not pulse_cli.status("stream", "dest").ready


@pytest.mark.parametrize(
    ("change", "advice"),
    [({"is_blind": True}, "the server cannot see"), ({"takes_adapters": False}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING")],
)
def test_an_adapter_that_it_cannot_load_is_refused_before_the_pause(start, steps, adapters, change, advice):
    engine = start("vllm")
    vars(engine).update(change)
    pulse_cli.push(adapters[0], "stream")
    with pytest.raises(PulseError, match=advice):
        engine.pull()
    assert (engine.adapters, "/pause" in engine.calls) == ({}, False)


def test_an_adapter_that_needs_an_altered_base_is_refused(start, adapters):
    engine = start("vllm")
    (adapters[0] / "adapter_config.json").write_text('{"init_lora_weights": "pissa"}')
    pulse_cli.push(adapters[0], "stream")
    with pytest.raises(PulseError, match="pissa has altered"):
        engine.pull()
    assert (engine.adapters, "/pause" in engine.calls) == ({}, False)


@pytest.mark.parametrize("has_other_tensors", [False, True])
def test_weights_in_a_file_that_pulse_cannot_read_are_reloaded(start, steps, monkeypatch, has_other_tensors):
    engine, model = start("vllm-sparse"), Path("model")
    monkeypatch.setattr(Worker, "read", lambda _, path: torch.load(Path(path, "pytorch_model.bin")))
    model.mkdir()
    if has_other_tensors:  # they alone then make the digest
        torch.save({"mean": torch.ones(3)}, model / "statistics.pt")
    for step in steps[:2]:
        torch.save(weights_in(step), model / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        engine.folder = str(model.absolute())
        pulse_cli.push(model, "stream")
        engine.pull()
        assert engine.serves(step)


@either_kind
@pytest.mark.parametrize("way", ["sleep", "kernel format"])
def test_weights_that_were_replaced_past_the_loader_are_reloaded(engine, kind, steps, way):
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    if way == "sleep":
        engine.answer("/sleep", {"level": "2"}, "")
        engine.answer("/wake_up", {}, "")
    else:
        engine.reload_behind_our_back(steps[3], is_checkpoint_format=False)
    assert not pulse_cli.status("stream", "dest").ready
    engine.pull()
    assert engine.serves(steps[0])


@either_kind
@pytest.mark.parametrize("has_gauges", [True, False])
@pytest.mark.parametrize("level", [1, 2])
def test_a_sleeping_server_is_left_alone_until_it_wakes(engine, kind, steps, has_gauges, level):
    engine.has_gauges = has_gauges
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    engine.answer("/sleep", {"level": level}, "")
    pulse_cli.push(steps[1], "stream")
    engine.calls.clear()
    asleep = bits(engine.weights)
    with pytest.raises(PulseError, match="is asleep"):
        engine.pull()
    assert (bits(engine.weights), {"/pause", "/resume"} & set(engine.calls)) == (asleep, set())
    engine.answer("/wake_up", {}, "")
    engine.pull()
    assert engine.serves(steps[1])


@either_kind
def test_a_server_that_falls_asleep_during_an_update_is_not_written_to(engine, kind, steps):
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    pulse_cli.push(steps[1], "stream")
    engine.before["/pause"] = lambda: engine.answer("/sleep", {"level": 1}, "")
    with pytest.raises(PulseError, match="is asleep"):
        engine.pull()
    assert (bits(engine.weights), engine.is_paused, engine.version) == (bits(weights_in(steps[0])), True, "1")


MTP = {"speculative_config": {"method": "mtp"}}


def connector(name, **extra):
    return {"kv_connector": name, "kv_connector_extra_config": extra}


@pytest.mark.parametrize(
    ("transfer", "lasting"),
    [
        (connector("OffloadingConnector", cpu_bytes_to_use=1), None),
        (connector("MultiConnector", connectors=[connector("NixlConnector")]), None),
        (connector("OffloadingConnector", secondary_tiers=[{"type": "fs"}]), "OffloadingConnector"),
        (connector("MultiConnector", connectors=[connector("NixlConnector"), connector("Own")]), "Own"),
    ],
)
def test_a_connector_passes_only_if_its_cache_is_known_to_end_with_the_weights(transfer, lasting):
    with pytest.raises(PulseError, match=f"cache of {lasting}") if lasting else contextlib.nullcontext():
        Setup({"kv_transfer_config": transfer}, "0.32.0").check()


@either_kind
@pytest.mark.parametrize(
    ("config", "why"),
    [
        ({"parallel_config": {"enable_eplb": True, "worker_extension_cls": "any"}}, "enable-eplb"),
        (MTP, "draft model"),
        ({"kv_transfer_config": connector("LMCacheConnectorV1")}, "cache of LMCacheConnectorV1"),
        ({"ec_transfer_config": {"ec_connector": "ECExampleConnector"}}, "cache of ECExampleConnector"),
    ],
)
def test_a_setup_that_no_update_is_right_for_is_refused(engine, kind, steps, config, why):
    engine.config = config
    pulse_cli.push(steps[0], "stream")
    with pytest.raises(PulseError, match=why):
        engine.pull()
    assert (is_untouched(engine, steps), "/pause" in engine.calls) == (True, False)


@pytest.mark.parametrize(("config", "how"), [(MTP, "full"), ({"speculative_config": {"method": "ngram"}}, "sparse")])
def test_a_draft_in_the_checkpoint_gets_full_reloads_where_those_renew_it(start, steps, config, how):
    engine = start("vllm-sparse")
    engine.config, engine.release = config, "0.36.0"
    for step in steps[:2]:
        pulse_cli.push(step, "stream")
        (report,) = engine.pull().engines
    assert (report.how, engine.serves(steps[1])) == (how, True)


@pytest.mark.parametrize(
    ("model", "config", "why"),
    [({"model_type": "deepseek_v4"}, {}, "derives"), ({}, {"device_config": {"device_type": "cpu"}}, "tied head")],
)
def test_without_pulses_workers_a_reload_that_skips_derived_state_is_refused(start, steps, model, config, why):
    for step in steps:
        (step / "config.json").write_text(json.dumps(model))
    engine = start("vllm")
    engine.started, engine.config, engine.has_extension = engine.started + 1, config, False
    pulse_cli.push(steps[0], "stream")
    with pytest.raises(PulseError, match=f"{why}.*vllm-sparse"):
        engine.pull()


def test_the_workers_serve_while_they_prepare(start, steps, monkeypatch):
    engine, answered = start("vllm-sparse"), []
    pulse_cli.push(steps[0], "stream")
    engine.pull()
    prepare = LiveWeights.prepare

    def prepare_after_a_request(*arguments):
        answered.append(urllib3.request("GET", f"{engine.url}/is_paused", timeout=30).json())
        prepare(*arguments)

    monkeypatch.setattr(LiveWeights, "prepare", prepare_after_a_request)
    pulse_cli.push(steps[1], "stream")
    assert (engine.pull().engines[0].how, answered) == ("sparse", [{"is_paused": False}])
