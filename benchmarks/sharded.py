"""A pair of checkpoints as the slices of one rank, which step from one side to the other."""

import multiprocessing
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import safe_open
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

T = TypeVar("T")


def on_ranks(ranks: int, work: Callable[..., T], *arguments: object) -> list[T]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with multiprocessing.get_context("fork").Pool(ranks, maxtasksperchild=1) as pool:
        return pool.starmap(work, [(rank, ranks, *arguments) for rank in range(ranks)], chunksize=1)


class Sharded:
    def __init__(self, sides: tuple[Path, Path], mesh: DeviceMesh) -> None:
        self.state: dict[str, DTensor] = {}
        self._flips: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        for file in sorted(sides[0].glob("*.safetensors")):
            with safe_open(file, "pt") as base, safe_open(sides[1] / file.name, "pt") as target:
                for name in base.keys():  # noqa: SIM118 - it is no dict
                    whole, other = base.get_tensor(name), target.get_tensor(name)
                    old, new = (side.chunk(mesh.size())[mesh.get_local_rank()] for side in (whole, other))
                    difference = (old.view(torch.int16) ^ new.view(torch.int16)).view(-1)
                    self._flips[name] = (places := difference.nonzero().flatten()), difference[places]
                    self.state[name] = DTensor.from_local(
                        old.clone(), mesh, [Shard(0)], shape=whole.shape, stride=whole.stride()
                    )

    def step(self) -> None:
        for name, (places, bits) in self._flips.items():
            self.state[name].to_local().view(torch.int16).view(-1)[places] ^= bits
