"""verl's own manager and workers under Ray, on the CPU."""

import os
import subprocess

import pytest

from tests.real_engines.real_vllm import ENVIRONMENT
from tests.support.launcher import ENVIRONMENT as VARIABLES

PYTHON = ENVIRONMENT / "bin/python"

# Ray listens on every address and probes others, so it gets a network with only the loopback, and ends with it.
ALONE = ["unshare", "-rnpf", "--mount-proc", "--kill-child", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so Ray does not look for its own address
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "PULSE_STORE_RETRIES": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "VERL_USE_EXTERNAL_MODULES": "tests.real_trainers.verl_cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # under which its FSDP engine is registered
}


def output_of(*command):
    env = os.environ | VARIABLES | SETTINGS
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout


@pytest.mark.parametrize(
    "scenes", [pytest.param("steps", marks=pytest.mark.plugin), "saves lora outage mishaps megatron"]
)
def test_rollouts_and_readers_have_the_trainers_logits(scenes):
    """Scenes share their workers, which are slow to start."""
    assert "scenes have ended" in output_of(*ALONE, PYTHON, "-m", "tests.real_trainers.verl_runs", *scenes.split())


def test_importing_verl_loads_only_the_entry_point():
    program = """
import sys, verl
assert "verl.checkpoint_engine" not in sys.modules
ours = {name for name in sys.modules if name.startswith("pulse_cli.")}
assert ours == {"pulse_cli.plugins", "pulse_cli.plugins.verl"}
from verl.checkpoint_engine import CheckpointEngineRegistry
CheckpointEngineRegistry.get("pulse")
assert not {"pulse_cli.torch", "pulse_cli.stores", "pulse_cli.kernels"} & sys.modules.keys()
"""
    output_of(*ALONE, PYTHON, "-c", program)
