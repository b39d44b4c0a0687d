"""What a Publisher sends is what `save_pretrained` would save, and every reader agrees."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, DeepseekV3Config

import pulse_cli
from pulse_cli import InputError, WrongBaseError
from pulse_cli.torch import LoCo, Publisher, Subscriber
from tests.support.cli import running
from tests.support.models import bits, logits, nudge, saved_bits, tiny_llama, tiny_moe


def test_publisher_push_and_a_seed_agree_on_a_mixture_of_experts():
    trainer = tiny_moe()
    trainer.save_pretrained("first")
    pulse_cli.push("first", "stream", cast="bf16")
    with Publisher("stream") as publisher:
        for step in (1, 2):
            assert publisher.publish(nudge(trainer), step).result().density < 0.02
    trainer.bfloat16().save_pretrained("last")
    assert not pulse_cli.push("last", "stream", step=2).pushed
    tiny_moe().bfloat16().save_pretrained("seed")
    assert pulse_cli.pull("stream", "dest", seed="seed").anchor is None
    assert saved_bits("dest") == saved_bits("last")


def test_keep_takes_saved_names_and_held_ones():
    trainer, served = tiny_moe(), tiny_moe(1)
    with Publisher("stream", keep=["*.0.mlp.experts.3.up_proj.weight", "*.1.mlp.experts.down_proj"]) as publisher:
        for _ in range(2):
            publisher.publish(nudge(trainer))
    trainer.save_pretrained("saved")
    pulse_cli.push("saved", "other", cast="bf16", keep=["*.0.mlp.experts.3.up_proj.weight", "*.1.*.*.*.down_proj.*"])
    assert pulse_cli.pull("stream", "dest").digest == pulse_cli.pull("other", "expected").digest
    Subscriber("stream").sync(served)
    assert bits(served) == bits(AutoModelForCausalLM.from_pretrained("dest", dtype=torch.float32))


def test_a_stream_under_the_held_names_loads_and_goes_on():
    """A state dict is published under its own names, as the first release published every model."""
    trainer = tiny_moe()
    with Publisher("stream", files=trainer.bfloat16().config) as publisher, Subscriber("stream") as subscriber:
        publisher.publish(trainer.state_dict()).result()
        pulse_cli.pull("stream", "dest")
        workers = [tiny_moe(1, torch.bfloat16), AutoModelForCausalLM.from_pretrained("dest")]
        for _ in range(2):
            for served in workers:
                subscriber.sync(served)
                assert bits(served) == bits(trainer)
            trainer.model.layers[0].mlp.experts.down_proj.data[2, 3] += 1
            publisher.publish(trainer).result()


def test_the_cast_spares_declared_routers_and_the_scales_of_quantised_weights():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 8, "vocab_size": 64}
    ranks = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8)
    counts = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_attention_heads": 2, "num_key_value_heads": 2}
    trainer = AutoModelForCausalLM.from_config(DeepseekV3Config(n_routed_experts=64, **sizes, **ranks, **counts))
    trainer.model.layers[0].mlp.gate.e_score_correction_bias.copy_(5 + torch.rand(64) / 4)
    trainer.save_pretrained("saved")
    state = {"a.weight": torch.ones(4).to(torch.float8_e4m3fn), "a.weight_scale_inv": torch.rand(1), "b": torch.rand(1)}
    for url, weights in (("model", trainer), ("state", state)):
        with Publisher(url) as publisher:
            publisher.publish(weights)
        pulse_cli.pull(url, f"pulled-{url}")
    expected = AutoModelForCausalLM.from_pretrained("saved", dtype=torch.bfloat16)
    assert bits(served := AutoModelForCausalLM.from_pretrained("pulled-model")) == bits(expected)
    assert logits(served) == logits(expected)
    assert [saved_bits("pulled-state")[name][0] for name in state] == [
        torch.float8_e4m3fn,
        torch.float32,
        torch.bfloat16,
    ]


@pytest.mark.parametrize(
    ("published", "held", "cause"),
    [
        (torch.tensor([1, 1e5]), torch.float16, "99840 does not fit"),
        (torch.tensor([0.5, 1]), torch.int8, "another kind"),
        (torch.tensor([1, 300]), torch.int8, "300 does not fit"),
        (torch.tensor([1, 2]), torch.bool, "another kind"),
        (torch.ones(2).to(torch.float8_e4m3fn), torch.bfloat16, "another kind"),
    ],
)
def test_a_cast_that_overflows_or_changes_the_kind_is_refused(published, held, cause):
    with Publisher("stream") as publisher:
        publisher.publish({"first": torch.ones(2), "w": published})
    served = {"first": torch.zeros(2), "w": torch.zeros(2, dtype=held)}
    with pytest.raises(InputError, match=f"cannot load w.*{cause}"):
        Subscriber("stream").sync(served)
    assert not any(value.any() for value in served.values())


def test_a_cast_that_rounds_is_told_once(caplog):
    with Publisher("stream", cast=None, allow_nan=True) as publisher, Subscriber("stream") as subscriber:
        for value, warnings in ((0.5, 0), (0.1, 1), (0.3, 1)):
            publisher.publish({"w": torch.tensor([value, float("nan"), float("inf")])}).result()
            subscriber.sync({"w": torch.zeros(3).bfloat16()})
            assert caplog.text.count("loading rounds") == warnings


def test_a_part_of_a_model_is_refused():
    stage, hollow = tiny_llama(), tiny_llama()
    stage.model.layers[1] = torch.nn.Identity()
    hollow.model.layers[0].mlp.up_proj.weight.data = torch.empty(0)
    with Publisher("stream") as publisher:
        for weights, cause in ((stage, "layers.1"), (hollow, "up_proj.weight is empty"), ({"w": torch.ones(0)}, "all")):
            for _ in range(2):
                with pytest.raises(InputError, match=f"only a part.*{cause}"):
                    publisher.publish(weights)


def test_loco_trains_a_mixture_of_experts_and_checks_it_on_entry():
    def entering(model):
        return LoCo(model, torch.optim.SGD(model.parameters(), 0.1), "run", trainer="a", every=1, wait=120)

    tiny_moe().save_pretrained("start")
    pulse_cli.loco_init("start", "run", trainers="a", send=0)
    for model, error in ((tiny_moe(dtype=torch.bfloat16), InputError), (tiny_llama(), WrongBaseError)):
        before = bits(model)
        with pytest.raises(error):
            entering(model).__enter__()
        assert bits(model) == before
    with running("loco-merge", "run", "--wait", "2m"), entering(model := tiny_moe(1)) as loco:
        assert bits(model) == bits(tiny_moe())
        model.model.layers[0].mlp.experts.gate_up_proj.data[5, 50] += 1
        loco.sync()
    pulse_cli.loco_pull("run", "dest")
    assert bits(AutoModelForCausalLM.from_pretrained("dest")) == bits(model) != bits(tiny_moe())


@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
def test_the_config_says_whether_the_head_is_tied_now(build):
    model = build()
    embedding, is_tied = model.model.embed_tokens.weight, not model.config.tie_word_embeddings
    model.lm_head.weight = embedding if is_tied else torch.nn.Parameter(torch.randn_like(embedding))
    with Publisher("stream", cast=None) as publisher:
        publisher.publish(model)
    pulse_cli.pull("stream", "dest")
    assert json.loads(Path("dest/config.json").read_text())["tie_word_embeddings"] == is_tied
    assert logits(AutoModelForCausalLM.from_pretrained("dest")) == logits(model)


def test_shared_layers_that_no_loader_would_share_again_are_refused():
    model, served = tiny_llama(), tiny_llama(1)
    for each in (model, served):
        each.model.layers[1].mlp = each.model.layers[0].mlp
    with Publisher("stream", cast=None) as publisher:
        with pytest.raises(InputError, match=r"layers\.0\.mlp.* and .*layers\.1\.mlp.* are one tensor"):
            publisher.publish(model)
        publisher.publish(model.state_dict())
    Subscriber("stream").sync(served)
    assert logits(served) == logits(model)


def test_the_config_follows_resized_embeddings_and_an_idle_keep_is_told(caplog):
    trainer = tiny_llama(dtype=torch.bfloat16)
    with Publisher("stream", keep="typo") as publisher:
        publisher.publish(trainer)
        trainer.resize_token_embeddings(320, mean_resizing=False)
        publisher.publish(trainer)
    pulse_cli.pull("stream", "dest")
    assert logits(AutoModelForCausalLM.from_pretrained("dest")) == logits(trainer)
    assert "keep='typo' matches no tensor" in caplog.text


def test_the_state_dict_of_a_mixture_of_experts_takes_the_saved_names():
    with Publisher("stream") as publisher:
        publisher.publish(trainer := tiny_moe(dtype=torch.bfloat16))
    state = tiny_moe(1, torch.bfloat16).state_dict()
    part = {name: value for name, value in state.items() if ".layers.1." in name}
    for served in (part, state):
        Subscriber("stream").sync(served)
        assert bits(served).items() <= bits(trainer).items()
