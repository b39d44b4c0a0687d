"""pulse against a real vLLM, judged by logprobs. A start takes a minute, so each class shares one server."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import pulse_cli
from pulse_cli import PulseError
from pulse_cli.engines.vllm import EXTENSION, SparseVllm, Vllm
from tests.real_engines.real_vllm import RealVllm
from tests.real_engines.tiny_models import run_of
from tests.support.cli import eventually, running

UNSEEN = "/proc/self/cwd/dest"  # each process has its own
TWO_WORKERS = ("--tensor-parallel-size", "2")
WEIGHT = "model.layers.1.self_attn.o_proj.weight"


class Served:
    """A server, a run, and the logprobs of each step after vLLM's own reload."""

    def __init__(self, server, steps):
        self.server, self.steps, self.fresh, self.expected = server, steps, server.logprobs(), []
        for step in steps:
            server.reload(step)
            self.expected.append(server.logprobs())
        assert len(set(map(str, self.expected))) == len(steps)

    def pull(self, step=None, url="stream", dest="dest", **options):
        if step is not None:
            pulse_cli.push(self.steps[step], url)
        return pulse_cli.pull(url, dest, **{"engines": self.server.spec} | options).engines

    def serves(self, step):
        return not self.server.is_paused and self.server.logprobs() == self.expected[step]

    def requests_to(self, route):
        return [line for line in self.server.ask("/metrics/").splitlines() if f'_total{{handler="{route}"' in line]


@pytest.fixture(scope="class")
def served(request, tmp_path_factory):
    folder, setting = tmp_path_factory.mktemp("vllm"), request.cls
    steps = run_of(setting.family, folder / "run")
    with RealVllm(steps[-1], folder / "log", *setting.flags, worker=setting.worker) as server:
        yield Served(server.wait(), steps)


def status():
    return pulse_cli.status("stream", "dest")


class AnyModel:
    flags, worker, later = (), "PulseWorker", "sparse"

    @pytest.mark.parametrize("in_place", [False, True])
    def test_each_update_gives_the_logprobs_of_a_full_reload(self, served, in_place):
        for step in range(len(served.steps)):
            (report,) = served.pull(step, in_place=in_place)
            assert report.how == (self.later if step else "full"), report.reason
            assert (served.serves(step), served.server.label, status().ready) == (True, str(step + 1), True)
        assert served.server.logprobs() == served.fresh

    def test_an_audit_finds_no_drift(self, served):
        reports = [report for step in range(4) for report in served.pull(step, audit_every=2)]
        assert [report.audited for report in reports] == [False, False, self.later == "sparse", False]
        assert served.serves(3)

    def test_after_someone_elses_reload_the_next_update_is_full(self, served):
        served.pull(0)
        served.server.reload(served.steps[3])
        assert (served.server.label, status().ready) == ("1", False)
        assert (served.pull(1)[0].how, served.serves(1)) == ("full", True)


@pytest.fixture(params=["vllm", "vllm-sparse"])
def either_kind(request, served, monkeypatch):
    monkeypatch.setattr(served.server, "spec", f"{request.param}={served.server.url}")


