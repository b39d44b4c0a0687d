import contextlib

import torch
from safetensors.torch import save_model

import pulse_cli
from tests.support.cli import running
from tests.support.launcher import Launcher, shared_launcher, torchrun_variables
from tests.support.models import tiny_moe
from tests.torch.ranks import RANKS, network


def run_together(*commands):
    shared_launcher().run(commands)


def test_broadcast_fsdp2_and_ddp_over_gloo():
    save_model(network(0), "model.safetensors")
    pulse_cli.loco_init("model.safetensors", "run", trainers="a")
    pulse_cli.loco_init("model.safetensors", "rounded", trainers="a", send=0.04)
    with running("loco-merge", "run", "--wait", "5m"):
        run_together(*(f"tests.torch.ranks {rank}" for rank in range(RANKS)))


def test_broadcast_between_two_jobs():
    run_together(*(f"tests.torch.jobs {place}" for place in range(3)))


def test_experts_and_lora_are_made_whole_from_shards_and_a_stage_is_refused():
    tiny_moe().save_pretrained("start")
    pulse_cli.loco_init("start", "run", trainers="a")
    with running("loco-merge", "run", "--wait", "10m"):
        run_together(*(f"tests.torch.sharded_ranks {rank}" for rank in (0, 1, "worker")))
    for name in ("moe", "merged", "adapter"):
        assert torch.load(f"{name}-logits-worker") == torch.load(f"{name}-logits-0")


def test_deepspeed_through_the_engine_and_through_the_trainer():
    with contextlib.closing(Launcher("tests.torch.zero_ranks", DS_ACCELERATOR="cpu")) as launcher:
        launcher.run(["tests.torch.zero_ranks"] * 2, variables=torchrun_variables(2))
