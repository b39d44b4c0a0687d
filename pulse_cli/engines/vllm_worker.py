"""Start vLLM with `--worker-extension-cls pulse_cli.engines.vllm_worker.PulseWorker`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pulse_cli.engines.inside.live_weights import LiveWeights
from pulse_cli.engines.inside.trace import NamedTensors

_OTHER_WRITES = ("reload_weights", "update_weights", "reset_weights")  # they may go past the model's loader


class PulseWorker:
    """vLLM mixes this into its worker, which brings `get_model` and `reload_weights`.

    With data parallelism only one rank's answer comes back. So each worker reloads by itself if it must.
    """

    _pulse_weights: LiveWeights | None = None

    def pulse_digest(self) -> str | None:
        return _live_weights(self).digest

    def pulse_sees(self, weights_path: str, digest: str) -> dict[str, bool]:
        return {"sees": Path(weights_path).is_dir()}

    def pulse_prepare(self, weights_path: str, digest: str, changes_path: str) -> str | None:
        """Gives the reason if only a full reload will do."""
        return _live_weights(self).prepare_from(Path(changes_path), Path(weights_path), digest)

    def pulse_commit(self: Any, weights_path: str, digest: str) -> str | None:
        """Gives the reason if it had to reload."""
        load_all = partial(self.reload_weights, weights_path=weights_path)
        return _live_weights(self).commit_or_reload(load_all, Path(weights_path), digest)

    def pulse_update(self: Any, weights_path: str, digest: str) -> None:
        """A full reload."""
        _live_weights(self).reload(partial(self.reload_weights, weights_path=weights_path), Path(weights_path), digest)


def _live_weights(worker: Any) -> LiveWeights:
    weights: LiveWeights | None = worker._pulse_weights
    if weights is None:
        weights = worker._pulse_weights = LiveWeights(worker.get_model(), partial(_load_some, worker))
        for name in _OTHER_WRITES:
            if hasattr(worker, name):
                setattr(worker, name, partial(_forgetting, weights, getattr(worker, name)))
        if hasattr(worker, "sleep"):
            _watch_sleep(worker, weights)
    return weights


def _forgetting(weights: LiveWeights, write: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    weights.forget()
    return write(*arguments, **options)


def _watch_sleep(worker: Any, weights: LiveWeights) -> None:
    """Level 2 discards the weights. That is told only on waking, since a reload needs their memory."""
    sleep, wake_up = worker.sleep, worker.wake_up

    def watched(level: int = 1) -> Any:
        worker.wake_up = partial(_forgetting, weights, wake_up) if level > 1 else wake_up
        return sleep(level)

    worker.sleep = watched


def _load_some(worker: Any, weights: NamedTensors) -> None:
    from vllm.model_executor.layers.attention import is_deferred_attention_layer

    model = worker.get_model()
    model.load_weights(weights)
    for layer in filter(is_deferred_attention_layer, model.modules()):  # latent attention keeps derived matrices
        layer.process_weights_after_loading(worker.model_config.dtype)
