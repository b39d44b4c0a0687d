import json
from pathlib import Path

import pytest

from pulse_cli.engines.outlines import Outline
from tests.support.models import tiny_llama

BY_VERSION_4 = {"transformers_version": "4.42.3", "torch_dtype": "float32", "rope_theta": 1e5, "rope_scaling": None}
BY_VERSION_5 = {
    "transformers_version": "5.0.0",
    "dtype": "bfloat16",
    "head_dim": 64,
    "rope_parameters": {"rope_theta": 100000, "rope_type": "default"},
}


def misfits(old, new):
    return Outline({}, new).misfits(Outline({}, old))


def test_the_same_model_saved_by_another_release_or_trainer_fits():
    assert misfits(BY_VERSION_4, BY_VERSION_5) == misfits(BY_VERSION_5, BY_VERSION_4) == []
    assert misfits(BY_VERSION_5, BY_VERSION_5 | {"use_cache": False, "pad_token_id": 2}) == []


@pytest.mark.parametrize(
    ("old", "change", "key"),
    [
        (BY_VERSION_4, {"rope_parameters": {"rope_theta": 5e5}}, "rope_theta"),
        (BY_VERSION_4, {"rope_parameters": {"rope_theta": 1e4}}, "rope_theta"),
        (BY_VERSION_4, {"rope_parameters": {"rope_theta": 1e5, "rope_type": "yarn"}}, "rope_type"),
        (BY_VERSION_4, {"quantization_config": {"quant_method": "fp8"}}, "quantization_config.quant_method"),
        (BY_VERSION_5, {"sliding_window": 128}, "sliding_window"),
        (BY_VERSION_5, {"output_multiplier": 2}, "output_multiplier"),
        (BY_VERSION_5 | {"text_config": {"rms_norm_eps": 1}}, {"text_config": {}}, "text_config.rms_norm_eps"),
    ],
)
def test_a_key_that_changes_the_computation_is_named(old, change, key):
    assert [misfit.split()[0] for misfit in misfits(old, BY_VERSION_5 | change)] == [key]


def test_a_head_may_be_missing_only_if_it_is_tied():
    tiny_llama().save_pretrained("tied")
    tied = Outline.of(Path("tied"))
    with_head = tied.shapes | {"lm_head.weight": (300, 64)}
    untied = json.loads(Path("tied/config.json").read_text()) | {"tie_word_embeddings": False}
    assert tied.misfits(Outline(with_head, tied.config)) == []
    assert Outline(tied.shapes, untied).misfits(Outline(with_head, untied)) == ["lm_head.weight is missing"]
