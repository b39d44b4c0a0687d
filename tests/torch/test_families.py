"""For every architecture of transformers, a Publisher sends what `save_pretrained` saves, and casts as `push` does.

A fixed set of over 100 is always tried. PULSE_ALL_FAMILIES=1 adds the others.
"""

import copy
import os

import pytest
import torch

import pulse_cli
from pulse_cli import InputError
from pulse_cli.torch import Publisher, Subscriber
from tests.support.families import FAMILIES, DoesNotBuild, scrambled, tiny
from tests.support.models import aligned_forward, bits, saved_bits, tiny_llama

pytest.importorskip("transformers", "5.27")

NO_PLAIN_SLICES = """
    ergo hrm_text inkling2 inkling2_text inkling2_loop inkling2_loop_text inkling_text lara_mini param2moe
    sarvam_moe ernie4_5_vl_moe kimi_k25 mistral_large4 molmo2 molmo3 nemotron_h_omni ovis2_5 qianfan_ocr step3p7
    unlimited_ocr
"""
WITH_FP32_TENSORS = "deepseek_v3 glm4_moe gpt_oss olmo_hybrid zamba zaya"
OTHERS = """
    afmoe apertus arcee aria_text axk1 bart bert bloom cohere2 deepseek_v2 deepseek_v32 deepseek_v4 ernie4_5_moe
    falcon falcon_mamba gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm4 glm4v_moe gpt2 gpt_bigcode gpt_neox
    gptj granite granitemoe granitemoehybrid hunyuan_v1_moe idefics3 internvl jamba lfm2_moe llama llama4
    llama4-causal llama4_text llava mamba mamba2 marian minimax_m2 mistral mistral3 mixtral mllama-causal nemotron_h
    olmo2 olmo3 olmoe opt paligemma phi phi3 phimoe qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5-causal
    qwen3_5_moe qwen3_5_moe-causal qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4_moe-causal smollm3 starcoder2
    video_llava vipllava
"""
FIXED = f"{NO_PLAIN_SLICES} {WITH_FP32_TENSORS} {OTHERS}".split()
REST = [family for family in FAMILIES if family not in FIXED]


def logits(model):
    tokens = torch.arange(3, 11)[None]
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    torch.manual_seed(0)
    values = aligned_forward(model, input_ids=tokens, use_cache=False, **more).logits
    assert values.isfinite().any()
    return bits({"logits": values})


def published(publisher, model, url):
    density = publisher.publish(model).result().density
    pulse_cli.pull(url, f"pulled-{url}", threads=1)
    return density, saved_bits(f"pulled-{url}")


def saved(model):
    model.save_pretrained("saved")
    return saved_bits("saved")


def differing(first, second):
    return sorted(name for name in first.keys() | second.keys() if first.get(name) != second.get(name))


def held(model, like):
    """The bits of the tensors that a model saves, in the dtypes of another."""
    dtypes = {name: value.dtype for name, value in like.state_dict().items()}
    names = dtypes.keys() - set(model._keys_to_ignore_on_save or ())
    return bits({name: value.to(dtypes[name]) for name, value in model.state_dict().items() if name in names})


def as_saved(value, dtype):
    held_dtype, shape, data = value
    if held_dtype == dtype:
        return value
    return dtype, shape, bits({"": torch.frombuffer(bytearray(data), dtype=held_dtype).to(dtype)})[""]


def check_two_versions(url, trainer, served, **options):
    """`served` has the dtypes that must be sent."""
    dtypes = {name: dtype for name, (dtype, _, _) in saved(served).items()} if options["cast"] else {}
    with Publisher(url, threads=1, **options) as publisher, Subscriber(url, threads=1) as subscriber:
        for _ in range(2):
            density, sent = published(publisher, scrambled(trainer, 0.02), url)
            expected = {name: as_saved(value, dtypes.get(name, value[0])) for name, value in saved(trainer).items()}
            assert not differing(sent, expected)
            subscriber.sync(served)
            assert not differing(held(served, served), held(trainer, served))
    assert 0 < density < 0.1


