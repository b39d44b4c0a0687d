import copy
from pathlib import Path

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM

import pulse_cli
from pulse_cli import InputError
from pulse_cli.torch import Publisher, Subscriber
from tests.support.models import bits, logits, saved_bits, tiny_llama, tiny_moe

PROJECTIONS = ["q_proj", "down_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "lora": (tiny_llama, LoraConfig(target_modules="all-linear", use_rslora=True)),
    "dora": (tiny_llama, LoraConfig(target_modules=PROJECTIONS, use_dora=True)),
    "own head": (tiny_llama, LoraConfig(target_modules=PROJECTIONS, modules_to_save=["lm_head"])),
    "ia3": (tiny_llama, IA3Config(target_modules=PROJECTIONS, feedforward_modules=["down_proj"])),
    "experts": (tiny_moe, LoraConfig(target_modules=["q_proj"], target_parameters=EXPERTS)),
    "embedding": (tiny_moe, LoraConfig(target_modules=["embed_tokens"])),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@torch.no_grad()
def trained(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.02 * torch.randn_like(weight)
    return model


def adapted(name, dtype=torch.bfloat16):
    build, config = ADAPTERS[name]
    return get_peft_model(build(dtype=dtype), copy.deepcopy(config))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_merged_model_is_what_peft_would_give_and_the_trainer_is_untouched(name, dtype):
    model = adapted(name, dtype)
    with Publisher("stream", cast=None) as publisher:
        for _ in range(2):
            before = bits(trained(model))
            with torch.autocast("cpu"):
                publisher.publish(model)
            assert bits(model) == before
    (merged := model.merge_and_unload().eval()).save_pretrained("saved")
    pulse_cli.pull("stream", "dest")
    assert saved_bits("dest") == saved_bits("saved")
    assert logits(AutoModelForCausalLM.from_pretrained("dest")) == logits(merged)


@pytest.mark.parametrize("name", ["dora", "own head", "experts"])
def test_the_adapter_alone_is_the_folder_that_peft_saves(name):
    model, served = adapted(name), adapted(name)
    with Publisher("stream", lora="adapter", cast=None) as publisher, Subscriber("stream") as subscriber:
        for _ in range(2):
            publisher.publish(trained(model)).result()
            subscriber.sync(served)
            assert logits(served) == logits(model)
    model.save_pretrained("saved")
    pulse_cli.pull("stream", "dest")
    assert saved_bits("dest") == saved_bits("saved")
    assert Path("dest/adapter_config.json").read_bytes() == Path("saved/adapter_config.json").read_bytes()
    assert logits(PeftModel.from_pretrained(ADAPTERS[name][0](dtype=torch.bfloat16), "dest")) == logits(model)


def test_an_adapter_that_transformers_added_is_merged_too():
    (model := tiny_llama()).add_adapter(copy.deepcopy(ADAPTERS["lora"][1]))
    twin = adapted("lora", torch.float32)
    twin.get_base_model().load_state_dict(trained(model).state_dict())
    with Publisher("stream", cast=None) as publisher:
        publisher.publish(model)
    Subscriber("stream").sync(served := tiny_llama(1))
    assert bits(served) == bits(twin.merge_and_unload())


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=["lm_head"]),
        LoraConfig(target_modules=PROJECTIONS, alora_invocation_tokens=[1], task_type="CAUSAL_LM"),
        "quantised",
    ],
    ids=["tied", "activated", "quantised"],
)
def test_what_cannot_be_merged_exactly_is_refused_with_the_way_out(config):
    model = get_peft_model(tiny_llama(), LoraConfig(target_modules=PROJECTIONS) if config == "quantised" else config)
    if config == "quantised":
        model.get_base_model().model.layers[0].mlp.down_proj.base_layer.to(torch.float8_e4m3fn)
    with Publisher("stream") as publisher, pytest.raises(InputError, match="cannot merge") as refusal:
        publisher.publish(model)
    assert "lora='adapter'" in refusal.value.hint
    with Publisher("stream", lora="adapter", cast=None) as publisher:
        publisher.publish(model)
    model.save_pretrained("saved")
    pulse_cli.pull("stream", "dest")
    assert saved_bits("dest") == saved_bits("saved")


