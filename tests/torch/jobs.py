"""One process of two jobs, a trainer of one rank and an engine of two: jobs.py PLACE, in the test's folder."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from pulse_cli import InputError
from pulse_cli.torch import Broadcaster
from tests.support.models import bits, nudge
from tests.torch.ranks import network

PLACES, TIMEOUT = 3, timedelta(seconds=120)


def bare_group(name, rank):
    return dist.ProcessGroupGloo(dist.FileStore(name, PLACES), rank, PLACES, TIMEOUT)


def registered_group(name, rank):
    """As verl and OpenRLHF make theirs, with the private functions of torch."""
    store = dist.FileStore(name, PLACES)
    group, _ = distributed_c10d._new_process_group_helper(PLACES, rank, [], "gloo", store, name, timeout=TIMEOUT)
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(PLACES)}
    return group


def exchange(group, src, is_trainer):
    trainer, served, broadcaster = network(0), network(1, torch.bfloat16), Broadcaster(group, src)
    for is_whole in (True, False):
        nudge(trainer)
        size = broadcaster.send(trainer) if is_trainer else broadcaster.receive(served)
        assert (size > 30_000) == is_whole
        assert is_trainer or bits(served) == bits(trainer, cast=True)
    if is_trainer:
        with pytest.raises(InputError, match="is the source"):
            broadcaster.receive(served)
    with pytest.raises(InputError, match="no rank of this group"):
        Broadcaster(group, PLACES).receive(served)


def exchanges(name, place):
    for make in (bare_group, registered_group):
        for src in (0, 2):
            exchange(make(f"{name}-{make.__name__}-{src}", (place + src) % PLACES), src, is_trainer=place == 0)


if __name__ == "__main__":
    place = int(sys.argv[1])
    if place > 0:
        dist.init_process_group("gloo", f"file://{Path.cwd()}/engine", TIMEOUT, 2, place - 1)
        alone = dist.new_group([1])  # in an ordinary group, src is the global rank
        assert (Broadcaster(alone, src=1).send(network(0)) > 0) == (place == 2)
    exchanges("one-default", place)
    if place == 0:
        dist.init_process_group("gloo", f"file://{Path.cwd()}/trainer", TIMEOUT, 1, 0)
    exchanges("two-defaults", place)
    dist.destroy_process_group()
