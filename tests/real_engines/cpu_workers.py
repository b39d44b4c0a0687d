"""Worker extensions under which vLLM's CPU back end keeps linear weights as its GPU back ends do.

By itself it repacks them and drops the originals, so no update can be sparse. Unpacked experts give other logprobs
than packed ones, but those still depend on every weight.
"""

import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe

from pulse_cli.engines.vllm_worker import PulseWorker

__all__ = ["PlainWorker", "PulseWorker"]


class PlainWorker:
    """For a server without pulse's extension."""


def _keep_the_weight(layer, remove_weight):
    layer.cpu_linear = torch.nn.functional.linear


utils.dispatch_cpu_unquantized_gemm = _keep_the_weight
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
