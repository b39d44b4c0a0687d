from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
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
def test_the_wrapper_resumes_after_a_restart_and_gives_the_bits_of_the_commands(device):
    tiny_llama().save_pretrained("model")
    for url in ("run", "by-hand"):
        pulse_cli.loco_init("model", url, trainers="a")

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
        pulse_cli.loco_pull("by-hand", "dest")
        other = tiny_llama().to(device)
        other.load_state_dict(AutoModelForCausalLM.from_pretrained("dest").state_dict())
        if number:
            train(other, torch.optim.SGD(other.parameters(), 1e-3), 3)
            other.save_pretrained("trained")
            pulse_cli.loco_merge("by-hand", {"a": "trained"}, round=number)
    assert bits(model) == bits(other) != bits(tiny_llama())
