"""Saves a model folder as a trainer would, with FP32 masters: python -m benchmarks.savers WAY MODEL OUT.

The ranks of a sharded save take turns in this one process, over torch's fake group.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel


def _by_rank(model: PreTrainedModel, ranks: int) -> Iterator[tuple[int, dict[str, torch.Tensor]]]:
    for rank in range(ranks):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
        mesh = dist.init_device_mesh("cpu", (ranks,), mesh_dim_names=("fsdp",))
        state = model.state_dict().items()
        yield rank, {name: distribute_tensor(value, mesh, [Shard(0)], src_data_rank=None) for name, value in state}
        dist.destroy_process_group()


def verl(model: PreTrainedModel, out: Path, ranks: int) -> None:
    model.config.save_pretrained(out / "actor/huggingface")
    AutoTokenizer.from_pretrained(model.name_or_path).save_pretrained(out / "actor/huggingface")
    (out / "actor/fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": ranks}))
    for rank, state in _by_rank(model, ranks):
        torch.save(state, out / f"actor/model_world_size_{ranks}_rank_{rank}.pt")


def distributed(model: PreTrainedModel, out: Path) -> None:
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": model.state_dict()}, checkpoint_id=out, no_dist=True)


def deepspeed(model: PreTrainedModel, out: Path) -> None:
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it would compile its collectives
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[
        0
    ].save_checkpoint(out)


def lightning(model: PreTrainedModel, out: Path) -> None:
    import lightning

    module, trainer = lightning.LightningModule(), lightning.Trainer(logger=False)
    module.model = model
    trainer.strategy.connect(module)
    trainer.save_checkpoint(out / "last.ckpt")


if __name__ == "__main__":
    way, *places = sys.argv[1:]
    way, _, ranks = way.partition("-")
    for folder, out in zip(places[::2], places[1::2], strict=True):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        globals()[way](model, Path(out), *([int(ranks)] if ranks else []))
