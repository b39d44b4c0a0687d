import multiprocessing
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_model, save_model
from transformers import AutoModelForCausalLM

import pulse_cli
from pulse_cli.loco.buffers import opened_buffers
from pulse_cli.loco.cache import opened_cache, shared_cache
from pulse_cli.loco.global_weights import cache_state, starting_weights
from pulse_cli.loco.run import opened_run
from pulse_cli.loco.shard_uploader import ShardUploader
from pulse_cli.loco.starts import next_start
from pulse_cli.pools import Threads
from pulse_cli.torch import LoCo
from pulse_cli.torch.optimizers import Masters
from tests.support.cli import eventually
from tests.support.models import bits, tiny_llama


def train(model, optimizer, steps):
    for step in range(steps):
        tokens = torch.arange(step % 3, 9, device=model.device)[None]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")),
    ],
)
@pytest.mark.parametrize("send", [0, 0.04])
def test_the_wrapper_resumes_after_a_restart_and_gives_the_bits_of_the_commands(device, send):
    tiny_llama().save_pretrained("model")
    for url in ("run", "by-hand"):
        pulse_cli.loco_init("model", url, trainers="a", send=send, overlap=0)

    model = tiny_llama(seed=1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with LoCo(model, optimizer, "run", trainer="a", every=3, wait=0.1), pytest.raises(pulse_cli.TimedOutError):
        train(model, optimizer, 3)

    model = tiny_llama(seed=2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [pulse_cli.loco_merge("run", wait=60) for _ in range(3)])
        with LoCo(model, optimizer, "run", trainer="a", every=3, wait=60) as loco:
            train(model, optimizer, 3 * (3 - loco.round))
    assert loco.round == 3

    for number in (1, 2, 3, None):
        pulse_cli.loco_pull("by-hand", "dest", trainer="a", state="by-hand/state")
        other = tiny_llama().to(device)
        other.load_state_dict(AutoModelForCausalLM.from_pretrained("dest").state_dict())
        if number:
            train(other, torch.optim.SGD(other.parameters(), 1e-3), 3)
            other.save_pretrained("trained")
            pulse_cli.loco_merge("by-hand", {"a": "trained"}, round=number)
    assert bits(model) == bits(other) != bits(tiny_llama())


def small_trainer(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(40, 30)
    return model, torch.optim.SGD(model.parameters(), 1e-3)


def step(model, optimizer):
    model(torch.randn(8, 40)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_trainers_close_their_own_rounds_in_a_signed_run():
    save_model(small_trainer(0)[0], "model.safetensors")
    keys = {name: pulse_cli.keygen(name).public_key for name in ("a", "b", "merge")}
    trust = keys.pop("merge")
    pulse_cli.loco_init("model.safetensors", "run", trainers="a,b", send=0.1, sign_key="merge", trainer_keys=keys)
    options = {"every": 2, "wait": 60, "merge": True, "trust": trust}
    with (
        pytest.raises(pulse_cli.InputError, match="signed run"),
        LoCo(*small_trainer(0), "run", trainer="a", sign_key="a", **options),
    ):
        pass

    def work(name):
        model, optimizer = small_trainer(ord(name))
        with LoCo(model, optimizer, "run", trainer=name, sign_key=name, merge_key="merge", **options) as loco:
            while loco.round < 3:
                step(model, optimizer)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, "ab"))
    assert [one.contributors for one in pulse_cli.log("run", trust=trust).rounds[1:]] == [["a", "b"]] * 3


@pytest.mark.parametrize("how", ["rewind", "restore"])
def test_a_running_trainer_follows_the_run_back(how):
    model, optimizer = small_trainer(0)
    save_model(model, "model.safetensors")
    pulse_cli.loco_init("model.safetensors", "run", trainers="a", send=0.1)
    shutil.copytree("run", "backup")
    first = bits(model)
    with LoCo(model, optimizer, "run", trainer="a", every=1, wait=60, merge=True) as loco:
        for _ in range(2):
            step(model, optimizer)
        if how == "rewind":
            pulse_cli.loco_set("run", rewind_to=0)
        else:
            shutil.rmtree("run")
            shutil.copytree("backup", "run")
        step(model, optimizer)
        assert (loco.round, bits(model)) == ({"rewind": 3, "restore": 0}[how], first)
        step(model, optimizer)
        assert loco.last_push.dropped_round == 2
        assert bits(model) != first


def test_a_trainer_that_is_removed_is_told():
    model, optimizer = small_trainer(0)
    save_model(model, "model.safetensors")
    pulse_cli.loco_init("model.safetensors", "run", trainers="a,b")
    with LoCo(model, optimizer, "run", trainer="a", every=1, wait=5):
        pulse_cli.loco_set("run", remove="a")
        with pytest.raises(pulse_cli.InputError, match="has no trainer a"):
            step(model, optimizer)


def started(**settings):
    model, optimizer = small_trainer(0)
    save_model(model, "model.safetensors")
    pulse_cli.loco_init("model.safetensors", "run", trainers="a", **settings)
    return model, optimizer


def test_training_goes_on_during_the_upload_and_gives_the_bits_of_the_commands(monkeypatch):
    (model, optimizer), may_upload, deliver = started(), threading.Event(), ShardUploader.deliver
    shutil.copytree("run", "by-hand")
    monkeypatch.setattr(
        ShardUploader, "deliver", lambda *given, **more: may_upload.wait(60) and deliver(*given, **more)
    )
    with LoCo(model, optimizer, "run", trainer="a", every=1, wait=60) as loco:
        step(model, optimizer)
        assert (loco.round, loco.merged_round, pulse_cli.loco_merge("run").status) == (1, 0, "waiting")
        may_upload.set()
        step(model, optimizer)
        eventually(lambda: Path("run/deliveries/0000000002-a.json").exists())
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr("pulse_cli.loco.cache._folder_of", lambda _: None)
            assert pulse_cli.loco_merge("run").merged == [1, 2]
        eventually(lambda: len(list(Path(os.environ["PULSE_CACHE_DIR"]).glob("**/downloads/*"))) == 3)
        step(model, optimizer)
        assert (loco.round, loco.merged_round) == (3, 2)
    assert pulse_cli.loco_merge("run").merged == [3]

    other, optimizer = small_trainer(0)
    for number in (1, 2, 3, 4):
        pulse_cli.loco_pull("by-hand", "start", trainer="a", state="state")
        load_model(other, "start/model.safetensors")
        if number < 4:
            step(other, optimizer)
            save_model(other, "model.safetensors")
            if number == 3:
                pulse_cli.loco_merge("by-hand")
            pulse_cli.loco_push("model.safetensors", "by-hand", trainer="a", state="state")
    assert bits(model) == bits(other)


def test_an_upload_that_fails_is_raised_on_leaving_and_finished_on_entering(monkeypatch):
    def refuse(*_, **__):
        raise pulse_cli.StoreError("no")

    model, optimizer = started()
    with monkeypatch.context() as broken:
        broken.setattr(ShardUploader, "deliver", refuse)
        with pytest.raises(pulse_cli.StoreError), LoCo(model, optimizer, "run", trainer="a", every=1):
            step(model, optimizer)
    with LoCo(model, optimizer, "run", trainer="a", every=1) as loco:
        assert (loco.round, pulse_cli.loco_merge("run").merged) == (1, [1])


def test_accelerates_optimizer_counts_only_real_steps():
    accelerator, rounds = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    model, optimizer = accelerator.prepare(*started())
    with LoCo(model, optimizer, "run", trainer="a", every=2, merge=True) as loco:
        for _ in range(8):
            with accelerator.accumulate(model):
                step(model, optimizer)
            rounds.append(loco.round)
    assert rounds == [0, 0, 0, 1, 1, 1, 1, 2]


@pytest.mark.parametrize("key", ["master_param", "unheard of"])
def test_an_optimizers_masters_follow_each_round(key):
    class WithMasters(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.copy_(self.state[weight].setdefault(key, weight.float()).add_(2**-6))

    model = started(trainer_dtype="bf16")[0].bfloat16()
    optimizer = WithMasters(model.parameters())
    with LoCo(model, optimizer, "run", trainer="a", every=4, merge=True):
        for _ in range(4):
            optimizer.step()
        merged = model.weight.float().mean()
        optimizer.step()
    assert (model.weight.float().mean() - merged).item() == pytest.approx(2**-6, rel=0.1)


def test_an_optimizer_of_other_tensors_is_refused_on_entry():
    model, _ = started()
    masters = torch.optim.SGD([weight.detach().clone() for weight in model.parameters()])
    with pytest.raises(pulse_cli.InputError, match="not the model's"):
        LoCo(model, masters, "run", trainer="a", every=1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [1.0, 1e6], ids=["healthy", "diverged"])
def test_masters_round_to_the_weights_that_are_loaded(dtype, size):
    torch.manual_seed(0)
    master = size * torch.randn(4, 2048)
    master[0] = 0  # an embedding's padding
    weight = torch.nn.Parameter(master.to(dtype, copy=True))
    optimizer = torch.optim.SGD([weight])
    optimizer.state[weight]["unheard of"] = master
    for _ in range(2):  # a weight without a gradient takes no step between two rounds
        masters = Masters(optimizer)
        weight.data.normal_()
        masters.follow()
        assert torch.equal(master.to(dtype), weight)


def test_a_subclass_of_an_optimizer_that_rebuilds_the_weights_is_refused():
    model, _ = started()
    rebuilding = type("AdamWScheduleFree", (torch.optim.SGD,), {"__module__": "schedulefree.adamw"})
    with pytest.raises(pulse_cli.InputError, match="own copy"):
        LoCo(model, type("Own", (rebuilding,), {})(model.parameters()), "run", trainer="a", every=1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_data_loader_that_forks_during_a_fetch_does_not_keep_the_cache():
    model, optimizer = started()
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    with LoCo(model, optimizer, "run", trainer="a", every=1, wait=2) as loco, opened_run("run", None) as run:
        with opened_cache(run, Threads()):  # as the background thread does
            worker.start()
        try:
            step(model, optimizer)
        finally:
            worker.kill()
            worker.join()
    assert loco.round == 1


def test_ranks_that_load_side_by_side_write_nothing_to_the_cache_that_they_share():
    model, optimizer = started()
    with LoCo(model, optimizer, "run", trainer="a", every=1, state="state"):
        step(model, optimizer)
    with opened_run("run", None) as run, opened_buffers(run, "a", "state", None) as buffers:
        start = next_start(buffers, reset=False)
        with shared_cache(run, Threads(), start.base, lambda cache: cache_state(cache, start.base)) as cache:
            before = set(Path(os.environ["PULSE_CACHE_DIR"]).glob("**/downloads/*"))
            starting_weights(cache, start, buffers)
            assert start.guessed
            assert set(Path(os.environ["PULSE_CACHE_DIR"]).glob("**/downloads/*")) == before != set()


def test_a_wrapper_may_be_entered_again_after_a_failed_upload(monkeypatch):
    def deliver_and_fail(*given, **more):
        deliver(*given, **more)
        raise pulse_cli.StoreError("no")

    (model, optimizer), deliver = started(), ShardUploader.deliver
    loco = LoCo(model, optimizer, "run", trainer="a", every=1)
    with monkeypatch.context() as broken:
        broken.setattr(ShardUploader, "deliver", deliver_and_fail)
        with pytest.raises(pulse_cli.StoreError), loco:
            step(model, optimizer)
    pulse_cli.loco_merge("run")
    with loco:
        assert loco.merged_round == 1
