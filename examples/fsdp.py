"""Trains a small mixture of experts under FSDP2, and publishes each step from all ranks.

torchrun --standalone --nproc-per-node 4 -m examples.fsdp URL [STEPS]
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from pulse_cli.torch import Publisher


def main(url: str, steps: str = "3") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(vocab_size=1000, num_experts=8, **sizes))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-7)

    torch.manual_seed(dist.get_rank())
    with Publisher(url, group=dist.group.WORLD) as publisher:
        uploads = []
        for step in range(int(steps)):
            tokens = torch.randint(1000, (4, 32), device=device)  # simulated data
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            uploads.append(publisher.publish(model, step))
    if dist.get_rank() == 0:
        for result in (upload.result() for upload in uploads):
            print(f"step {result.step}: {result.patch_bytes or result.anchor_bytes:,} of {result.target_bytes:,} bytes")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
