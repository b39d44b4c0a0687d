"""What needs no server. tests/real_trainers/test_trl.py has the loop itself."""

import runpy
from types import SimpleNamespace

import pytest
import trl

from pulse_cli import InputError
from pulse_cli.plugins import trl as plugin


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
