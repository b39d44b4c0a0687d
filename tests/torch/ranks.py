"""One rank of a gloo group: ranks.py RANK, in the test's folder."""

import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import pulse_cli
from pulse_cli.torch import Broadcaster, LoCo, Publisher, Subscriber
from tests.support.models import bits, nudge

RANKS = 3


def network(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = [
        torch.nn.Embedding(200, 100),
        torch.nn.Linear(100, 100),
        torch.nn.Linear(100, 200),
        torch.nn.Linear(200, 1),
    ]
    layers[2].weight = layers[0].weight
    return torch.nn.Sequential(*layers).to(dtype)


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))


def whole(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def broadcasts(rank):
    trainer, served, broadcaster = network(0), network(rank, torch.bfloat16), Broadcaster(bucket_bytes=4096)
    broadcast, buckets = dist.broadcast, []

    def exchange(is_whole, model=served):
        torch.manual_seed(len(buckets))
        nudge(trainer)
        size = broadcaster.receive(model) if rank else broadcaster.send(trainer)
        assert (size > 30_000) == is_whole
        assert not rank or bits(served) == bits(trainer, cast=True)

    def watched(tensor, damage=False, **options):
        broadcast(tensor, **options)
        buckets.append(tensor.nbytes)
        if damage and tensor.dtype == torch.uint8:
            tensor[20] ^= 1

    dist.broadcast = watched
    exchange(is_whole=True)
    exchange(is_whole=False)
    assert max(buckets) == 4096

    before = bits(served)
    with pytest.raises(pulse_cli.PulseError):
        exchange(False, torch.nn.Linear(2, 2) if rank == 2 else served)
    assert bits(served) == before
    exchange(is_whole=False)

    before = bits(served)
    with served.register_load_state_dict_post_hook(lambda *_: 1 / failures.pop() if failures else None):
        failures = [0] * (rank == 2)
        with pytest.raises(pulse_cli.PulseError):
            exchange(False)
    assert bits(served) == before

    before, dist.broadcast = bits(served), lambda tensor, **options: watched(tensor, rank == 1, **options)
    with pytest.raises(pulse_cli.DamagedError if rank == 1 else pulse_cli.PulseError):
        exchange(False)
    assert bits(served) == before
    dist.broadcast = broadcast
    exchange(is_whole=False)
    broadcaster = Broadcaster() if rank == 1 else broadcaster  # as after a restart
    exchange(is_whole=True)


def broadcasts_with_a_broken_disk(rank):
    trainer, served = network(0), network(rank, torch.bfloat16)
    before, working = bits(served), tempfile.TemporaryFile
    spools = [
        lambda: Path("missing/spool").open("w+b"),  # noqa: SIM115
        lambda: Path("/dev/full").open("w+b"),  # noqa: SIM115
        lambda: working("wb"),  # it cannot be read
    ]
    for failing, spool in [*((0, spool) for spool in spools), *((1, spool) for spool in spools[:2])]:
        broadcaster = Broadcaster(bucket_bytes=4096)
        with (
            mock.patch("tempfile.TemporaryFile", spool if rank == failing else working),
            pytest.raises(OSError if rank == failing else pulse_cli.PulseError),
        ):
            broadcaster.receive(served) if rank else broadcaster.send(trainer)
        assert bits(served) == before
    broadcaster.receive(served) if rank else broadcaster.send(trainer)
    assert bits(served) == bits(trainer, cast=True)


def broadcasts_of_fp8(rank):
    torch.manual_seed(0)
    name, broadcaster = "layers.0.up_proj.weight", Broadcaster(cast="fp8")
    weight = torch.randn(128, 128).bfloat16()
    served = {name: torch.zeros(128, 128).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.zeros(1, 1)}
    for step, is_whole in enumerate([True, False, False]):
        weight[step, 0], weight[9, 9] = 1, 7
        size = broadcaster.receive(served) if rank else broadcaster.send({name: weight})
        assert (size > 5000) == is_whole
        expected = {name: (64 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor([[1 / 64]])}
        assert not rank or bits(served) == bits(expected)


def sharded_weights(rank):
    trainer, served, plain = sharded(network(0)), sharded(network(1, torch.bfloat16)), network(2, torch.bfloat16)
    with Publisher("fsdp") as publisher, Subscriber("fsdp") as subscriber:
        for step in range(3):
            assert (publisher.publish(nudge(trainer), step) is None) == (rank != 0)
            prepared = subscriber.prepare(served, step=step, wait=60)
            with torch.no_grad():
                served(tokens := torch.arange(10))
                prepared.commit()
                subscriber.sync(plain, step=step)
                assert torch.equal(served(tokens), plain(tokens))
            assert bits(plain) == bits(whole(served)) == bits(whole(trainer), cast=True)


def data_parallel():
    with Publisher("ddp") as publisher:
        publisher.publish(torch.nn.parallel.DistributedDataParallel(network(0)), 0)
    Subscriber("ddp").sync(served := network(1, torch.bfloat16), wait=60)
    assert bits(served) == bits(network(0), cast=True)


def sharded_loco():
    model = sharded(network(5))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with LoCo(model, optimizer, "run", trainer="a", every=1, wait=120) as loco:
        assert bits(whole(model)) == bits(network(0))
        model(torch.arange(10)).sum().backward()
        optimizer.step()
        merged = bits(whole(model))
        model[1].weight.data *= float("nan")
        with pytest.raises(pulse_cli.PulseError):  # on every rank
            loco.sync()
    pulse_cli.loco_pull("run", "dest")
    assert loco.round == 1
    assert merged["1.weight"] in Path("dest/model.safetensors").read_bytes()


def two_sharded_rounds(url, **options):
    model = sharded(network(5))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with LoCo(model, optimizer, url, trainer="a", every=1, wait=120, **options) as loco:
        while loco.round < 2:
            model(torch.arange(10)).sum().backward()
            optimizer.step()
    dist.barrier()
    return bits(whole(model))["1.weight"]


def sharded_loco_ahead_of_the_merge(rank):
    weight = two_sharded_rounds("ahead", state="state")
    assert pulse_cli.loco_pull("ahead", f"start-{rank}", trainer="a", state="state").unmerged == 2
    assert weight in Path(f"start-{rank}/model.safetensors").read_bytes()

    weight = two_sharded_rounds("apart", state=f"state-{rank}", merge=True)
    assert pulse_cli.loco_pull("apart", f"global-{rank}").round == 2
    assert weight in Path(f"global-{rank}/model.safetensors").read_bytes()


if __name__ == "__main__":
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", f"file://{Path.cwd()}/meeting", timedelta(seconds=120), RANKS, rank)
    broadcasts(rank)
    broadcasts_with_a_broken_disk(rank)
    broadcasts_of_fp8(rank)
    sharded_weights(rank)
    data_parallel()
    sharded_loco()
    sharded_loco_ahead_of_the_merge(rank)
    dist.barrier()
    dist.destroy_process_group()
