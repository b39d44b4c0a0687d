import torch

from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.patches.updates import folded
from pulse_cli.torch.capture import Capture, merged, with_captured
from pulse_cli.torch.tensors import to_tensor
from tests.support.models import bits


def state(tensors, size):
    torch.manual_seed(0)
    return {f"w{number}": (0.02 * torch.randn(size)).bfloat16() for number in range(tensors)}


def move(weights, share):
    for value in weights.values():
        value.view(torch.int16)[torch.rand(len(value)) < share] += 1


def held_bits(checkpoint):
    return bits({name: to_tensor(segment) for name, segment in checkpoint.tensors().items()})


def test_a_hundred_pending_captures_cost_about_one_model():
    weights, capture = state(2, 50_001) | {"empty": torch.zeros(0).bfloat16()}, Capture("bf16", (), 1)
    base = latest = with_captured(Checkpoint("nothing"), capture.take(weights), {})
    pending, most = {}, 1.07 * base.size
    for _ in range(100):
        move(weights, 0.02)
        captured = capture.take(weights)
        pending, latest = merged(pending, captured), with_captured(latest, captured, {})
        assert sum(delta.nbytes for delta in pending.values()) < most
        assert sum(s.content.delta.nbytes for s in latest.tensors().values() if s.spec.size) < most
    assert held_bits(with_captured(base, pending, {})) == held_bits(latest) == bits(weights)
    assert held_bits(folded(latest)) == bits(weights)
