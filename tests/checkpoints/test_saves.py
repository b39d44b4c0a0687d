"""A save is whole, or it is not published."""

import contextlib
import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import pulse_cli
from pulse_cli import InputError
from pulse_cli.formats import torch_zip
from tests.support.files import contents, round_trip
from tests.support.launcher import shared_launcher

INDEX = "model.safetensors.index.json"
WEIGHTS = {"a.weight": torch.ones(8, 8), "norm.weight": torch.ones(8)}
HOLLOW = WEIGHTS | {"a.weight": torch.ones(0)}
SKELETON = "global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    with contextlib.chdir(root):
        shared_launcher().run([f"tests.checkpoints.sharded_saves {rank}" for rank in range(2)])
    return root


def saved(files, folder="save"):
    for name, content in ({"config.json": "{}"} | files).items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        else:
            (save_file if name.endswith(".safetensors") else torch.save)(content, path)
    return Path(folder)


def index(**homes):
    return json.dumps({"weight_map": homes})


def assert_refused(folder, cause):
    with pytest.raises(InputError, match=cause) as raised:
        pulse_cli.push(folder, "stream")
    assert "allow_missing" in raised.value.hint
    assert not Path("stream").exists()
    assert pulse_cli.push(folder, "stream", allow_missing=True).pushed


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "holds no weights"),
        ({"training_args.bin": {"lr": 1}}, "holds no weights"),
        ({"model.safetensors": {}}, "holds no weights"),
        ({".tmp2UWQW8": "x" * 100_000}, "holds no weights"),
        ({"runs/events.out.tfevents.17.host": "x" * 100_000, "log.jsonl": "x" * 100_000}, "holds no weights"),
        ({"pytorch_model.bin": {}}, "holds no weights"),
        ({"pytorch_model.bin": ""}, "is an empty file"),
        ({"model.safetensors": {"w": torch.ones(0, 4)}}, "tensors are empty"),
        ({"model.safetensors": HOLLOW}, "empty tensors .* first a.weight"),
        ({"pytorch_model.bin": HOLLOW}, "empty tensors .* first a.weight"),
        ({SKELETON: {"module": HOLLOW}}, "ZeRO-3"),
        ({"model-00001-of-000002.safetensors": WEIGHTS}, "missing: model-00002-of-000002"),
        ({"model-2-of-2.safetensors": WEIGHTS}, "missing: model-1-of-2"),
        ({"model-00001-of-00002.fp16.safetensors": WEIGHTS}, "missing: model-00002"),
        ({"pytorch_model_00002-of-00002.bin": WEIGHTS}, "missing: pytorch_model_00001"),
        ({"actor/model_world_size_2_rank_0.pt": WEIGHTS}, "missing: actor/model_world_size_2_rank_1.pt"),
        ({"consolidated.01.pth": WEIGHTS}, "missing: consolidated.00.pth"),
        ({f"mp_rank_0{rank}/model_optim_rng.pt": WEIGHTS for rank in (0, 2)}, "missing: mp_rank_01/"),
        ({"a.safetensors": WEIGHTS, "b.safetensors.part": "half"}, "download .* not finished"),
        ({"a.safetensors": WEIGHTS, "a.safetensors.aria2": "state"}, "download .* not finished"),
        ({"a.safetensors": WEIGHTS, INDEX: index(lost="a.safetensors")}, "shards lack.* first lost"),
        ({"a.safetensors": WEIGHTS, INDEX: '{\n"weight_map": {"w": "a.safetensors",}}'}, "line 2, column 3[67]"),
        ({"m-00001-of-00001.safetensors": WEIGHTS, INDEX: index(w="m-00001-of-00002.safetensors")}, "earlier save"),
    ],
)
def test_a_save_that_lacks_something_is_refused_with_the_cause(files, cause):
    assert_refused(saved(files), cause)


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": WEIGHTS | {"a.g_idx": torch.ones(0)}, "page-1-of-3.png": "picture"},
        {"model.safetensors": WEIGHTS, SKELETON: {"module": HOLLOW}},
        {"lora_rank_16.safetensors": WEIGHTS},
        {"step_rank_4.pt": WEIGHTS, "consolidated.500.pth": WEIGHTS},
        {"epoch_3_of_10.pt": WEIGHTS, "model-fold-2-of-5.safetensors": WEIGHTS},
        {"a.safetensors": WEIGHTS, INDEX: index(**dict.fromkeys([*WEIGHTS, "bert.position_ids"], "a.safetensors"))},
        {f"model-{number}-of-10.safetensors": WEIGHTS for number in range(1, 11)},
        {f"model-0000{number}-of-00002.safetensors": WEIGHTS for number in range(3)},
        {"a.safetensors": WEIGHTS, INDEX: index(**dict.fromkeys([*WEIGHTS, "lm_head.weight"], "a.safetensors"))},
        {"model.onnx": "x" * 100_000},
        {"scheduler/scheduler_config.json": "{}", "unet/diffusion_pytorch_model.bin": WEIGHTS},
    ],
)
def test_ordinary_saves_go_through_whole(files):
    pulse_cli.push(saved(files), "stream")
    pulse_cli.pull("stream", "model")
    assert contents("model") == contents("save")


