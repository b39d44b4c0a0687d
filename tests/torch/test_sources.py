"""Whatever yields weights is published alike, in bounded memory and with nothing left on the device."""

import gc
import itertools
import random
import threading
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode

import pulse_cli
from pulse_cli import InputError
from pulse_cli.kernels import devices
from pulse_cli.stores.store import Store
from pulse_cli.torch import Publisher
from pulse_cli.weights.shadows import Shadows, Watched
from tests.support.models import bits, saved_bits, tiny_llama

UP, BIAS = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.gate.e_score_correction_bias"


def pulled(url="stream"):
    pulse_cli.pull(url, f"{url}-model")
    return {name: data for name, (_, _, data) in saved_bits(f"{url}-model").items()}


def state():
    torch.manual_seed(0)
    shapes = {"model.layers.0.mlp.gate.weight": (4, 8), UP: (300, 300), BIAS: (4,), "model.norm.weight": (9,)}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {"steps": torch.arange(5)}


def test_an_iterator_gives_the_versions_of_its_state_dict_also_from_one_reused_buffer():
    def exported(weights):
        buffer = torch.empty(1 << 20, dtype=torch.uint8)
        for name, value in weights.items():
            yield name, buffer[: value.nbytes].view(value.dtype).view(value.shape).copy_(value)

    weights = state()
    with Publisher("whole") as whole, Publisher("iterated") as iterated:
        for step in range(4):
            weights[UP][step] += 1
            weights[BIAS] += 1e-5
            weights |= {"late": torch.ones(3)} if step == 2 else {}
            expected, found = whole.publish(weights).result(), iterated.publish(exported(weights)).result()
            assert (found.digest, found.density) == (expected.digest, expected.density)
    assert pulled("iterated")[BIAS] == bits(weights)[BIAS]


def test_an_iterators_tensors_are_let_go_one_by_one():
    alive, most = weakref.WeakSet(), []

    def exported():
        for number in range(12):
            most.append(len(alive))
            alive.add((value := torch.full((400, 400), float(number))).untyped_storage())
            yield f"model.layers.{number}.mlp.up_proj.weight", value

    with Publisher("stream") as publisher:
        for _ in range(2):
            publisher.publish(exported())
    assert max(most) == 1


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [(iter([]), "no tensors"), ([("a", torch.ones(1))] * 2, "twice"), ([torch.ones(2)], "a name and a tensor")],
)
def test_a_bad_iterator_is_refused_and_spoils_no_later_step(pairs, cause):
    weights = state()
    with Publisher("stream", cast=None) as publisher:
        publisher.publish(iter(weights.items()))
        weights[UP] += 1
        with pytest.raises(InputError, match=cause):
            publisher.publish(pairs)
        publisher.publish(iter(weights.items()))
    assert pulled() == bits(weights)


def test_an_iterator_that_fails_half_way_loses_no_change():
    def failing(weights):
        yield from list(weights.items())[:2]
        raise RuntimeError("out of memory")

    weights = state()
    with Publisher("stream", cast=None) as publisher:
        publisher.publish(iter(weights.items()))
        weights[UP][0] += 1
        with pytest.raises(RuntimeError):
            publisher.publish(failing(weights))
        publisher.publish(iter(weights.items()))
    assert pulled() == bits(weights)


class Device(TorchFunctionMode):
    """CPU tensors stand for a device's. It counts the bytes that leave by `numpy`, and notes all that is allocated."""

    def __init__(self):
        super().__init__()
        self.allocated, self.largest, self.downloaded, self._on_host = weakref.WeakSet(), 0, 0, weakref.WeakSet()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            storage, given = result.untyped_storage(), [a.untyped_storage() for a in args if torch.is_tensor(a)]
            if function is torch.empty or function.__name__ in ("cpu", "to"):
                self._on_host.add(storage)
            elif function.__name__ == "copy_" and storage in self._on_host:
                self.downloaded += result.nbytes
            elif not any(storage is other for other in given):
                self.allocated.add(storage)
                self.largest = max(self.largest, storage.nbytes())
        return result

    def lasting(self):
        gc.collect()
        return sum(storage.nbytes() for storage in self.allocated)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(devices, "is_on_host", lambda _: False)
    monkeypatch.setattr(devices, "PINNED_BUCKET", 1 << 12)
    return Device()


