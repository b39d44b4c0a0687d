"""The backend in verl's actors. The first rank publishes, and the others help it to gather."""

import asyncio
import contextlib
import copy
import inspect
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from transformers.utils.hub import cached_file
from verl.single_controller.base import Worker

from pulse_cli.checkpoints.configs import CONFIG
from pulse_cli.formats.errors import SetupError, TimedOutError
from pulse_cli.plugins.verl_board import Announcer, Notice
from pulse_cli.plugins.verl_settings import CALLBACK, cast_for
from pulse_cli.replicas.version_writer import PushResult, Rewind
from pulse_cli.torch.publisher import Publisher
from pulse_cli.waiting import patience

Named = tuple[str, torch.Tensor]


class ActorSide:
    def __init__(self, url: str, timeout: float, options: dict[str, Any], *, is_master: bool) -> None:
        worker = _calling_worker()
        model, rollout = worker.actor.model_config, worker.config.rollout
        _check_sends_what_is_trained(model)
        options = {"cast": cast_for(rollout)} | options
        if options["cast"] == "fp8":
            raise SetupError("verl's rollouts cannot load pulse's FP8 view", hint="let verl quantise them")
        self._url, self._timeout, self._must_rewind = url, timeout, options.pop("rewind", False)
        files = [*_model_files(model, rollout.dtype), options.pop("files", ())]
        self._publisher = Publisher(url, files=files if is_master else (), keep_going=True, **options)
        self._announcer: Announcer | None = None
        self._last_step: int | None = None

    def begin_sync(self) -> None:
        self._announcer = self._announcer or Announcer(self._url)
        self._announcer.begin()

    async def send(self, weights: Iterable[Named], step: int | None) -> dict[str, float]:
        """Gives the metrics of the sync. Whatever comes of it, the rollout workers are told."""
        start, names = time.monotonic(), list[str]()
        try:
            if not self._capture(_noting(weights, names), step):
                return {}
            pushed = await asyncio.to_thread(self._committed)
        except BaseException as error:
            if self._announcer:
                await self._announcer.post(f"step {step} was not published: {str(error) or repr(error)}")
            raise
        self._last_step = pushed.step
        if self._announcer:
            await self._announcer.post(Notice(step, pushed.version, pushed.digest, names))
        return {
            "pulse/version": pushed.version,
            "pulse/bytes": (pushed.patch_bytes or pushed.anchor_bytes or 0) if pushed.pushed else 0,
            "pulse/density": pushed.density if pushed.pushed else 0,
            "pulse/seconds": time.monotonic() - start,
        }

    def _capture(self, weights: Iterator[Named], step: int | None) -> Future[PushResult] | None:
        """On the caller's thread, to which the device and the collectives belong."""
        try:
            return self._publisher._publish(weights, step, self._rewind_for(step))
        finally:
            deque(weights, maxlen=0)  # the other ranks are waiting in its gathers

    def _rewind_for(self, step: int | None) -> Rewind:
        """As in `PublishCallback`, a run may go back to where it has resumed, and over its own steps."""
        if self._last_step is None:
            return Rewind.ON_PURPOSE if self._must_rewind else Rewind.RESTART if step else Rewind.NO
        return Rewind.RESTART if step is not None and step <= self._last_step else Rewind.NO

    def _committed(self) -> PushResult:
        """Generation stands still meanwhile, so it does not wait for an anchor."""
        with contextlib.suppress(TimedOutError), patience(self._timeout):
            return self._publisher._wait_for_commit()
        self._publisher.flush()  # it waits for a slow store, and gives up on a dead one
        return self._publisher._wait_for_commit()


def _noting(weights: Iterable[Named], names: list[str]) -> Iterator[Named]:
    for name, tensor in weights:
        names.append(name)
        yield name, tensor


def _calling_worker() -> Any:
    """verl tells a backend nothing of the model, so only the stack leads to it."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self")
        if isinstance(caller, Worker) and hasattr(getattr(caller, "actor", None), "model_config"):
            return caller
        frame = frame.f_back
    raise SetupError(
        "pulse cannot tell which model this worker trains",
        hint="the backend needs verl's ActorRolloutRefWorker, or a subclass of it",
    )


def _check_sends_what_is_trained(model: Any) -> None:
    has_adapter = model.lora_rank > 0 or model.lora.get("rank", 0) > 0 or model.lora_adapter_path
    if has_adapter and not model.lora.get("merge", False):
        raise SetupError(
            "with LoRA, verl gives a backend only the frozen base, so the rollouts would never see the training",
            hint=f"set actor_rollout_ref.model.lora.merge=True, or else {CALLBACK} in place of the backend",
        )


def _model_files(model: Any, dtype: str) -> Iterator[Any]:
    """What makes the stream a model that any engine can serve, with verl's overrides and chat template."""
    config = copy.deepcopy(model.hf_config)
    vars(config).pop("attn_implementation", None)  # the trainer's kernel, which a reader may not have
    if isinstance(served := getattr(torch, dtype, None), torch.dtype):
        config.dtype = served
    if getattr(config, "auto_map", None) and (source := cached_file(model.local_hf_config_path, CONFIG)):
        yield from Path(source).parent.glob("*.py")
    yield config
    if model.generation_config:  # its own `save_pretrained` raises over settings that are merely unused
        yield {"generation_config.json": model.generation_config.to_json_string().encode()}
    yield from (part for part in (model.tokenizer, model.processor) if part is not None)
