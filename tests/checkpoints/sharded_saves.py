"""One of two ranks, which save two steps of an FSDP2 model as verl does, and as torch's distributed checkpoints."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

if __name__ == "__main__":
    rank, root = int(sys.argv[1]), Path.cwd()
    dist.init_process_group("gloo", store=dist.FileStore(str(root / "rendezvous"), 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(400, 401), torch.nn.Linear(401, 1), torch.nn.LayerNorm(1)).bfloat16()
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    for step in range(3):
        (root / f"verl-{step}").mkdir(exist_ok=True)
        torch.save(model.state_dict(), root / f"verl-{step}/model_world_size_2_rank_{rank}.pt")
        model[0].weight.to_local().data.view(torch.int16)[:, step::100] += 1
    dcp.save(model.state_dict(), checkpoint_id=root / "distcp")
    dcp.save(model.state_dict(), storage_writer=dcp.HuggingFaceStorageWriter(str(root / "hf"), save_distributed=True))
    dist.destroy_process_group()
