"""Start vLLM with `--worker-extension-cls pulse_cli.engines.vllm_worker.PulseWorker`."""

from functools import partial
from pathlib import Path
from typing import Any

from pulse_cli.engines.worker.live_weights import LiveWeights
from pulse_cli.engines.worker.trace import NamedTensors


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

    def pulse_update(self: Any, weights_path: str, digest: str, changes_path: str = "", base_digest: str = "") -> str:
        """A full reload. Followers of release 0.1.0 also pass changes, in a form that is no longer read."""
        _live_weights(self).reload(partial(self.reload_weights, weights_path=weights_path), Path(weights_path), digest)
        return "full"


def _live_weights(worker: Any) -> LiveWeights:
    weights: LiveWeights = worker._pulse_weights or LiveWeights(worker.get_model(), partial(_load_some, worker))
    worker._pulse_weights = weights
    return weights


def _load_some(worker: Any, weights: NamedTensors) -> None:
    from vllm.model_executor.layers.attention import is_deferred_attention_layer

    model = worker.get_model()
    model.load_weights(weights)
    for layer in filter(is_deferred_attention_layer, model.modules()):  # latent attention keeps derived matrices
        layer.process_weights_after_loading(worker.model_config.dtype)
