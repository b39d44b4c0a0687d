"""What a cast leaves in FP32 with no model to ask. tests/torch/test_families.py compares that with the models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import pulse_cli
from pulse_cli import InputError
from pulse_cli.formats import limits
from pulse_cli.torch import Publisher, Subscriber
from tests.support.families import tiny
from tests.support.models import bits, capturing

LAYER = "model.layers.0."
UP, ROUTER, BIAS = LAYER + "mlp.up_proj.weight", LAYER + "mlp.gate.weight", LAYER + "mlp.gate.e_score_correction_bias"
A_LOG, SCALE, NORM = LAYER + "mixer.A_log", LAYER + "self_attn.k_scale", "model.norm.weight"
DEEPSEEK = {"model_type": "deepseek_v3", "dtype": "float32"}


def state(seed=0, names=(UP, ROUTER, BIAS, A_LOG, SCALE, NORM)):
    torch.manual_seed(seed)
    return {name: torch.randn(128, 128) if name in (UP, ROUTER) else torch.randn(8) for name in names}


def save(folder, tensors, config=None):
    Path(folder).mkdir(parents=True)
    save_file(tensors, f"{folder}/model.safetensors")
    if config is not None:
        Path(folder, "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
    return folder


def view(tensors, spared):
    return {name: value if name in spared else value.bfloat16() for name, value in tensors.items()}


def saved_bits(folder):
    return bits(load_file(f"{folder}/model.safetensors"))


def pulled(url):
    pulse_cli.pull(url, f"{url}-pulled")
    return saved_bits(f"{url}-pulled")


@pytest.mark.parametrize(
    ("config", "spared"),
    [
        (None, {ROUTER, BIAS, A_LOG, SCALE}),
        (b"[", {ROUTER, BIAS, A_LOG, SCALE}),
        ({"model_type": ["deepseek_v3"]}, {ROUTER, BIAS, A_LOG, SCALE}),
        ({"model_type": "of_the_future"}, {ROUTER, BIAS, A_LOG, SCALE}),
        (DEEPSEEK, {ROUTER, BIAS, SCALE}),
        (b"\xef\xbb\xbf" + json.dumps(DEEPSEEK).encode(), {ROUTER, BIAS, SCALE}),
        ({"model_type": "a_wrapper", "text_config": DEEPSEEK}, {ROUTER, BIAS, SCALE}),
        ({"model_type": "qwen3_5_text"}, {SCALE}),
        ({"model_type": "deepseek_v4"}, {BIAS, SCALE, NORM}),
    ],
)
def test_the_config_says_what_is_spared(config, spared, caplog):
    pulse_cli.push(save("save", state(), config), "stream", cast="bf16")
    assert pulled("stream") == bits(view(state(), spared))
    assert not caplog.messages


@pytest.mark.parametrize(("config", "spared"), [(None, {ROUTER}), ({"model_type": "qwen3_moe"}, set())])
def test_a_router_without_a_bias_is_spared_only_if_nothing_names_its_model(config, spared):
    tensors = state(names=[UP, ROUTER])
    pulse_cli.push(save("save", tensors, config), "stream", cast="bf16")
    assert pulled("stream") == bits(view(tensors, spared))


def test_each_folder_goes_by_its_own_config():
    save("save", state(), DEEPSEEK)
    save("save/draft", state(), {"model_type": "mamba"})
    pulse_cli.push("save", "stream", cast="bf16")
    pulse_cli.pull("stream", "dest")
    assert saved_bits("dest") == bits(view(state(), {ROUTER, BIAS, SCALE}))
    assert saved_bits("dest/draft") == bits(view(state(), {SCALE}))


@pytest.mark.parametrize("cast", ["bf16", "fp8"])
def test_push_diff_stats_and_a_state_dict_agree(cast):
    for step in range(2):
        pushed = pulse_cli.push(save(f"step-{step}", state(step)), "stream", cast=cast)
    with Publisher("from-memory", cast=cast) as publisher:
        assert publisher.publish(state(1)).result().digest == pushed.digest
    pulse_cli.diff("step-0", "step-1", "patch", cast=cast)
    pulse_cli.apply("step-0", "patch", "out")
    assert saved_bits("out") == pulled("stream")
    assert saved_bits("out")[BIAS] == bits(state(1))[BIAS]
    assert pulse_cli.stats(["step-0", "step-1"], cast=cast).steps[0].patch_bytes == Path("patch").stat().st_size


def test_a_plain_module_and_a_state_dict_with_a_config_are_spared():
    module = torch.nn.ModuleDict({"gate": torch.nn.Linear(4, 4, bias=False), "up": torch.nn.Linear(4, 4, bias=False)})
    for weights, config, spared in (
        (module, b"", {"gate.weight"}),
        (state(), b'{"model_type": "zamba"}', {A_LOG, SCALE}),
    ):
        captured = capturing(config=config)(weights)
        assert {spec.name for spec in captured if spec.dtype == "F32"} == spared


def test_a_stream_whose_routers_were_rounded_goes_on():
    pulse_cli.push(save("step-0", view(state(), ()), DEEPSEEK), "stream")
    pulled("stream")
    assert pulse_cli.push(save("step-1", state(1), DEEPSEEK), "stream", cast="bf16").patch_bytes
    assert pulled("stream") == bits(view(state(1), {ROUTER, BIAS, SCALE}))


def test_a_patch_whose_routers_were_rounded_applies_to_the_fp32_save():
    pulse_cli.diff(*(save(f"view-{step}", view(state(step), ())) for step in range(2)), "patch")
    pulse_cli.apply(save("save", state()), "patch", "out")
    assert saved_bits("out") == bits(view(state(1), ()))


def test_an_fp32_model_is_a_seed_for_its_cast():
    with Publisher("stream") as publisher, Subscriber("stream") as subscriber:
        publisher.publish(tiny("deepseek_v3")).result()
        assert subscriber.sync(tiny("deepseek_v3")).downloaded_bytes == 0


@pytest.mark.parametrize("trainer_dtype", ["fp32", "bf16"])
def test_a_merge_publishes_the_cast_of_the_global_weights(trainer_dtype):
    initial = view(state(), {BIAS})
    config = DEEPSEEK | {"dtype": "bfloat16"}
    pulse_cli.loco_init(save("initial", initial, config), "run", trainers=["a"], trainer_dtype=trainer_dtype)
    pulse_cli.loco_merge("run", publish="stream")
    widened = {name: value.float() for name, value in initial.items()}
    assert pulled("stream") == bits(view(widened, {ROUTER, BIAS, SCALE}))
    assert json.loads(Path("stream-pulled/config.json").read_text()) == config
    pulse_cli.loco_pull("run", "start", trainer="a")
    assert saved_bits("start") == bits(widened if trainer_dtype == "fp32" else view(initial, ()))


def test_a_cast_imports_neither_torch_nor_transformers():
    save("save", state(), DEEPSEEK)
    program = "import sys, pulse_cli; pulse_cli.push('save', 'stream', cast='fp8'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert {"torch", "transformers", "pulse_cli"}.intersection(modules.split()) == {"pulse_cli"}


@pytest.mark.parametrize(("cast", "dtype"), [("bf16", torch.float32), ("fp8", torch.float32), ("fp8", torch.bfloat16)])
@pytest.mark.parametrize(
    ("name", "limit"), [("config.json", limits.CONFIG_BYTES), ("model.safetensors.index.json", limits.MANIFEST_BYTES)]
)
def test_a_side_file_past_its_limit_is_refused(cast, dtype, name, limit):
    save("save", {UP: torch.ones(128, 128, dtype=dtype)})
    with Path("save", name).open("wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(InputError, match=f"{name} is past the limit"):
        pulse_cli.diff("save", "save", "patch", cast=cast, allow_missing=True)
