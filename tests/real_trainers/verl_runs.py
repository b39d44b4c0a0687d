"""A driver of verl under Ray, in the engines' environment: verl_runs.py SCENE... It needs a network of its own."""

import contextlib
import socket
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import hydra
import pytest
import ray
import torch
import verl
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.trainer.ppo.checkpoint_callback import build_checkpoint_callback
from verl.utils.config import omega_conf_to_dataclass

import pulse_cli
from tests.real_trainers.verl_workers import Actor, Replica, Rollout
from tests.support.models import KINDS, bits, logits, saved_bits

ENGINE = "actor_rollout_ref.rollout.checkpoint_engine"
BACKEND = (f"{ENGINE}.backend=pulse", "trainer.v1.trainer_mode=separate_async")
CALLBACK = ("trainer.checkpoint_callback_class=pulse_cli.plugins.verl.PublishSaves", "trainer.save_freq=1")
LORA = ("actor_rollout_ref.model.lora_rank=4", "actor_rollout_ref.model.lora_alpha=16")
TEMPLATE = "only in the config of verl"


def configured(kind, url, *overrides):
    """verl's whole config, as its command line would make it."""
    if not (folder := Path(kind).absolute()).exists():
        KINDS[kind]().save_pretrained(folder)
        words = Tokenizer(WordLevel({"<end>": 0, "a": 1, "b": 2}, unk_token="<end>"))
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>").save_pretrained(folder)
    own = [
        *(f"model.path={folder}", f"model.custom_chat_template='{TEMPLATE}'", "model.use_remove_padding=False"),
        *("+model.override_config.attn_implementation=eager", "model.enable_gradient_checkpointing=False"),
        *("actor.strategy=fsdp2", "actor.ppo_micro_batch_size_per_gpu=1", "actor.optim.lr=1e-5"),
        *("rollout.name=vllm", "rollout.log_prob_micro_batch_size_per_gpu=1"),
    ]
    own = [line.replace("+", "+actor_rollout_ref.") if line[0] == "+" else f"actor_rollout_ref.{line}" for line in own]
    own += [
        f"+{ENGINE}.engine_kwargs.pulse.url={Path(url).absolute()}",
        f"trainer.default_local_dir={Path(url).absolute()}-saves",
    ]
    with hydra.initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        return hydra.compose("ppo_trainer", [*own, *overrides])


def group_of(kind, size, config, **options):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1, name_prefix=Path(tempfile.mktemp()).name)
    worker = RayClassWithInitArgs(ray.remote(kind), config.actor_rollout_ref, **options)
    return RayWorkerGroup(pool, worker, device_name="cpu", use_gpu=False)


def model_of(folder, state):
    config = AutoConfig.from_pretrained(folder)
    kind = AutoModelForCausalLM._model_mapping[type(config)]
    options = {"config": config, "state_dict": state, "dtype": torch.bfloat16, "output_loading_info": True}
    model, problems = kind.from_pretrained(None, **options)
    assert not any(problems.values()), problems
    return model


