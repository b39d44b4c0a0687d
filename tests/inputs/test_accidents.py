"""Saves in which the wrong model, step or tokenizer lies close to the right one, and ordinary ones that look odd."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM, ModernBertConfig, ModernBertForMaskedLM

import pulse_cli
from pulse_cli import InputError
from pulse_cli.formats.errors import SetupError
from tests.support.models import bits, logits, saved_bits, tiny_dense, tiny_llama, tiny_moe

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content)
    elif str(path).endswith(".safetensors"):
        save_file(content, path)
    else:
        torch.save(content, path)


def config_in(folder, model, **changes):
    write(f"{folder}/config.json", json.dumps(model.config.to_dict() | changes))
    return folder


def under(prefix, model):
    return {f"{prefix}.{name}": value for name, value in model.state_dict().items()}


def lightning(step, **rest):
    return {"global_step": step, "pytorch-lightning_version": "2.6.6", **rest}


def exported(save, **options):
    """The bytes of each tensor, which must all lie where loaders look."""
    shutil.rmtree("out", ignore_errors=True)
    files = pulse_cli.export(save, "out", **options).files
    assert [name for name in files if name.endswith((".safetensors", ".bin", ".pt"))] == ["model.safetensors"]
    return {name: data for name, (_, _, data) in saved_bits("out").items()}


def watched(folder, **options):
    shutil.rmtree("watched", ignore_errors=True)
    return list(pulse_cli.watch(folder, "watched", interval=0.01, settle=0.01, once=True, cast="bf16", **options))


def test_a_model_that_is_chosen_beside_pretrained_weights_is_the_one_that_loads():
    tiny_dense(0).save_pretrained("save")
    write("save/ema.safetensors", tiny_dense(1).state_dict())
    assert exported("save", model="ema") == bits(tiny_dense(1))
    assert exported("save", model="model") == bits(tiny_dense(0))


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        ("global_step100/mp_rank_00_model_states.pt", "global_step200/mp_rank_00_model_states.pt", "global_step200"),
        ("model.safetensors", "model_1.safetensors", "model_1"),
        ("checkpoint.pt", "model.pt", "model.pt"),
        ("pytorch_model-00001-of-00001.bin", "pytorch_model.bin", "pytorch_model.bin"),
    ],
)
def test_of_two_models_with_like_names_none_is_guessed(first, second, name):
    for seed, path in enumerate([first, second]):
        state = tiny_dense(seed).state_dict()
        write(f"save/{path}", {"module": state} if "states" in path else state)
    files = config_in("files", tiny_dense())
    with pytest.raises(SetupError, match="several models"):
        exported("save", files=files)
    assert exported("save", files=files, model=name) == bits(tiny_dense(1))


def test_a_second_copy_is_left_out_of_a_cast_and_a_stale_one_is_refused():
    tiny_dense().save_pretrained("checkpoint-5")
    write("checkpoint-5/pytorch_model_fsdp.bin", tiny_dense().state_dict())
    assert pulse_cli.push("checkpoint-5", "stream", cast="bf16").left_out == ["pytorch_model_fsdp.bin"]
    write("checkpoint-5/pytorch_model.bin", tiny_dense(1).state_dict())
    with pytest.raises(InputError, match="two models"):
        exported("checkpoint-5")


def test_a_critic_never_stands_in_for_an_actor_that_was_deleted():
    for seed, folder in enumerate(["global_step_1/critic", "global_step_2/critic", "global_step_2/actor"]):
        write(f"ckpt/{folder}/model_world_size_1_rank_0.pt", tiny_dense(seed).state_dict())
        config_in(f"ckpt/{folder}/huggingface", tiny_dense())
    with pytest.raises(InputError, match="has no actor"):
        exported("ckpt/global_step_1")
    assert exported("ckpt/global_step_2/actor", model="actor") == bits(tiny_dense(2))
    assert [result.step for result in watched("ckpt", model="actor")] == [2]


def test_slices_that_look_whole_are_refused():
    for rank, rows in enumerate(torch.randn(4, 3).chunk(2)):
        write(f"save/model_rank{rank}.pt", {"layer.weight": rows.clone()})
    with pytest.raises(InputError, match="other values"):
        exported("save")


def test_options_that_cannot_be_followed_are_not_ignored():
    write("pipeline/unet/model.safetensors", {"weight": torch.ones(2, 2)})
    write("pipeline/model_index.json", "{}")
    with pytest.raises(InputError, match="only taken whole"):
        pulse_cli.export("pipeline", "out", model="unet")
    write("save/model.pt", {"weight": torch.ones(2, 2).bfloat16()})
    write("save/optimizer.pt", {"state": {0: {"exp_avg": torch.ones(2, 2)}}})
    with pytest.raises(InputError, match="cannot go with"):
        pulse_cli.push("save", "stream", as_model=True, training_state=True)
    pulse_cli.push("save", "stream", cast="bf16", training_state=True)
    pulse_cli.pull("stream", "model")
    assert Path("model/optimizer.pt").exists()


def test_the_step_is_that_of_the_chosen_model():
    for name, step in [("best.ckpt", 5), ("last.ckpt", 10), ("global_step_20/model.pt", None)]:
        write(f"ckpt/{name}", lightning(step, state_dict=torch.nn.Linear(2, 2).state_dict()))
    Path("newest").symlink_to("ckpt/global_step_20")
    assert pulse_cli.push("ckpt", "one", model="last").step == 10
    assert pulse_cli.push("ckpt", "two", model="global_step_20").step == 20
    assert pulse_cli.push("newest", "three", as_model=True).step == 20


@pytest.mark.parametrize("name", ["last-v1.ckpt", "epoch=3.ckpt", "reranker-best-of-n-step=40.ckpt"])
def test_a_watcher_and_a_push_agree_on_the_step_of_a_file(name):
    write(f"ckpt/{name}", lightning(40, state_dict=torch.nn.Linear(2, 2).state_dict()))
    assert [result.step for result in watched("ckpt")] == [40]
    assert pulse_cli.push(f"ckpt/{name}", "stream", cast="bf16").step == 40


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_watcher_follows_the_last_sharded_save_of_lightning():
    state = {"model": under("model", tiny_dense()), "optimizer_0": {"state": {"row_var": torch.ones(2, 2)}}}
    dcp.save(state, checkpoint_id="ckpt/last.ckpt", no_dist=True)
    write("ckpt/last.ckpt/meta.pt", lightning(40))
    files = config_in("files", tiny_dense())
    assert [result.step for result in watched("ckpt", files=files)] == [40]
    assert exported("ckpt/last.ckpt", files=files) == bits(tiny_dense())


def test_a_watcher_takes_no_other_numbered_file_for_the_model():
    for step in (1, 2, 3):
        write(f"ckpt/rollouts_{step}.pt", {"advantages": torch.ones(4, 4)})
    for seed, name in enumerate(["model", "ema"]):
        write(f"ckpt/{name}_2.pt", tiny_dense(seed).state_dict())
    files = config_in("files", tiny_dense())
    model = pulse_cli.export("ckpt/model_2.pt", "out", files=files, cast="bf16")
    assert [result.digest for result in watched("ckpt", files=files)] == [model.digest]


def test_the_given_files_bring_no_weights_no_second_tokenizer_and_nothing_that_is_excluded():
    write("save/model.pt", tiny_dense().state_dict())
    own = ["tokenizer.json", "tokenizer_config.json"]
    others = ["chat_template.jinja", "special_tokens_map.json", "tf_model.h5", "onnx/model.onnx", "notes.txt"]
    for name in own:
        write(f"save/tokenizer/{name}", '"trained"')
    for name in [*own, *others, "preprocessor_config.json"]:
        write(f"files/{name}", "{}")
    result = pulse_cli.export("save", "out", files=config_in("files", tiny_dense()), exclude="notes.txt")
    assert result.files == ["config.json", "model.safetensors", "preprocessor_config.json", *own]
    assert Path("out/tokenizer.json").read_text() == '"trained"'


def test_a_wrong_config_in_the_save_is_replaced_as_the_hint_says():
    write("save/model.pt", tiny_dense().state_dict())
    config_in("save", tiny_dense(), vocab_size=7)
    files = config_in("files", tiny_dense())
    with pytest.raises(InputError) as refusal:
        exported("save", files=files)
    assert "exclude" in refusal.value.hint
    assert exported("save", files=files, exclude="config.json") == bits(tiny_dense())


def test_the_saves_own_alpha_counts():
    model = get_peft_model(tiny_dense(), LoraConfig(r=2, lora_alpha=8, init_lora_weights=False))
    write("save/model_world_size_1_rank_0.pt", model.state_dict())
    write("save/lora_train_meta.json", '{"r": 2, "lora_alpha": 8}')
    write("files/adapter_config.json", '{"r": 2, "lora_alpha": 64}')
    assert exported("save", files=config_in("files", tiny_dense())) == bits(model.merge_and_unload())


@pytest.mark.parametrize("settings", [IA3Config(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)])
def test_another_kind_of_adapter_is_never_dropped(settings):
    write("save.pt", get_peft_model(tiny_dense(), settings).state_dict())
    with pytest.raises(InputError, match="no plain LoRA"):
        exported("save.pt", files=config_in("files", tiny_dense(), **OWN_CODE))


def test_an_adapter_in_a_bin_file_stays_an_adapter():
    model = get_peft_model(tiny_dense(), LoraConfig(r=2, init_lora_weights=False))
    model.save_pretrained("save", safe_serialization=False)
    files = pulse_cli.export("save", "out", files=config_in("files", tiny_dense())).files
    assert "config.json" not in files
    assert logits(PeftModel.from_pretrained(tiny_dense(), "out")) == logits(model)


def test_a_config_with_code_of_its_own_does_not_switch_the_checks_off():
    (model := tiny_moe()).save_pretrained("saved")
    files = config_in("files", model, **OWN_CODE)
    write("held.pt", model.state_dict())
    assert exported("held.pt", files=files) == bits(load_file("saved/model.safetensors"))
    write("titan.pt", {"tok_embeddings.weight": torch.ones(2, 2), "lm_head.weight": torch.ones(2, 2)})
    with pytest.raises(InputError, match="torchtitan"):
        exported("titan.pt", files=files)


@pytest.mark.parametrize("key", ["state_dict", "module"])
def test_lightnings_prefix_never_reaches_a_model_with_code_of_its_own(key):
    files = config_in("files", tiny_dense(), model_type="own", **OWN_CODE)
    for others in ({}, under("teacher", tiny_dense(1))):
        write("last.ckpt", lightning(1, **{key: under("net", tiny_dense()) | others}))
        with pytest.raises(SetupError):
            exported("last.ckpt", files=files)
        assert exported("last.ckpt", files=files, model="net") == bits(tiny_dense())


def test_models_under_names_that_look_like_something_else():
    files, state = config_in("files", tiny_dense()), bits(tiny_dense())
    write("plain.ckpt", lightning(1, state_dict=under("base_model", tiny_dense())))
    assert exported("plain.ckpt", files=files) == state
    write("nested.pt", tiny_dense().state_dict() | under("ema", tiny_dense(1)))
    assert exported("nested.pt", files=files, model="model") == state
    write("titan.pt", {**tiny_dense().state_dict(), "ema": {"state.norm.weight.ema_params.decay_0p9": torch.ones(2)}})
    assert exported("titan.pt", files=files) == state

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    (encoder := ModernBertForMaskedLM(ModernBertConfig(**sizes))).save_pretrained("encoder")
    write("encoder.pt", encoder.state_dict())
    assert exported("encoder.pt", files="encoder") == bits(load_file("encoder/model.safetensors"))


def test_a_tied_pair_may_be_saved_under_the_heads_name():
    save_model(tiny_llama(), "save.safetensors")
    assert "model.embed_tokens.weight" not in load_file("save.safetensors")
    exported("save.safetensors", files=config_in("files", tiny_llama()))
    assert logits(AutoModelForCausalLM.from_pretrained("out")) == logits(tiny_llama())


def test_shards_may_have_any_names_that_their_index_gives():
    homes = {name: f"layers-{number % 2}.safetensors" for number, name in enumerate(tiny_dense().state_dict())}
    for shard in set(homes.values()):
        write(f"save/{shard}", {name: v for name, v in tiny_dense().state_dict().items() if homes[name] == shard})
    write("save/model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": homes}))
    pulse_cli.export(config_in("save", tiny_dense()), "out")
    assert logits(AutoModelForCausalLM.from_pretrained("out")) == logits(tiny_dense())


def test_a_model_of_diffusers_keeps_the_name_that_its_loader_looks_for():
    write("unet/diffusion_pytorch_model.bin", torch.nn.Linear(2, 2).state_dict())
    write("unet/config.json", '{"_diffusers_version": "0.43.0"}')
    assert pulse_cli.export("unet", "out").files == ["config.json", "diffusion_pytorch_model.safetensors"]