@pytest.mark.parametrize("lora", ["merged", "adapter"])
def test_a_learned_prompt_is_refused(lora):
    model = get_peft_model(tiny_llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with Publisher("stream", lora=lora) as publisher, pytest.raises(InputError, match="learned prompt"):
        publisher.publish(model)


def test_an_adapter_that_the_model_does_not_compute_with_is_not_merged_in():
    model = trained(adapted("lora"))
    with Publisher("stream") as publisher:
        with model.disable_adapter(), pytest.raises(InputError, match="disabled"):
            publisher.publish(model)
        model.add_adapter("other", LoraConfig(target_modules=PROJECTIONS))
        model.merge_adapter(["other"])
        with pytest.raises(InputError, match="another adapter"):
            publisher.publish(model)


@pytest.mark.parametrize("kind", ["mixed", "tuner", "already merged"])
def test_other_forms_of_a_peft_model_are_merged_under_the_saved_names(kind):
    model = trained(get_peft_model(tiny_moe(), LoraConfig(target_modules=["q_proj"]), mixed=kind == "mixed"))
    if kind == "already merged":
        model.merge_adapter()
    with Publisher("stream", cast=None) as publisher:
        publisher.publish(model.base_model if kind == "tuner" else model)
    model.merge_and_unload().save_pretrained("saved")
    pulse_cli.pull("stream", "dest")
    assert saved_bits("dest") == saved_bits("saved")


def test_another_adapter_goes_out_with_its_own_config_and_a_worker_must_fit_it():
    model, served = adapted("lora"), adapted("lora")
    model.add_adapter("b", LoraConfig(target_modules="all-linear", use_rslora=True, lora_alpha=64))
    with Publisher("stream", lora="adapter", cast=None) as publisher, Subscriber("stream") as subscriber:
        publisher.publish(trained(model)).result()
        served.merge_adapter()
        with pytest.raises(InputError, match="merged"):
            subscriber.sync(served)
        served.unmerge_adapter()
        model.set_adapter("b")
        publisher.publish(trained(model)).result()
        with pytest.raises(pulse_cli.WrongBaseError, match="lora_alpha is 64"):
            subscriber.sync(served)
    pulse_cli.pull("stream", "dest")
    assert logits(PeftModel.from_pretrained(tiny_llama(dtype=torch.bfloat16), "dest")) == logits(model)


def initialised(init):
    return get_peft_model(tiny_llama(), LoraConfig(target_modules=PROJECTIONS, init_lora_weights=init))


@pytest.mark.parametrize(("sent", "held"), [("pissa", True), ("olora", "pissa"), ("gaussian", "olora")])
def test_an_adapter_is_loaded_only_onto_a_base_that_was_altered_as_its_own(sent, held):
    model, alike, other = trained(initialised(sent)), initialised(sent), initialised(held)
    before = bits(other)
    with Publisher("stream", lora="adapter", cast=None) as publisher:
        publisher.publish(model)
    with Subscriber("stream") as subscriber, pytest.raises(pulse_cli.WrongBaseError, match="for another base"):
        subscriber.sync(other)
    assert bits(other) == before
    with Subscriber("stream") as subscriber:
        subscriber.sync(alike)
    assert logits(alike) == logits(model)


def test_an_adapter_whose_base_was_altered_by_chance_is_published_only_merged():
    model = trained(initialised("pissa_niter_2"))
    with Publisher("adapter", lora="adapter") as publisher, pytest.raises(InputError, match="no loader can repeat"):
        publisher.publish(model)
    with Publisher("stream", cast=None) as publisher:
        publisher.publish(model)
    pulse_cli.pull("stream", "dest")
    assert bits(AutoModelForCausalLM.from_pretrained("dest")) == bits(model.merge_and_unload())
