"""Steps that the gate or a hold keeps back, and scripts whose last upload is lost."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import pulse_cli
from pulse_cli import ConflictError, InputError
from pulse_cli.torch import PublishCallback, Publisher
from tests.support.models import logits, tiny_llama

ROWS = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8


class AtSteps(TrainerCallback):
    """Acts after a step's upload has ended, whichever way."""

    def __init__(self, callback, actions):
        self._callback, self._actions = callback, actions

    def on_step_end(self, args, state, control, model, **_):
        self._callback._publisher._last_upload.exception()
        self._actions.get(state.global_step, lambda _: None)(model)


def train(steps, actions, resume=None, **options):
    callback = PublishCallback("stream", **options)
    settings = {"use_cpu": True, "report_to": "none", "logging_steps": 1, "save_steps": 1, "disable_tqdm": True}
    arguments = TrainingArguments("out", max_steps=steps, learning_rate=1e-2, **settings)
    trainer = Trainer(tiny_llama(), arguments, train_dataset=ROWS, callbacks=[callback, AtSteps(callback, actions)])
    trainer.train(resume)
    return trainer.state.log_history


def published():
    return [version.step for version in pulse_cli.log("stream").versions]


def test_a_callback_trains_on_under_a_hold_and_only_a_rewind_lifts_it(caplog):
    logs = train(4, {2: lambda _: pulse_cli.rollback("stream", step=1)})
    assert published() == [0, 1, 2, 1]
    assert any(line.get("pulse/held") for line in logs)
    assert "held by a rollback" in caplog.text
    train(3, {}, "out/checkpoint-1")
    assert published()[4:] == []
    train(3, {}, "out/checkpoint-1", rewind=True)
    assert published()[4:] == [1, 2, 3]


def test_a_restart_under_a_hold_goes_back_once_that_is_lifted():
    train(4, {})
    pulse_cli.rollback("stream", step=4)
    train(4, {2: lambda _: pulse_cli.resume("stream")}, "out/checkpoint-1")
    assert published()[6:] == [3, 4]


def test_a_callback_passes_over_a_step_with_nan():
    def spoil(model):
        model.register_buffer("gauge", torch.tensor([torch.nan]))

    logs = train(4, {1: spoil, 2: lambda model: model.gauge.zero_()})
    assert published() == [0, 1, 3, 4]
    assert max(line.get("pulse/refused_steps", 0) for line in logs) == 1
    with pytest.raises(InputError, match="NaN"):
        train(2, {1: spoil}, rewind=True)


def test_a_publisher_is_refused_under_a_hold():
    with Publisher("stream") as publisher:
        for step in (1, 2):
            publisher.publish({"w": torch.ones(9) * step}, step).result()
        pulse_cli.rollback("stream", step=1)
        publisher.publish({"w": torch.ones(9) * 3}, 3)
        with pytest.raises(ConflictError, match="held"):
            publisher.flush()
        assert publisher.publish({"w": torch.ones(9) * 4}, 4, rewind=True).result().version == 4


@pytest.mark.parametrize("name", ["pretrained_model", "policy", "backbone"])
def test_the_policy_in_a_wrapper_is_published_or_the_wrapper_is_refused(name):
    policy = tiny_llama()
    wrapper = torch.nn.ModuleDict({name: copy.deepcopy(policy), "v_head": torch.nn.Linear(4, 1)})
    with Publisher("stream", cast=None) as publisher:
        if name == "backbone":
            with pytest.raises(InputError, match="wraps a transformers model"):
                publisher.publish(wrapper)
            return
        publisher.publish(wrapper)
    pulse_cli.pull("stream", "dest")
    assert logits(AutoModelForCausalLM.from_pretrained("dest")) == logits(policy)


SCRIPT = """
import torch
from pulse_cli.torch import Publisher

def train(url, last):
    publisher = Publisher(url)
    publisher.publish({"w": torch.ones(9)}).result()
    publisher.publish({"w": torch.ones(9) * last}).exception()

train("sound", 2)
train("diverged", torch.nan)
notes = open("notes", "w")
notes.write("never closed")
"""


def test_a_script_whose_last_upload_failed_does_not_exit_0():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr.count("the last upload failed")) == (2, 1)
    assert Path("notes").read_text() == "never closed"
