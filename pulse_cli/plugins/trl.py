"""TRL's GRPO trainers, which generate on `vllm serve URL --load-format pulse` and sync through that stream."""

# ruff: noqa: E402 (the version is checked before the imports that another may lack)

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import trl

from pulse_cli.formats.errors import PulseError, SetupError
from pulse_cli.stores.urls import Url
from pulse_cli.torch.callback import PublishCallback

_KNOWN = "1.20."  # TRL has no seam for this, so each release must be read before it is let in

if not trl.__version__.startswith(_KNOWN):
    raise SetupError(f"pulse does not know TRL {trl.__version__}", hint=f"pip install 'trl=={_KNOWN}*'")

import aiohttp
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration
from trl.import_utils import is_vllm_available
from trl.trainer import async_grpo_trainer, grpo_trainer

__all__ = ["AsyncGRPOTrainer", "AsyncRolloutLoop", "GRPOTrainer"]

_HEADER = "x-pulse-step"
_SERVE = "start it with `vllm serve URL --load-format pulse`"


class GRPOTrainer(grpo_trainer.GRPOTrainer):
    """TRL's trainer in its server mode. Each batch of rollouts comes from the step just trained, or it raises.

    `stream` is the URL that the server follows, and `publishing` has options of `PublishCallback`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        stream: Url,
        publishing: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        syncing = _Syncing(self, args, stream, publishing or {})
        args.use_vllm, args.vllm_mode = True, "server"
        with _building(partial(_Generation, syncing)):
            super().__init__(model, reward_funcs, args, *more, **options)
        self.add_callback(syncing)


class _Generation(VLLMGeneration):
    """It connects at the first sync, since the server starts only once the stream has a version."""

    def __init__(self, syncing: "_Syncing", **options: Any) -> None:
        self._syncing = syncing
        super().__init__(**options)

    def _init_vllm(self) -> None:
        self.vllm_client: Any = _ServerToBe()

    def sync_weights(self) -> None:
        self._syncing.sync()
        if self.accelerator.is_main_process and isinstance(self.vllm_client, _ServerToBe):
            url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
            client, args = VLLMClient(url, connection_timeout=self.server_timeout), self._syncing.trainer.args
            if args.vllm_importance_sampling_correction:
                _check_sampling(client, args, needs_mask=self.return_sampling_mask)
            client.session.hooks["response"].append(self._check_step)
            self.vllm_client = client

    def _check_step(self, response: Any, **_: object) -> None:
        if response.ok and response.request.method == "POST" and not response.url.endswith("/render"):
            trained = self._syncing.trainer.state.global_step
            if _steps_in(response.headers) != [trained]:
                raise _wrong_step(response.headers, f"step {trained}")


class _ServerToBe:
    """Gives TRL's constructor the answers that it hopes for. `_check_sampling` later holds the server to them."""

    def get_server_info(self) -> dict[str, Any]:
        return {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}}


@contextlib.contextmanager
def _building(generation: Callable[..., VLLMGeneration]) -> Iterator[None]:
    """TRL's constructor takes the class from its module."""
    vars(grpo_trainer)["VLLMGeneration"] = generation
    try:
        yield
    finally:
        vars(grpo_trainer)["VLLMGeneration"] = VLLMGeneration


