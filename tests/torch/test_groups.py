"""Real processes over gloo. groups.py has what each rank does."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM

import pulse_cli
from pulse_cli import DamagedError
from pulse_cli.streams.stream import opened_stream
from pulse_cli.torch import Publisher, Subscriber
from tests.support.files import contents, flip
from tests.support.launcher import shared_launcher
from tests.support.models import bits, logits, saved_bits, tiny_moe
from tests.torch.groups import step


def launch(ranks, *scenes, codes=None, **variables):
    arguments = f"{ranks} meeting-{os.urandom(8).hex()} {' '.join(scenes)}"
    commands = [f"tests.torch.groups {rank} {arguments}" for rank in range(ranks)]
    shared_launcher().run(commands, codes, [variables] * ranks)


def trained(steps):
    model = tiny_moe()
    for seed in range(steps):
        step(model, seed)
    return model


def test_a_trainer_goes_on_with_patches_on_any_number_of_ranks_and_every_verb_reads_them():
    pulse_cli.keygen("key")
    launch(3, "resumed", "placements", "failures", "served")
    launch(8, "resumed")
    launch(1, "resumed")
    expected = tiny_moe(1, torch.bfloat16)
    expected.load_state_dict(trained(6).state_dict())
    assert [bool(version.anchor_bytes) for version in pulse_cli.log("moe").versions] == [True, False, False] * 2
    assert pulse_cli.verify("moe", deep=True, trust="key.pub").head == 6
    head = pulse_cli.log("moe").versions[-1]
    assert 0 < pulse_cli.stats("moe").steps[-1].density < 0.02

    trained(1).bfloat16().save_pretrained("seed")
    assert pulse_cli.pull("moe", "dest", version=3, seed="seed").anchor is None
    assert pulse_cli.prune("moe", keep_last=1, grace=0).first_kept == 4
    assert not list(Path("moe/objects").glob("000000000[123]-*"))
    pulse_cli.mirror("moe", "mirror")
    assert pulse_cli.pull("mirror", "dest", in_place=True, trust="key.pub").patches == 3
    assert logits(AutoModelForCausalLM.from_pretrained("dest")) == logits(expected)
    Subscriber("mirror").sync(served := tiny_moe(2, torch.bfloat16))
    assert bits(served) == bits(expected)

    flip(max(Path("mirror/objects").glob("*5-patch*"), key=lambda file: file.stat().st_size))  # idle lanes have twins
    for refused in (lambda: pulse_cli.verify("mirror"), lambda: pulse_cli.pull("mirror", "victim")):
        with pytest.raises(DamagedError, match="lane-"):
            refused()

    for number in (5, 6):
        assert pulse_cli.rollback("moe", version=number, sign_key="key").patch_bytes < head.target_bytes / 10
    assert pulse_cli.verify("moe", deep=True).head == 8
    with opened_stream("moe", None) as stream:
        assert stream.head().lanes == stream.versions.get(6).lanes  # so a group goes on with a patch

    pulse_cli.resume("moe", sign_key="key")
    trained(7).save_pretrained("saved")
    assert pulse_cli.push("saved", "moe", cast="bf16", sign_key="key").density < 0.02
    with Publisher("moe", sign_key="key") as publisher:
        publisher.publish(trained(8))
    shutil.rmtree("saved")
    trained(8).bfloat16().save_pretrained("saved")
    pulse_cli.pull("moe", "dest")
    assert saved_bits("dest") == saved_bits("saved")


def test_meshes_of_two_dimensions_stages_and_views():
    launch(4, "placements", "two_dimensions", "stages", "views", "slow_anchor")
    for url in ("view-2", "fp8-alone", "view-1"):
        pulse_cli.pull(url, f"pulled-{url}")
    assert contents("pulled-view-2/config.json") == contents("pulled-fp8-alone/config.json")
    index = json.loads(contents("pulled-view-2/model.safetensors.index.json"))
    assert set(index["weight_map"]) == set(saved_bits("pulled-view-2")) == set(saved_bits("pulled-fp8-alone"))
    assert {"adapter_model.safetensors", "adapter_config.json"} <= set(contents("pulled-view-1"))


def test_a_group_publishes_iterators_and_starts_from_the_hub():
    model = AutoModel.from_pretrained(name := "sentence-transformers/all-MiniLM-L6-v2")
    launch(2, "iterated", "from_the_hub", MODEL=name)
    assert not any(version.anchor_bytes for version in pulse_cli.log("based").versions)
    pulse_cli.pull("based", "dest")
    step(step(model, 0), 1).bfloat16().save_pretrained("saved")
    assert saved_bits("dest") == saved_bits("saved")


def test_lanes_are_fetched_before_their_record_and_trusted_only_after_it():
    launch(2, "early")


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_commits_nothing_and_hangs_no_other(victim):
    launch(3, "killed", codes=[-9 if rank == victim else 0 for rank in range(3)], KILLED=str(victim))
    assert pulse_cli.verify("killed", deep=True).head == 1


def test_a_rank_whose_training_fails_hangs_no_other():
    launch(3, "raised", codes=[0, 1, 0])


def test_ranks_that_fall_out_of_step_neither_hang_nor_mix_steps():
    launch(3, "unobtrusive", "replanned", "resharded", "lost_capture", "out_of_step", "interrupted_commit", "apart")


WATCHED_EXAMPLE = """
import sys
import torch
from examples import fsdp

class Watched(fsdp.Publisher):
    def publish(self, model, step):
        whole = {name: value.full_tensor() for name, value in model.state_dict().items()}
        if torch.distributed.get_rank() == 0:
            torch.save(whole, "trained.pt")
        return super().publish(model, step)

fsdp.Publisher = Watched
fsdp.main(*sys.argv[1:])
"""


def test_a_group_of_subscribers_starts_from_the_weights_that_it_holds():
    launch(3, "at_hand")
    launch(2, "public_base")


def test_the_torchrun_example():
    meeting = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    Path("watched.py").write_text(WATCHED_EXAMPLE)
    torchrun = f"torch.distributed.run {meeting} --nproc-per-node=2 --start-method=fork --run-path"
    shared_launcher().run([f"{torchrun} watched.py stream"])
    assert "step 2" in Path("log").read_text()
    pulse_cli.pull("stream", "dest")
    assert pulse_cli.log("stream").versions[-1].density < 0.1
    pulled = AutoModelForCausalLM.from_pretrained("dest")
    trainer = AutoModelForCausalLM.from_config(pulled.config).eval()
    trainer.load_state_dict(torch.load("trained.pt"))
    assert logits(pulled) == logits(trainer)
