"""The path of tensors on a device, taken by tensors on the CPU."""

import itertools
import sys

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from pulse_cli.kernels import devices, loco_reference
from pulse_cli.kernels.choice import kernel
from pulse_cli.weights.shadows import Shadows, Watched

KINDS = [(torch.float32, torch.bfloat16), *((t, t) for t in (torch.bfloat16, torch.float32, torch.uint8, torch.int64))]


@pytest.fixture(autouse=True)
def as_on_a_device(monkeypatch):
    monkeypatch.setattr(devices, "is_on_host", lambda _: False)
    monkeypatch.setattr(devices, "BUCKET", 1000)
    monkeypatch.setattr(devices, "PINNED_BUCKET", 1000)
    monkeypatch.setattr(devices, "_triton_failures", {})


class Calls(TorchFunctionMode):
    """Counts the calls for which a host waits on a GPU, and notes the largest tensor that any call allocates."""

    WAITING = ("cpu", "to", "item", "tolist", "nonzero", "unravel_index", "tensor", "__int__", "__bool__", "__index__")
    waits = largest = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.waits += function.__name__ in self.WAITING
        result = function(*args, **kwargs or {})
        given = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in given:
            self.largest = max(self.largest, result.numel())
        return result


def check_steps(device, on_device=True):
    """Deltas bring a copy to the model's bits, also when a tensor leaves and comes back."""
    draws, shadows, copies = np.random.default_rng(0), Shadows(1, on_device=on_device), {}
    model = {
        (held, sent, size): np.zeros(size * held.itemsize, np.uint8)
        for (held, sent), size in itertools.product(KINDS, [300, 0, 1, 450, 2100, 400])
    }

    def sources(keys):
        for key in keys:
            held, sent, size = key
            tensor = torch.tensor(model[key], device=device).view(held) if size else torch.empty(0, dtype=held)
            yield Watched(key, tensor.to(device), sent, is_live=size != 450)
            if size == 450:
                tensor.zero_()  # as when a gathered tensor is released

    for step, share in enumerate([1, 0.004, 0, 1, 0.004, 0.004]):
        for data in model.values():
            data ^= draws.integers(0, 256, len(data), np.uint8) * (draws.random(len(data)) < share)
        keys = [key for key in model if step != 4 or key[2] != 1]
        deltas = shadows.catch_up(sources(keys))
        assert set(deltas) == set(keys)
        if step < 4:
            assert {delta.is_whole for key, delta in deltas.items() if key[2]} == {share == 1}
        for key, delta in deltas.items():
            held, sent, size = key
            kernel().write(delta, copies.setdefault(key, np.zeros(size * sent.itemsize, np.uint8)))
            expected = model[key] if held == sent else loco_reference.bf16_bits(model[key].view(np.float32))
            assert copies[key].tobytes() == expected.tobytes(), (step, key)


def check_scatter():
    target = torch.zeros((2, 3), dtype=torch.int16)
    devices.prepared_scatter(target, torch.tensor([1, 5]), torch.tensor([7, 8], dtype=torch.int16))()
    assert target.tolist() == [[0, 7, 0], [0, 0, 8]]


def test_plain_torch_gives_the_bits_of_the_reference(caplog):
    check_steps("cpu")
    check_steps("cpu", on_device=False)
    assert not caplog.records


@pytest.mark.parametrize("sizes", [[10] * 500, [5000]], ids=["small tensors", "a large tensor"])
def test_the_host_waits_twice_a_bucket_and_nothing_larger_is_made(sizes):
    weights, shadows = torch.zeros(5000), Shadows(1, on_device=True)
    sources = [Watched(key, tensor, torch.bfloat16, True) for key, tensor in enumerate(weights.split(sizes))]
    shadows.catch_up(sources)
    weights[::50] = 1
    with Calls() as calls:
        deltas = shadows.catch_up(sources)
    assert sum(len(delta.indices) for delta in deltas.values()) == 100
    assert (calls.waits, calls.largest) == (2 * 5, devices.BUCKET)


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it needs a Triton that cannot run")
@pytest.mark.parametrize("check", [lambda: check_steps("cpu"), check_scatter])
def test_plain_torch_takes_over_from_a_triton_that_cannot_run_with_one_warning(check, monkeypatch, caplog):
    monkeypatch.setattr(devices, "uses_triton", lambda _: True)
    check()
    (warning,) = caplog.messages
    assert "pulse uses plain torch" in warning
