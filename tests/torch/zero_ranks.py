"""One of two ranks under DeepSpeed, set up as by `accelerate launch`, in the test's folder."""

import contextlib
import os
import warnings
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from accelerate.commands import launch
from accelerate.state import AcceleratorState, DistributedType, PartialState
from deepspeed.moe.layer import MoE
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    CLIPVisionConfig,
    LlamaConfig,
    LlavaConfig,
    Trainer,
    TrainingArguments,
)
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import pulse_cli
from pulse_cli.torch import LoCo, PublishCallback, Publisher, Subscriber
from tests.support.models import KINDS, saved_bits, tiny_llama, tiny_moe

TOKENS = torch.arange(3, 19)
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def vision_model():
    """Its parts are built by `from_config`, which ZeRO-3 partitions."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = LlamaConfig(vocab_size=50, **sizes), CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    return AutoModelForImageTextToText.from_config(
        LlavaConfig(vision_config=vision, text_config=text, image_token_index=49)
    )


def built(kind):
    if kind == "moe":
        return tiny_moe()
    if kind == "experts":
        return get_peft_model(tiny_moe(), LoraConfig(target_modules=["q_proj"], target_parameters=EXPERTS))
    config = LoraConfig(target_modules=["q_proj", "down_proj"], modules_to_save=["norm"])
    return get_peft_model(tiny_llama(), config)


def engine_of(model, stage, optimizer=None, **config):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10_000}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": zero} | config
    optimizer = optimizer or torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 1e-2)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def step(engine):
    tokens = TOKENS[None] + dist.get_rank()
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()


def saved_when_gathered(model, twin, lora, folder):
    """By a plain twin, since merging changes a model."""
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        twin.to(next(model.parameters()).dtype).load_state_dict(model.state_dict())
    if lora == "merged" and hasattr(twin, "peft_config"):
        twin = twin.merge_and_unload()
    twin.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    return folder


def check_stream(stream, folder):
    dist.barrier()
    assert all(version.density > 0 for version in pulse_cli.log(stream).versions[1:]), stream
    pulse_cli.pull(stream, dest := f"{stream}-{dist.get_rank()}")
    assert saved_bits(dest) == saved_bits(folder), stream


@contextlib.contextmanager
def one_parameter_at_a_time(model):
    def gathered():
        return {weight.ds_id for weight in model.parameters() if hasattr(weight, "ds_id") and weight.numel()}

    before, counts, enter = gathered(), [0], deepspeed.zero.GatheredParameters.__enter__
    with pytest.MonkeyPatch.context() as patch:
        counting = lambda self: (enter(self), counts.append(len(gathered() - before)))  # noqa: E731
        patch.setattr(deepspeed.zero.GatheredParameters, "__enter__", counting)
        yield
    assert max(counts) <= 1
    assert gathered() == before


def through_the_engine(stage, kind):
    engine = engine_of(built(kind), stage)
    for lora in ["merged"] if kind == "moe" else ["merged", "adapter"]:
        with Publisher(stream := f"engine-{stage}-{kind}-{lora}", cast=None, lora=lora) as publisher:
            for _ in range(2):
                step(engine)
                with one_parameter_at_a_time(engine):
                    publisher.publish(engine)
        check_stream(stream, saved_when_gathered(engine.module, built(kind), lora, f"{stream}-saved"))


def saves_and_publishes(stage, kind):
    """One norm is frozen, and the others train in two groups."""
    model, folder = KINDS[kind](), f"saves/{stage}-{kind}"
    model.config.save_pretrained(f"{folder}/files")
    groups = [[weight for weight in model.parameters() if (weight.dim() > 1) == is_matrix] for is_matrix in (0, 1)]
    groups[0].pop().requires_grad_(False)
    engine = engine_of(model, stage, torch.optim.AdamW([{"params": group} for group in groups], 1e-2))
    step(engine)
    engine.save_checkpoint(f"{folder}/save", "any-name")
    with Publisher(f"{folder}/stream") as publisher:
        publisher.publish(engine)


def in_lanes(kind):
    engine = engine_of(built(kind), 3)
    with Publisher(stream := f"lanes-{kind}", cast=None, group=dist.group.WORLD) as publisher:
        for _ in range(2):
            step(engine)
            publisher.publish(engine)
    check_stream(stream, saved_when_gathered(engine.module, built(kind), "merged", f"{stream}-saved"))


def zero_3_at_any_moment():
    """Parameters may be gathered already, or on their way."""
    engine = engine_of(built("moe"), 3)
    with Publisher("moments", cast=None) as publisher:
        for _ in range(3):
            step(engine)
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            publisher.publish(engine)
        step(engine)
        head = engine.module.lm_head.weight
        prefetch = head.all_gather_coalesced([head])
        assert head.ds_status.name == "INFLIGHT"
        publisher.publish(engine)
        prefetch.wait()
    engine.empty_partition_cache()
    check_stream("moments", saved_when_gathered(engine.module, built("moe"), "merged", "moments-saved"))
    step(engine)

    refused(engine.module.state_dict(), "only a part")
    dist.barrier()
    with pytest.raises(pulse_cli.InputError, match="ZeRO-3"):
        Subscriber("moments").sync(engine)


def refused(weights, why, **options):
    with Publisher("refused", **options) as publisher, pytest.raises(pulse_cli.InputError) as refusal:
        publisher.publish(weights)
    assert why in f"{refusal.value} {refusal.value.detail}", refusal.value


def parts_are_refused():
    adapted = engine_of(built("lora"), 3)
    refused(adapted.module.state_dict(), "only a part")

    engine = engine_of(torch.nn.Linear(4, 4), 1)
    with pytest.raises(pulse_cli.InputError, match="DeepSpeed"):
        LoCo(engine.module, engine.basic_optimizer, "run", trainer="a", every=1, wait=0).__enter__()

    experts = MoE(8, torch.nn.Linear(8, 8), num_experts=2, ep_size=2)
    refused(torch.nn.Sequential(torch.nn.Linear(8, 8), experts), "expert parallel")

    refused(deepspeed.PipelineModule([torch.nn.Linear(4, 4) for _ in range(4)], num_stages=2), "pipeline")

    engine = engine_of(tiny_llama(), 0, tensor_parallel={"autotp_size": 2})
    for weights in (engine, engine.module, engine.module.model.layers):
        refused(weights, "tensor parallel")


def through_the_trainer(stage, kind, lora, twin):
    os.environ["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = str(stage)
    AcceleratorState._reset_state(reset_partial_state=True)
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    arguments = TrainingArguments("out", max_steps=2, learning_rate=1e-2, per_device_train_batch_size=1, **quiet)
    stream = f"trainer-{stage}-{kind}-{lora}"
    model = AutoModelForCausalLM.from_pretrained("moe") if kind == "moe" else built(kind)
    rows = [{"input_ids": TOKENS + row, "labels": TOKENS + row} for row in range(4)]
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[PublishCallback(stream, cast=None, lora=lora)])
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    assert dist.get_rank() or trainer.state.log_history[-1]["pulse/step"] == 2
    check_stream(stream, saved_when_gathered(model, twin, lora, f"{stream}-saved"))


def a_model_that_was_never_whole(twin):
    model = vision_model()
    assert hasattr(next(model.parameters()), "ds_id")
    with Publisher("vision", cast=None) as publisher:
        publisher.publish(model)
    check_stream("vision", saved_when_gathered(model, twin, "merged", "vision-saved"))


def preload():
    """For the launcher. The ranks inherit the variables that accelerate would give them."""
    zero = "--use_deepspeed --zero_stage 3 --zero3_init_flag true --mixed_precision no"
    arguments = launch.launch_command_parser().parse_args(f"{zero} --num_processes 2 --num_machines 1 script".split())
    variables = {}
    with mock.patch.object(launch, "_run_torchrun", side_effect=lambda _: variables.update(os.environ)):
        launch.launch_command(arguments)
    os.environ.update(variables)
    built("moe"), built("lora"), vision_model()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    deepspeed.ops.__compatible_ops__ = {}  # or it would compile its shared-memory collectives, where gloo will do
    # accelerate takes several CPU ranks for one job only if it is told to use no DeepSpeed.
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    built("moe").save_pretrained("moe")
    dist.barrier()
    for stage in (1, 2, 3):
        for kind in ("moe", "lora"):
            through_the_engine(stage, kind)
        for kind in KINDS:
            saves_and_publishes(stage, kind)
    through_the_engine(3, "experts")
    zero_3_at_any_moment()
    in_lanes("moe")
    in_lanes("lora")
    # The twins come first: once the Trainer has ZeRO-3, transformers partitions every model that it builds.
    ways = [("moe", "merged"), ("lora", "merged"), ("lora", "adapter")]
    vision_twin = vision_model()
    for run in [(stage, kind, lora, built(kind)) for stage in (1, 2, 3) for kind, lora in ways]:
        through_the_trainer(*run)
    a_model_that_was_never_whole(vision_twin)
    unset_hf_deepspeed_config()
    parts_are_refused()
    dist.barrier()
    dist.destroy_process_group()
