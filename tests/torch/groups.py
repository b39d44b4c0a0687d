"""A rank that publishes and subscribes in lanes: groups.py RANK RANKS MEETING SCENE..., in the test's folder."""

import contextlib
import copy
import itertools
import os
import sys
import threading
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pulse_cli
from pulse_cli import InputError, PulseError, StoreError
from pulse_cli.replicas import follower
from pulse_cli.stores.store import Store
from pulse_cli.torch import Publisher, Subscriber, outbox, sender
from pulse_cli.weights import writes
from tests.support.cli import eventually
from tests.support.models import bits, logits, tiny_llama, tiny_moe


def whole(weights):
    state = weights.state_dict() if isinstance(weights, torch.nn.Module) else weights
    return {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in state.items()}


def mesh(*shape, names=None):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


@torch.no_grad()
def step(weights, seed, share=0.01):
    """The same simulated step for a model, however it is sharded."""
    state = dict(weights.named_parameters()) if isinstance(weights, torch.nn.Module) else weights
    for name, value in state.items():
        if value.is_floating_point() and (value.requires_grad or state is weights):
            draws = torch.Generator().manual_seed(seed + sum(name.encode()))
            move = ((torch.rand(value.shape, generator=draws) < share) * 0.01).to(value.dtype)
            if isinstance(value, DTensor):
                move = distribute_tensor(move, value.device_mesh, value.placements, src_data_rank=None)
                value, move = value.to_local(), move.to_local()
            value += move
    return weights


def digest_alone(weights, **options):
    """What one process would publish."""
    with Publisher(f"alone-{os.urandom(8).hex()}", rank=dist.get_rank(), **options) as publisher:
        return publisher.publish(weights).result().digest


