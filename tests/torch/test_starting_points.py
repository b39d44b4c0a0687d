"""Streams that start from the hub, and subscribers that start from what they hold."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import pulse_cli
from pulse_cli.formats.records import seal, unseal
from pulse_cli.formats.stream import Version
from pulse_cli.torch import Publisher, Subscriber
from tests.support.cli import pulse, pulse_json
from tests.support.files import contents
from tests.support.models import bits, logits, nudge, tiny_llama, tiny_moe

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@torch.no_grad()
def tuned(model):
    for weight in model.parameters():
        weight.view(-1)[::211] *= 1.01
    return model


def outputs(model):
    return model(torch.arange(9)[None]).last_hidden_state.tolist()


def test_a_stream_starts_from_the_hub_and_uploads_only_a_patch():
    model = AutoModel.from_pretrained(NAME)
    tuned(model).save_pretrained("step-1")
    AutoTokenizer.from_pretrained(NAME).save_pretrained("step-1")
    for _ in range(2):
        pushed = pulse_cli.push("step-1", "stream", step=1, base=f"hf://{NAME}", cast="bf16")
    assert pushed.anchor_bytes is None
    assert sum(map(len, contents("stream").values())) < pushed.target_bytes / 50
    base = pulse_cli.log("stream").versions[0].base
    assert len(base.removeprefix(f"hf://{NAME}@")) == 40

    shutil.rmtree(pulse_cli.cache().path)  # as on another machine
    tuned(model).save_pretrained("step-2")
    assert pulse_cli.push("step-2", "stream", base=f"hf://{NAME}", cast="bf16").anchor_bytes is None
    pulse_cli.mirror("stream", "mirror")
    pulled = pulse_json("pull", "mirror", "dest", env={"HF_HUB_OFFLINE": "1"})
    assert (pulled["base"], pulled["anchor"], pulled["patches"]) == (base, None, 2)
    assert outputs(AutoModel.from_pretrained("dest", dtype=torch.bfloat16)) == outputs(model.bfloat16())
    assert pulse_cli.pull("stream", "seeded", seed=f"hf://{NAME}").base is None
    assert pulse_cli.verify("stream", deep=True).head == 2
    assert pulse_cli.inspect(base).digest == pulse_cli.inspect(f"hf://{NAME}@main/model.safetensors").digest

    empty = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(Path("no-cache").absolute())}
    assert base in pulse("pull", "stream", "unreachable", env=empty, code=6).stderr
    record = Path("stream/versions/0000000001.json")
    other = pulse_cli.push("step-1", "other", base="hf://distilbert/distilgpt2")
    stranger = unseal(Path(other.url, "versions/0000000001.json").read_bytes(), Version, "").base
    record.write_bytes(seal(Version(**vars(unseal(record.read_bytes(), Version, "")) | {"base": stranger})))
    with pytest.raises(pulse_cli.DamagedError, match="is not the model"):
        pulse_cli.pull("stream", "misled")


def test_a_publisher_starts_from_the_hub_and_a_subscriber_from_its_own_copy(monkeypatch):
    model = AutoModel.from_pretrained(NAME)
    with Publisher("stream", base=f"hf://{NAME}", files=[AutoTokenizer.from_pretrained(NAME)]) as publisher:
        results = [publisher.publish(tuned(model)) for _ in range(2)]
    assert [result.result().anchor_bytes for result in results] == [None, None]
    served = AutoModel.from_pretrained(NAME, dtype=torch.bfloat16)
    with Subscriber("stream") as subscriber:
        subscriber.sync(served)
    assert bits(served) == bits(model, cast=True)


@pytest.mark.parametrize("make", [tiny_llama, tiny_moe])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("behind", [0, 2])
def test_a_subscriber_that_holds_a_version_needs_no_anchor(make, dtype, behind):
    model, files = make(), {"tokenizer.json": bytes(range(256)) * 400}
    with Publisher("stream", files=files) as publisher, Subscriber("stream") as subscriber:
        publisher.publish(model).result()
        served = make(dtype=torch.bfloat16).to(dtype)
        served.load_state_dict({name: value.bfloat16() for name, value in model.state_dict().items()})
        for anchor in Path("stream/objects").iterdir():
            anchor.unlink()
        for steps in (behind, 1, 1):
            for _ in range(steps):
                nudge(model)
                publisher.publish(model).result()
            subscriber.sync(served)
            assert bits(served, cast=True) == bits(model, cast=True)


def test_a_live_trainer_and_its_subscribers_go_on_from_a_rollback():
    model, served, stable = tiny_llama(), tiny_llama(1, torch.bfloat16), tiny_llama(2, torch.bfloat16)
    with Publisher("stream") as publisher, Subscriber("stream") as head, Subscriber("stream", tag="stable") as tagged:
        publisher.publish(model, 1).result()
        head.sync(served)
        good = logits(served)
        pulse_cli.tag("stream", "stable")
        nudge(model)
        publisher.publish(model, 2).result()
        head.sync(served)
        tagged.sync(stable)
        assert logits(served) != good == logits(stable)
        pulse_cli.rollback("stream", tag="stable")
        head.sync(served)
        assert logits(served) == good
        pulse_cli.resume("stream")
        for step in (3, 4):
            nudge(model)
            assert publisher.publish(model, step).result().anchor_bytes is None
            head.sync(served)
            assert bits(served) == bits(model, cast=True)
