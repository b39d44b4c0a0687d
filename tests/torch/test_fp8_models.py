"""transformers loads the FP8 view, and a Publisher makes the same one as `pulse push`."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import pulse_cli
from pulse_cli import InputError, PulseError
from pulse_cli.checkpoints import fp8
from pulse_cli.torch import Publisher, Subscriber
from tests.support.families import tiny
from tests.support.models import bits, logits, nudge, saved_bits

SIZES = {"hidden_size": 256, "intermediate_size": 128, "vocab_size": 64, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": EXPERTS
    | LATENT
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
}


def build(family):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **HEADS, **FAMILIES[family]))


def load(folder, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def load_as_on_a_gpu(folder, kind=AutoModelForCausalLM):
    """Without one, transformers would dequantise. This model holds FP8 and scales, but cannot run here."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return load(folder, kind)


def round_trip(matrix):
    tiles = (
        matrix.bfloat16().float().unflatten(0, (-1, min(128, len(matrix)))).unflatten(2, (-1, min(128, len(matrix.T))))
    )
    multipliers = 448 / tiles.abs().amax((1, 3), keepdim=True)
    return ((tiles * multipliers).to(torch.float8_e4m3fn).float() * (1 / multipliers)).reshape(matrix.shape)


@pytest.mark.parametrize("family", FAMILIES)
def test_publisher_push_transformers_and_subscriber_agree(family):
    trainer = build(family)
    with Publisher("stream", cast="fp8") as publisher, Subscriber("stream") as subscriber:
        publisher.publish(trainer).result()
        pulse_cli.pull("stream", "first")
        worker = load_as_on_a_gpu("first")
        for _ in range(2):
            published = publisher.publish(nudge(trainer)).result()
            assert 0 < published.density < 0.01
            subscriber.sync(worker)
    trainer.save_pretrained("saved", max_shard_size="500KB")
    assert pulse_cli.push("saved", "pushed", cast="fp8").digest == published.digest
    pulse_cli.pull("pushed", "dest")
    assert bits(worker) == bits(load_as_on_a_gpu("dest"))

    held = {name for name, value in worker.state_dict().items() if value.dtype == torch.float8_e4m3fn}
    assert held == {name for name in trainer.state_dict() if "_proj" in name}
    expected = AutoModelForCausalLM.from_pretrained("saved", dtype=torch.bfloat16)
    for name in held:
        weight = expected.get_parameter(name).data
        for matrix in weight.view(-1, *weight.shape[-2:]):
            matrix.copy_(round_trip(matrix))
    assert logits(load("dest")) == logits(expected)


def test_only_what_changed_is_quantised_again_and_a_failed_step_is_not_lost():
    trainer = build("llama")
    layer = trainer.model.layers[0]
    with Publisher("stream", cast="fp8") as publisher:
        publisher.publish(trainer, 5).result()
        layer.mlp.up_proj.weight.data[0, 0] = 9  # a new scale
        with mock.patch.object(fp8, "multipliers_for", wraps=fp8.multipliers_for) as passes:
            publisher.publish(trainer, 6).result()
        assert passes.call_count == 1
        layer.mlp.down_proj.weight.data[0, 0] = 9
        publisher.publish(trainer, 1)
        with pytest.raises(PulseError, match="does not advance"):
            publisher.flush()
        layer.self_attn.o_proj.weight.data[0, 0] = 9
        with mock.patch.object(fp8, "multipliers_for", side_effect=MemoryError):
            publisher.publish(trainer, 7)
            with pytest.raises(MemoryError):
                publisher.flush()
        publisher.publish(trainer, 8)
    with Publisher("fresh", cast="fp8") as publisher:
        publisher.publish(trainer)
    assert pulse_cli.pull("stream", "dest").digest == pulse_cli.pull("fresh", "expected").digest


def test_keep_leaves_a_tensor_as_it_is_and_its_partner_unquantised():
    with Publisher("stream", cast="fp8", keep="*.up_proj.weight") as publisher:
        publisher.publish(build("llama"))
    pulse_cli.pull("stream", "dest")
    dtypes = {
        name.split(".")[-2]: v.dtype for name, v in load_file("dest/model.safetensors").items() if "_inv" not in name
    }
    assert (dtypes["up_proj"], dtypes["gate_proj"]) == (torch.float32, torch.bfloat16)
    assert type(load_as_on_a_gpu("dest").model.layers[0].mlp.gate_proj) is torch.nn.Linear


def test_a_worker_that_holds_fp8_publishes_it_unchanged_and_one_that_dequantised_is_refused():
    with Publisher("stream", cast="fp8") as publisher:
        publisher.publish(build("llama"))
    pulse_cli.pull("stream", "dest")
    with Publisher("again", cast="fp8") as publisher:
        publisher.publish(load_as_on_a_gpu("dest"))
    pulse_cli.pull("again", "copy")
    assert saved_bits("copy") == saved_bits("dest")
    with Subscriber("stream") as subscriber, pytest.raises(PulseError, match="scale_inv"):
        subscriber.sync(load("dest"))


@pytest.mark.parametrize("family", ["biogpt", "gpt_neox_japanese", "modernbert-decoder", "trocr", "whisper"])
def test_a_tied_head_of_another_name_is_not_taken_for_fp8(family):
    trainer = tiny(family)
    trainer.save_pretrained("saved")
    pulse_cli.push("saved", "stream", cast="fp8")
    pulse_cli.pull("stream", "dest")
    assert type(load_as_on_a_gpu("dest", type(trainer)).get_output_embeddings()) is torch.nn.Linear


def test_what_has_no_view_is_refused():
    with pytest.raises(InputError, match="adapter"):
        Publisher("stream", cast="fp8", lora="adapter")
    with pytest.raises(InputError, match="none of its tensors"), Publisher("stream", cast="fp8") as publisher:
        publisher.publish(torch.nn.Linear(4, 4))


@pytest.mark.parametrize(
    "family", ["qwen3_vl", "llava", "qwen3_next", "gpt_oss", "granitemoe", "step3p7", "unlimited_ocr"]
)
def test_transformers_builds_fp8_layers_exactly_where_the_view_has_scales(family):
    """The loader reports any scale that it misses or has no place for."""
    trainer = tiny(family, torch.bfloat16)
    trainer.save_pretrained("saved")
    stacked = {"gpt_oss": "*.experts.*", "granitemoe": "*moe.*", "step3p7": "*moe.*"}
    pulse_cli.push("saved", "stream", cast="fp8", keep=stacked.get(family, ()))
    pulse_cli.pull("stream", "dest")
    state = load_as_on_a_gpu("dest", type(trainer)).state_dict()
    quantised = {name for name, value in state.items() if value.dtype == torch.float8_e4m3fn}
    assert quantised
    assert not any("vis" in name for name in quantised)
    loaded = bits(state, cast=True)  # transformers widens some routers
    assert {name for name, data in bits(trainer, cast=True).items() if loaded[name] != data} == quantised