def everywhere(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


def odd_tensors(seed):
    torch.manual_seed(seed)
    shapes = {
        "uneven": (7, 50),
        "short": (1, 300),
        "experts": (6, 10, 21),
        "vector": (101,),
        "scalar": (),
        "none": (0, 3),
    }
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {"count": torch.randint(1 << 40, (33,))}


def placed(state, over, *placements):
    def fit(placement, value):
        return placement if not placement.is_shard() or placement.dim < value.ndim else Replicate()

    return {
        name: distribute_tensor(value, over, [fit(p, value) for p in placements], src_data_rank=None)
        for name, value in state.items()
    }


def placements(group):
    """Uneven and empty shards, in one and two dimensions, read by subscribers that are sharded otherwise."""
    ranks = group.size()
    ways = [(mesh(ranks), Shard(0)), (mesh(ranks), Shard(1)), (mesh(ranks), Replicate())]
    if ranks % 2 == 0:
        grid = mesh(2, ranks // 2)
        ways += [(grid, Replicate(), Shard(0)), (grid, Shard(0), Shard(2)), (grid, Shard(0), Shard(0))]
    for number, way in enumerate(ways):
        trainer, plain = placed(odd_tensors(0), *way), odd_tensors(0)
        served = placed(odd_tensors(1), *ways[(number + 1) % len(ways)])
        url = f"placed-{ranks}-{number}"
        with Publisher(url, group=group, cast=None) as publisher, Subscriber(url, group=group) as subscriber:
            for seed, share in enumerate([0, 0.01, 0.2, 1, 0]):
                result = publisher.publish(step(trainer, seed, share), seed).result()
                served["uneven"].to_local()[:1] += 1  # drift
                subscriber.sync(served, step=seed)
                assert bits(whole(served)) == bits(step(plain, seed, share))
        assert result.digest == digest_alone(plain, cast=None)


def resumed(group):
    """Each launch goes on from the one before, which had another number of ranks."""
    trainer, plain = fully_shard(tiny_moe(), mesh=mesh(group.size())), tiny_moe()
    done = pulse_cli.log("moe").versions[-1].step if Path("moe").exists() else -1
    for seed in range(done + 1):
        step(trainer, seed), step(plain, seed)
    chunks, downloaded = Store.chunks, []

    def counted(*arguments):
        for chunk in chunks(*arguments):
            downloaded.append(len(chunk))
            yield chunk

    dist.barrier()
    with (
        mock.patch.object(Store, "chunks", counted),
        Publisher("moe", group=group, anchor_every=3, sign_key="key") as publisher,
    ):
        results = [publisher.publish(step(trainer, seed), seed).result() for seed in (done + 1, done + 2)]
    assert [result.density < 0.02 for result in results] == [done >= 0, True]
    shares = everywhere(sum(downloaded))
    assert max(shares) <= sum(shares) * (1 / len(shares) + 1 / 4)  # one tensor is a fifth of this model
    assert results[-1].digest == digest_alone(step(step(plain, done + 1), done + 2))

    served = fully_shard(step(tiny_moe(1, torch.bfloat16), 0, 1), mesh=mesh(group.size()))  # no lane is at hand
    with Subscriber("moe", group=group, trust="key.pub") as subscriber:
        fetched = subscriber.sync(served).downloaded_bytes
        assert sum(everywhere(fetched)) == pulse_cli.pull("moe", f"dest-{os.urandom(8).hex()}").downloaded_bytes
        assert not subscriber.sync(served, mend_drift=False).downloaded_bytes
    expected = tiny_moe(2, torch.bfloat16)
    expected.load_state_dict(plain.state_dict())
    assert logits(served) == logits(expected)


def at_hand(group):
    """The weights are sharded or not, and the stream is in lanes or not. A lone subscriber takes its own slices."""
    over = mesh(group.size())
    for url, writers in (("in-lanes", group), ("in-one", None)):
        plain = tiny_moe(dtype=torch.bfloat16)
        with Publisher(url, group=writers) as publisher:
            for seed in range(3):
                publisher.publish(step(plain, seed))
        dist.barrier()
        anchor = pulse_cli.log(url).versions[0].anchor_bytes
        for behind, dtype, is_sharded in [
            (2, torch.float32, True),
            (0, torch.bfloat16, True),
            (1, torch.bfloat16, False),
        ]:
            served = tiny_moe(dtype=torch.bfloat16)
            for seed in range(3 - behind):
                step(served, seed)
            served = fully_shard(served.to(dtype), mesh=over) if is_sharded else served
            with Subscriber(url, group=group) as subscriber:
                assert sum(everywhere(subscriber.sync(served).downloaded_bytes)) < anchor / 4
                assert bits(whole(served), cast=True) == bits(plain)
                subscriber.sync(served, version=1)
                subscriber.sync(served)
            assert bits(whole(served), cast=True) == bits(plain)
    with Subscriber("in-lanes") as subscriber:
        served = fully_shard(tiny_moe(1, torch.bfloat16), mesh=over)
        for version in (1, 2, 3):
            subscriber.sync(served, version=version)
    assert bits(whole(served)) == bits(plain)


def public_base(group):
    """If the models hold the base, only the lane of the side files needs the hub's copy."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    name = "sentence-transformers/all-MiniLM-L6-v2"
    trainer = load_file(hf_hub_download(name, "model.safetensors"))
    base, files = copy.deepcopy(trainer), {"config.json": Path(hf_hub_download(name, "config.json")).read_bytes()}
    with Publisher("public", group=group, base=f"hf://{name}", files=files) as publisher:
        publisher.publish(step(trainer, 0))
    for held in (base, {name: torch.zeros_like(value) for name, value in base.items()}):
        served = placed(held, mesh(group.size()), Shard(0))
        with (
            mock.patch.object(follower, "open_base", wraps=follower.open_base) as opened,
            Subscriber("public", group=group) as subscriber,
        ):
            subscriber.sync(served)
        assert bits(whole(served), cast=True) == bits(trainer, cast=True)
        assert (sum(everywhere(opened.call_count)) <= 1) == (held is base)


def two_dimensions(group):
    """FSDP2 over tensor parallelism, which strides its shards, and HSDP."""
    grid = mesh(group.size() // 2, 2, names=("data", "model"))
    parallel, hybrid, plain = tiny_llama(), fully_shard(tiny_llama(1), mesh=grid), tiny_llama()
    for layer in parallel.model.layers:
        styles = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, grid["model"], styles)
    fully_shard(parallel, mesh=grid["data"])
    for url, source, served in (("strided", parallel, hybrid), ("hybrid", hybrid, parallel)):
        with Publisher(url, group=group, cast=None) as publisher, Subscriber(url, group=group) as subscriber:
            for seed in range(2):
                result = publisher.publish(step(source, seed)).result()
                subscriber.sync(served)
                assert bits(whole(served)) == bits(step(plain, seed))
        assert result.digest == digest_alone(plain, cast=None)


def stages(group):
    def stage(model):
        for number in range(2):
            if number != group.rank() % 2:
                model.model.layers[number] = torch.nn.Identity()
        return model

    trainer, served, plain = stage(tiny_moe()), stage(tiny_moe(1)), tiny_moe()
    with Publisher("stages", group=group, cast=None) as publisher, Subscriber("stages", group=group) as subscriber:
        for seed in range(2):
            result = publisher.publish(step(trainer, seed)).result()
            subscriber.sync(served)
            assert bits(served).items() < bits(step(plain, seed)).items()
        assert result.digest == digest_alone(plain, cast=None)
        served.model.layers[0] = trainer.model.layers[0] = torch.nn.Identity()
        with pytest.raises(InputError, match="only a part"):
            publisher.publish(trainer)
        with pytest.raises(pulse_cli.WrongBaseError, match="no place"):
            subscriber.sync(served)
        with pytest.raises(InputError, match="do not agree on w"):
            publisher.publish({"w": torch.full((2, 2), group.rank())})


def views(group):
    from peft import LoraConfig, get_peft_model

    adapted = get_peft_model(tiny_moe(), LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"]))
    kept = {"keep": "*.experts.3.up_proj.weight"}
    cases = [(adapted, {}), (adapted, {"lora": "adapter"}), (adapted, {"cast": "fp8"}), (tiny_moe(), kept)]
    for number, (model, options) in enumerate(cases):
        plain, trainer = copy.deepcopy(model), fully_shard(copy.deepcopy(model), mesh=mesh(group.size()))
        with Publisher(f"view-{number}", group=group, **options) as publisher:
            for seed in range(3):
                result = publisher.publish(step(trainer, seed, 0.1)).result()
                assert result.digest == digest_alone(step(plain, seed, 0.1), **options)
    if group.rank() == 0:
        with Publisher("fp8-alone", cast="fp8") as publisher:
            publisher.publish(step(step(step(adapted, 0, 0.1), 1, 0.1), 2, 0.1))


def iterated(group):
    """An exporter gathers each tensor on every rank, and each rank compares only a share of them."""
    trainer, plain = placed(odd_tensors(0), mesh(group.size()), Shard(0)), odd_tensors(0)
    with Publisher("iterated", group=group) as publisher:
        for seed in range(3):
            exported = ((name, value.full_tensor()) for name, value in step(trainer, seed).items())
            assert publisher.publish(exported).result().digest == digest_alone(step(plain, seed))
        last = publisher.publish(iter(step(trainer, 3).items()), meta={"rank": group.rank()})
        assert last.result().digest == digest_alone(step(plain, 3))
    assert pulse_cli.log("iterated").versions[-1].meta == {"rank": "0"}


def from_the_hub(group):
    from transformers import AutoModel

    name = os.environ["MODEL"]
    trainer, plain, served = (AutoModel.from_pretrained(name) for _ in range(3))
    fully_shard(trainer, mesh=(over := mesh(group.size())))
    with Publisher("based", group=group, base=f"hf://{name}") as publisher:
        results = [publisher.publish(step(trainer, seed)).result() for seed in range(2)]
    assert all(result.density < 0.02 for result in results)
    dist.barrier()
    with Subscriber("based", group=group) as subscriber:
        subscriber.sync(fully_shard(served.bfloat16(), mesh=over))
    assert bits(whole(served)) == bits(step(step(plain, 0), 1), cast=True)


def early(group):
    """Subscribers have their lanes before the record exists. They show none of it, and believe none of it."""
    trainer, served = placed(odd_tensors(0), mesh(group.size()), Shard(0)), odd_tensors(1)
    readers, get, create, chunks, fetched, again = dist.new_group(), Store.get, Store.create, Store.chunks, set(), []

    def spied(store, key, *rest):
        if (data := get(store, key, *rest)) and ".lane-" in key:
            fetched.add(key)
            Path(f"has-{Path(key).name}").touch()
            return bytes(len(data)) if "0003-patch" in key else data
        return data

    def late(store, key, data):
        lanes = [*Path("early/objects").glob(f"{Path(key).stem}-patch*")] if key.startswith("versions/") else []
        eventually(lambda: all(Path(f"has-{lane.name}").exists() for lane in lanes))
        assert not lanes or subscriber.version == int(Path(key).stem) - 1
        return create(store, key, data)

    def counted(store, key, *rest):
        again.extend({key} & fetched)
        return chunks(store, key, *rest)

    with (
        mock.patch.multiple(Store, get=spied, chunks=counted),
        mock.patch.object(Store, "create", late),
        Publisher("early", group=group, cast=None) as publisher,
        Subscriber("early", group=readers) as subscriber,
    ):
        for seed in range(3):
            publisher.publish(step(trainer, seed), seed)
            subscriber.sync(served, step=seed, wait=120)
            assert bits(served) == bits(whole(trainer))
    assert [{Path(key).name[:10].lstrip("0") for key in keys} for keys in (fetched, again)] == [{"2", "3"}, {"3"}]


def failures(group):
    trainer, served = placed(odd_tensors(0), mesh(group.size()), Shard(0)), odd_tensors(1)
    is_last, put, is_down = group.rank() == group.size() - 1, Store.put, threading.Event()

    def unless_down(*arguments):
        if is_down.is_set() and is_last:
            raise StoreError("down")
        put(*arguments)

    with mock.patch.object(Store, "put", unless_down), Publisher("faults", group=group, cast=None) as publisher:
        publisher.publish(trainer, 0).result()
        is_down.set()
        assert isinstance(publisher.publish(step(trainer, 1), 1).exception(), StoreError)
        with pytest.raises(StoreError):
            publisher.publish(trainer, 2)
        is_down.clear()
        with pytest.raises(InputError):
            publisher.publish(trainer | {"bad": torch.empty(1, device="meta")} if is_last else trainer, 2)
        assert publisher.publish(step(trainer, 2), 2).result().version == 2

    with (
        mock.patch.object(Store, "put", unless_down),
        Publisher("faults", group=group, cast=None, keep_going=True) as publisher,
    ):
        is_down.set()
        futures = [publisher.publish(step(trainer, seed, 0.3), seed) for seed in range(3, 30)]
        is_down.clear()
        assert futures[-1].result(120).step == 29
    assert len(pulse_cli.log("faults").versions) < 15

    with Subscriber("faults", group=group) as subscriber:
        subscriber.sync(served, step=0)
        before, commit = bits(served), writes.Load.commit
        with (
            mock.patch.object(writes.Load, "commit", (lambda _: 1 / 0) if is_last else commit),
            pytest.raises(ZeroDivisionError if is_last else PulseError),
        ):
            subscriber.sync(served)
        assert (bits(served), subscriber.step) == (before, 0)
        prepared = subscriber.prepare()
        assert {update.name for update in prepared.changes()} >= {"uneven", "experts"}
        subscriber.sync(served)
    assert bits(served) == bits(whole(trainer))


def slow_anchor(group):
    trainer, put = placed(odd_tensors(0), mesh(group.size()), Shard(0)), Store.put

    def late(store, key, data):
        if "0003-anchor" in key:
            eventually(Path("slow/versions/0000000004.json").exists)
        put(store, key, data)

    with (
        mock.patch.object(Store, "put", late),
        Publisher("slow", group=group, anchor_every=2, max_pending=1) as publisher,
    ):
        for seed in range(4):
            publisher.publish(step(trainer, seed), seed)
            dist.barrier()  # the training's own collectives go on meanwhile
    assert [bool(version.anchor_bytes) for version in pulse_cli.log("slow").versions] == [True, False, True, False]


def killed(group):
    """The rank that KILLED names dies at its first upload of the second version, and the others must end."""
    trainer, put = placed(odd_tensors(0), mesh(group.size()), Shard(0)), Store.put

    def fatal(store, key, data):
        if "0002-patch" in key and str(group.rank()) == os.environ["KILLED"]:
            os.kill(os.getpid(), 9)
        put(store, key, data)

    def train():
        with Publisher("killed", group=group) as publisher:
            publisher.publish(trainer, 0).result()
            publisher.publish(step(trainer, 1), 1)

    with mock.patch.object(Store, "put", fatal), pytest.raises(PulseError, match="gone"):
        train()
    sys.exit(0)


def raised(group):
    """One rank's training fails while its publisher is open, and the others wait for it in the next publish."""
    publisher = Publisher("raised", group=group)
    publisher.publish(odd_tensors(0), 0).result()
    if group.rank() == 1:
        raise RuntimeError("the training fails")
    with pytest.raises(PulseError, match="gone"):
        publisher.publish(odd_tensors(0), 1)
    sys.exit(0)


def replanned(group):
    """One rank alone gains a tensor, after the copies that all hold have moved."""
    trainer = odd_tensors(0)
    extra = {"extra": torch.ones(3)}
    with Publisher("replanned", group=group, cast=None) as publisher:
        publisher.publish(trainer, 0)
        result = publisher.publish(step(trainer, 1, 1) | (extra if group.rank() == 1 else {}), 1).result()
    assert result.digest == digest_alone(trainer | extra, cast=None)


def resharded(group):
    """Each side keeps its plan from step to step, but not once it is sharded otherwise. A sparse write is undone."""
    over, plain = mesh(group.size()), odd_tensors(0)
    with Publisher("moved", group=group, cast=None) as publisher, Subscriber("moved", group=group) as subscriber:
        for seed, (sent, kept) in enumerate([(0, 1), (0, 1), (1, 1), (1, 0), (1, 0)]):
            served = placed(copy.deepcopy(plain), over, Shard(kept))
            publisher.publish(placed(step(plain, seed), over, Shard(sent))).result()
            before, commit = bits(whole(served)), writes.Load.commit
            with (
                mock.patch.object(writes.Load, "commit", commit if group.rank() else lambda _: 1 / 0),
                pytest.raises((PulseError, ZeroDivisionError)),
            ):
                subscriber.sync(served)
            assert bits(whole(served)) == before
            subscriber.sync(served)
            assert bits(whole(served)) == bits(plain)


def unobtrusive(group):
    """The threads of pulse's connections push no other aside, and the caller's is left as it was."""
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return
    before = set(Path("/proc/self/task").iterdir())
    with Subscriber("unread", group=group):
        started = set(Path("/proc/self/task").iterdir()) - before
        assert {os.sched_getscheduler(int(thread.name)) for thread in started} == {os.SCHED_BATCH}
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
        dist.barrier()


def lost_capture(group):
    """A rank runs out of memory for a capture that the leader has counted on, and its caller goes on."""
    for call in range(2):  # on the caller's thread, and on the sender's
        trainer, url = placed(odd_tensors(0), mesh(group.size()), Shard(0)), f"lost-{call}"
        publisher, calls = Publisher(url, group=group, cast=None), itertools.count()
        publisher.publish(trainer, 0).result()

        def short(parcels, call=call, calls=calls):
            if group.rank() == 1 and next(calls) == call:
                raise MemoryError
            return outbox.combined(parcels)

        with mock.patch.object(sender, "combined", short):
            for seed in range(1, 5):
                with contextlib.suppress(MemoryError, PulseError):
                    publisher.publish(step(trainer, seed, 0.05), seed)
            with contextlib.suppress(PulseError):
                publisher.close()
        dist.barrier()
        plain, digests = odd_tensors(0), {}
        for seed in range(5):
            digests[seed] = digest_alone(step(plain, seed, 0.05) if seed else plain, cast=None)
        committed = {version.step: version.digest for version in pulse_cli.log(url).versions}
        assert 1 not in committed
        assert committed.items() <= digests.items()


def out_of_step(group):
    """The ranks make different calls, and all stay alive."""
    for lone in (0, 1):
        publisher = Publisher("astray", group=group)
        publisher.publish(odd_tensors(lone)).result()
        if group.rank() == lone:
            with pytest.raises(PulseError, match=r"calls close|gone"):
                publisher.publish(odd_tensors(2))
        with contextlib.suppress(PulseError):
            publisher.close()
        dist.barrier()
    with Subscriber("astray", group=group) as subscriber:
        before = bits(served := odd_tensors(3))
        prepared = subscriber.prepare(served)
        with pytest.raises(InputError, match="calls commit while rank 0 calls prepare"):
            prepared.commit() if group.rank() else subscriber.prepare(served)
        assert bits(served) == before
        assert subscriber.sync(served).version == 2


def interrupted_commit(group):
    with Publisher("halted", group=group, cast=None) as publisher, Subscriber("halted", group=group) as subscriber:
        publisher.publish(trainer := odd_tensors(0)).result()
        subscriber.sync(served := odd_tensors(1))
        publisher.publish(step(trainer, 1, 0.05)).result()
        with (
            mock.patch.object(subscriber._receiver.replica, "commit", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            subscriber.sync(served)
        subscriber.sync(served)
    assert bits(served) == bits(trainer)


def apart(group):
    with (
        pytest.raises(InputError, match="is not in apart-0"),
        Publisher(f"apart-{group.rank()}", group=group) as publisher,
    ):
        publisher.publish(odd_tensors(0))
    assert not list(Path("apart-0").glob("versions/*"))


def served(group):
    """Only the first rank asks the store, and all end alike."""
    with Publisher("served", group=group) as publisher:
        publisher.publish(odd_tensors(0), 4).result()
        with pytest.raises(pulse_cli.TimedOutError, match="no worker reports"):
            publisher.wait_until_served(4, timeout=0)
        if group.rank() == group.size() - 1:
            pulse_cli.pull("served", "served-copy", report="last")
        assert [worker.step for worker in publisher.wait_until_served(4, timeout=120).workers] == [4]
        publisher.publish(odd_tensors(1), 3)
        with pytest.raises(pulse_cli.ConflictError, match="does not advance"):
            publisher.wait_until_served(3)
        publisher.publish(odd_tensors(1), 5)
        publisher.wait_until_served(5, max_lag=1, timeout=120)


def preload():
    """For the launcher."""
    from peft import get_peft_model  # noqa: F401

    tiny_moe(), tiny_llama()


if __name__ == "__main__":
    rank, ranks, meeting, *scenes = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{Path.cwd()}/{meeting}", timedelta(seconds=300), int(ranks), int(rank))
    for scene in scenes:
        globals()[scene](dist.group.WORLD)
    dist.barrier()
    dist.destroy_process_group()
