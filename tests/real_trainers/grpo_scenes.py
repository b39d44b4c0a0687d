"""A rank of TRL's trainers, beside vLLM: grpo_scenes.py STREAM SERVER SCENE..., in the test's folder."""

import asyncio
import copy
import json
import sys
from pathlib import Path
from unittest import mock

import aiohttp
import torch
import urllib3
from datasets import Dataset
from peft import LoraConfig
from trl import AsyncGRPOConfig, GRPOConfig
from trl.trainer import async_grpo_trainer

from pulse_cli import PulseError
from pulse_cli.plugins import trl as plugin
from pulse_cli.torch import Publisher
from tests.real_trainers.tiny_policy import PROBE

MODEL = "model"
PROMPTS = Dataset.from_dict({"prompt": [f"5 6 {number}" for number in range(3, 67)]})
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "disable_tqdm": True}
SIZES = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4, "learning_rate": 1e-3}
PUBLISHING = {"rewind": True, "timeout": 600}


def probe():
    """The step that answers now, and its logprobs."""
    response = urllib3.request("POST", f"{SERVER}/v1/completions", json=PROBE, timeout=300)
    return response.headers["x-pulse-step"], response.json()["choices"][0]["logprobs"]["top_logprobs"]


def total(completion_ids, **_):
    return [float(sum(ids)) for ids in completion_ids]


def raises(text, work):
    try:
        work()
    except PulseError as error:
        if text not in str(error):
            raise
    else:
        raise AssertionError(f"nothing was raised, where {text!r} was due")


def save(trainer, name):
    """By transformers and PEFT alone."""
    if trainer.accelerator.is_main_process:
        model = copy.deepcopy(trainer.model)
        model = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
        model.bfloat16().save_pretrained(f"saves/{name}")
        step, logprobs = probe()
        seen = {"trained": trainer.state.global_step, "served": int(step), "logprobs": logprobs}
        Path(f"saves/{name}/seen.json").write_text(json.dumps(seen))


def grpo(name, peft_config=None, publishing=PUBLISHING, **options):
    """With each batch of rollouts, it saves the model and what the server answers."""

    def reward(**batch):
        save(trainer, f"{name}-{trainer.state.global_step}")
        return total(**batch)

    args = GRPOConfig("out", vllm_server_base_url=SERVER, temperature=0.9, **QUIET, **SIZES, **options)
    own = {"stream": STREAM, "publishing": publishing}
    trainer = plugin.GRPOTrainer(MODEL, reward, args, PROMPTS, PROMPTS.select([0]), peft_config=peft_config, **own)
    return trainer


def twenty_steps():
    trainer = grpo("full", max_steps=20, save_strategy="no")
    trainer.train()
    save(trainer, "full-20")
    ratios = [line.get("sampling/importance_sampling_ratio/mean") for line in trainer.state.log_history]
    assert len([ratio for ratio in ratios if ratio]) == 20, ratios

    with Publisher(STREAM, files=[trainer.processing_class]) as intruder:
        intruder.publish(trainer.model, 21)
        intruder.wait_until_served()
    raises("come from step 21, and not from step 20", lambda: trainer.vllm_generation.generate([[5]], None, 1))
    raises("does not name the candidates", grpo("masked", max_steps=1, top_k=5).train)


def lora_resumed():
    """A batch lasts for two steps of two micro-batches each, and the second run goes back to step 2."""
    options = {"max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": 2, "num_iterations": 2}
    lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    grpo("lora", lora, **options).train()
    resumed = grpo("resumed", lora, {"timeout": 600}, per_device_eval_batch_size=4, **options)
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    resumed.evaluate()


def two_ranks():
    grpo("ranks", max_steps=2, save_strategy="no", ddp_backend="gloo").train()
    publishing = PUBLISHING | {"group": torch.distributed.group.WORLD}
    grpo("group", None, publishing, max_steps=2, save_strategy="no", ddp_backend="gloo", seed=1).train()


class WithoutKernels(plugin.AsyncGRPOTrainer):
    def compute_loss(self, model, inputs, **_):
        """TRL's own needs FlashAttention."""
        return sum((weight * torch.randn_like(weight)).sum() for weight in model.parameters() if weight.requires_grad)


class WatchingVersions:
    """Whenever TRL counts a version, the server must have left the old weights already."""

    def __init__(self, trainer):
        self.seen, count = [], trainer.rollout_worker.update_model_version

        def counted(version):
            self.seen.append((version, int(probe()[0])))
            count(version)

        trainer.rollout_worker.update_model_version = counted


def asynchronous():
    options = {"max_steps": 4, "weight_sync_steps": 2, "token_budget": 64, "temperature": 0.9, "save_strategy": "no"}
    args = AsyncGRPOConfig("out", vllm_server_base_url=SERVER, **QUIET, **SIZES, **options)
    prompts = PROMPTS.map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
    lora = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    with mock.patch.object(async_grpo_trainer, "get_peak_flops_per_device", return_value=None):  # it asks CUDA
        trainer = WithoutKernels(MODEL, total, args, prompts, peft_config=lora, stream=STREAM, publishing=PUBLISHING)
    watcher = WatchingVersions(trainer)
    trainer.train()
    assert watcher.seen == [(1, 0), (2, 2), (3, 4)]
    assert any("sample/staleness_max" in line for line in trainer.state.log_history)
    save(trainer, "async-4")
    raises("come from step 4, and not from step 6", lambda: asyncio.run(ask_as_version(4, trainer)))


async def ask_as_version(version, trainer):
    worker = trainer.rollout_worker
    worker.update_model_version(version)
    shared = ("rollout_buffer", "token_allowance", "heartbeat_value", "failed_event", "exception_info_queue")
    unused = dict.fromkeys((*shared, "metrics_queue"))
    loop = plugin.AsyncRolloutLoop(**worker._loop_kwargs, model_version_value=worker._model_version_value, **unused)
    async with aiohttp.ClientSession() as loop.session:
        await loop._post("/v1/completions", PROBE, 300)


if __name__ == "__main__":
    STREAM, SERVER, *scenes = sys.argv[1:]
    for scene in scenes:
        globals()[scene]()
