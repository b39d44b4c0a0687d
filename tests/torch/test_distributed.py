import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_model

import pulse_cli
from tests.support.cli import running
from tests.support.launcher import Launcher, shared_launcher, torchrun_variables
from tests.support.models import KINDS, check_is_the_model, saved_bits, tiny_moe
from tests.torch.ranks import RANKS, network


def run_together(*commands):
    shared_launcher().run(commands)


def test_broadcast_fsdp2_and_ddp_over_gloo():
    save_model(network(0), "model.safetensors")
    pulse_cli.loco_init("model.safetensors", "run", trainers="a", send=0)
    for url in ("ahead", "apart"):
        pulse_cli.loco_init("model.safetensors", url, trainers="a")
    with running("loco-merge", "run", "--wait", "5m"):
        run_together(*(f"tests.torch.ranks {rank}" for rank in range(RANKS)))


def test_broadcast_between_two_jobs():
    run_together(*(f"tests.torch.jobs {place}" for place in range(3)))


def test_experts_and_lora_are_made_whole_from_shards_and_a_stage_is_refused():
    tiny_moe().save_pretrained("start")
    pulse_cli.loco_init("start", "run", trainers="a", send=0)
    with running("loco-merge", "run", "--wait", "10m"):
        run_together(*(f"tests.torch.sharded_ranks {rank}" for rank in (0, 1, "worker")))
    for name in ("moe", "merged", "adapter"):
        assert torch.load(f"{name}-logits-worker") == torch.load(f"{name}-logits-0")


def test_deepspeed_through_the_engine_and_through_the_trainer():
    with contextlib.closing(Launcher("tests.torch.zero_ranks", DS_ACCELERATOR="cpu")) as launcher:
        launcher.run(["tests.torch.zero_ranks"] * 2, variables=torchrun_variables(2))
    for folder in (f"saves/{stage}-{kind}" for stage in (1, 2, 3) for kind in KINDS):
        assert check_is_the_model(f"{folder}/save", f"{folder}/stream", files=f"{folder}/files").step == 1
    check_masters_and_ranks(Path("saves/3-dense/save"))


def check_masters_and_ranks(save):
    """Without a cast the view has the masters, as DeepSpeed's own script finds them."""
    script = [sys.executable, save / "zero_to_fp32.py", save, "merged", "--safe_serialization"]
    subprocess.run(script, check=True, capture_output=True)
    pulse_cli.export(save, "exported", files=save.with_name("files"))
    ours, theirs = saved_bits("exported"), saved_bits("merged")
    assert ours.pop("model.norm.weight")[0] == torch.bfloat16  # it is frozen, and has no master
    assert ours == {name: value for name, value in theirs.items() if name != "model.norm.weight"}
    next(save.rglob("*rank_1_*optim_states.pt")).unlink()
    with pytest.raises(pulse_cli.InputError, match=r"rank.* is missing"):
        pulse_cli.export(save, "part", files=save.with_name("files"))
