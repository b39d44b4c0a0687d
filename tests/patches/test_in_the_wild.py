"""Checkpoints as the real libraries save them."""

import json
import pickle
import zipfile
from pathlib import Path

import gguf
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import pulse_cli
from examples.simulated import Simulation
from tests.support.files import round_trip
from tests.support.models import logits, nudge, tiny_llama


@pytest.fixture
def states():
    simulation = Simulation(layers=6, width=400)
    steps = [simulation.step().tensors() for _ in range(2)]
    return [{name: torch.from_numpy(bits).view(torch.bfloat16) for name, (_, bits) in step.items()} for step in steps]


def as_safetensors(state, folder):
    save_file(state, folder / "model.safetensors")


def as_bin(state, folder):
    torch.save(state, folder / "pytorch_model.bin")


def as_sharded_bin(state, folder):
    homes = {name: f"pytorch_model-0000{1 + place % 2}-of-00002.bin" for place, name in enumerate(state)}
    for file in set(homes.values()):
        torch.save({name: value for name, value in state.items() if homes[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))


def as_nested_pt(state, folder):
    views = [value.t() for value in state.values()]
    torch.save(
        {"state": {"model": state, "views": views}, "note": folder.name * len(folder.name) * 40}, folder / "last.pt"
    )


def as_pth_tar(state, folder):
    for value in state.values():
        value.is_shared_expert = False
    torch.save({"note": folder.name * 100, "model": state}, folder / "last.pth.tar")


def as_distcp(state, folder):
    dcp.save(state, checkpoint_id=folder, no_dist=True)


def as_gguf(state, folder):
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_token_list([folder.name, "b"])
    for name, value in state.items():
        writer.add_tensor(name, value.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def as_diffusers(state, folder):
    for part, values in (("unet", list(state.values())[:3]), ("vae", list(state.values())[3:])):
        (folder / part).mkdir()
        save_file(
            {f"conv.{place}": value for place, value in enumerate(values)},
            folder / part / "diffusion_pytorch_model.safetensors",
        )
    (folder / "model_index.json").write_text("{}")


def patch_between(states, write):
    folders = [Path(write.__name__, name) for name in ("a", "longer")]
    for state, folder in zip(states, folders, strict=True):
        folder.mkdir(parents=True)
        write(state, folder)
    return round_trip(*folders)


@pytest.mark.parametrize("write", [as_bin, as_sharded_bin, as_nested_pt, as_pth_tar, as_distcp, as_gguf, as_diffusers])
def test_other_containers_cost_about_what_safetensors_does(states, write):
    assert patch_between(states, write).patch_bytes < 1.5 * patch_between(states, as_safetensors).patch_bytes


def test_fp8_and_fp4_weights_with_their_scales(states):
    def quantised(state, folder):
        tensors = {}
        for name, value in state.items():
            codes = (value.float() * 100).round().clamp(-7, 7).to(torch.int8).view(torch.uint8) & 15
            tensors[f"{name}.fp8"] = (value.float() * 1000).to(torch.float8_e4m3fn)
            tensors[f"{name}.fp4"] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.float4_e2m1fn_x2)
            tensors[f"{name}.scale"] = value.float().abs().amax(1)
        as_safetensors(tensors, folder)

    assert patch_between(states, quantised).ratio > 100


def test_optimizer_state_is_pointed_out(states):
    def with_optimizer(state, folder):
        as_safetensors(state, folder)
        torch.save({"state": {0: {"exp_avg": torch.randn(50_000)}}}, folder / "optimizer.pt")

    assert "exclude='optimizer.pt'" in patch_between(states, with_optimizer).notes[0]


def test_nothing_in_a_pickle_is_executed(states):
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("sprung").absolute(),)

    def trapped(state, folder):
        torch.save({"model": state, "trap": Trap()}, folder / "model.pt")
        (folder / "legacy.bin").write_bytes(pickle.dumps(Trap()))
        with zipfile.ZipFile(folder / "odd.pt", "w") as archive:
            archive.writestr("odd/data.pkl", pickle.dumps(Trap(), 0))

    assert patch_between(states, trapped).ratio > 100
    assert not Path("sprung").exists()


def test_a_peft_adapter():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_llama(), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained("a")
    nudge(model).save_pretrained("b")
    assert round_trip("a", "b").ratio > 1


def test_transformers_loads_a_real_model_from_a_cast_patch():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32).eval()
    model.save_pretrained("a", max_shard_size="200MB")
    tokens, optimizer = torch.arange(1000, 1012)[None], torch.optim.AdamW(model.parameters(), 1e-6)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    model.save_pretrained("b", max_shard_size="200MB")

    assert pulse_cli.diff("a", "b", "patch", cast="bf16").ratio > 100
    pulse_cli.apply("a", "patch", "out")
    loaded = AutoModelForCausalLM.from_pretrained("out")
    assert loaded.dtype == torch.bfloat16
    assert logits(loaded) == logits(model.bfloat16())