class TestDense(AnyModel):
    family, flags = "dense", ("--enable-lora",)

    def test_two_streams_with_the_same_version_number_take_turns(self, served, either_kind):
        served.pull(0)
        served.pull(1, "other", "elsewhere")
        assert (served.serves(1), served.server.label, status().ready) == (True, "1", False)
        served.pull()
        assert (served.serves(0), status().ready) == (True, True)

    def test_someone_elses_reload_in_the_pause_is_noticed(self, served, either_kind, monkeypatch):
        def reload_and_set_label(self, label):
            arguments = {"weights_path": str(served.steps[3])}
            served.server.ask("/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
            monkeypatch.setattr(Vllm, "set_label", set_label)
            set_label(self, label)

        set_label = Vllm.set_label
        monkeypatch.setattr(Vllm, "set_label", reload_and_set_label)
        served.pull(0)
        assert served.serves(0)

    @pytest.mark.parametrize("cause", [f"{WEIGHT} is missing", f"{WEIGHT} has the shape", "rope_theta"])
    def test_a_version_that_does_not_fit_is_refused_before_the_pause(self, served, cause):
        served.pull(0)
        misfit, pauses = shutil.copytree(served.steps[1], Path("misfit")), served.requests_to("/pause")
        weights, config = load_file(served.steps[1] / "model.safetensors"), misfit / "config.json"
        if cause == "rope_theta":
            config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": 5.0}))
        elif "missing" in cause:
            del weights[WEIGHT]
        else:
            weights[WEIGHT] = weights[WEIGHT][:5]
        save_file(weights, misfit / "model.safetensors")
        pulse_cli.push(misfit, "stream", allow_missing=True)
        with pytest.raises(PulseError, match=f"{cause}.*restart the server"):
            served.pull()
        assert (served.requests_to("/pause"), served.serves(0), status().ready) == (pauses, True, False)

    def test_a_dest_that_it_cannot_see_is_refused_before_the_pause(self, served, either_kind):
        served.pull(0, "other", "elsewhere")
        pauses = served.requests_to("/pause")
        with pytest.raises(PulseError, match="the server cannot see"):
            served.pull(1, dest=UNSEEN)
        assert (served.requests_to("/pause"), served.serves(0)) == (pauses, True)

    def test_a_follower_that_was_killed_in_the_pause_resumes_it_at_its_next_start(self, served):
        pulse_cli.push(served.steps[0], "stream")
        waiting = f"{served.server.spec}?mode=wait"  # for the request, so that the pause is long
        with in_flight(served.server), running("pull", "stream", "dest", "--follow", "--engine", waiting):
            eventually(lambda: served.server.is_paused)
        assert (served.server.is_paused, status().ready) == (True, False)
        served.pull()
        assert (served.serves(0), status().ready) == (True, True)

    @pytest.mark.parametrize(("mode", "ending"), [("keep", "length"), ("wait", "length"), ("abort", "abort")])
    def test_a_request_in_flight(self, served, mode, ending):
        served.pull(0)
        pulse_cli.push(served.steps[1], "stream")
        with in_flight(served.server) as request:
            (report,) = served.pull(engines=f"{served.server.spec}?mode={mode}")
            assert (report.how, request.result()["choices"][0]["finish_reason"]) == ("sparse", ending)
        assert served.serves(1)

    @pytest.fixture
    def adapters(self, served, tmp_path):
        """Each with its logprobs over step 0, under a name of its own."""
        served.pull(0, "base-stream", "base")
        found = []
        for folder in run_of("adapter", tmp_path / "adapters", 3):
            served.server.ask("/v1/load_lora_adapter", {"lora_name": str(folder), "lora_path": str(folder)})
            found.append((folder, served.server.logprobs(str(folder))))
            served.server.ask("/v1/unload_lora_adapter", {"lora_name": str(folder)})
        assert len({str(logprobs) for _, logprobs in found}) == len(found)
        yield found
        with contextlib.suppress(AssertionError):
            served.server.ask("/v1/unload_lora_adapter", {"lora_name": "dest"})

    @pytest.mark.parametrize("in_place", [False, True])
    def test_adapters_are_swapped_and_the_base_stays(self, served, adapters, in_place):
        for folder, logprobs in adapters:
            pulse_cli.push(folder, "stream")
            assert served.pull(in_place=in_place)[0].how == "adapter"
            assert (served.server.logprobs("dest"), status().ready) == (logprobs, True)
            assert (served.serves(0), served.server.label) == (True, "1")
        assert served.pull(1, "base-stream", "base")[0].how == "sparse"
        assert served.serves(1)
        served.pull(0, "base-stream", "base", engines=f"vllm={served.server.url}")  # the workers drop their adapters
        assert (served.server.logprobs("dest"), status().ready) == (logprobs, True)

    def test_an_adapter_that_it_cannot_see_is_refused_before_the_pause(self, served, adapters):
        pulse_cli.push(adapters[0][0], "stream")
        pauses = served.requests_to("/pause")
        with pytest.raises(PulseError, match="the server cannot see"):
            served.pull(dest=UNSEEN)
        assert (served.requests_to("/pause"), served.serves(0)) == (pauses, True)


@contextlib.contextmanager
def in_flight(server):
    with ThreadPoolExecutor(1) as pool:
        request = pool.submit(server.complete, 300)
        eventually(lambda: 'requests_running{engine="0",model_name="base"} 1' in server.ask("/metrics/"))
        yield request


class TestTied(AnyModel):
    family = "tied"

    def test_a_failed_reload_never_serves_and_a_restart_mends_it(self, served, monkeypatch):
        """It comes last, since it wrecks the server."""
        served.pull(0)
        with monkeypatch.context() as patch:
            patch.setattr(SparseVllm, "prepare", lambda *_: "the test wants a reload")
            patch.setattr(SparseVllm, "_arguments", lambda _, update: {"weights_path": "/", "digest": update.digest})
            with pytest.raises(PulseError, match="restart the server"):
                served.pull(1)
        assert (served.server.is_paused, served.server.label) == (True, "unknown")
        assert "restart the server" in status().reason
        served.server.ask("/update_weight_version", {"new_version": "1"})  # as if pulse had been killed in the reload
        with pytest.raises(PulseError, match="restart the server"):
            served.pull()
        assert served.server.is_paused
        with running("pull", "stream", "dest", "--follow", "--interval", "0.2", "--engine", served.server.spec):
            served.server.restart("dest")
            eventually(lambda: status().ready)
        assert served.serves(1)


class TestExpertsOnTwoWorkers(AnyModel):
    family, flags = "moe", TWO_WORKERS


class TestFp8(AnyModel):
    family = "fp8"


class TestTwoWorkersWithoutTheExtension(AnyModel):
    family, flags, worker, later = "dense", TWO_WORKERS, None, "full"

    def test_the_flag_is_named_and_no_call_fails_in_the_workers(self, served):
        served.pull(0, "other", "elsewhere")
        calls = served.requests_to("/collective_rpc")
        with pytest.raises(PulseError, match=EXTENSION):
            served.pull(1, engines=f"vllm-sparse={served.server.url}")
        assert (served.requests_to("/collective_rpc"), served.server.label, served.serves(0)) == (calls, "1", True)

    def test_a_dest_that_it_cannot_see_is_tried_once(self, served):
        """It comes last, since the workers' answers are then out of step."""
        served.pull(0, "other", "elsewhere")
        for _ in range(2):
            with pytest.raises(PulseError, match=r"the server cannot see.*restart the server"):
                served.pull(1, dest=UNSEEN)
        assert served.requests_to("/collective_rpc")[-1].endswith('"5xx"} 1.0')
        assert served.serves(0)
