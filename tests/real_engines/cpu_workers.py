"""Worker extensions under which vLLM's CPU back end keeps linear weights as its GPU back ends do.

By itself it repacks them and drops the originals, so no update can be sparse, and a tied head stays stale.
"""

import torch
from vllm.model_executor.layers import utils

from pulse_cli.engines.vllm_worker import PulseWorker

__all__ = ["PlainWorker", "PulseWorker"]


class PlainWorker:
    """For a server without pulse's extension."""


def _keep_the_weight(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


utils.dispatch_cpu_unquantized_gemm = _keep_the_weight
