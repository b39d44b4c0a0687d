"""verl has no platform for the CPU. `VERL_USE_EXTERNAL_MODULES` names this one in every process."""

import sys

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry, set_platform


@PlatformRegistry.register(platform="cpu")
class PlatformCPU(PlatformCUDA):
    device_name, device_module = "cpu", torch.cpu

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


sys.modules.update(trl=None, vllm=None, torchtitan=None)  # not the versions that verl expects, and slow to import
set_platform(PlatformCPU())
for name in ("empty_cache", "memory_reserved", "memory_allocated"):
    setattr(torch.cpu, name, lambda: 0)