def test_one_shard_alone_is_refused_but_a_glob_may_choose_it():
    folder = saved({f"model_world_size_2_rank_{rank}.pt": WEIGHTS for rank in range(2)})
    assert pulse_cli.push(folder, "chosen", include="*rank_0.pt").pushed
    assert_refused(folder / "model_world_size_2_rank_0.pt", "missing: model_world_size_2_rank_1.pt")


def test_no_hint_names_an_option_that_the_command_lacks():
    with pytest.raises(InputError, match="is missing") as raised:
        pulse_cli.loco_init(saved({"model-1-of-2.safetensors": WEIGHTS}), "run", trainers=["a"])
    assert "allow" not in raised.value.hint


def test_a_watcher_may_allow_missing_parts():
    saved({"model-1-of-2.safetensors": WEIGHTS}, "run/step-7")
    assert next(pulse_cli.watch("run", "stream", settle=0, interval=0.01, allow_missing=True)).step == 7


@pytest.mark.parametrize(
    ("kind", "spoil", "cause"),
    [
        ("verl-0", lambda save: (save / "model_world_size_2_rank_1.pt").unlink(), "missing: .*rank_1"),
        ("distcp", lambda save: (save / ".metadata").unlink(), "no .metadata"),
        ("distcp", lambda save: (save / ".metadata").write_bytes(b"\x80\x04"), "cut off"),
        ("distcp", lambda save: (save / "__1_0.distcp").unlink(), "missing: __1_0.distcp"),
        ("hf", lambda save: min(save.glob("shard-*")).unlink(), "a slice of 0.* is missing"),
    ],
)
def test_what_real_ranks_save_needs_all_of_them(sharded, kind, spoil, cause):
    save = Path(shutil.copytree(sharded / kind, "save"))
    assert pulse_cli.push(save, "whole").pushed
    spoil(save)
    with pytest.raises(InputError, match=cause):
        pulse_cli.diff(sharded / kind, save, "patch")
    assert_refused(save, cause)


def test_dtensors_are_read_as_tensors(sharded):
    info = round_trip(sharded / "verl-0", sharded / "verl-1")
    assert {tensor.name for tensor in info.tensors} == {f"{n}.{leaf}" for n in range(3) for leaf in ("weight", "bias")}
    assert [(t.name, t.dtype) for t in info.tensors if t.changed] == [("0.weight", "BF16")] * 2
    assert info.changed == 401 * 4


def test_what_was_made_of_opaque_dtensors_applies_and_goes_on(sharded, monkeypatch, caplog):
    with monkeypatch.context() as released:
        released.setattr(torch_zip, "_local_tensor", lambda node: None)
        assert not pulse_cli.diff(sharded / "verl-0", sharded / "verl-1", "patch").tensors
        pulse_cli.push(sharded / "verl-0", "stream")
        pulse_cli.pull("stream", "model")
        pulse_cli.push(sharded / "verl-1", "stream")
    pulse_cli.apply(sharded / "verl-0", "patch", "out")
    assert contents("out") == contents(sharded / "verl-1")
    for step in (1, 2, 0):
        pulse_cli.push(sharded / f"verl-{step}", "stream", anchor_every=0)
        pulled = pulse_cli.pull("stream", "model")
        assert (pulled.anchor, contents("model")) == (None, contents(sharded / f"verl-{step}"))
    assert "damaged" not in caplog.text