@pytest.mark.parametrize(("mirror", "bytes_a_weight"), [("host", 0), ("device", 2)])
def test_nothing_lasts_on_the_device_unless_the_mirror_is_put_there(device, mirror, bytes_a_weight):
    weights = {f"w{number}": torch.randn(size) for number, size in enumerate([50_000, 900, 900, 3000] * 3)}
    with Publisher("stream", mirror=mirror) as publisher:
        for step in range(3):
            weights["w0"][step] = weights["w5"][step] = 7
            with device:
                publisher.publish(weights).result()
        assert device.lasting() == bytes_a_weight * sum(value.numel() for value in weights.values())
    assert mirror == "device" or device.largest <= 4 * devices.PINNED_BUCKET
    assert pulled() == bits(weights, cast=True)


@pytest.mark.parametrize("on_device", [False, True])
def test_no_history_of_freezing_and_going_back_hides_a_change(on_device, monkeypatch):
    monkeypatch.setattr(devices, "is_on_host", lambda _: not on_device)
    for draws in map(random.Random, range(100)):
        shadows, weights, known = Shadows(1, on_device=on_device), torch.ones(2, 400, dtype=torch.int16), {}
        for _ in range(5):
            frozen = [draws.random() < 0.4 for _ in weights]
            for weight in weights:
                weight[0] *= draws.choice([1, -1])
            watched = [Watched(key, weights[key], torch.int16, True, frozen[key]) for key in range(2)]
            for key, delta in shadows.catch_up(watched).items():
                if delta.is_whole:
                    known[key] = delta.values.copy()
                else:
                    known[key][delta.indices] = delta.values
                assert known[key].tolist() == weights[key].tolist()


@pytest.mark.parametrize("cast", ["bf16", None])
def test_an_iterators_tensors_may_change_their_dtypes(cast):
    dtypes, weights = [torch.float32, torch.bfloat16, torch.float16, torch.int32], state()
    with Publisher("iterated", cast=cast) as iterated, Publisher("whole", cast=cast) as whole:
        for dtype in itertools.chain(*itertools.permutations(dtypes, 2)):
            typed = {name: value.to(dtype) for name, value in weights.items()}
            assert iterated.publish(iter(typed.items())).result().digest == whole.publish(typed).result().digest


def test_an_iterators_tensor_is_not_rounded_once_the_others_show_that_it_is_spared():
    names, config = ("block.DenseReluDense.wo.weight", "block.DenseReluDense.wi.weight"), b'{"model_type": "t5"}'
    weights = {name: torch.randn(8, 8) for name in names}
    with Publisher("stream", files={"config.json": config}) as publisher:
        publisher.publish(iter(weights.items()))
        weights[names[1]] = weights[names[1]].bfloat16()
        with pytest.raises(InputError, match="depends on tensors"):
            publisher.publish(iter(weights.items()))
        publisher.publish(iter(weights.items()))
    assert pulled() == bits(weights)


def adapted():
    torch.manual_seed(1)
    return get_peft_model(tiny_llama(), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def merged_bits(model):
    return {name: data for name, data in bits(model.merge_and_unload()).items() if name != "lm_head.weight"}  # tied


def test_frozen_weights_stay_on_the_device_and_a_change_to_one_is_caught_at_once(device):
    model = adapted()
    trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    with Publisher("stream", cast=None) as publisher:
        publisher.publish(model).result()
        with device:
            publisher.publish(model).result()
        assert 0 < device.downloaded <= trained
        for _ in range(2):
            for weight in (weight for weight in model.parameters() if not weight.requires_grad):
                weight.data.view(-1)[0] += 1
            assert publisher.publish(model).result().density > 0
    assert pulled() == merged_bits(model)


def test_an_adapter_is_merged_as_it_was_although_that_happens_later(monkeypatch):
    model, gate, put = adapted(), threading.Event(), Store.put
    monkeypatch.setattr(Store, "put", lambda *arguments: gate.wait(60) and put(*arguments))
    with Publisher("stream", cast=None) as publisher:
        publisher.publish({"first": torch.ones(1)})
        publisher.publish(model)
        for layer in (module for module in model.modules() if hasattr(module, "scale_layer")):
            layer.scale_layer(3)
            layer.merge()
        gate.set()
    assert pulled() == merged_bits(adapted())
