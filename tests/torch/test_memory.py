import gc
import tracemalloc

import pytest
import torch

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.patches.tensor_changes import Changes
from pulse_cli.patches.updates import folded, in_memory
from pulse_cli.pools import Threads
from pulse_cli.torch import Publisher, Subscriber
from pulse_cli.weights import writes
from pulse_cli.weights.tensors import to_tensor
from tests.support.models import bits, capturing


def state(tensors, size):
    torch.manual_seed(0)
    return {f"w{number}": (0.02 * torch.randn(size)).bfloat16() for number in range(tensors)}


def move(weights, share):
    for value in weights.values():
        value.view(torch.int16)[torch.rand(len(value)) < share] += 1


def held_bits(checkpoint):
    return bits({name: to_tensor(segment) for name, segment in checkpoint.tensors().items()})


def test_a_hundred_pending_captures_cost_about_one_model():
    weights, capture = state(2, 50_001) | {"empty": torch.zeros(0).bfloat16()}, capturing()
    base = latest = capture(weights).over(Checkpoint("nothing"), {})
    pending, most = Changes(), 1.07 * base.size
    for _ in range(100):
        move(weights, 0.02)
        captured = capture(weights)
        pending, latest = pending.then(captured), captured.over(latest, {})
        assert sum(delta.nbytes for delta in pending.values()) < most
        assert sum(s.content.delta.nbytes for s in latest.tensors().values() if s.spec.size) < most
    assert held_bits(pending.over(base, {})) == held_bits(latest) == bits(weights)
    assert held_bits(folded(latest)) == bits(weights)


def storages():
    tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor and value.layout == torch.strided]
    return {tensor.untyped_storage() for tensor in tensors}


def subscriber_bytes(tensors, size, share):
    """What a subscriber allocates at its peak through NumPy, and what it holds through torch, for one step."""
    trainer = state(tensors, size)
    served = {name: value.clone() for name, value in trainer.items()}
    with Publisher("stream") as publisher:
        publisher.publish(trainer, 0)
        move(trainer, share)
        publisher.publish(trainer, 1)
    before = storages()
    tracemalloc.start()
    try:
        with Subscriber("stream", threads=1) as subscriber:
            subscriber.sync(served, step=0)
            tracemalloc.reset_peak()
            prepared = subscriber.prepare(served, step=1)
            prepared.commit()
            _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert bits(served) == bits(trainer)
    return peak + sum(storage.nbytes() for storage in storages() - before)


@pytest.mark.parametrize("share", [0.05, 0.15, 1])
def test_a_subscriber_takes_at_most_six_bytes_a_weight(share):
    assert subscriber_bytes(64, 1 << 17, share) < 6 * 64 << 17


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("drift", [0, 0.01, 1])
def test_a_dense_step_is_undone_to_what_the_model_held_and_then_mends_it(drift, dtype, monkeypatch):
    trainer = {"blocks": torch.randn(1_200_000).bfloat16(), "turned": torch.randn(300).bfloat16().view(10, 30).t()}
    served = {name: torch.zeros_like(value, dtype=dtype) for name, value in trainer.items()}
    with Publisher("stream") as publisher, Subscriber("stream") as subscriber:
        publisher.publish(trainer).result()
        subscriber.sync(served)
        for name, value in served.items():
            value[torch.rand(value.shape) < drift] = 7
            trainer[name].neg_()
        publisher.publish(trainer).result()
        old, prepared = bits(served), subscriber.prepare(served)

        def interrupted(calls, _):
            assert [call() for call in calls]
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(writes, "call_all", interrupted)
            with pytest.raises(KeyboardInterrupt):
                prepared.commit()
        assert bits(served) == old
        prepared.commit()
        assert [len(update.indices) for update in prepared.changes()] == [1_200_000, 300]
    assert bits(served) == bits({name: value.to(dtype) for name, value in trainer.items()})


@pytest.mark.parametrize("dense", [slice(0, 0), slice(-100, None), slice(0, 1 << 20)])
def test_a_tensor_with_dense_and_sparse_blocks_takes_the_smaller_form(dense):
    weights = state(1, (2 << 20) + 100)
    base = capturing(None)(weights).over(Checkpoint("nothing"), {})
    move(weights, 0.001)
    weights["w0"][dense].neg_()
    found = in_memory(capturing(None)(weights).over(base, {}), base, Threads(2))
    assert found.tensors()["w0"].content.delta.is_whole == (dense.stop == 1 << 20)
    assert held_bits(found) == held_bits(folded(found)) == bits(weights)
