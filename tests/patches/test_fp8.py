"""The FP8 view of files. tests/torch/test_fp8_models.py gives it to transformers."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import pulse_cli
from pulse_cli import InputError, WrongBaseError
from pulse_cli.formats import manifest
from pulse_cli.kernels.choice import available
from tests.support.cli import pulse
from tests.support.models import bits

LAYER = "model.layers.0."
UP, GATE, DOWN = (f"{LAYER}mlp.{name}_proj.weight" for name in ("up", "gate", "down"))


def weights(shapes, step=0, dtype=torch.bfloat16):
    """Simulated steps."""
    generator = torch.Generator().manual_seed(0)
    state = {name: torch.randn(shape, generator=generator) / 50 for name, shape in shapes.items()}
    for _ in range(step):
        state = {name: value + 1e-5 * torch.randn(value.shape, generator=generator) for name, value in state.items()}
    return {name: value.to(dtype) for name, value in state.items()}


def save(folder, state, config=b'{"dtype": "float32"}'):
    Path(folder).mkdir()
    save_file(state, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_bytes(config)
    return folder


def view(folder, **options):
    pulse_cli.push(folder, f"{folder}-stream", allow_nan=True, cast="fp8", **options)
    pulse_cli.pull(f"{folder}-stream", f"{folder}-fp8")
    state = {name: v for file in Path(f"{folder}-fp8").glob("*.safetensors") for name, v in load_file(file).items()}
    return state, json.loads(Path(f"{folder}-fp8/config.json").read_text())


def quantised_names(state):
    return {name for name, value in state.items() if value.dtype == torch.float8_e4m3fn}


def by_transformers(name, matrix):
    """Its quantiser takes only whole tiles, and zeros change no scale."""
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -columns % 128, 0, -rows % 128))
    result = Fp8Quantize(SimpleNamespace(quantization_config=FineGrainedFP8Config())).convert({name: padded})
    return result | {name: result[name][:rows, :columns]}


@pytest.mark.parametrize("kernel", available())
def test_the_bytes_are_those_of_transformers_quantiser(kernel, monkeypatch):
    monkeypatch.setenv("PULSE_KERNEL", kernel)
    state = weights({UP: (1700, 1300), GATE: (128, 256), DOWN: (5, 3)}, dtype=torch.float32)  # blocks end within rows
    state[GATE][:, :128] = 0
    expected = {k: v for name, value in state.items() for k, v in by_transformers(name, value.bfloat16()).items()}
    assert bits(view(save("save", state))[0]) == bits(expected)
    save_file({name: value.contiguous() for name, value in expected.items()}, "expected")
    assert Path("save-fp8/model.safetensors").read_bytes() == Path("expected").read_bytes()


def test_what_is_not_finite_becomes_nan_and_spoils_no_neighbour():
    state = weights({UP: (128, 128)})
    state[UP][0, :3] = 0
    expected = by_transformers(UP, state[UP])
    state[UP][0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    got = view(save("save", state))[0]
    assert got[UP][0, :3].float().isnan().all()
    got[UP].view(torch.uint8)[0, :3] = 0
    assert bits(got) == bits(expected)


def test_only_known_projections_are_quantised_and_the_config_lists_the_rest():
    attention, experts = LAYER + "self_attn.", "model.layers.1.mlp.experts"
    quantised = [UP, GATE, attention + "o_proj.weight", f"{LAYER}mlp.experts.0.w2.weight"]
    listed = ["model.embed_tokens", LAYER + "mlp.gate", LAYER + "attn.c_proj", "model.visual.layers.0.mlp.fc1"]
    listed += [attention + "q_proj", attention + "k_proj", LAYER + "mlp.down_proj"]
    others = [f"{experts}.0.up_proj.weight", f"{experts}.1.down_proj.weight", LAYER + "mlp.A_log"]
    shapes = dict.fromkeys([*quantised, *(name + ".weight" for name in listed), *others], (128, 128))
    shapes |= {"model.norm.weight": (128,), attention + "o_proj.bias": (128,), DOWN: (192, 128)}
    state, config = view(save("save", weights(shapes)), keep=["*.q_proj.*", f"{experts}.0.*"])
    assert quantised_names(state) == set(quantised)
    assert state.keys() == {*shapes, *(name + "_scale_inv" for name in quantised)}
    assert config["quantization_config"] == {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": sorted([*listed, experts, "lm_head", "model.visual"]),
    }


@pytest.mark.parametrize(("cast", "total"), [("bf16", 4 * 128 * 256), ("fp8", 2 * (128 * 256 + 8))])
@pytest.mark.parametrize("stated", ["1", '"1"', "2.6e5"])
def test_the_index_is_true_of_the_view(cast, total, stated):
    Path("save").mkdir()
    shards = {UP: "a.safetensors", DOWN: "b.safetensors"}
    for name, shard in shards.items():
        save_file(weights({name: (128, 256)}, dtype=torch.float32), f"save/{shard}")
    text = f'{{"metadata": {{"total_size": {stated}}}, "weight_map": {json.dumps(shards)}}}'
    Path("save/model.safetensors.index.json").write_text(text)
    pulse_cli.push("save", "stream", cast=cast)
    pulse_cli.pull("stream", "dest")
    index = json.loads(Path("dest/model.safetensors.index.json").read_text())
    assert int(index["metadata"]["total_size"]) == total
    assert index["weight_map"] == {name: shard for shard in shards.values() for name in load_file(f"dest/{shard}")}


@pytest.mark.parametrize(
    ("state", "config", "cause"),
    [
        (weights({"transformer.h.0.attn.c_attn.weight": (8, 8)}), b"{}", "none of its tensors"),
        (weights({"transformer.h.0.mlp.dense_h_to_4h.weight": (8, 8)}), b"{}", "none of its tensors"),
        (weights({LAYER + "shared_transf.mlp.up_proj.weight": (8, 8)}), b"{}", "none of its tensors"),
        (weights({"model.H_module.layers.0.mlp.down_proj.weight": (8, 8)}), b"{}", "none of its tensors"),
        (weights({UP: (8, 8)}, dtype=torch.float16), b"{}", f"{UP} is F16"),
        (weights({UP: (8, 8)}, dtype=torch.float8_e4m3fn), b"{}", "quantised already"),
        (weights({UP: (8, 8)}) | {"a.qweight": torch.ones(8, dtype=torch.int32)}, b"{}", "a.qweight is quantised"),
        (weights({UP: (192, 8)}), b"{}", "all its projections stay"),
        (weights({UP: (8, 8)}), b'{"quantization_config": {"bits": 4}}', "has a quantization_config"),
        (weights({UP: (8, 8)}), b"[", "config.json is malformed"),
    ],
)
def test_what_has_no_view_is_refused_by_name(state, config, cause):
    with pytest.raises(InputError, match=cause):
        pulse_cli.push(save("save", state, config), "stream", cast="fp8")


@pytest.mark.parametrize("name", ["mlp.experts.down_proj", "block_sparse_moe.input_linear.weight"])
def test_fused_experts_can_be_kept_as_the_refusal_says(name):
    with pytest.raises(InputError, match="all the experts") as refusal:
        view(save("save", weights({UP: (8, 8), LAYER + name: (2, 8, 8)})))
    got, config = view("save", keep=refusal.value.hint.split("'")[1])
    assert quantised_names(got) == {UP}
    assert f"{LAYER}{name.split('.')[0]}.experts" in config["quantization_config"]["modules_to_not_convert"]


def test_pickles_are_refused():
    torch.save(weights({UP: (8, 8)}), "model.bin")
    with pytest.raises(InputError, match="only safetensors"):
        pulse_cli.push("model.bin", "other", cast="fp8", training_state=True)


@pytest.fixture
def steps():
    shapes = {UP: (256, 128), DOWN: (128, 256), "lm_head.weight": (9, 128)}
    for step in range(3):
        save(f"fp32-{step}", weights(shapes, step, torch.float32))
    save("bf16-0", weights(shapes))
    view("fp32-0")
    return [bits(view(f"fp32-{step}")[0]) for step in (1, 2)]


def test_a_patch_applies_to_the_view_and_to_the_weights_behind_it(steps):
    pulse("diff", "fp32-0", "fp32-1", "-o", "1.pulse", "--cast", "fp8")
    info = pulse_cli.diff("fp32-1-fp8", "fp32-2", "2.pulse", cast="fp8")
    assert (info.format, any(tensor.is_new for tensor in info.tensors)) == (1, False)
    for base in ("fp32-0", "bf16-0", "fp32-0-fp8", "fp32-1"):
        pulse_cli.apply(base, ["1.pulse", "2.pulse"], "out", force=True)
        assert bits(load_file("out/model.safetensors")) == steps[1]
    for base in ("bf16-0", "fp32-0-fp8"):  # FP32 masters are never overwritten
        shutil.copytree(base, f"{base}-copy")
        pulse_cli.apply(f"{base}-copy", "1.pulse", in_place=True)
        assert bits(load_file(f"{base}-copy/model.safetensors")) == steps[0]
    with pytest.raises(WrongBaseError):
        pulse_cli.apply("fp32-2", "1.pulse", "wrong")


@pytest.mark.parametrize("recorded", [None, "fp8-of-the-future"])
def test_apply_guesses_no_view(steps, recorded, monkeypatch):
    assert recorded != manifest.FP8_VIEW
    monkeypatch.setattr("pulse_cli.checkpoints.casting.FP8_VIEW", recorded)
    pulse_cli.diff("fp32-0", "fp32-1", "1.pulse", cast="fp8")
    with pytest.raises(WrongBaseError):
        pulse_cli.apply("bf16-0", "1.pulse", "out")
    pulse_cli.apply("fp32-0-fp8", "1.pulse", "out")
    assert bits(load_file("out/model.safetensors")) == steps[0]


def test_stats_takes_the_view(steps):
    pushed = pulse_cli.push("fp32-1", "fp32-0-stream", cast="fp8")
    assert pulse_cli.stats(["fp32-0", "fp32-1"], cast="fp8").steps[0].patch_bytes == pushed.patch_bytes


ROUTER = {LAYER + "mlp.gate.weight": (4, 4), LAYER + "mlp.gate.e_score_correction_bias": (4,)}


@pytest.mark.parametrize(
    ("shapes", "dtype", "options", "note"),
    [
        ({UP: (4, 4)}, torch.bfloat16, {"cast": "bf16"}, "cast='bf16' does nothing"),
        ({UP: (4, 4)}, torch.float32, {"cast": "bf16", "keep": "typo"}, "keep='typo' matches no tensor"),
        ({UP: (128, 128), "norm": (4,)}, torch.bfloat16, {"cast": "fp8", "keep": "norm"}, "keep='norm' does nothing"),
        ({UP: (128, 64)}, torch.bfloat16, {"cast": "fp8"}, "do not fill their tiles"),
        (ROUTER | {UP: (128, 128)}, torch.float32, {"cast": "fp8"}, None),
    ],
)
def test_each_note_is_given_once(shapes, dtype, options, note, caplog):
    folders = [save(f"step-{step}", weights(shapes, step, dtype)) for step in range(2)]
    for command in (lambda: pulse_cli.diff(*folders, "p", **options), lambda: pulse_cli.stats(folders, **options)):
        caplog.clear()
        command()
        assert [note in message for message in caplog.messages] == ([True] if note else [])


def test_a_cast_of_a_stream_or_of_the_view_itself_says_that_it_does_nothing(steps, caplog):
    pulse_cli.push("fp32-1", "fp32-0-stream", cast="fp8")
    assert not pulse_cli.push("fp32-1-fp8", "fp32-0-stream", cast="fp8").pushed
    pulse_cli.stats("fp32-0-stream", cast="fp8")
    assert ["do nothing" in message or "does nothing" in message for message in caplog.messages] == [True, True]
