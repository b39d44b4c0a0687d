import os
import subprocess
import sys

from safetensors.torch import save_model

import pulse_cli
from tests.support.cli import running
from tests.support.files import ROOT
from tests.torch.ranks import RANKS, network


def test_broadcast_fsdp2_and_ddp_over_gloo():
    save_model(network(0), "model.safetensors")
    pulse_cli.loco_init("model.safetensors", "run", trainers="a")
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with running("loco-merge", "run", "--wait", "5m"):
        command = [sys.executable, "-m", "tests.torch.ranks"]
        ranks = [
            subprocess.Popen([*command, str(rank)], env=env, stderr=subprocess.PIPE, text=True) for rank in range(RANKS)
        ]
        errors = [rank.communicate(timeout=300)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0] * RANKS, "\n".join(errors)
