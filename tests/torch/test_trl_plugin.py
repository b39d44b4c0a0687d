"""What needs no server. tests/real_trainers/test_trl.py has the loop itself."""

import asyncio
import contextlib
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import trl

import pulse_cli
from pulse_cli import InputError, PulseError, TimedOutError
from pulse_cli.formats.errors import HeldError
from pulse_cli.plugins import trl as plugin
from pulse_cli.torch import Publisher


def test_an_unknown_trl_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.21.0")
    with pytest.raises(InputError, match=r"does not know TRL 1\.21\.0"):
        runpy.run_path(plugin.__file__)


def test_options_that_would_break_the_loop_are_refused():
    with pytest.raises(InputError, match="cannot set max_lag"):
        plugin.GRPOTrainer("model", args=SimpleNamespace(), stream="stream", publishing={"max_lag": 1})


def test_an_answer_without_a_step_is_refused():
    assert plugin._steps_in({"x-pulse-step": "41,42"}) == [41, 42]
    with pytest.raises(InputError, match="does not say which step"):
        plugin._steps_in({})


def test_raw_logprobs_are_refused_only_where_they_differ():
    server = SimpleNamespace(generate=lambda **_: {"logprobs": [[[-0.1]]]})
    plugin._check_sampling(server, SimpleNamespace(temperature=1.0, min_p=None), needs_mask=False)
    with pytest.raises(InputError, match="raw logprobs"):
        plugin._check_sampling(server, SimpleNamespace(temperature=0.7, min_p=None), needs_mask=False)


def test_syncs_after_a_resume_fall_on_the_multiples_again():
    schedule = plugin._Schedule(first_version=3, first_step=5, every=4)
    assert [schedule.step_of(version) for version in (3, 4, 5)] == [5, 8, 12]


@pytest.mark.parametrize(("steps", "is_ours"), [("8", True), ("8,12", True), ("5,8", False), ("500", False)])
def test_asynchronous_rollouts_come_from_the_last_sync_or_the_next(steps, is_ours):
    response = mock.AsyncMock(ok=True, headers={"x-pulse-step": steps})
    loop = object.__new__(plugin.AsyncRolloutLoop)
    loop._schedule, loop._model_version_value = plugin._Schedule(3, 5, 4), SimpleNamespace(value=4)
    loop.vllm_server_url, loop.session = "", SimpleNamespace(post=lambda *_, **__: contextlib.nullcontext(response))
    with contextlib.nullcontext() if is_ours else pytest.raises(PulseError, match="not from step 8 to 12"):
        asyncio.run(loop._post("/v1/completions", {}, 1))


@pytest.fixture
def syncing(monkeypatch):
    monkeypatch.setattr(plugin, "is_vllm_available", lambda: True)
    args, state = SimpleNamespace(load_best_model_at_end=False), SimpleNamespace(global_step=0)
    trainer = mock.Mock(args=args, state=state, model=torch.nn.Linear(4, 4), optimizer=None, processing_class=None)
    return plugin._Syncing(trainer, args, "stream", {"timeout": 5, "rewind": True})


def test_an_evaluation_after_a_rollback_does_not_lift_its_hold(syncing):
    with mock.patch.object(Publisher, "wait_until_served"):
        for syncing.trainer.state.global_step in (0, 1):
            syncing.sync()
    pulse_cli.rollback("stream", step=0)
    with pytest.raises(HeldError), syncing._unfinished:
        syncing.sync()
    assert [version.step for version in pulse_cli.log("stream").versions] == [0, 1, 0]


def test_a_sync_that_has_timed_out_waits_again(syncing):
    state, model = syncing.trainer.state, syncing.trainer.model
    with syncing._unfinished:
        with mock.patch.object(Publisher, "wait_until_served"):
            syncing.on_train_begin(None, state, None, model=model)
        state.global_step, syncing._publisher._timeout = 1, 0
        for _ in range(2):
            with pytest.raises(TimedOutError):
                syncing.sync()
            syncing._publisher.flush()
        pulse_cli.pull("stream", "served", report="a")
        syncing.sync()