class Run:
    """Two actor ranks, and the rollout workers that verl's manager syncs them with."""

    def __init__(self):
        config = configured("dense", "unused", *BACKEND)
        self.actors, self.rollouts = group_of(Actor, 2, config, role="actor"), [group_of(Rollout, 1, config)]

    def start(self, config, *, is_new=True, **sizes):
        """With `sizes`, Megatron splits the model. A run that `is_new` restarts the rollout workers."""
        (self.actors.start_megatron if sizes else self.actors.start)(config.actor_rollout_ref, **sizes)
        engine = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
        self.folder, self.url = config.actor_rollout_ref.model.path, engine.engine_kwargs["pulse"]["url"]
        for group in self.rollouts if is_new else ():
            group.restart(config.actor_rollout_ref)
        self.manager = CheckpointEngineManager(engine, self.actors, list(map(Replica, self.rollouts)))

    def trained(self):
        return logits(model_of(self.folder, self.actors.state()[0]))

    def served(self, group):
        (weights,) = group.weights()
        assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
        return logits(model_of(self.folder, weights))

    def pulled(self):
        pulse_cli.pull(self.url, folder := f"{self.url}-pulled")
        assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE
        model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(problems.values())
        return logits(model)

    def head_step(self):
        return pulse_cli.pull(self.url, f"{self.url}-pulled").step

    def sync(self, step, expected=None):
        metrics, expected = self.manager.update_weights(step), expected or self.trained()
        assert [self.served(group) for group in self.rollouts] == [expected] * len(self.rollouts)
        assert self.pulled() == expected
        assert self.head_step() == step
        return metrics

    def check_fails(self, step, reason):
        """Both the driver and a worker that waits for the step are told why."""
        with pytest.raises(pulse_cli.PulseError, match=reason):
            self.manager.update_weights(step)
        with pytest.raises(pulse_cli.PulseError, match=f"no weights to load.*{reason}"):
            ray.get(self.rollouts[0].update_weights(step))
        assert self.rollouts[0].weights() == [{}]


def steps(run):
    run.start(configured("dense", "stream", *BACKEND))
    whole, seen = run.sync(0)["pulse/bytes"], [run.trained()]
    for step in (1, 2, 3):
        run.actors.train(step)
        assert run.trained() not in seen
        seen.append(run.trained())
        assert 0 < run.sync(step)["pulse/bytes"] < whole / 3
    assert run.sync(3)["pulse/bytes"] == 0  # the workers have discarded their weights all the same


def mishaps(run):
    run.start(config := configured("moe", "stream", *BACKEND))
    for step in range(3):
        run.actors.train(step)
        run.sync(step)
    abandoned = run.trained()

    print("a late worker needs no sync")
    run.rollouts.append(late := group_of(Rollout, 1, config))
    ray.get(late.update_weights(2))
    assert run.served(late) == abandoned
    with pytest.raises(pulse_cli.ConflictError, match="last sync is of step 2"):
        ray.get(late.update_weights(1))

    print("the trainer dies, and its successor repeats step 2 with other weights")
    run.actors.execute_checkpoint_engine(["prepare"] * 2)
    waiting = late.update_weights(3)
    for worker in run.actors.workers:
        ray.kill(worker)
    with pytest.raises(pulse_cli.PulseError, match="trainer is gone"):
        ray.get(waiting)
    run.actors = group_of(Actor, 2, config, role="actor")
    run.start(config, is_new=False)  # the workers keep their copies of the abandoned step
    run.actors.train(7)
    run.check_fails(0, "does not advance")
    assert run.trained() != abandoned
    run.sync(2)

    print("a hold, and then NaN")
    pulse_cli.rollback(run.url, version=1)
    run.actors.train(8)
    run.check_fails(3, "held by a rollback")
    pulse_cli.resume(run.url)
    late.restart(config.actor_rollout_ref)
    run.sync(3)
    run.actors.diverge()
    run.check_fails(4, "NaN")


def outage(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        store = f"{{key:dummy,secret:dummy,endpoint_url:'http://127.0.0.1:{closed.getsockname()[1]}'}}"
        options = ["url=s3://bucket/policy", "timeout=1", f"storage_options={store}"]
        run.start(configured("dense", "stream", *BACKEND, *(f"++{ENGINE}.engine_kwargs.pulse.{o}" for o in options)))
        run.check_fails(0, "s3://bucket")


def lora(run):
    with pytest.raises(pulse_cli.InputError, match=r"(?s)only the frozen base.*lora\.merge=True"):
        run.start(configured("tied", "lora", *BACKEND, *LORA))
    merging = ("actor_rollout_ref.model.lora.merge=True", "actor_rollout_ref.actor.optim.lr=1e-2")
    run.start(configured("tied", "lora", *BACKEND, *LORA, *merging))
    run.sync(0, base := merged(run))
    run.actors.train(1)
    assert merged(run) != base
    run.sync(1, merged(run))


def merged(run):
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=4, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(run.folder), lora)
    model.load_state_dict(run.actors.state()[0])
    return logits(model_of(run.folder, model.merge_and_unload().state_dict()))