@dataclass(frozen=True)
class _Schedule:
    """TRL counts syncs, which it calls versions. The first is at any step, and the others at multiples of `every`."""

    first_version: int
    first_step: int
    every: int

    def step_of(self, version: int) -> int:
        later = version - self.first_version
        return (self.first_step // self.every + later) * self.every if later else self.first_step


class AsyncRolloutLoop(async_grpo_trainer.AsyncRolloutLoop):
    """Raises on tokens from weights that are older than TRL counts them, or of a step that this run has yet to send."""

    session: Any

    def __init__(self, *given: Any, schedule: _Schedule, **options: Any) -> None:
        self._schedule = schedule
        super().__init__(*given, **options)

    async def _check_sampling_replay(self) -> None:
        """It would ask a development route. The trainer has run `_check_sampling` instead."""

    async def _post(self, path: str, payload: dict[str, Any], timeout: float, max_retries: int = 3) -> Any:
        oldest = self._schedule.step_of(self.model_version)

        async def attempt() -> Any:
            limit = aiohttp.ClientTimeout(total=timeout)
            async with self.session.post(self.vllm_server_url + path, json=payload, timeout=limit) as response:
                if not response.ok:
                    response.reason = await response.text()
                    response.raise_for_status()
                newest = self._schedule.step_of(self.model_version + 1)  # it is served before it counts
                if not all(oldest <= step <= newest for step in _steps_in(response.headers)):
                    raise _wrong_step(response.headers, f"step {oldest} to {newest}")
                return await response.json()

        return await self._retry(attempt, f"POST {path}", max_retries)


class AsyncGRPOTrainer(async_grpo_trainer.AsyncGRPOTrainer):
    """TRL's trainer, with the `stream` and `publishing` of `GRPOTrainer`. Generation goes on during an upload."""

    loop_cls: Any = AsyncRolloutLoop

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        stream: Url,
        publishing: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._syncing = _Syncing(self, args, stream, publishing or {})
        if args.token_budget is None:
            detail = "TRL would ask the server for it, which starts only once the trainer has published"
            raise SetupError("the config needs a token_budget", detail=detail, hint="give the server's longest context")
        if not issubclass(self.loop_cls, AsyncRolloutLoop):
            raise SetupError(f"loop_cls must derive from {__name__}.AsyncRolloutLoop")
        super().__init__(model, reward_funcs, args, *more, **options)
        self.weight_transfer = None
        self._is_connected = False
        first_sync: Any = self.pop_callback(async_grpo_trainer._TrainBeginCallback)
        self.add_callback(self._syncing)
        self.add_callback(first_sync)

    def _init_lora_sync(self, model: Any) -> bool:
        """An adapter is published merged."""
        return False

    def _sync_weight_merged(self, t0: float) -> tuple[float, float, float]:
        """TRL pauses the server, so that it can count the version before it sends it. Here the server pauses itself for
        the switch, and the version counts only after that. Gives the ends of TRL's pause, barrier and transfer.
        """
        self._syncing.sync()
        if self.accelerator.is_main_process:
            self.model_version += 1
            self.rollout_worker.update_model_version(self.model_version)
            if not self._is_connected:
                self._prepare_rollouts()
        return t0, t0, time.time()

    def _prepare_rollouts(self) -> None:
        args: Any = self.args
        client = VLLMClient(args.vllm_server_base_url.rstrip("/"), connection_timeout=args.vllm_server_timeout)
        _check_sampling(client, args, needs_mask=args.top_p < 1 or args.top_k > 0)
        schedule = _Schedule(self.model_version, self.state.global_step, args.weight_sync_steps)
        self.rollout_worker._loop_kwargs.update(model_name=client.model, schedule=schedule)
        self._is_connected = True


class _Syncing(PublishCallback):
    """Publishes at the start, when TRL syncs, and at the end, and each time waits until that is served."""

    def __init__(self, trainer: Any, args: Any, url: Url, options: Mapping[str, Any]) -> None:
        if args is None:
            raise SetupError("the trainer needs `args`, with the address of its server")
        if fixed := sorted({"every", "max_lag", "lora"} & options.keys()):
            raise SetupError(f"`publishing` cannot set {fixed[0]}", detail="TRL syncs the merged model when it must")
        if not is_vllm_available():
            raise SetupError("TRL's client needs vLLM beside the trainer too", hint="pip install 'trl[vllm]'")
        # A server that has died must not hold up its successor. The header shows if a silent one answers.
        super().__init__(url, max_lag=0, **{"ignore_silent": True, **options})
        self.trainer, self._is_training = trainer, False

    def on_train_begin(self, *given: Any, **more: Any) -> None:
        super().on_train_begin(*given, **more)
        self._is_training = True

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """A step that generates nothing needs no version."""

    def on_train_end(self, *given: Any, **more: Any) -> None:
        self._is_training = False
        super().on_train_end(*given, **more)

    def sync(self) -> None:
        """On all ranks."""
        trainer = self.trainer
        if not self._is_training:  # an evaluation on its own
            self._has_own_steps |= self._rewind and self._published >= 0  # `rewind` has served, and lifts no later hold
            parts = {name: getattr(trainer, name) for name in ("model", "optimizer", "processing_class")}
            self.on_train_begin(trainer.args, trainer.state, trainer.control, **parts)
            self.on_train_end(trainer.args, trainer.state, trainer.control, **parts)
        elif self._published != trainer.state.global_step:
            self._publish(trainer.state, trainer.model, trainer.optimizer)
        else:  # its wait may have failed
            self._publisher._keep_within_lag(self._published)
        trainer.accelerator.wait_for_everyone()


def _check_sampling(client: Any, args: Any, *, needs_mask: bool) -> None:
    """The importance ratio needs the distribution that was sampled from. There, a forced token's logprob is zero."""
    forcing = {"logit_bias": {0: 100}}  # top_k alone would leave ties
    probe: dict[str, Any] = {"prompts": [[0]], "top_k": 1, "max_tokens": 1, "generation_kwargs": forcing}
    is_reshaped = needs_mask or args.temperature != 1 or args.min_p or getattr(args, "repetition_penalty", 1) != 1
    if is_reshaped and client.generate(**probe)["logprobs"] != [[[0]]]:
        hint = "start it with --logprobs-mode processed_logprobs"
        raise SetupError("the server gives raw logprobs, which bias the importance ratio", hint=hint)
    if needs_mask:
        cause = None
        try:
            if all(client.generate(**probe, return_sampling_mask=True)["sampling_mask"]):
                return
        except Exception as error:  # TRL's client raises nothing narrower
            cause = str(error)
        hint = "start it with --return-sampling-mask --enable-scale-out"
        raise SetupError("the server does not name the candidates that top_k and top_p leave", detail=cause, hint=hint)


def _steps_in(headers: Mapping[str, str]) -> list[int]:
    steps = headers.get(_HEADER, "").split(",")
    if not all(step.isdecimal() for step in steps):
        raise SetupError("the server does not say which step has answered", hint=_SERVE)
    return list(map(int, steps))


def _wrong_step(headers: Mapping[str, str], wanted: str) -> PulseError:
    hint = "the server must follow this stream's head and report to it, and nobody else may publish"
    return PulseError(f"the rollouts come from step {headers[_HEADER]}, and not from {wanted}", hint=hint)
