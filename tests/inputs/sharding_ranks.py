"""One of four ranks, which save each kind of model in every way that torch and accelerate have, and publish it."""

import copy
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import DistributedType, save_fsdp_model
from peft import LoraConfig, get_peft_model
from torch.distributed import fsdp
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pulse_cli.torch import Publisher
from tests.support.models import KINDS, tiny_dense, tiny_moe

RANKS = 4
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def adapted(model, **settings):
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=12, init_lora_weights=False, **settings))


MODELS = KINDS | {
    "lora": lambda: adapted(tiny_dense(), target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"]),
    "experts": lambda: adapted(tiny_moe(), target_modules=["q_proj"], target_parameters=EXPERTS),
}


def sharded(model, way):
    rows = dist.init_device_mesh("cpu", (RANKS,)) if way in ("rows", "columns", "fsdp1") else None
    square = None if rows else dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if way.startswith("fsdp1"):
        return fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"), device_mesh=rows)
    if way == "tensor":
        styles = {"*.layers.*.self_attn.q_proj": ColwiseParallel(), "*.layers.*.self_attn.o_proj": RowwiseParallel()}
        parallelize_module(model, square["inner"], styles)
    mesh = rows or (square["outer"] if way == "tensor" else square)
    by_columns = lambda weight: Shard(weight.dim() - 1 if weight.shape[-1] % RANKS == 0 else 0)  # noqa: E731
    return fsdp.fully_shard(model, mesh=mesh, shard_placement_fn=by_columns if way == "columns" else None)


def state_of(model):
    if not isinstance(model, fsdp.FullyShardedDataParallel):
        return model.state_dict()
    with model.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        return model.state_dict()


def save_by_rank(model, whole, folder):
    (actor := Path(folder, "global_step_7/actor")).mkdir(parents=True, exist_ok=True)
    torch.save(state_of(model), actor / f"model_world_size_{RANKS}_rank_{rank}.pt")
    torch.save({"state": {0: {"exp_avg": torch.ones(2, 2)}}}, actor / f"optim_world_size_{RANKS}_rank_{rank}.pt")
    if rank == 0:
        whole.config.save_pretrained(actor / "huggingface")
        if hasattr(whole, "peft_config"):
            (actor / "lora_train_meta.json").write_text('{"r": 4, "lora_alpha": 12}')


def save_as_the_trainer(model, folder, **options):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    accelerator = SimpleNamespace(is_fsdp2=True, process_index=rank, num_processes=RANKS, is_main_process=rank == 0)
    accelerator.distributed_type, accelerator.wait_for_everyone = DistributedType.FSDP, dist.barrier
    save_fsdp_model(plugin, accelerator, model, folder, **options)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rank = int(sys.argv[1])
    wholes = {kind: build() for kind, build in MODELS.items()}
    for kind, whole in wholes.items() if rank == 0 else ():
        with Publisher(f"{kind}/stream") as publisher:
            publisher.publish(whole)
        whole.config.save_pretrained(f"{kind}/files")
    PartialState(cpu=True)
    dist.init_process_group("gloo", store=dist.FileStore("rendezvous", RANKS), rank=rank, world_size=RANKS)
    for kind, whole in wholes.items():
        for way in ["rows", "columns", "replicas", "tensor", "fsdp1", "fsdp1-shards"] if kind in KINDS else ["rows"]:
            save_by_rank(model := sharded(copy.deepcopy(whole), way), whole, f"{kind}/{way}")
            if kind in KINDS and way in ("rows", "tensor"):
                state = {"model": model.state_dict(), "optimizer": {"state": {"exp_avg": torch.ones(4, 4)}}, "step": 7}
                dcp.save(state, checkpoint_id=f"{kind}/distributed-{way}")
            if kind in KINDS and way == "rows":
                writer = dcp.HuggingFaceStorageWriter(f"{kind}/slices", save_distributed=True)
                dcp.save(dict(model.named_parameters()), storage_writer=writer)  # it refuses a tied pair
                save_as_the_trainer(model, f"{kind}/accelerate")
                save_as_the_trainer(model, f"{kind}/accelerate-by-rank", use_dcp=False)
    dist.barrier()
    dist.destroy_process_group()
