import copy
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import pulse_cli
from pulse_cli import ConflictError, DamagedError, StoreError, WrongBaseError
from pulse_cli.kernels.choice import kernel
from pulse_cli.stores.store import Store
from pulse_cli.torch import Publisher, Subscriber
from tests.support.files import flip, only
from tests.support.models import bits, nudge, tiny_llama

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")),
]


def worker(seed=1):
    return tiny_llama(seed, torch.bfloat16)


@pytest.mark.parametrize("device", DEVICES)
def test_a_subscriber_follows_in_place_and_transformers_loads_a_pull(device):
    trainer, served = tiny_llama().to(device), worker().to(device)
    addresses = [weight.data_ptr() for weight in served.parameters()]
    with Publisher("stream", files={"notes.txt": b"hello"}) as publisher, Subscriber("stream") as subscriber:
        for step in range(4):
            result = publisher.publish(torch.nn.DataParallel(torch.compile(nudge(trainer))), step).result()
            assert subscriber.sync(served).step == subscriber.step == step
            assert bits(served) == bits(trainer, cast=True)
    assert result.patch_bytes < result.target_bytes / 50
    assert addresses == [weight.data_ptr() for weight in served.parameters()]
    pulse_cli.pull("stream", "dest")
    assert bits(AutoModelForCausalLM.from_pretrained("dest")) == bits(served)
    assert Path("dest/notes.txt").read_text() == "hello"


def test_push_and_publisher_share_a_stream():
    trainer, served, subscriber = tiny_llama(), worker(), Subscriber("stream")
    for step in (0, 2):
        nudge(trainer).save_pretrained("saved", max_shard_size="100kB")
        pulse_cli.push("saved", "stream", step=step, cast="bf16")
        subscriber.sync(served)
        assert bits(served) == bits(trainer, cast=True)
        with Publisher("stream") as publisher:
            assert publisher.publish(nudge(trainer), step + 1).result().density < 0.02
        subscriber.sync(served)
        assert bits(served) == bits(trainer, cast=True)


@pytest.mark.parametrize("device", DEVICES)
def test_odd_tensors(device, request):
    torch.use_deterministic_algorithms(True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))

    def state():
        tensors = {
            "transposed": torch.randn(50, 70).t(),
            "strided": torch.randn(4000).bfloat16()[::2],
            "router.scale": torch.randn(300),
            "count": torch.randint(0, 2**40, (300,)),
            "scalar": torch.randn(()).double(),
            "mask": torch.rand(300) < 0.5,
            "fp8": torch.randn(300).to(torch.float8_e4m3fn),
            "empty": torch.zeros(0, 3),
        }
        return {name: value.to(device) for name, value in tensors.items()}

    source, target = state(), state()
    target["transposed"] = target["transposed"].bfloat16()
    with Publisher("stream", keep="router.*", allow_nan=True) as publisher, Subscriber("stream") as subscriber:
        for step in range(3):
            source["transposed"][step, 3], source["strided"][step], source["count"][step] = -0.0, float("nan"), 2**50
            source["mask"][step], source["fp8"][step], source["router.scale"][step] = ~source["mask"][step], 3, 0.1
            publisher.publish(source, step).result()
            subscriber.sync(target)
            assert bits(target) == bits(source | {"transposed": source["transposed"].bfloat16()})


def test_publish_captures_at_once_and_its_queue_is_bounded(monkeypatch):
    trainer, expected, gate, put = tiny_llama(), [], threading.Event(), Store.put
    monkeypatch.setattr(Store, "put", lambda *arguments: gate.wait(60) and put(*arguments))
    with Publisher("stream", max_pending=2) as publisher:
        for step in range(3):
            if step == 2:
                threading.Timer(0.2, gate.set).start()
            publisher.publish(nudge(trainer), step)
            assert gate.is_set() == (step == 2)
            expected.append(bits(trainer, cast=True))
        nudge(trainer)
    for step in range(3):
        Subscriber("stream").sync(served := worker(), step=step)
        assert bits(served) == expected[step]


def test_a_failed_upload_is_raised_and_never_advances_the_base(monkeypatch):
    def fail(*_):
        raise StoreError("down")

    trainer, served = tiny_llama(), worker()
    with Publisher("stream") as publisher:
        publisher.publish(trainer, 0).result()
        with monkeypatch.context() as patch:
            patch.setattr(Store, "put", fail)
            assert publisher.publish(nudge(trainer), 1).exception()
        with pytest.raises(StoreError):
            publisher.publish(nudge(trainer), 2)
        assert publisher.publish(trainer, 2).result().version == 2
        Subscriber("stream").sync(served)
        assert bits(served) == bits(trainer, cast=True)
        publisher.publish(nudge(trainer), 1)
        with pytest.raises(ConflictError):
            publisher.flush()


