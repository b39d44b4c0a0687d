"""A Publisher sends what `save_pretrained` would save."""

import importlib
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import pulse_cli
from pulse_cli import InputError
from pulse_cli.torch import Publisher, Subscriber
from pulse_cli.weights.layouts import Layouts
from pulse_cli.weights.side_files import Folder
from tests.support.files import contents
from tests.support.models import bits, saved_bits, tiny_llama, tiny_moe

OWN_CONFIG = """
from transformers import LlamaConfig
class OwnConfig(LlamaConfig):
    model_type = "own"
"""
OWN_MODEL = """
from transformers import LlamaForCausalLM
from .own_config import OwnConfig
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def publish_and_pull(model, **options):
    with Publisher("stream", cast=None, **options) as publisher:
        publisher.publish(model)
    pulse_cli.pull("stream", "pulled")


def side_files(folder):
    files = {name: data for name, data in contents(folder).items() if not name.endswith(".safetensors")}
    return {name: data for name, data in files.items() if not name.startswith(".")}


def check_is_as_saved(model):
    publish_and_pull(model)
    model.save_pretrained("saved")
    assert side_files("pulled") == side_files("saved")
    assert saved_bits("pulled") == saved_bits("saved")
    assert contents("pulled").keys() == contents("saved").keys()


def test_a_model_brings_its_own_code(monkeypatch):
    Path("own_code").mkdir()
    Path("own_code/own_config.py").write_text(OWN_CONFIG)
    Path("own_code/own_model.py").write_text(OWN_MODEL)
    monkeypatch.syspath_prepend(Path.cwd())
    code = importlib.import_module("own_code.own_model")
    code.OwnConfig.register_for_auto_class()
    code.OwnModel.register_for_auto_class("AutoModelForCausalLM")
    model = code.OwnModel(code.OwnConfig(vocab_size=9, hidden_size=32, intermediate_size=8, num_hidden_layers=1))
    check_is_as_saved(model)
    assert "own_model.py" in side_files("pulled")

    sharded = object.__new__(type("FSDPOwnModel", (code.OwnModel,), {}))  # as `fully_shard` renames it
    vars(sharded).update(vars(model))
    assert Folder({}, None, "merged").describe(sharded)[1] == side_files("saved")


def test_a_diffusers_model_keeps_its_names():
    diffusers = pytest.importorskip("diffusers")
    check_is_as_saved(diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2))


def test_a_model_with_the_mixin_of_the_hub_brings_its_config():
    class Scorer(torch.nn.Module, PyTorchModelHubMixin):
        def __init__(self, width):
            super().__init__()
            self.head = torch.nn.Linear(width, 1)

    check_is_as_saved(Scorer(width=8))
    assert Scorer.from_pretrained("pulled").head.in_features == 8


def test_the_folder_is_described_anew_only_when_a_config_changes():
    model, folder = tiny_llama(), Folder({"note.txt": b"given"}, "bf16", "merged")
    first = folder.describe(model)
    model.save_pretrained("saved")  # which writes into the config
    assert folder.describe(model) is first
    model.generation_config.eos_token_id = [2, 7]
    assert json.loads(folder.describe(model)[1]["generation_config.json"])["eos_token_id"] == [2, 7]
    model.config.rope_parameters["rope_theta"] = 5e5
    assert json.loads(folder.describe(model)[1]["config.json"])["rope_parameters"]["rope_theta"] == 5e5
    assert folder.describe(None) == folder.describe(model.state_dict()) == ("model.safetensors", {"note.txt": b"given"})

    adapted, folder = get_peft_model(model, LoraConfig(target_modules=["q_proj"])), Folder({}, None, "adapter")
    assert folder.describe(adapted) is folder.describe(adapted)
    adapted.active_peft_config.lora_dropout = 0.25
    assert json.loads(folder.describe(adapted)[1]["adapter_config.json"])["lora_dropout"] == 0.25


def test_new_stop_tokens_reach_the_workers():
    model = tiny_llama()
    with Publisher("stream") as publisher:
        publisher.publish(model)
        model.generation_config.eos_token_id = [2, 7]
        publisher.publish(model)
    pulse_cli.pull("stream", "pulled")
    assert AutoModelForCausalLM.from_pretrained("pulled").generation_config.eos_token_id == [2, 7]


def read(model, lora="merged"):
    parts = Layouts().for_saving(model, lora).parts()
    return bits({piece.names[0]: piece.cut_from(part.tensor) for part in parts for piece in part.pieces})


def offloaded(build, where):
    import accelerate

    if where == "cpu":
        return accelerate.cpu_offload(build(), torch.device("cpu"))
    if where == "disk":
        return accelerate.disk_offload(build(), "offload", torch.device("cpu"), offload_buffers=True)
    build().save_pretrained("source")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    return AutoModelForCausalLM.from_pretrained(
        "source", device_map=places | {"model.layers": "disk"}, offload_folder="offload"
    )


@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
@pytest.mark.parametrize("where", ["cpu", "disk", "device map"])
def test_an_offloaded_model_is_published_and_stays_offloaded(build, where):
    model = offloaded(build, where)
    model(torch.arange(4)[None])  # which replaces its empty parameters
    publish_and_pull(model)
    assert bits(AutoModelForCausalLM.from_pretrained("pulled")) == bits(build())
    assert model.model.layers[0].self_attn.q_proj.weight.is_meta


def test_an_adapter_is_merged_into_offloaded_weights():
    import accelerate

    model = get_peft_model(tiny_moe(), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    expected = read(model), read(model, "adapter")
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert (read(model), read(model, "adapter")) == expected


def test_weights_without_data_are_neither_published_nor_loaded_into():
    with Publisher("stream") as publisher:
        with pytest.raises(InputError, match="cannot use"):
            publisher.publish(tiny_llama().to("meta"))
        publisher.publish(tiny_llama())
    with Subscriber("stream") as subscriber, pytest.raises(InputError, match="cannot use"):
        subscriber.sync(offloaded(tiny_llama, "cpu"))


def test_only_the_parameters_of_a_module_count_as_frozen():
    norm = torch.nn.BatchNorm1d(4)
    norm.bias.requires_grad_(False)
    for weights, frozen in (norm, ["bias"]), (norm.state_dict(keep_vars=True), []):
        assert [named.names[0] for named in Layouts().for_saving(weights).tensors if named.is_frozen] == frozen


def test_a_quantised_subclass_is_refused_by_name_but_not_under_an_adapter():
    quantization = pytest.importorskip("torchao.quantization")
    model = get_peft_model(tiny_llama(), LoraConfig(target_modules=["q_proj"]))
    expected = read(model, "adapter")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig(), lambda _, name: name.endswith("up_proj"))
    with Publisher("stream") as publisher, pytest.raises(InputError, match=r"cannot publish .*up_proj"):
        publisher.publish(model)
    assert read(model, "adapter") == expected


def test_a_subclass_for_training_in_fp8_is_sent_as_the_weight_that_it_holds():
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = float8.convert_to_float8_training(tiny_moe(), config=config)
    assert type(model.lm_head.weight) is not torch.nn.Parameter
    publish_and_pull(model)
    assert bits(AutoModelForCausalLM.from_pretrained("pulled")) == bits(tiny_moe())


def test_any_subclass_that_keeps_its_values_elsewhere_is_refused():
    from torch.testing._internal.two_tensor import TwoTensor

    with Publisher("stream") as publisher, pytest.raises(InputError, match="cannot publish w"):
        publisher.publish({"w": TwoTensor(torch.ones(4), torch.ones(4))})
