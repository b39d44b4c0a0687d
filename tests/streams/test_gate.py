"""What a version may hold, by every way in which one is made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import pulse_cli
from pulse_cli import InputError
from pulse_cli.checkpoints.checkpoint import literal
from pulse_cli.formats.layout import BLOCK
from pulse_cli.saves.secrets import secret_in
from tests.support.cli import pulse
from tests.support.files import contents

BODY = "Zq7Lm2Xw9Rt4" * 6
TOKEN = "hf_" + BODY[:34]
KEY = "-----BEGIN OPENSSH PRIVATE" + f" KEY-----\n{BODY}\n"
UNTIDY = [".env", ".netrc", "sub/.aws/credentials", "wandb/run-1/config.yaml", "runs/a/events.out.tfevents.1"]
UNTIDY += ["train.log", "slurm-7.out", "training_args.bin", "completions/step-1.parquet"]


def save(name, layers=range(3), seed=0, prefix="model.", file="model.safetensors", **config):
    Path(name).mkdir(parents=True, exist_ok=True)
    draw = np.random.default_rng(seed)
    save_file({f"{prefix}layers.{n}.weight": draw.random((8, 8), "f4") for n in layers}, f"{name}/{file}")
    write(name, "config.json", json.dumps({"model_type": "llama", "num_hidden_layers": 3} | config))
    return Path(name)


def write(folder, name, text):
    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
    Path(folder, name).write_text(text)


def by_push(folder, **options):
    pulse_cli.push(folder, "stream", **options)
    pulse_cli.pull("stream", "out")


def by_watch(folder, **options):
    shutil.copytree(folder, "saves/step-1", symlinks=True)
    next(pulse_cli.watch("saves", "stream", settle=0, interval=0.01, **options))
    pulse_cli.pull("stream", "out")


def by_patch(folder, **options):
    pulse_cli.diff(save("base", seed=1), folder, "patch", **options)
    pulse_cli.apply("base", "patch", "out")


def by_run(folder, **options):
    pulse_cli.loco_init(folder, "run", trainers="a", **options)
    pulse_cli.loco_pull("run", "out")


def by_merge(folder, **options):
    """The run holds everything, as one may that was started before there was a gate."""
    pulse_cli.loco_init(folder, "run", trainers="a", allow_files="*", allow_secrets="*")
    pulse_cli.loco_merge("run", publish="stream", **options)
    pulse_cli.pull("stream", "out")


def by_publisher(folder, **options):
    from safetensors.torch import load_file

    from pulse_cli.torch import Publisher

    with Publisher("stream", files=folder, **options) as publisher:
        publisher.publish(load_file(folder / "model.safetensors"))
    pulse_cli.pull("stream", "out")


@pytest.mark.parametrize("send", [by_push, by_watch, by_patch, by_run, by_merge, by_publisher])
def test_private_files_stay_home_unless_they_are_named(send, caplog):
    caplog.set_level("INFO", "pulse")
    for name in UNTIDY:
        write(save("save"), name, TOKEN)
    write("save", ".notes", "wanted")
    send(Path("save"), allow_files=".notes")
    assert sorted(contents("out")) == [".notes", "config.json", "model.safetensors"]
    (note,) = [message for message in caplog.messages if message.startswith("left out")]
    assert all(name in note for name in (".env", "sub/.aws/", "wandb/", "train.log"))


@pytest.mark.parametrize("send", [by_push, by_patch, by_run, by_merge, by_publisher])
@pytest.mark.parametrize("secret", [KEY, f'{{"token": "{TOKEN}"}}'], ids=["key", "token"])
def test_a_secret_is_refused_without_being_shown(send, secret):
    write(save("save"), "extra.json", secret)
    with pytest.raises(InputError, match=r"extra\.json holds a") as refusal:
        send(Path("save"))
    assert "allow_secrets='extra.json'" in refusal.value.hint
    assert BODY[:20] not in str(refusal.value)
    assert not [*Path().glob("stream/*/*"), *Path().glob("patch")]
    send(Path("save"), allow_secrets="extra.json")
    assert contents("out")["extra.json"] == secret.encode()


def test_a_named_file_and_a_header_are_searched_too():
    write(save("save"), ".env", f"HF_TOKEN={TOKEN}")
    assert "--allow-secret .env" in pulse("push", "save", "stream", "--allow-file", ".env", code=2).stderr
    save_file({"w": np.ones(4, "f4")}, "one.safetensors", metadata={"token": TOKEN})
    with pytest.raises(InputError, match="Hugging Face token"):
        pulse_cli.push("one.safetensors", "stream")


@pytest.mark.parametrize(
    "data",
    [
        *(f"x = '{start}{BODY[:36]}'".encode() for start in ("ghp_", "glpat-", "sk-proj-", "AIza", "wandb_v1_")),
        *(f"{name}{BODY[:40]}\n".encode() for name in ("aws_secret_access_key = ", "WANDB_API_KEY=", "password ")),
        *(f"{name}{BODY[:40]}".encode() for name in ("wandb login ", "MLFLOW_TRACKING_TOKEN=", "Bearer ", "a?sig=")),
        f"api_key: eyJ{BODY[:30]}.{BODY}".encode(),
        b"postgresql://ml:Tr0ub4!dor@db",
        f"AKIA{BODY[:16].upper()}".encode(),
        f"https://me:{BODY[:24]}@host/model".encode(),
        json.dumps({"private_key": KEY}).encode(),
        KEY.replace("\n", "\r\n").encode("utf-16"),
        b" " * (BLOCK - 10) + TOKEN.encode(),
    ],
    ids=lambda data: repr(data[:12]),
)
def test_secrets_are_found_as_people_store_them(data):
    assert secret_in("notes.txt", [literal(data)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("README.md", "login with hf_" + "x" * 34),
        ("modeling.py", "api_key = get_the_key_from_environment_v2(name)\nif '-----BEGIN PRIVATE KEY-----' in text:"),
        ("config.json", '{"_name_or_path": "mask-task-0123456789abcdef0123456789abcdef", "eos_token": "<|end|>"}'),
        ("tokenizer.json", json.dumps({TOKEN: 1, "-----BEGIN PRIVATE KEY-----": 2})),
    ],
)
def test_what_only_looks_like_a_secret_passes(name, text):
    assert not secret_in(name, [literal(text.encode())])


def test_a_model_in_the_hubs_cache_needs_no_option():
    from huggingface_hub import snapshot_download

    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["model.safetensors", "*.json", "*.txt"])
    assert Path(folder, "vocab.json").is_symlink()
    assert pulse_cli.diff(folder, folder, "patch").changed == 0


@pytest.mark.parametrize("send", [by_push, by_patch, by_run, by_publisher])
def test_a_link_to_a_folder_outside_is_refused(send):
    write("home", "deep/diary.txt", "private")
    write(save("save"), "real/card.md", "public")
    Path("save/inside").symlink_to("real")
    Path("save/data").symlink_to("../home")
    with pytest.raises(InputError, match="save/data is a link to a folder outside"):
        send(Path("save"))
    send(Path("save"), allow_files="data")
    assert {"data/deep/diary.txt", "inside/card.md"} <= contents("out").keys()


@pytest.mark.parametrize("is_cached", [True, False])
def test_lost_tensors_are_refused_while_the_config_calls_for_them(is_cached):
    pulse_cli.push(save("whole"), "stream")
    if not is_cached:
        pulse_cli.cache(clear=True)
    with pytest.raises(InputError, match=r"still calls for.*layers\.1\.weight"):
        pulse_cli.push(save("lacking", [0, 2], transformers_version="9"), "stream")
    (save("bare") / "config.json").unlink()
    with pytest.raises(InputError, match="has a config"):
        pulse_cli.push("bare", "stream")
    save_file({f"model.layers.{n}.weight": np.ones(16, "f4") for n in range(3)}, save("slice") / "model.safetensors")
    with pytest.raises(InputError, match="more of model"):
        pulse_cli.push("slice", "stream")
    assert pulse_cli.push(save("renamed", prefix="decoder."), "stream").version == 2
    assert pulse_cli.push(save("smaller", [0, 1], num_hidden_layers=2), "stream").version == 3
    assert pulse_cli.push(save("meant", [0], num_hidden_layers=2), "stream", allow_missing=True).version == 4


def test_a_whole_file_beside_shards_must_be_the_same_model():
    shard = "model-00001-of-00001.safetensors"
    homes = {f"model.layers.{n}.weight": shard for n in range(3)}
    write(save("save", file=shard), "model.safetensors.index.json", json.dumps({"weight_map": homes}))
    with pytest.raises(InputError, match="holds two models"):
        pulse_cli.push(save("save", seed=1), "stream")
    assert pulse_cli.push(save("save"), "stream").version == 1


@pytest.mark.parametrize(
    "saves", [("checkpoint-1", "checkpoint-2"), ("100", "200"), ("best", "last"), ("", "checkpoint-9")]
)
def test_a_folder_of_several_saves_is_refused(saves):
    for name in saves:
        save(f"run/{name}")
    assert "--watch" in pulse("push", "run", "stream", code=2).stderr


def test_the_parts_of_one_model_are_not_several_saves():
    for name in ("", "2_Dense", "vae"):
        save(f"save/{name}")
    save("save/global_step9", file="mp_rank_00_model_states.safetensors")
    assert pulse_cli.push("save", "stream").pushed


def test_an_adapter_that_has_lost_tensors_is_refused():
    for name, layers, targets in (("whole", range(3), ["q", "v"]), ("half", [0], ["v", "q"])):
        (save(name, layers, file="adapter_model.safetensors") / "config.json").unlink()
        write(name, "adapter_config.json", json.dumps({"target_modules": targets}))
    pulse_cli.push("whole", "stream")
    with pytest.raises(InputError, match="still calls for"):
        pulse_cli.push("half", "stream")


def test_a_bin_file_beside_safetensors_must_be_the_same_model():
    import torch
    from safetensors.torch import load_file

    state = load_file(save("save") / "model.safetensors")
    torch.save({name: value.t().contiguous().t() for name, value in state.items()}, "save/pytorch_model.bin")
    assert pulse_cli.push("save", "stream").pushed
    with pytest.raises(InputError, match="holds two models"):
        pulse_cli.push(save("save", seed=1), "stream")


@pytest.mark.parametrize("prefix", ["pretrained_model.model.", "model._orig_mod.", "model.base_layer."])
def test_the_names_of_a_wrapper_are_refused(prefix):
    with pytest.raises(InputError, match="names of a wrapper"):
        pulse_cli.push(save("save", prefix=prefix), "stream")


def test_a_mended_file_is_published_under_the_same_step():
    pulse_cli.push(save("save", eos_token_id=151643), "stream", step=1)
    assert not pulse_cli.push("save", "stream", step=1).pushed
    by_push(save("save", eos_token_id=2), step=1)
    assert contents("out") == contents("save")
    with pytest.raises(pulse_cli.ConflictError):
        pulse_cli.push(save("save", seed=1), "stream", step=1)