def test_prepare_changes_nothing_and_a_failure_leaves_the_old_version(monkeypatch):
    trainer, served, subscriber = tiny_llama(), worker(), Subscriber("stream", threads=1)
    with Publisher("stream") as publisher:
        for step in range(3):
            publisher.publish(nudge(trainer), step)
    subscriber.sync(served, step=0)
    old, stale = bits(served), subscriber.prepare(served, step=1)
    calls, scatter = iter(()), kernel().scatter
    monkeypatch.setattr(kernel(), "scatter", lambda *given: 1 / (next(calls, 0) - 3) and scatter(*given))
    prepared = subscriber.prepare(served, step=1)
    calls = iter(range(1000))  # the fourth write of the commit fails
    with pytest.raises(ConflictError):
        stale.commit()
    with pytest.raises(ZeroDivisionError):
        prepared.commit()
    flip(only(Path("stream").glob("objects/*3-patch*")))
    with pytest.raises(DamagedError):
        subscriber.sync(served)
    assert (bits(served), subscriber.step) == (old, 0)
    with pytest.raises(WrongBaseError, match="embed_tokens"):
        subscriber.sync(tiny_llama(vocabulary=301), step=1)


def test_drift_is_mended():
    with Publisher("stream") as publisher, Subscriber("stream") as subscriber:
        publisher.publish(trainer := tiny_llama()).result()
        subscriber.sync(served := worker())
        served.lm_head.weight.data[5, 5] += 1
        subscriber.sync(served)
    assert bits(served) == bits(trainer, cast=True)


def test_an_engine_with_its_own_loader_gets_what_differs_from_its_last_commit():
    trainer, engine = tiny_llama(), {}
    with Publisher("stream") as publisher, Subscriber("stream") as subscriber:
        for step in range(4):
            publisher.publish(nudge(trainer), step).result()
            prepared = subscriber.prepare()
            if step == 2:  # the engine failed
                continue
            for name, shape, indices, values in prepared.changes():
                assert (indices is None) == (step == 0)
                if indices is None:
                    engine[name] = values.view(shape)
                else:
                    engine[name].view(-1)[indices] = values
            prepared.commit()
            assert bits(engine) == bits(dict(trainer.named_parameters()), cast=True)
        assert not list(subscriber.prepare().changes())


def test_the_callback_publishes_from_trls_grpo_trainer():
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import GRPOConfig, GRPOTrainer

    from pulse_cli.torch import PublishCallback

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    start = copy.deepcopy(model := tiny_llama(vocabulary=len(tokenizer)))
    sizes = {"max_steps": 3, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4}
    GRPOTrainer(
        model,
        lambda completions, **_: [float(len(text)) for text in completions],
        GRPOConfig("out", use_cpu=True, bf16=False, report_to="none", save_strategy="no", **sizes),
        Dataset.from_dict({"prompt": ["One plus one is"] * 8}),
        processing_class=tokenizer,
        callbacks=[PublishCallback("stream", every=2)],
    ).train()
    assert [version.step for version in pulse_cli.log("stream").versions] == [0, 2, 3]
    pulse_cli.pull("stream", "dest")
    assert bits(AutoModelForCausalLM.from_pretrained("dest")) == bits(model, cast=True) != bits(start, cast=True)
    assert AutoTokenizer.from_pretrained("dest")("plus").input_ids == tokenizer("plus").input_ids


def test_a_model_must_take_all_the_weights_and_take_them_itself():
    def network(layers):
        return torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))

    with Publisher("stream") as publisher:
        publisher.publish(network(2))
    with pytest.raises(WrongBaseError, match="no place for 2"):
        Subscriber("stream").sync(network(1))
    assert Subscriber("stream").sync(network(1).state_dict()).version == 1
    (copying := network(2)).register_state_dict_post_hook(lambda _, state, *__: state.update(copy.deepcopy(state)))
    with pytest.raises(pulse_cli.InputError, match="only a copy"):
        Subscriber("stream").sync(copying)


def test_a_mixture_of_experts_takes_what_push_publishes():
    from transformers import Qwen3MoeConfig

    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_hidden_layers": 1, "num_experts": 8, "vocab_size": 50}
    config = Qwen3MoeConfig(num_attention_heads=4, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained("other")
    (trainer := AutoModelForCausalLM.from_config(config)).save_pretrained("saved")
    pulse_cli.push("saved", "stream")
    Subscriber("stream").sync(served := AutoModelForCausalLM.from_pretrained("other"))
    assert bits(served) == bits(trainer)


def test_a_process_that_ends_without_closing_still_uploads():
    code = "import torch, pulse_cli.torch as p; p.Publisher('stream').publish(torch.nn.Linear(900, 900))"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert pulse_cli.verify("stream").head == 1
