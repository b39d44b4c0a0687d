"""Real architectures on two ranks of gloo: sharded_ranks.py RANK, in the test's folder."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import SplitPoint, pipeline
from transformers.distributed.pipeline_parallel import apply_pipeline_parallelism

import pulse_cli
from pulse_cli.torch import Broadcaster, LoCo, Publisher, Subscriber
from tests.support.models import bits, logits, saved_bits, tiny_llama, tiny_moe

TOKENS = torch.arange(3, 19)[None]


def adapted(model):
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if hasattr(model.config, "num_experts") else None
    return get_peft_model(
        model, LoraConfig(target_modules=["q_proj"], target_parameters=experts, modules_to_save=["model.norm"])
    )


def layers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in [*layers(model), model]:
        fully_shard(module, mesh=mesh)
    return model


def step(model, optimizer):
    model(input_ids=TOKENS + dist.get_rank(), labels=TOKENS).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def whole(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def saved(model, twin, lora="merged"):
    """What a plain twin with the same weights saves. Only the first rank writes."""
    twin.load_state_dict(whole(model))
    twin = twin.merge_and_unload() if lora == "merged" and hasattr(twin, "peft_config") else twin
    dist.barrier()
    twin.save_pretrained(folder := f"saved-{lora}", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    return twin, saved_bits(folder)


def pulled(stream):
    pulse_cli.pull(stream, dest := f"{stream}-{dist.get_rank()}", wait=60)
    return saved_bits(dest)


def publishing_subscribing_and_broadcasting(name, build, lora):
    trainer, bystander = sharded(build()), dist.new_group([0])
    optimizer = torch.optim.AdamW(trainer.parameters(), 1e-2)
    served = sharded(build() if lora == "adapter" else tiny_moe(1))
    with Publisher(name, cast=None, lora=lora) as publisher, Subscriber(name) as subscriber:
        for number in range(2):
            step(trainer, optimizer)
            publisher.publish(trainer, number)
            subscriber.sync(served, step=number, wait=60)
    twin, expected = saved(trainer, build(), lora)
    assert pulled(name) == expected
    assert bits(whole(served)) == bits(twin)
    assert logits(served) == logits(twin)
    assert (Broadcaster(bystander, cast=None, lora=lora).send(trainer) > 0) == (dist.get_rank() == 0)

    # The worker is a job of its own, with which the first rank alone shares a group.
    if dist.get_rank() == 0:
        group = dist.ProcessGroupGloo(dist.FileStore(f"{name}-meeting", 2), 0, 2, timedelta(seconds=120))
    Broadcaster(group if dist.get_rank() == 0 else None, cast=None, lora=lora).send(trainer)
    torch.save(logits(twin), f"{name}-logits-{dist.get_rank()}")


def worker():
    for name, (build, lora) in MODELS.items():
        served = build() if lora == "adapter" else tiny_moe(1)
        group = dist.ProcessGroupGloo(dist.FileStore(f"{name}-meeting", 2), 1, 2, timedelta(seconds=240))
        Broadcaster(group).receive(served)
        torch.save(logits(served), f"{name}-logits-worker")


def loco():
    model = sharded(tiny_moe(5))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with LoCo(model, optimizer, "run", trainer="a", every=1, wait=120):
        assert bits(whole(model)) == bits(tiny_moe())
        step(model, optimizer)
    pulse_cli.loco_pull("run", dest := f"round-{dist.get_rank()}")
    assert saved_bits(dest) == saved(model, tiny_moe())[1] != saved_bits("start")


def refused(weights, why, **options):
    with Publisher("refused", **options) as publisher, pytest.raises(pulse_cli.InputError) as refusal:
        publisher.publish(weights)
    assert why in f"{refusal.value} {refusal.value.detail}", refusal.value


def fsdp1():
    def wrapped(model, **options):
        policy = ModuleWrapPolicy({type(layers(model)[0])})
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)

    tiny_moe().save_pretrained("plain")
    for keeps_parameters in (False, True):
        outermost = wrapped(model := tiny_moe(), use_orig_params=keeps_parameters)
        refused(model, "FSDP1")
        if keeps_parameters:  # as accelerate sets it
            only_first = FullStateDictConfig(rank0_only=True)
            FullyShardedDataParallel.set_state_dict_type(outermost, StateDictType.FULL_STATE_DICT, only_first)
        with Publisher(stream := f"fsdp1-{keeps_parameters}", cast=None) as publisher:
            publisher.publish(outermost)
        dist.barrier()
        assert pulled(stream) == saved_bits("plain")
    for lora in ("merged", "adapter"):
        refused(wrapped(adapted(tiny_llama()), use_orig_params=True), "FSDP1", lora=lora)


def pipeline_stages():
    def by_transformers():
        return apply_pipeline_parallelism(tiny_llama(), init_device_mesh("cpu", (2,)))

    def by_hand():
        del (model := tiny_llama()).model.layers[dist.get_rank()]
        return model

    for stage in (by_transformers, by_hand):
        refused(stage(), "only a part")
        for lora in ("merged", "adapter"):
            refused(get_peft_model(stage(), LoraConfig(target_modules=["q_proj"])), "only a part", lora=lora)

    network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    pipe = pipeline(network, (torch.ones(1, 4),), split_spec={"1": SplitPoint.BEGINNING})
    refused(pipe.build_stage(dist.get_rank(), torch.device("cpu")), "PipelineStage")
    refused(pipe.get_stage_module(dist.get_rank()), "only a part")


MODELS = {
    "moe": (tiny_moe, "merged"),
    "merged": (lambda: adapted(tiny_moe()), "merged"),
    "adapter": (lambda: adapted(tiny_moe()), "adapter"),
}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1] == "worker":
        sys.exit(worker())
    dist.init_process_group("gloo", f"file://{Path.cwd()}/meeting", timedelta(seconds=120), 2, int(sys.argv[1]))
    for name, (build, lora) in MODELS.items():
        publishing_subscribing_and_broadcasting(name, build, lora)
    loco()
    fsdp1()
    pipeline_stages()
    dist.barrier()
    dist.destroy_process_group()
