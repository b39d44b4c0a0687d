import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import pulse_cli
from pulse_cli import InputError
from pulse_cli.inputs import as_model
from pulse_cli.saves import outlines
from pulse_cli.torch import Publisher
from tests.support.cli import pulse, pulse_json
from tests.support.families import tiny
from tests.support.launcher import shared_launcher
from tests.support.models import KINDS, check_is_the_model, logits, nudge, saved_bits, tiny_dense, tiny_llama

BY_RANK = ["rows", "columns", "replicas", "tensor", "fsdp1", "fsdp1-shards"]
WITHOUT_CONFIG = ["distributed-rows", "distributed-tensor", "slices", "accelerate", "accelerate-by-rank"]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("sharded")):
        shared_launcher().run([f"tests.inputs.sharding_ranks {rank}" for rank in range(4)])
    return folder


@pytest.fixture
def verl(saves):
    return shutil.copytree(saves / "dense/rows/global_step_7", Path("ckpt/global_step_7"))


def lightning(path, step, **models):
    state = {f"{prefix}.{name}": value for prefix, one in models.items() for name, value in one.state_dict().items()}
    moments = [{"state": {0: {"exp_avg": torch.ones(3, 3)}}}]
    Path(path).parent.mkdir(exist_ok=True)
    torch.save({"state_dict": state, "global_step": step, "optimizer_states": moments}, path)
    next(iter(models.values())).config.save_pretrained("files")


def published(model, url="stream"):
    with Publisher(url) as publisher:
        return publisher.publish(model).result().digest


@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_sharding_gives_what_a_publisher_sends(saves, kind):
    for way in BY_RANK:
        assert check_is_the_model(saves / kind / way / "global_step_7", saves / kind / "stream").step == 7
    for way in WITHOUT_CONFIG:
        check_is_the_model(saves / kind / way, saves / kind / "stream", files=saves / kind / "files")


@pytest.mark.parametrize("kind", ["lora", "experts"])
def test_a_lora_is_merged_as_a_publisher_merges_it(saves, kind):
    save = shutil.copytree(saves / kind / "rows/global_step_7", Path("save"))
    check_is_the_model(save, saves / kind / "stream")
    (save / "actor/lora_train_meta.json").unlink()
    with pytest.raises(InputError, match="lora_alpha"):
        pulse_cli.export(save, "model")


def test_the_trainers_attention_kernel_is_left_out_of_the_config(verl):
    file = verl / "actor/huggingface/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": "flash_attention_2"}))
    pulse_cli.export(verl, "model")
    assert logits(AutoModelForCausalLM.from_pretrained("model")) == logits(tiny_dense())


def test_a_restart_on_other_ranks_is_the_same_version(saves):
    results = [pulse_cli.push(saves / "moe" / way / "global_step_7", "stream", cast="bf16") for way in BY_RANK]
    assert [result.pushed for result in results] == [True] + [False] * 5


def test_a_dense_save_needs_neither_torch_nor_transformers_and_experts_say_that_they_do(saves):
    def export(kind):
        code = "import sys; sys.modules.update(torch=None, transformers=None); import pulse_cli.__main__"
        save = saves / kind / "rows/global_step_7"
        return subprocess.run([sys.executable, "-c", code, "export", save, "-o", kind], capture_output=True, text=True)

    assert export("tied").returncode == 0
    assert logits(AutoModelForCausalLM.from_pretrained("tied")) == logits(tiny_llama())
    assert not [path for path in Path("tied").iterdir() if path.is_symlink() or path.name.startswith(".")]
    assert (refused := export("moe")).returncode == 2
    assert "transformers" in refused.stderr


@pytest.mark.parametrize("kind", outlines._DECODERS)
def test_the_table_of_dense_models_says_what_transformers_does(kind):
    model = tiny(kind)
    config = json.loads(model.config.to_json_string())
    if "tie_word_embeddings" in config and type(model.config)().tie_word_embeddings == config["tie_word_embeddings"]:
        del config["tie_word_embeddings"]
    outline = outlines.decoder_outline(config, 100)
    model.save_pretrained("saved")
    assert outline.architecture == type(model).__name__
    assert outline.shapes == {name: value.shape for name, value in model.state_dict().items()}
    assert outline.shapes.keys() - outline.ties.keys() == saved_bits("saved").keys()


def test_a_save_in_a_bucket(saves, s3):
    for way in ("tensor/global_step_7", "accelerate", "files"):
        fsspec.filesystem("s3", skip_instance_cache=True).put(f"{saves}/moe/{way}/", f"{s3}/{way}/", recursive=True)
    assert check_is_the_model(f"{s3}/tensor/global_step_7", saves / "moe/stream").step == 7
    check_is_the_model(f"{s3}/accelerate", saves / "moe/stream", files=f"{s3}/files")


