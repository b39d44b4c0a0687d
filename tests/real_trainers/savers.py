"""One rank of a real trainer, in the engines' environment: savers.py FRAMEWORK. The first rank checks the saves."""

import dataclasses
import os
import shutil
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard

import pulse_cli
from pulse_cli.torch import Publisher
from tests.support.models import KINDS, check_is_the_model, tiny_dense

TOKENS = torch.arange(3, 19)[None]


def publish(weights, stream, **options):
    with Publisher(stream, **options) as publisher:
        publisher.publish(weights)


def verl():
    from peft import LoraConfig, get_peft_model
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager
    from verl.utils.fsdp_utils import apply_fsdp2

    def lora():
        return get_peft_model(
            tiny_dense(), LoraConfig(lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        )

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=["fsdp"])
    for kind, build in (KINDS | {"lora": lora}).items():
        apply_fsdp2(model := build(), {"mesh": mesh}, {})
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        FSDPCheckpointManager(model, optimizer).save_checkpoint(f"{kind}/global_step_41/actor")
        publish(model, f"{kind}/stream")
        yield f"{kind}/global_step_41", f"{kind}/stream", None
    for kind, build in KINDS.items():
        publish(build(), f"fsdp1-{kind}/stream")
        model = FullyShardedDataParallel(build(), device_id=torch.device("cpu"), device_mesh=mesh)
        FSDPCheckpointManager(model, torch.optim.AdamW(model.parameters())).save_checkpoint(
            f"fsdp1-{kind}/global_step_41/actor"
        )
        yield f"fsdp1-{kind}/global_step_41", f"fsdp1-{kind}/stream", None


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    for kind, build in KINDS.items():
        module = Module(build())
        trainer = lightning.Trainer(max_steps=41, default_root_dir=kind, logger=False, enable_progress_bar=False)
        trainer.fit(module, torch.utils.data.DataLoader([TOKENS[0]] * 41))
        module.model.config.save_pretrained(f"{kind}/files")
        publish(module.model, f"{kind}/stream")
        yield trainer.checkpoint_callback.best_model_path, f"{kind}/stream", f"{kind}/files"
        yield (
            shutil.copy(trainer.checkpoint_callback.best_model_path, f"{kind}/last.ckpt"),
            f"{kind}/stream",
            f"{kind}/files",
        )


def import_torchtitan():
    """It imports two names that only a nightly torch has, for experts that these models do not use."""
    import torch.distributed.pipelining as pipelining

    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None


class CausalAttention(torch.nn.Module):
    """In place of torchtitan's kernels, which need a GPU."""

    def forward(self, *tensors, attention_metadata, **options):
        by_head = [tensor.transpose(0, 1) for tensor in tensors]
        return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, **options).transpose(0, 1)


@torch.no_grad()
def check_logits_are_torchtitans(model, stream):
    """Two implementations, and one in BF16, so they agree only roughly. Without the permutation they do not."""
    from transformers import AutoModelForCausalLM

    dist.barrier()
    pulse_cli.pull(stream, folder := f"{stream}-{dist.get_rank()}")
    for layer in model.layers.values():
        layer.attention.inner_attention = CausalAttention()
    theirs = model.eval()(TOKENS[0], torch.arange(TOKENS.numel()))
    ours = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits[0]
    assert (ours - theirs).norm() < 0.02 * theirs.norm(), (ours - theirs).norm() / theirs.norm()


def torchtitan():
    import_torchtitan()
    import transformers
    from torchtitan.components.checkpointer.dcp import CheckpointManager
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models import llama3, qwen3

    def one_layer(build, **options):
        whole = build(**options)
        return dataclasses.replace(whole, layers=whole.layers[:1])

    sizes = {"vocab_size": 2048, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 16}
    of_qwen = sizes | {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
    scaled = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
    scaled |= {"original_max_position_embeddings": 8192}
    experts = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
    llama = transformers.LlamaConfig(
        intermediate_size=768, rms_norm_eps=1e-5, rope_parameters=scaled, max_position_embeddings=16384, **sizes
    )
    for kind, family, flavour, config in [
        ("dense", llama3, "debugmodel", llama),
        (
            "tied",
            qwen3,
            "debugmodel",
            transformers.Qwen3Config(intermediate_size=3072, tie_word_embeddings=True, **of_qwen),
        ),
        ("moe", qwen3, "debugmodel_moe", transformers.Qwen3MoeConfig(**of_qwen, **experts)),
    ]:
        build, length = family.MODEL_FLAVORS[flavour]
        family.MODEL_FLAVORS[f"shallow-{kind}"] = partial(one_layer, build), length
        own = family.build_model_config(f"shallow-{kind}", parallelism=ParallelismConfig(), seq_len=64)
        torch.manual_seed(0)
        model = own.build()
        model.init_states()
        for weight in model.layers["0"].attention.parameters():
            weight.data *= 4 if weight.dim() == 2 else 1  # so that attention matters
        adapter = model.state_dict_adapter_cls(own, None)
        config.save_pretrained(f"{kind}/files")
        publish(adapter.to_hf(model.state_dict()), f"{kind}/stream", files=f"{kind}/files")
        check_logits_are_torchtitans(model, f"{kind}/stream")
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=["fsdp"])
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda weight: Shard(int(len(weight) == 2)))  # gate and up
        parts = {"model_parts": [model], "optimizers": {}, "lr_schedulers": {}, "ema": None, "extra_states": {}}
        settings = CheckpointManager.Config(interval=1, keep_latest_k=0, last_save_in_hf=True)
        for folder, is_last in (("native", False), ("exported", True)):
            CheckpointManager(settings, sd_adapter=adapter, base_folder=f"{kind}/{folder}", **parts).save(41, is_last)
            yield f"{kind}/{folder}/checkpoint/step-41", f"{kind}/stream", f"{kind}/files"


if __name__ == "__main__":
    if is_sharded := os.environ["WORLD_SIZE"] != "1":
        dist.init_process_group("gloo")
    saves = list(globals()[sys.argv[1]]())
    if is_sharded:
        dist.barrier()
        dist.destroy_process_group()
    for save, stream, files in saves if os.environ["RANK"] == "0" else ():
        assert check_is_the_model(save, stream, files=files).step == 41
        print(f"checked {save}")
