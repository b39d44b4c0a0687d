"""The backend, as verl's manager calls it. Every trainer imports this, so the rest of pulse waits until one is made."""

from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, Any

from verl.checkpoint_engine.base import CheckpointEngine

from pulse_cli.plugins.verl_settings import OF_EVERY_WRITER, showing_hints, url_and_options

if TYPE_CHECKING:
    import torch

_TIMEOUT = 600.0  # seconds for which a sync outlasts a store that is down


class PulseCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """verl gives `is_master` to actors alone. The two sides share no process group, so there is none to build."""

    def __init__(self, bucket_size: int, is_master: bool | None = None, **given: Any) -> None:
        from pulse_cli.plugins.verl_actor import ActorSide
        from pulse_cli.plugins.verl_rollout import RolloutSide

        self._is_master = is_master
        with showing_hints():
            url, options = url_and_options(given, (*OF_EVERY_WRITER, "files", "mirror", "trust", "timeout"))
            timeout, trust = float(options.pop("timeout", _TIMEOUT)), options.pop("trust", ())
            if is_master is None:
                self._rollout = RolloutSide(url, timeout, trust, options.get("storage_options"), options.get("threads"))
            else:
                self._actor = ActorSide(url, timeout, options, is_master=is_master)

    def prepare(self) -> dict[str, Any]:
        if self._is_master:
            with showing_hints():
                self._actor.begin_sync()
        return {}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        return {}, {}

    def init_process_group(self) -> None:
        pass

    def finalize(self) -> None:
        pass

    async def send_weights(
        self, weights: Iterable[tuple[str, "torch.Tensor"]], global_steps: int | None = None
    ) -> dict[str, float]:
        with showing_hints():
            return await self._actor.send(weights, global_steps)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, "torch.Tensor"]]:
        with showing_hints():
            async for named in self._rollout.receive(global_steps):
                yield named
