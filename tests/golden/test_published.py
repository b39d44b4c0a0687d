"""The first release published a model under the names that it holds. Its streams load, and go on."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pulse_cli
from pulse_cli.torch import Publisher, Subscriber
from tests.golden.make_published import models
from tests.support.models import bits, saved_bits

pytest.importorskip("transformers", "5")

FOLDERS = sorted(Path(__file__).parent.glob("published/*/*"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_a_published_model_loads_and_goes_on(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)
    trainer, served = models()[folder.name], models()[folder.name].bfloat16()
    pulse_cli.pull("stream", "dest")
    with Publisher("stream") as publisher, Subscriber("stream") as subscriber:
        subscriber.sync(served)
        assert bits(served) == bits(load_file("held.safetensors"))
        trainer.load_state_dict(served.state_dict())
        for step in (3, 4):
            for weight in trainer.parameters():
                weight.data.view(-1)[0] += 1
            publisher.publish(trainer, step).result()
            subscriber.sync(served)
            assert bits(served) == bits(trainer, cast=True)
        subscriber.sync(served, step=2)
        assert bits(served) == bits(load_file("held.safetensors"))
    pulse_cli.pull("stream", "dest")
    trainer.to(torch.bfloat16).save_pretrained("saved")
    assert saved_bits("dest") == saved_bits("saved")