@pytest.mark.parametrize(
    "strays",
    [
        {"._model.safetensors": "fork", ".DS_Store": "view"},
        {".nfs000000000000123400000001": "old"},
        {".tmp2UWQW8": "what safetensors writes before it renames"},
        {".cache/huggingface/download/model.safetensors.01.incomplete": "half", "notes.txt.part": "half"},
        {INDEX: index(a="model-1-of-2.safetensors", b="model-2-of-2.safetensors"), "model-1-of-2.safetensors": WEIGHTS},
        {"pytorch_model.bin.index.json": index(a="pytorch_model-00001-of-00001.bin")},
    ],
)
def test_leftovers_and_stale_indexes_stay_behind_with_a_note(strays, caplog):
    caplog.set_level(logging.INFO, "pulse")
    pulse_cli.push(saved({"model.safetensors": WEIGHTS} | strays), "stream")
    pulse_cli.pull("stream", "model")
    assert set(contents("model")) == {"config.json", "model.safetensors"}
    assert all(name.partition("/")[0] in caplog.text for name in strays)


def test_a_patch_that_was_coded_against_a_leftover_still_applies(monkeypatch):
    base, target = (saved({"a.safetensors": WEIGHTS, ".DS_Store": "x" * 70_000 + name}, name) for name in "ab")
    with monkeypatch.context() as released:
        released.setattr("pulse_cli.checkpoints.reading.is_leftover", lambda path: False)
        pulse_cli.diff(base, target, "patch", allow_files="*")
    pulse_cli.apply(base, "patch", "out")
    assert contents("out") == contents(target)


@pytest.mark.parametrize("name", ["policy/optimizer_state.pt", "distrib_optim.pt", "adam.pt"])
def test_optimizer_state_is_known_by_its_file_or_its_tensors(name):
    parameter = torch.ones(4, requires_grad=True)
    parameter.grad, optimizer = torch.ones(4), torch.optim.AdamW([parameter])
    optimizer.step()
    folder = saved({"model.safetensors": WEIGHTS, name: optimizer.state_dict()})
    assert pulse_cli.push(folder, "stream", cast="bf16").left_out == [name]
    assert pulse_cli.push(folder, "stream", cast="bf16", training_state=True).left_out == []


def test_notes_name_the_real_cause_and_no_cast_that_would_be_refused():
    for name in "ab":
        state = {"state": {0: {"exp_avg": torch.randn(50_000)}}}
        torch.save({"state_dict": WEIGHTS, "optimizer_states": [state]}, f"{name}.ckpt")
        torch.save({"w": torch.randn(50_000)}, f"{name}.pt")
    (inside,), (dense,) = round_trip("a.ckpt", "b.ckpt").notes, round_trip("a.pt", "b.pt").notes
    assert inside.startswith("optimizer state is")
    assert dense.startswith("FP32")
    assert "cast" not in inside + dense


@pytest.mark.parametrize(
    ("old", "new"),
    [("model.", "model.language_model."), ("model.", ""), ("model.", "base.0.model."), (".mlp.", ".ffn.")],
)
def test_renamed_tensors_cost_nothing(old, new):
    names = [f"model.layers.{layer}.mlp.{part}.weight" for layer in range(12) for part in ("up", "down")]
    tensors = {name: torch.randn(30, 30).bfloat16() for name in names}
    save_file(tensors, "a.safetensors")
    save_file({name.replace(old, new): values for name, values in tensors.items()}, "b.safetensors")
    assert round_trip("a.safetensors", "b.safetensors").changed == 0


def test_a_new_layer_is_not_taken_for_a_renamed_one():
    save_file(old := {"layers.0.weight": torch.randn(90, 90)}, "a.safetensors")
    save_file(old | {"layers.1.weight": torch.randn(90, 90)}, "b.safetensors")
    assert [tensor.is_new for tensor in round_trip("a.safetensors", "b.safetensors").tensors] == [False, True]


def test_changed_bytes_outside_tensors_are_never_called_unchanged():
    alone = [saved({"model.onnx": "x" * 90_000 + name * 10_000}, name) for name in "ab"]
    assert round_trip(*alone).density == 0.1
    beside = [saved({"model.safetensors": WEIGHTS}, name) for name in "ab"]
    assert round_trip(*beside).notes == ["10,000 bytes changed outside any tensor, in model.onnx"]
