import threading
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Trainer, TrainerCallback, TrainingArguments

import pulse_cli
from pulse_cli.stores.store import Store
from pulse_cli.torch import PublishCallback
from tests.support.models import bits, logits, tiny_llama, tiny_moe

QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
ROWS = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8


class Logger(TrainerCallback):
    """Like those of `report_to`, it takes nothing once training has ended."""

    def on_train_begin(self, *_, **__):
        self.lines, self.is_closed = [], False

    def on_log(self, *_, logs, **__):
        assert not self.is_closed
        self.lines.append(dict(logs))

    def on_train_end(self, *_, **__):
        self.is_closed = True


def figures(lines):
    lines = [{key: value for key, value in line.items() if key.startswith("pulse/")} for line in lines]
    return [line for line in lines if line]


def number_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(300)}, "1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("build", "lora"), [(tiny_llama, None), (tiny_moe, None), (tiny_llama, "merged"), (tiny_moe, "adapter")]
)
def test_what_grpo_trains_is_what_is_pulled_and_its_figures_are_logged(build, lora):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sizes = {"max_steps": 3, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4}
    before, after = Logger(), Logger()
    trainer = GRPOTrainer(
        build(),
        lambda completions, **_: [float(sum(map(int, text.split()))) for text in completions],
        GRPOConfig("out", bf16=False, learning_rate=1e-3, **sizes, **QUIET),
        Dataset.from_dict({"prompt": ["5 6 7"] * 8}),
        processing_class=number_tokenizer(),
        callbacks=[before, PublishCallback("stream", every=2, cast=None, lora=lora or "merged"), after],
        peft_config=lora and LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
    trainer.train()

    pulse_cli.pull("stream", "dest")
    load = AutoModelForCausalLM.from_pretrained
    pulled = PeftModel.from_pretrained(build(), "dest") if lora == "adapter" else load("dest")
    trained = trainer.model.merge_and_unload() if lora == "merged" else trainer.model
    assert logits(pulled) == logits(trained) != logits(build())

    logged, head = figures(trainer.state.log_history), pulse_cli.log("stream").versions[-1]
    assert logged == figures(before.lines) == figures(after.lines)
    assert (logged[-1]["pulse/step"], logged[-1]["pulse/bytes"]) == (3, head.patch_bytes)
    assert 0 < logged[-1]["pulse/density"] == head.density
    assert 0 < logged[-1]["pulse/blocked_seconds"] <= logged[-1]["pulse/seconds"]
    assert "train_loss" in trainer.state.log_history[-1]


def test_logging_waits_for_no_upload(monkeypatch):
    gate, put, logger = threading.Event(), Store.put, Logger()
    monkeypatch.setattr(Store, "put", lambda *arguments, **options: gate.wait(60) and put(*arguments, **options))

    class Opener(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                assert len(logger.lines) == 2
                assert not figures(logger.lines)
                gate.set()
                callback._publisher.flush()

    callback = PublishCallback("stream")
    arguments = TrainingArguments("out", max_steps=4, **QUIET)
    trainer = Trainer(tiny_llama(), arguments, train_dataset=ROWS, callbacks=[logger, callback, Opener()])
    callbacks = list(trainer.callback_handler.callbacks)
    trainer.train()
    assert logger.lines[2]["pulse/step"] == trainer.state.log_history[2]["pulse/step"] == 3
    assert "loss" in logger.lines[2]
    assert [line["pulse/step"] for line in figures(logger.lines)] == [3, 4]
    assert trainer.callback_handler.callbacks == callbacks


def test_a_last_upload_that_fails_is_raised_once_the_loggers_have_closed(monkeypatch):
    def refuse(*_, **__):
        raise pulse_cli.StoreError("the store is away")

    monkeypatch.setattr(Store, "put", refuse)
    callbacks = [logger := Logger(), PublishCallback("stream")]
    trainer = Trainer(
        tiny_llama(), TrainingArguments("out", max_steps=1, **QUIET), train_dataset=ROWS, callbacks=callbacks
    )
    with pytest.raises(pulse_cli.StoreError, match="away"):
        trainer.train()
    assert logger.is_closed


@pytest.mark.parametrize("is_back_in_time", [True, False])
def test_a_second_run_leaves_no_upload_of_a_failed_one_to_land_after_its_rewind(monkeypatch, is_back_in_time):
    callback, weights, failed, put = PublishCallback("stream"), {"w": torch.zeros(9)}, threading.Event(), Store.put

    def call(event, step):
        weights["w"][0] = step
        event(SimpleNamespace(load_best_model_at_end=False), SimpleNamespace(global_step=step), None, model=weights)

    def refuse(*_, **__):
        failed.set()
        raise pulse_cli.StoreError("the store is away")

    call(callback.on_train_begin, 0)
    (first := callback._publisher).flush()
    monkeypatch.setattr(Store, "put", refuse)
    call(callback.on_step_end, 50)
    assert failed.wait(60)
    if is_back_in_time:
        monkeypatch.setattr(Store, "put", put)
    call(callback.on_train_begin, 40)
    monkeypatch.setattr(Store, "put", put)
    call(callback.on_train_end, 41)
    with pytest.raises(pulse_cli.InputError, match="closed"):
        first.publish(weights)
    assert steps()[-1] == 41
    assert (steps()[1] == 50) == (50 in steps()) == is_back_in_time


def pulled_bits():
    pulse_cli.pull("stream", "dest")
    return bits(AutoModelForCausalLM.from_pretrained("dest"))


def steps():
    return [version.step for version in pulse_cli.log("stream").versions]


@pytest.mark.parametrize(("every", "expected"), [(1, [0, 1, 2, 3, 3]), (2, [0, 2, 3])])
def test_the_stream_ends_with_the_best_model(every, expected):
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    arguments = TrainingArguments(
        "out", max_steps=3, learning_rate=0.01, load_best_model_at_end=True, **QUIET | evaluating
    )
    unlike = [{"input_ids": [1, 2, 3], "labels": [9, 9, 9]}]
    callbacks = [PublishCallback("stream", every, cast=None, keep_going=False)]
    trainer = Trainer(tiny_llama(), arguments, train_dataset=ROWS, eval_dataset=unlike, callbacks=callbacks)
    trainer.train()
    assert not trainer.state.best_model_checkpoint.endswith("-3")
    assert pulled_bits() == bits(AutoModelForCausalLM.from_pretrained(trainer.state.best_model_checkpoint))
    assert steps() == expected


def trainer_that_runs_out_of_memory(callback, before=lambda: None):
    class Tight(Trainer):
        def training_step(self, model, inputs, *others):
            if self.state.global_step == 2 and len(inputs["input_ids"]) == 8:
                before()
                raise RuntimeError("CUDA out of memory.")
            return super().training_step(model, inputs, *others)

    arguments = TrainingArguments("out", max_steps=3, auto_find_batch_size=True, **QUIET)
    return Tight(tiny_llama(), arguments, train_dataset=ROWS * 4, callbacks=[callback])


def test_a_trainer_that_starts_again_goes_back_over_its_own_steps_and_no_others():
    trainer = trainer_that_runs_out_of_memory(PublishCallback("stream", cast=None, keep_going=False))
    trainer.train()
    assert steps() == [0, 1, 2, 0, 1, 2, 3]
    assert pulled_bits() == bits(trainer.model)
    for _ in range(2):  # a new run, and that run's second attempt
        with pytest.raises(pulse_cli.ConflictError, match="does not advance"):
            trainer.train()
    assert steps() == [0, 1, 2, 0, 1, 2, 3]


def test_a_trainer_that_starts_again_lifts_no_hold():
    def roll_back():
        callback._publisher.flush()
        pulse_cli.rollback("stream", step=steps()[-2])

    callback = PublishCallback("stream", rewind=True, cast=None)
    trainer_that_runs_out_of_memory(callback, roll_back).train()
    assert pulse_cli.log("stream").versions[-1].restores


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_schedule_free_run_publishes_the_weights_that_are_evaluated_and_is_not_altered():
    schedulefree = pytest.importorskip("schedulefree")

    def train(*callbacks):
        model = tiny_llama()
        optimizers = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.01), None
        arguments = TrainingArguments("out", max_steps=3, lr_scheduler_type="constant", **QUIET)
        Trainer(model, arguments, train_dataset=ROWS, optimizers=optimizers, callbacks=list(callbacks)).train()
        trained = bits(model)
        optimizers[0].eval()
        return trained, bits(model)

    trained, evaluated = train(PublishCallback("stream", cast=None))
    assert pulled_bits() == evaluated != trained
    assert train() == (trained, evaluated)


def test_max_lag_stops_training_that_no_worker_follows_and_meta_is_stored():
    callback = PublishCallback("stream", max_lag=1, timeout=0.1, meta=lambda state: {"of": state.max_steps})
    trainer = Trainer(tiny_llama(), TrainingArguments("out", max_steps=3, **QUIET), None, ROWS, callbacks=[callback])
    with pytest.raises(pulse_cli.TimedOutError):
        trainer.train()
    callback._end_failed_run()
    assert [(version.step, version.meta) for version in pulse_cli.log("stream").versions] == [(0, {"of": "3"})]
