"""A Subscriber leaves what `load_state_dict` would leave, and moves no more than it must to and from a device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from pulse_cli import InputError
from pulse_cli.kernels import checksums, devices
from pulse_cli.torch import Publisher, Subscriber
from tests.support.models import bits

INPUTS = torch.eye(16).bfloat16()


class Plain(torch.nn.Linear):
    def __init__(self):
        super().__init__(16, 16, bias=False, dtype=torch.bfloat16)


class Cached(Plain):
    """It computes with a copy, which it renews in one of several ways."""

    def __init__(self):
        super().__init__()
        self.renew()

    def renew(self, *_):
        self.cache = 2 * self.weight.detach()

    def forward(self, inputs):
        return inputs @ self.cache


class ByPostHook(Cached):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_post_hook(Cached.renew)


class ByPreHook(Cached):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_pre_hook(ByPreHook.take)

    def take(self, state, prefix, *_):
        self.cache = 2 * state[f"{prefix}weight"]


class ByOverride(Cached):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.renew()


class OnlyIfChanged(Cached):
    def _load_from_state_dict(self, state, prefix, *arguments):
        has_changed = not torch.equal(state[f"{prefix}weight"], self.weight)
        super()._load_from_state_dict(state, prefix, *arguments)
        if has_changed:
            self.renew()


class Fused(Plain):
    """Its state dict has only copies."""

    def _save_to_state_dict(self, state, prefix, _):
        state[f"{prefix}upper"], state[f"{prefix}lower"] = (half.clone() for half in self.weight.detach().chunk(2))

    def _load_from_state_dict(self, state, prefix, *_):
        self.weight.data.copy_(torch.cat([state[f"{prefix}upper"], state[f"{prefix}lower"]]))


class WithExtraState(Plain):
    note = b"1"

    def get_extra_state(self):
        return torch.tensor(list(self.note), dtype=torch.uint8)

    def set_extra_state(self, state):
        self.note = bytes(state.tolist())

    def forward(self, inputs):
        return super().forward(inputs) * int(self.note)


def published(kind):
    """Three versions, and what `load_state_dict` makes of each."""
    trainer, loaded, expected = torch.nn.Sequential(kind()), torch.nn.Sequential(kind()), []
    with Publisher("stream") as publisher:
        for step in range(3):
            trainer[0].weight.data[step, step] += 1
            trainer[0].note = b"2" * (step + 1)
            publisher.publish(trainer, step)
            loaded.load_state_dict(trainer.state_dict())
            expected.append(loaded(INPUTS).tolist())
    return expected


@pytest.mark.parametrize("kind", [ByPostHook, ByPreHook, ByOverride, OnlyIfChanged, Fused, WithExtraState])
def test_a_models_own_loading_runs_and_is_undone_with_the_rest(kind):
    expected, served, failures = published(kind), torch.nn.Sequential(kind()), []
    with Subscriber("stream") as subscriber:
        for step in range(2):
            subscriber.sync(served, step=step)
            assert served(INPUTS).tolist() == expected[step]
        served.register_load_state_dict_post_hook(lambda *_: 1 / failures.pop() if failures else None)
        failures.append(0)
        with pytest.raises(InputError, match="`load_state_dict` of Sequential"):
            subscriber.sync(served)
        assert served(INPUTS).tolist() == expected[1]
        subscriber.sync(served)
    assert served(INPUTS).tolist() == expected[2]


def test_a_module_has_its_hooks_run_although_its_state_dict_was_loaded_before():
    expected, served = published(ByPostHook), torch.nn.Sequential(ByPostHook())
    with Subscriber("stream") as subscriber:
        subscriber.sync(served.state_dict())
        subscriber.sync(served, mend_drift=False)
    assert served(INPUTS).tolist() == expected[-1]


def test_extra_state_is_never_rounded_or_dropped():
    trainer, served = WithExtraState(), WithExtraState()
    trainer.get_extra_state = lambda: torch.tensor([1.2345678])
    served.get_extra_state, served.set_extra_state = lambda: torch.zeros(1), (arrived := []).append
    with Publisher("stream") as publisher:
        publisher.publish(trainer).result()
        Subscriber("stream").sync(served)
        assert torch.equal(arrived[-1], trainer.get_extra_state())
        trainer.get_extra_state = lambda: {"scale": 2}
        with pytest.raises(InputError, match="extra state of WithExtraState"):
            publisher.publish(trainer)


class Opaque(torch.Tensor):
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (16, 16), dtype=torch.bfloat16)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        assert func is torch.ops.aten.detach.default
        return Opaque()


def test_a_subclass_that_keeps_its_values_its_own_way_is_refused():
    published(Plain)
    with pytest.raises(InputError, match=r"0\.weight.*Opaque"):
        Subscriber("stream").sync({"0.weight": Opaque()})


def test_a_cast_that_rounds_what_the_publisher_spared_is_refused_at_any_step():
    trainer = {"w": torch.ones(64), "router.bias": torch.ones(64), "kept": torch.ones(64)}
    served = {name: torch.zeros(64).bfloat16() for name in trainer}
    with Publisher("stream", keep="kept") as publisher, Subscriber("stream") as subscriber:
        publisher.publish(trainer).result()
        subscriber.sync(served)
        for name in ("router.bias", "kept"):
            publisher.publish(trainer | {name: trainer[name].index_fill(0, torch.tensor(3), 1.001)}).result()
            with pytest.raises(InputError, match=f"cannot load {name}.*spared"):
                subscriber.sync(served)
    assert bits(served) == bits({name: value.bfloat16() for name, value in trainer.items()})


class Traffic(TorchFunctionMode):
    """Counts the bytes that would cross to or from a device, and notes the largest tensor that is made."""

    moved = largest = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        is_cast = any(isinstance(arg, torch.dtype) for arg in args)
        if function.__name__ in ("cpu", "to", "copy_") and not is_cast:
            self.moved += result.nbytes
        given = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in given:
            self.largest = max(self.largest, result.nbytes)
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_only_changes_and_digests_cross_to_a_device_and_drift_is_still_mended(monkeypatch, dtype):
    trainer = {f"w{number}": torch.randn(256, 256).bfloat16() for number in range(8)} | {
        "turned": torch.randn(40, 40).bfloat16()
    }
    versions = []
    with Publisher("stream") as publisher:
        for share in (0, 0.002, 0.002, 1, 0.002, 0.002, 0.002):
            for value in trainer.values():
                value[torch.rand(value.shape) < share] *= -1
            publisher.publish(trainer)
            versions.append(bits({name: value.to(dtype) for name, value in trainer.items()}))
    served = {name: torch.zeros_like(value, dtype=dtype) for name, value in trainer.items()}
    served["turned"] = served["turned"].t()
    size = served["w0"].nbytes
    monkeypatch.setattr(devices, "is_on_host", lambda _: False)
    monkeypatch.setattr(checksums, "_PIECE", size // 8)

    def tensors_moved(version):
        with Traffic() as traffic:
            subscriber.sync(served, version=version)
        assert bits(served) == versions[version - 1]
        assert traffic.moved > size or traffic.largest <= size // 8
        return traffic.moved / size

    with Subscriber("stream", threads=1) as subscriber:
        assert tensors_moved(1) >= 8
        assert max(tensors_moved(2), tensors_moved(2), tensors_moved(3)) < 0.2
        assert tensors_moved(4) >= 8
        assert tensors_moved(5) < 0.2
        served["w3"][5, 5] += 1
        assert 1 < tensors_moved(5) < 2.2
        subscriber.prepare(version=6).commit()  # the copy on the host moves on without the model
        tensors_moved(7)
