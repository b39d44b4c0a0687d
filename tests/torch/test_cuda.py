"""What only a GPU can show. It needs no network, no transformers and no second process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from pulse_cli import InputError
from pulse_cli.torch import Broadcaster, Publisher, Subscriber
from tests.support.models import bits

DEVICES = [
    "cpu",  # so that the tests themselves are known to work
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")),
]


@pytest.fixture(params=DEVICES)
def device(request):
    """With a default group of one, which on a GPU is NCCL's."""
    dist.init_process_group("nccl" if request.param == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield request.param
    dist.destroy_process_group()


def network(device, seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Linear(2048, 512)).to(device)


@torch.no_grad()
def step(model):
    for weight in model.parameters():
        getattr(weight, "to_local", weight.detach)().view(-1)[::97] += 0.01
    return model


def whole(model):
    return {name: value.to_local() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("mirror", ["host", "device"])
def test_weights_go_from_device_to_device_and_drift_is_mended(device, mirror):
    trainer, served = network(device, 0), network(device, 1).bfloat16()
    allocated = torch.cuda.memory_allocated if device == "cuda" else int
    before = allocated()
    with Publisher("stream", mirror=mirror) as publisher, Subscriber("stream") as subscriber:
        for _ in range(3):
            result = publisher.publish(step(trainer)).result()
        assert mirror == "device" or allocated() == before
        for version in (1, 2, 3, 3):
            served[1].weight.data[5, 5] += 1
            subscriber.sync(served, version=version)
    assert result.density < 0.02
    assert bits(served) == bits(trainer, cast=True)


@pytest.mark.parametrize("in_lanes", [False, True])
@pytest.mark.parametrize("is_offloaded", [False, True])
def test_a_sharded_model_is_published_and_loaded(device, in_lanes, is_offloaded):
    options = {"mesh": init_device_mesh(device, (1,))}
    options |= {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if is_offloaded else {}
    trainer, served = (fully_shard(network(device, seed), **options) for seed in range(2))
    group = dist.group.WORLD if in_lanes else None
    with Publisher("stream", cast=None, group=group) as publisher, Subscriber("stream", group=group) as subscriber:
        for _ in range(2):
            publisher.publish(step(trainer)).result()
            subscriber.sync(served)
            assert bits(whole(served)) == bits(whole(trainer))


def test_a_gathered_copy_never_outlasts_a_commit_and_is_never_written_to(device):
    trainer, inputs = network(device, 0), torch.ones(1, 2048, device=device)
    served = fully_shard(network(device, 1), mesh=init_device_mesh(device, (1,)))
    with Publisher("stream", cast=None) as publisher, Subscriber("stream") as subscriber, torch.no_grad():
        for _ in range(2):
            publisher.publish(step(trainer)).result()
            prepared = subscriber.prepare(served.state_dict())
            served(inputs)
            prepared.commit()
            assert torch.equal(served(inputs), trainer(inputs))
        with pytest.raises(InputError, match="FSDP2 has gathered"):
            subscriber.sync(dict(served.named_parameters()))


def test_a_broadcast_goes_through_the_groups_collectives(device):
    trainer, broadcaster = network(device, 0), Broadcaster(bucket_bytes=1 << 20)
    first, second = (broadcaster.send(step(trainer)) for _ in range(2))
    assert 0 < second < first / 20
