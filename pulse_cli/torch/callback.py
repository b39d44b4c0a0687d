"""Publishes from the Hugging Face Trainer, and so from TRL's trainers."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from pulse_cli.formats.errors import InputError
from pulse_cli.stores.urls import Url
from pulse_cli.torch.publisher import Publisher
from pulse_cli.torch.tensors import Weights


class PublishCallback(TrainerCallback):
    """Publishes the weights at the start, every `every` steps, and at the end, with config and tokenizer.

    `options` are those of `Publisher`, with `keep_going` on. A run that resumes from a checkpoint rewinds the
    stream to its step; a run from step 0 does so only with `rewind`.
    """

    def __init__(self, url: Url, every: int = 1, *, rewind: bool = False, **options: Any) -> None:
        if every < 1:
            raise InputError("every must be 1 or more")
        self._url, self._every, self._rewind, self._options = url, every, rewind, options
        self._published = -1

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        model, tokenizer = kwargs["model"], kwargs.get("processing_class")
        options: dict[str, Any] = {"files": [] if tokenizer is None else [tokenizer], "keep_going": True}
        self._publisher = Publisher(self._url, **options | self._options)
        self._publish(model, state, rewind=self._rewind or state.global_step > 0)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step % self._every == 0:
            self._publish(kwargs["model"], state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        with self._publisher:
            if self._published != state.global_step:
                self._publish(kwargs["model"], state)

    def _publish(self, model: Weights, state: TrainerState, rewind: bool = False) -> None:
        self._publisher.publish(model, state.global_step, rewind=rewind)
        self._published = state.global_step