def saves(run):
    for mode in ("sync", "colocate_async"):
        with pytest.raises(pulse_cli.InputError, match=f"{mode} ignores"):
            build_checkpoint_callback(configured("dense", "stream", *BACKEND, f"trainer.v1.trainer_mode={mode}"))
    build_checkpoint_callback(configured("dense", "stream", *BACKEND))
    for override, reason in {
        "trainer.save_freq=-1": "saves nothing",
        "actor_rollout_ref.actor.checkpoint.async_save=True": "before a save is written",
        f"+{ENGINE}.engine_kwargs.pulse.sign=x": "no option sign",
        f"{ENGINE}.engine_kwargs.pulse.url=null": "needs the URL",
    }.items():
        with pytest.raises(pulse_cli.InputError, match=reason):
            build_checkpoint_callback(configured("dense", "stream", *CALLBACK, override))

    run.start(config := configured("dense", "stream", *CALLBACK), is_new=False)

    def save(callback, step, seed):
        run.actors.train(seed)
        folder = Path(config.trainer.default_local_dir, f"global_step_{step}").absolute()
        run.actors.save_checkpoint(str(folder / "actor"), None, step)
        (folder.parent / "latest_checkpointed_iteration.txt").write_text(str(step))
        trainer = SimpleNamespace(total_training_steps=5)
        callback.on_save(trainer=trainer, global_step=step, checkpoint_dir=str(folder), async_save=False)
        return run.head_step()

    callback = build_checkpoint_callback(config)
    for step in (1, 2, 3):
        assert (save(callback, step, step), run.pulled()) == (step, run.trained())
    with pytest.raises(pulse_cli.ConflictError, match="starts afresh"):
        build_checkpoint_callback(configured("dense", "stream", *CALLBACK, "trainer.resume_mode=disable"))
    pulse_cli.rollback(run.url, step=2)
    resumed = build_checkpoint_callback(config)
    assert save(resumed, 1, 4) == 2  # a resume lifts no hold
    pulse_cli.resume(run.url)
    assert (save(resumed, 2, 5), run.pulled()) == (2, run.trained())
    run.actors.diverge()
    assert save(resumed, 4, 6) == 2
    with pytest.raises(pulse_cli.InputError, match="NaN"):
        save(resumed, 5, 7)


def megatron(run):
    for split in ("tensor", "pipeline", "expert"):
        run.start(configured("moe", split, *BACKEND), **{f"{split}_model_parallel_size": 2})
        start = AutoModelForCausalLM.from_pretrained(run.folder, dtype=torch.bfloat16)
        assert max(run.actors.own_elements()) < 0.8 * start.num_parameters()
        whole = run.sync(0, logits(start))["pulse/bytes"]
        for step in (1, 2):
            run.actors.nudge_megatron(step)
            exported = run.actors.exported()[0]
            expected = logits(model_of(run.folder, dict(exported)))
            assert expected != logits(start)
            assert 0 < run.sync(step, expected)["pulse/bytes"] < whole / 3
            pulled = {name: data for name, (_, _, data) in saved_bits(f"{split}-pulled").items()}
            assert bits(run.rollouts[0].weights()[0]) == pulled == bits(exported)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with tempfile.TemporaryDirectory() as short:  # for the paths of Ray's sockets
        options = {"include_dashboard": False, "_node_ip_address": "127.0.0.1", "_temp_dir": short}
        with ray.init(address="local", num_cpus=8, object_store_memory=100 << 20, **options):
            shared = Run()
            for scene in sys.argv[1:]:
                Path(scene).mkdir()
                with contextlib.chdir(scene):
                    globals()[scene](shared)
    print("the scenes have ended")