def check_the_save_is_cast_alike(url):
    assert (
        pulse_cli.push("saved", "pushed", cast="bf16", threads=1).digest == pulse_cli.pull(url, f"pulled-{url}").digest
    )


def check(trainer, has_logits):
    served = scrambled(copy.deepcopy(trainer))
    check_two_versions("exact", trainer, served, cast=None)
    loaded = type(trainer).from_pretrained("pulled-exact")
    if has_logits:
        assert logits(served) == logits(trainer)
        assert logits(loaded) == logits(trainer)
    half = type(trainer).from_pretrained("pulled-exact", dtype=torch.bfloat16)
    check_two_versions("cast", loaded, half, cast="bf16")
    check_the_save_is_cast_alike("cast")
    torch.save({"state_dict": {f"policy.{name}": value for name, value in loaded.state_dict().items()}}, "held.ckpt")
    assert (
        pulse_cli.export("held.ckpt", "view", cast="bf16", files="saved").digest
        == pulse_cli.log("cast").versions[-1].digest
    )


@pytest.mark.parametrize("family", FIXED)
def test_a_family_is_published_as_it_is_saved(family):
    check(tiny(family), has_logits=True)


@pytest.mark.parametrize("family", REST if os.environ.get("PULSE_ALL_FAMILIES") else [])
def test_any_other_family_is_published_as_it_is_saved(family):
    try:
        trainer = tiny(family)
    except DoesNotBuild as error:
        pytest.skip(f"it does not build: {str(error)[:100]}")
    try:
        logits(trainer)
    except Exception as error:  # it needs an image, or its shrunk sizes do not fit together
        check(trainer, has_logits=False)
        pytest.skip(f"its tensors pass, but it gives no logits: {str(error)[:100]}")
    check(trainer, has_logits=True)


@pytest.mark.parametrize("family", ["afmoe", "deepseek_v4", "gpt_oss", "llama", "longcat_flash"])
def test_a_save_is_cast_alike_where_the_trainer_holds_a_part_in_half_precision(family):
    trainer = tiny(family)
    trainer.get_input_embeddings().bfloat16()
    with Publisher("cast", threads=1) as publisher:
        publisher.publish(trainer)
    trainer.save_pretrained("saved")
    check_the_save_is_cast_alike("cast")


@pytest.mark.parametrize("family", ["inkling2_text", "jamba"])
def test_the_compared_logits_depend_on_the_weights_and_not_on_their_addresses(family):
    model = tiny(family)
    moved = copy.deepcopy(model)
    for weight in moved.parameters():
        weight.data = torch.empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight.data)
    assert logits(moved) == logits(model)
    assert logits(scrambled(moved, 0.02)) != logits(model)


def llama_that_saves_its_norm(operation):
    from transformers.core_model_loading import ConversionOps, WeightConverter

    class Operation(ConversionOps):
        reverse_op = property(lambda self: self)

        def convert(self, tensors, target_patterns, **_):
            ((value,),) = tensors.values()
            return {target_patterns[0]: operation(value)}

    model = tiny_llama()
    model._weight_conversions = [WeightConverter("model.saved.weight", "model.norm.weight", [Operation()])]
    return model


def test_a_conversion_that_depends_on_the_values_is_refused_by_name():
    model = llama_that_saves_its_norm(lambda value: value[value > 0])
    with Publisher("stream") as publisher, pytest.raises(InputError, match="how LlamaForCausalLM is saved"):
        publisher.publish(model)


@pytest.mark.parametrize("operation", [torch.exp, torch.neg, lambda value: value + 1, lambda value: value[::2]])
def test_a_conversion_that_computes_is_published_but_not_loaded(operation):
    trainer, served = scrambled(llama_that_saves_its_norm(operation)), llama_that_saves_its_norm(operation)
    before = bits(served)
    with Publisher("stream", cast=None) as publisher, Subscriber("stream") as subscriber:
        assert (
            published(publisher, trainer, "stream")[1]["model.saved.weight"][2]
            == bits({"": operation(trainer.model.norm.weight)})[""]
        )
        with pytest.raises(InputError, match="cannot load this model in place"):
            subscriber.sync(served)
    assert bits(served) == before
