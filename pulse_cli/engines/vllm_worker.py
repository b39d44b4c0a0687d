"""Start vLLM with `--worker-extension-cls pulse_cli.engines.vllm_worker.PulseWorker`."""

import json
import logging
from typing import Any

from safetensors import safe_open

log = logging.getLogger("pulse")


class PulseWorker:
    """vLLM mixes this into its worker, which brings `get_model` and `reload_weights`."""

    _pulse_digest: str | None = None  # of the weights in GPU memory, if they are known

    def pulse_update(self: Any, weights_path: str, digest: str, changes_path: str = "", base_digest: str = "") -> str:
        """Apply the changes in GPU memory; or, where that cannot be done, reload. Says which it did."""
        held, self._pulse_digest, how = self._pulse_digest, None, "full"
        if changes_path and held == base_digest:
            try:
                _apply(self.get_model(), changes_path)
                how = "sparse"
            except Exception as error:  # NaN, a loader that transforms its weights, or a vLLM without the helper
                log.warning("cannot apply the changes in place, so reloading: %s", error)
        if how == "full":
            self.reload_weights(weights_path=weights_path)
        self._pulse_digest = digest
        return how


def _apply(model: Any, path: str) -> None:
    from vllm.model_executor.model_loader.checkpoint_weight_patch import (
        CheckpointWeightPatch,
        load_checkpoint_weight_patches,
    )

    if getattr(model, "quant_config", None):
        raise ValueError("a quantised model does not hold the checkpoint's values")
    device, patches = next(model.parameters()).device, []
    with safe_open(path, "pt") as file:
        for name, shape in (file.metadata() or {}).items():
            indices, values = (file.get_tensor(f"{part}/{name}").to(device) for part in ("indices", "values"))
            patches.append(CheckpointWeightPatch(name, tuple(json.loads(shape)), values.dtype, values, indices))
    load_checkpoint_weight_patches(model, patches)