@pytest.mark.parametrize(
    ("way", "last_rank"),
    [
        ("rows", "*model*rank_3.pt"),
        ("accelerate", "__3_0.distcp"),
        ("accelerate-by-rank", "*rank3*"),
        ("slices", "shard-00004*"),
    ],
)
def test_a_missing_or_truncated_rank_is_refused(saves, way, last_rank):
    file = next(shutil.copytree(saves / "dense" / way, Path("save")).rglob(last_rank))
    for damage in (lambda: os.truncate(file, file.stat().st_size // 2), file.unlink):
        damage()
        with pytest.raises(InputError):
            pulse_cli.push("save", "stream", cast="bf16", files=saves / "dense/files", allow_missing=True)
    assert not Path("stream/versions").exists()


def test_without_the_view_a_save_is_carried_as_it_is_and_called_unservable(verl):
    done = pulse("push", verl, "stream", "--quiet")
    assert len(lines := done.stderr.splitlines()) == 1
    assert "not servable" in lines[0]
    assert pulse_json("pull", "stream", "model")["step"] == 7
    for file in verl.rglob("model_*"):
        assert Path("model/actor", file.name).read_bytes() == file.read_bytes()


def test_weights_that_cannot_be_read_get_a_warning(caplog):
    Path("zarr").mkdir()
    Path("zarr/0.0").write_bytes(os.urandom(1 << 17))
    pulse_cli.push("zarr", "stream")
    assert [record.levelno for record in caplog.records if "full copy" in record.message] == [logging.WARNING]


def test_of_an_actor_and_a_critic_one_must_be_chosen(saves, verl):
    shutil.copytree(saves / "tied/rows/global_step_7/actor", verl / "critic")
    torch.save({"generator": torch.get_rng_state()}, verl / "loader.pt")
    assert "actor, critic" in pulse("push", verl, "stream", "--cast", "bf16", code=2).stderr
    check_is_the_model(verl, saves / "dense/stream", model="actor")
    assert check_is_the_model(verl / "critic", saves / "tied/stream").step == 7
    with pytest.raises(InputError, match="no one model named ref"):
        pulse_cli.export(verl / "actor", "model", model="ref")


def test_of_a_model_and_its_average_one_must_be_chosen():
    models = {"model": tiny_dense(0), "ema.module": tiny_dense(1)}
    lightning("last.ckpt", 12, **models)
    torch.save({name[:3]: model.state_dict() for name, model in models.items()}, "plain.pt")
    for save, files in [("last.ckpt", "files"), ("plain.pt", "files"), ("plain.pt", None)]:
        with pytest.raises(InputError, match="several models"):
            pulse_cli.export(save, "model", files=files)
    published(models["ema.module"])
    assert check_is_the_model("last.ckpt", "stream", files="files", model="ema").step == 12
    check_is_the_model("plain.pt", "stream", files="files", model="ema")


def test_the_folder_that_megatron_saves_inside_the_step_is_found():
    tiny_dense().save_pretrained(inner := Path("global_step_3/actor/model/huggingface"))
    native = {"decoder.layers.self_attention.linear_qkv.weight": torch.ones(2, 4, 4)}
    torch.distributed.checkpoint.save(native, checkpoint_id=inner.with_name("dist_ckpt"), no_dist=True)
    pushed = pulse_cli.push("global_step_3", "pushed", cast="bf16")
    assert (pushed.step, pushed.digest) == (3, published(tiny_dense()))
    (inner / "model.safetensors").unlink()
    with pytest.raises(InputError, match="Megatron's names"):
        pulse_cli.export("global_step_3", "model")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda state, config: state.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda state, config: config.update(num_hidden_layers=1, layer_types=None), "has no model.layers.1"),
        (lambda state, config: config.update(vocab_size=102), r"is \[101, 32\], not \[102, 32\]"),
        (lambda state, config: config.update(model_type="unheard_of"), "cannot tell how"),
        (lambda state, config: config.update(quantization_config={"quant_method": "fp8"}), "quantised"),
        (lambda state, config: state.update({"tok_embeddings.weight": torch.ones(2, 2)}), "torchtitan"),
        (lambda state, config: state.update({"lm_head.lora_magnitude_vector.default.weight": torch.ones(2)}), "LoRA"),
        (lambda state, config: state.update({"lm_head.weight": torch.ones(101, 32).to_sparse()}), "no plain data"),
    ],
)
def test_what_would_load_as_another_model_is_refused(change, why):
    state, config = tiny_dense().state_dict(), tiny_dense().config.to_dict()
    change(state, config)
    torch.save(state, "save.pt")
    Path("files").mkdir()
    Path("files/config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=why):
        pulse_cli.push("save.pt", "stream", files="files")


def test_a_language_model_needs_a_config_and_another_module_does_not():
    lightning("model.ckpt", 1, model=tiny_dense())
    assert "--files" in pulse("push", "model.ckpt", "stream", "--cast", "bf16", code=2).stderr
    network = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    network[0].weight.data = torch.randn(3, 5).T
    torch.save({"net": network.state_dict(), "rng": torch.get_rng_state()}, "net.pt")
    assert pulse_cli.push("net.pt", "pushed", cast="bf16").digest == published(network)


def test_a_head_that_was_trained_apart_is_not_tied_again():
    model = tiny_llama()
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    lightning("model.ckpt", 1, model=model)
    published(model)
    check_is_the_model("model.ckpt", "stream", files="files")


def test_held_names_in_safetensors_and_a_bin_folder():
    model = KINDS["moe"]()
    published(model)
    model.save_pretrained("saved")
    save_file(model.state_dict(), "held.safetensors")
    check_is_the_model("held.safetensors", "stream", files="saved")
    torch.save(load_file("saved/model.safetensors"), "saved/pytorch_model.bin")
    Path("saved/model.safetensors").unlink()
    check_is_the_model("saved", "stream")


def test_a_large_model_is_sharded_and_secrets_stay_behind(monkeypatch):
    monkeypatch.setattr(as_model, "_SHARD_BYTES", 20_000)
    lightning("model.ckpt", 1, model=tiny_dense())
    for name in (".env", "tokenizer.json", "model.safetensors.index.json"):
        Path("files", name).write_text("{}")
    files = pulse_cli.export("model.ckpt", "model", files="files").files
    assert {"config.json", "tokenizer.json", "model.safetensors.index.json"} < set(files)
    assert ".env" not in files
    assert logits(AutoModelForCausalLM.from_pretrained("model")) == logits(tiny_dense())


def test_no_pickle_is_run():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    torch.save({"model": torch.nn.Linear(2, 2).state_dict(), "trap": Trap()}, "save.pt")
    assert pulse_cli.export("save.pt", "model").files == ["model.safetensors"]
    assert not Path("sprung").exists()


def test_diff_stats_seeds_and_loco_take_the_view():
    model = tiny_dense()
    for step in (1, 2):
        lightning(f"ckpt/step={step}.ckpt", step, model=nudge(model))
        model.save_pretrained(f"saved-{step}")
    saves, view = ["ckpt/step=1.ckpt", "ckpt/step=2.ckpt"], {"cast": "bf16", "files": "files"}
    patch = pulse_cli.diff(*saves, "patch", **view)
    assert patch.target_digest == pulse_cli.diff("saved-1", "saved-2", "other", cast="bf16").target_digest
    assert pulse_cli.stats(saves, **view).steps[0].patch_bytes == patch.patch_bytes
    pulse_cli.export(saves[0], "first", **view)
    assert pulse_cli.apply("first", "patch", "second").target_digest == published(model)

    for save in saves:
        pulse_cli.push(save, "pushed", **view)
    pulled = pulse_cli.pull("pushed", "model", seed=saves[0], files="files")
    assert (pulled.anchor, pulled.patches, pulled.digest) == (None, 1, patch.target_digest)

    pulse_cli.loco_init(saves[0], "run", trainers="a", files="files")
    pulse_cli.loco_pull("run", "start", trainer="a")
    assert saved_bits("start") == saved_bits("saved-1")
    pulse_cli.loco_push(saves[1], "run", trainer="a", round=1, files="files")
    assert pulse_cli.loco_merge("run").round == 1


def watched(folder, steps, **options):
    stop, found = threading.Event(), []
    timer = threading.Timer(60, stop.set)
    timer.start()
    for result in pulse_cli.watch(folder, "pushed", interval=0.02, settle=0.02, stop=stop, cast="bf16", **options):
        found.append(result)
        if len(found) == steps:
            stop.set()
    timer.cancel()
    return found


@pytest.mark.parametrize("names", [["epoch=0-step=5.ckpt", "epoch=1-step=10.ckpt", "last.ckpt"], ["last.ckpt"]])
def test_a_watcher_follows_saves_that_are_single_files(names):
    model = tiny_dense()
    for name, step in zip(names, [5, 10, 10][-len(names) :], strict=True):
        lightning(f"ckpt/{name}", step, model=model if name == "last.ckpt" else nudge(model))
    results = watched("ckpt", min(len(names), 2), files="files")
    assert (results[-1].step, results[-1].digest) == (10, published(model))


def test_a_watcher_follows_verl_and_stops_where_it_would_have_to_guess(saves, verl):
    (result,) = watched("ckpt", 1)
    assert (result.step, result.digest) == (7, published(tiny_dense()))
    shutil.copytree(verl / "actor", "ckpt/global_step_8/actor")
    shutil.copytree(verl / "actor", "ckpt/global_step_8/critic")
    with pytest.raises(InputError, match="several models"):
        watched("ckpt", 1)
