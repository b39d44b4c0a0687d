"""What is particular to SGLang, on its stand-in."""

from pathlib import Path

import pytest

import pulse_cli
from pulse_cli import PulseError
from pulse_cli.engines.sglang import LOADER

pytestmark = pytest.mark.in_a_ram_disk
both_kinds = pytest.mark.parametrize("kind", ["sglang", "sglang-sparse"])


def is_ready():
    return pulse_cli.status("stream", "dest").ready


def update(engine, step, **options):
    pulse_cli.push(step, "stream")
    return engine.pull(**options).engines[0]


@both_kinds
@pytest.mark.parametrize(
    ("on_the_server", "here", "error"),
    [
        ((None, None), ("", ""), "HTTP 403.*started with --admin-api-key"),
        (("dummy-1", None), ("dummy-1", ""), "HTTP 403.*started with --admin-api-key"),
        (("dummy-1", "dummy-2"), ("dummy-1", ""), "HTTP 401.*PULSE_ENGINE_ADMIN_KEY"),
        (("dummy-1", "dummy-2"), ("", "dummy-2"), "/model_info failed: HTTP 401.*PULSE_ENGINE_KEY"),
        (("dummy-1", "dummy-2"), ("dummy-1", "dummy-2"), None),
        ((None, "dummy-2"), ("dummy-2", ""), None),
    ],
)
def test_keys(engine, steps, monkeypatch, on_the_server, here, error):
    engine.api_key, engine.admin_key = on_the_server
    monkeypatch.setenv("PULSE_ENGINE_KEY", here[0])
    monkeypatch.setenv("PULSE_ENGINE_ADMIN_KEY", here[1])
    if error:
        with pytest.raises(PulseError, match=error) as raised:
            update(engine, steps[0])
        assert not any(word in str(raised.value) for word in ("continue_generation", "dummy"))
    else:
        update(engine, steps[0])
    assert engine.serves(steps[-1 if error else 0])


@both_kinds
def test_an_update_flushes_the_cache_and_keeps_the_running_requests(engine, steps):
    for step in steps[:2]:
        update(engine, step)
        assert (engine.has_stale_cache, engine.has_aborted, engine.is_in_session) == (False, False, False)


@both_kinds
def test_a_dest_that_the_server_cannot_see_is_refused_before_the_pause(engine, steps):
    engine.is_blind = True
    with pytest.raises(PulseError, match="cannot see"):
        update(engine, steps[0])
    assert ("/pause_generation" in engine.calls, engine.serves(steps[-1]), engine.version) == (False, True, "default")


def test_the_worker_tells_of_a_dest_that_it_has_lost(start, steps, monkeypatch):
    update(engine := start("sglang-sparse"), steps[0])
    monkeypatch.setattr("pulse_cli.engines.sglang_worker.Path", lambda name: Path("unmounted"))
    with pytest.raises(PulseError, match="cannot see"):
        update(engine, steps[1])
    assert (engine.calls.count("/pause_generation"), engine.serves(steps[0])) == (1, True)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_server_that_has_lost_dest_is_resumed_only_if_no_rank_can_have_loaded(start, steps, nodes):
    update(engine := start("sglang"), steps[0])
    engine.is_blind, engine.settings["nnodes"] = True, nodes
    with pytest.raises(PulseError, match="weights iterator" if nodes == 1 else "cannot see"):
        update(engine, steps[1])
    assert (engine.is_paused, engine.version) == ((False, "1") if nodes == 1 else (True, "unknown"))


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({"custom_weight_loader": []}, f"--custom-weight-loader {LOADER}"), ({"dp_size": 2}, "dp_size.*use sglang")],
)
def test_a_server_that_cannot_take_changes_is_left_alone(start, steps, settings, advice):
    engine = start("sglang-sparse")
    engine.settings |= settings
    with pytest.raises(PulseError, match=advice):
        update(engine, steps[0])
    assert set(engine.calls) == {"/model_info", "/server_info"}


@both_kinds
def test_a_good_reload_mends_a_failed_one(engine, steps):
    engine.before["reload"] = lambda: 1 / 0
    with pytest.raises(PulseError, match=r"division by zero.*stays paused"):
        update(engine, steps[0])
    assert (engine.is_paused, engine.version, engine.is_down, is_ready()) == (True, "unknown", False, False)
    engine.before.clear()
    engine.pull()
    assert (engine.serves(steps[0]), is_ready()) == (True, True)


@both_kinds
def test_a_restart_with_the_same_label_and_folder_is_seen(engine, steps):
    update(engine, steps[0])
    path, load_times = engine.path, engine.load_times
    engine.restart()
    engine.version, engine.path, engine.load_times = "1", path, load_times
    assert not is_ready()


def test_a_load_from_tensors_is_seen_in_the_metrics(start, steps):
    update(engine := start("sglang"), steps[0])
    engine.load_times["tensor"] = 0.5
    assert not is_ready()


def test_without_metrics_each_new_pull_reloads(start, steps):
    engine = start("sglang")
    engine.settings["enable_metrics"] = False
    update(engine, steps[0])
    assert [report.how for report in engine.pull().engines] == ["full"]


@pytest.mark.parametrize("write", ["post_load_weights", "_refresh_after_direct_weight_update"])
def test_a_write_that_passes_the_loader_by_leads_to_a_reload(start, steps, write):
    update(engine := start("sglang-sparse"), steps[0])
    engine.before["/pause_generation"] = getattr(engine.model, write)
    assert (update(engine, steps[1]).how, engine.serves(steps[1])) == ("full", True)


def test_an_engine_that_repacks_its_weights_always_reloads(start, steps):
    engine = start("sglang-sparse")
    engine.after_loading = lambda: engine.weights["layers.1.weight"].view(-1)[0].add_(1)
    update(engine, steps[0])
    report = update(engine, steps[1])
    assert (report.how, "repacks" in report.reason) == ("full", True)


def test_a_session_that_a_killed_follower_left_open_is_ended(start, steps):
    engine = start("sglang-sparse")
    engine.is_in_session = True
    update(engine, steps[0])
    assert (engine.serves(steps[0]), engine.is_in_session) == (True, False)
