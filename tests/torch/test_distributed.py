import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import save_model

import pulse_cli
from tests.support.cli import running
from tests.support.files import ROOT
from tests.support.models import tiny_moe
from tests.torch.ranks import RANKS, network


def run_together(*commands, **variables):
    """Each command is a module and its arguments. All must succeed."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback, **variables}
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context(Path("log").open("a")), []
        for command in commands:
            process = subprocess.Popen([sys.executable, "-m", *command.split()], env=env, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        for process in processes:
            assert process.wait(600) == 0, Path("log").read_text()[-20_000:]


def test_broadcast_fsdp2_and_ddp_over_gloo():
    save_model(network(0), "model.safetensors")
    pulse_cli.loco_init("model.safetensors", "run", trainers="a")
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
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = f"--main_process_ip 127.0.0.1 --main_process_port {probe.getsockname()[1]}"
    zero = "--use_deepspeed --zero_stage 3 --zero3_init_flag true --mixed_precision no"
    launch = f"accelerate.commands.launch {zero} {meeting} --num_processes 2 --num_machines 1"
    run_together(f"{launch} -m tests.torch.zero_ranks", DS_ACCELERATOR="cpu")
