import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_model
from transformers import AutoModelForCausalLM

import pulse_cli
from pulse_cli.torch import LoCo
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
@pytest.mark.parametrize("send", [None, 0.04])
def test_the_wrapper_resumes_after_a_restart_and_gives_the_bits_of_the_commands(device, send):
    tiny_llama().save_pretrained("model")
    for url in ("run", "by-hand"):
        pulse_cli.loco_init("model", url, trainers="a", send=send)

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
