"""Publishes from the Hugging Face Trainer, and so from TRL's trainers."""

import contextlib
import inspect
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from pulse_cli.formats.errors import HeldError, InputError, RefusedError
from pulse_cli.replicas.version_writer import PushResult, Rewind
from pulse_cli.stores.urls import Url
from pulse_cli.streams.meta import Meta
from pulse_cli.torch.publisher import Publisher
from pulse_cli.weights.tensors import local_part

log = logging.getLogger("pulse")

Figures = dict[str, float]


class PublishCallback(TrainerCallback):
    """Publishes the weights at the start, every `every` steps, and at the end, with config and tokenizer.

    `options` are those of `Publisher`, with `keep_going` on. A run that resumes from a checkpoint rewinds the
    stream to its step; a run from step 0 does so only with `rewind`, and only that lifts the hold of a rollback.
    A Trainer that starts again after a failure goes back over its own steps.
    The Trainer's logs get the figures of the newest version that is in the store, and tell of steps that are not.
    `meta` is stored with each version, and may be a function of the Trainer's state.
    """

    def __init__(
        self,
        url: Url,
        every: int = 1,
        *,
        rewind: bool = False,
        meta: Meta | Callable[[TrainerState], Meta] | None = None,
        **options: Any,
    ) -> None:
        if every < 1:
            raise InputError("every must be 1 or more")
        self._url, self._every, self._rewind, self._options = url, every, rewind, options
        self._meta = meta
        self._published, self._unfinished = -1, contextlib.ExitStack()
        self._has_own_steps = False  # the run that has not ended yet has reached the stream
        self._reporter = _Reporter(self)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        tokenizer = kwargs.get("processing_class")
        options: dict[str, Any] = {"files": [] if tokenizer is None else [tokenizer], "keep_going": True}
        self._end_failed_run()
        self._publisher = self._unfinished.enter_context(Publisher(self._url, **options | self._options))
        self._reporter.start()
        if self._rewind and not self._has_own_steps:
            rewind = Rewind.ON_PURPOSE
        else:
            rewind = Rewind.RESTART if self._has_own_steps or state.global_step > 0 else Rewind.NO
        self._publish(state, kwargs["model"], kwargs.get("optimizer"), rewind)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step % self._every == 0:
            self._publish(state, kwargs["model"], kwargs.get("optimizer"))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        try:
            with contextlib.suppress(HeldError), self._unfinished:  # a hold is the operator's will, and no failure
                if not self._reporter.stop():
                    self._finish(args, state, kwargs["model"], kwargs.get("optimizer"))
        finally:
            self._has_own_steps = False

    def _end_failed_run(self) -> None:
        """A run that raised got no `on_train_end`. What its publisher still retries would land after the rewind."""
        try:
            self._unfinished.close()
        except Exception as error:
            log.warning("the last upload of the run before failed: %s", error)

    def _finish(self, args: TrainingArguments, state: TrainerState, model: torch.nn.Module, optimizer: Any) -> None:
        is_published = self._published == state.global_step
        if args.load_best_model_at_end and state.best_model_checkpoint:  # the weights are no longer the optimizer's
            with contextlib.suppress(RefusedError):
                self._publisher.flush()  # a stream that is another run's must be found out before it is rewound
            self._publish(state, model, None, Rewind.RESTART if is_published else Rewind.NO)
        elif not is_published:
            self._publish(state, model, optimizer)
        self._publisher.flush()

    def _publish(self, state: TrainerState, model: torch.nn.Module, optimizer: Any, rewind: Rewind = Rewind.NO) -> None:
        start = time.monotonic()
        meta = self._meta(state) if callable(self._meta) else self._meta
        with _as_evaluated(optimizer):
            upload = self._publisher._publish(model, state.global_step, rewind, meta)
        self._published = state.global_step
        if upload is not None:
            upload.add_done_callback(partial(self._note, start, time.monotonic() - start))
        self._publisher._keep_within_lag(state.global_step)

    def _note(self, start: float, blocked: float, upload: Future[PushResult]) -> None:
        self._has_own_steps |= upload.exception() is None
        self._reporter.note(start, blocked, upload)


@contextlib.contextmanager
def _as_evaluated(optimizer: Any) -> Iterator[None]:
    """A schedule-free optimizer trains at another point than the one that is evaluated and served."""
    while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
        optimizer = optimizer.optimizer
    groups = getattr(optimizer, "param_groups", [])
    if not (getattr(optimizer, "train_mode", False) or any(group.get("train_mode") for group in groups)):
        yield
        return
    weights = [local_part(weight) for group in groups for weight in group["params"]]
    kept = [weight.to("cpu", copy=True) for weight in weights]  # the way there and back rounds, and would alter the run
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        for weight, value in zip(weights, kept, strict=True):
            weight.copy_(value)


class _Reporter(TrainerCallback):
    """The Trainer calls its loggers before a user's callbacks, so this one puts itself in front of them all."""

    def __init__(self, owner: PublishCallback) -> None:
        self._owner, self._finished = owner, deque[Figures](maxlen=16)  # the uploading threads add to it
        self._handler: CallbackHandler | None = None
        self._failure: Exception | None = None

    def start(self) -> None:
        self._handler, self._failure, self._logged_step = _calling_handler(), None, -1.0
        self._finished.clear()
        self._refused, self._unpublished = 0, Figures()
        if self._handler is not None:  # a new list, since the handler is walking the old one
            self._handler.callbacks = [self, *self._others(self._handler)]

    def stop(self) -> bool:
        """Whether it was among the Trainer's callbacks, and so has finished the run already."""
        handler, self._handler = self._handler, None
        if handler is not None:
            handler.callbacks = self._others(handler)
        if self._failure is not None:
            raise self._failure
        return handler is not None

    def note(self, start: float, blocked: float, upload: Future[PushResult]) -> None:
        failure = upload.exception()
        self._refused += isinstance(failure, RefusedError)
        is_held = isinstance(failure, HeldError)
        if self._refused or is_held or self._unpublished:
            self._unpublished = {"pulse/refused_steps": self._refused, "pulse/held": int(is_held)}
        if failure is None:
            pushed = upload.result()
            sizes = {"pulse/bytes": pushed.patch_bytes or pushed.anchor_bytes or 0, "pulse/density": pushed.density}
            times = {"pulse/seconds": time.monotonic() - start, "pulse/blocked_seconds": blocked}
            self._finished.append({"pulse/step": pushed.step, **sizes, **times})

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs:  # the others are the metrics that `evaluate` and `train` return
            logs.update(self._take_newest(state))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """The last version is logged before the loggers close. A failure is kept until they have."""
        assert self._handler is not None
        try:
            self._owner._finish(args, state, kwargs["model"], kwargs.get("optimizer"))
        except Exception as error:
            self._failure = error
        self._handler.on_log(args, state, control, self._take_newest(state))  # on every rank, as all logging is

    def _take_newest(self, state: TrainerState) -> Figures:
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        # A version with an anchor may finish after later ones.
        newer = [figures for figures in finished if figures["pulse/step"] > self._logged_step]
        newest = max(newer, key=lambda figures: figures["pulse/step"], default=Figures()) | self._unpublished
        self._logged_step = newest.get("pulse/step", self._logged_step)
        if state.log_history:  # the Trainer has copied its logs there already
            state.log_history[-1].update(newest)
        return newest

    def _others(self, handler: CallbackHandler) -> list[TrainerCallback]:
        return [callback for callback in handler.callbacks if callback is not self]


def _calling_handler() -> CallbackHandler | None:
    """Callbacks are given neither the Trainer nor its loggers, so only the stack leads to them."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None
