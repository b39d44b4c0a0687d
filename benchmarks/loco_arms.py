"""The ways to train a task: through pulse's own pull, push and merge, or by a peer's method in plain torch."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import pulse_cli
from benchmarks.loco_tasks import Task, Weights
from benchmarks.timing import scratch
from benchmarks.workloads import ROOT

CHUNK, ERROR_DECAY = 4096, 0.95  # of SparseLoCo, arXiv:2508.15706

Point = tuple[float, float, float, int]
"""After a round: the score, and one trainer's bytes up, down and as dense FP32."""

Arm = Callable[[Task], Iterator[Point]]


def curve(kind: Callable[[int], Task], name: str, arm: Arm, seed: int) -> np.ndarray:
    """A row for each round. Curves take minutes each, so they are kept with the workloads."""
    kept = ROOT / "loco" / f"{kind.__name__}, {name}, seed {seed}.json"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(list(arm(kind(seed)))))
    return np.array(json.loads(kept.read_text()))


def through_pulse(merge_every: int = 3, **settings: Any) -> Arm:
    """The merge runs once in so many rounds, as a slow cron does."""
    return partial(_through_pulse, merge_every, settings)


def in_step(send: float, outer_lr: float = 0.7) -> Arm:
    """The gate alone: trainers wait for each merge, and fetch every shard."""
    return through_pulse(1, send=send, outer_lr=outer_lr, overlap=0, one_download=False)


def _through_pulse(merge_every: int, settings: dict[str, Any], task: Task) -> Iterator[Point]:
    with scratch(Path("/dev/shm")) as folder:
        run, saved, state = folder / "run", folder / "model.safetensors", folder / "state"

        def pulled(**options: Any) -> Weights:
            pulse_cli.loco_pull(run, folder / "pulled", **options)
            return load_file(folder / "pulled/model.safetensors")

        save_file(task.initial(), saved)
        pulse_cli.loco_init(saved, run, trainers=[str(place) for place in range(task.trainers)], **settings)
        for number in range(1, task.rounds + 1):
            for place in range(task.trainers):
                save_file(task.train(place, pulled(trainer=str(place), state=state)), saved)
                pulse_cli.loco_push(saved, run, trainer=str(place), state=state)
            if number % merge_every and number < task.rounds:
                continue
            for ready in range(pulse_cli.loco_status(run).open_round, number + 1):  # singly, to score each
                merged = pulse_cli.loco_merge(run, round=ready)
                assert len(merged.contributors) == task.trainers, merged
                up, dense = merged.shard_bytes / task.trainers, merged.dense_bytes // task.trainers
                yield task.score(pulled), up, merged.download_bytes, dense
            pulse_cli.prune(run, keep_last=1, grace=0)


def diloco(task: Task) -> Iterator[Point]:
    theta = task.initial()
    outer = torch.optim.SGD(theta.values(), lr=0.7, momentum=0.9, nesterov=True)
    dense = 4 * sum(weight.numel() for weight in theta.values())
    for _ in range(task.rounds):
        for weight in theta.values():
            weight.grad = torch.zeros_like(weight)
        for place in range(task.trainers):
            for name, trained in task.train(place, theta).items():
                theta[name].grad.add_(theta[name] - trained, alpha=1 / task.trainers)
        outer.step()
        yield task.score(lambda: theta), dense, dense, dense


def sparse_loco(outer_lr: float, ratio: float) -> Arm:
    """It keeps as many of each chunk as make it `ratio` times smaller than dense FP32, with a perfect coder."""
    kept = max(count for count in range(1, CHUNK // 2) if _bits_of_a_chunk(count) * ratio <= 32 * CHUNK)
    return partial(_sparse_loco, outer_lr, kept)


def _bits_of_a_chunk(kept: int) -> float:
    return math.log2(math.comb(CHUNK, kept)) + 2 * kept


def _sparse_loco(outer_lr: float, kept: int, task: Task) -> Iterator[Point]:
    shapes = {name: weight.shape for name, weight in task.initial().items()}
    sizes = [shape.numel() for shape in shapes.values()]

    def chunks(weights: Weights) -> torch.Tensor:
        flat = torch.cat([weights[name].flatten() for name in shapes])
        return torch.nn.functional.pad(flat, (0, -len(flat) % CHUNK)).view(-1, CHUNK)

    def weights() -> Weights:
        parts = theta.flatten()[: sum(sizes)].split(sizes)
        return {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    theta = chunks(task.initial())
    errors = torch.zeros(task.trainers, *theta.shape)
    for _ in range(task.rounds):
        total = torch.zeros_like(theta)
        for place, error in enumerate(errors):
            error.mul_(ERROR_DECAY).add_(theta - chunks(task.train(place, weights())))
            where = error.abs().topk(kept, sorted=False).indices
            sent = _in_two_bits(error.gather(1, where))
            error.scatter_add_(1, where, -sent)
            total.scatter_add_(1, where, sent)
        theta -= outer_lr / task.trainers * total
        shard = len(theta) * _bits_of_a_chunk(kept) / 8
        yield task.score(weights), shard, task.trainers * shard, 4 * sum(sizes)


def _in_two_bits(values: torch.Tensor) -> torch.Tensor:
    """A sign, and the mean of the smaller or the larger magnitudes of its chunk. Those two means cost it no bytes."""
    sizes = values.abs()
    is_large = sizes > sizes.mean(1, keepdim=True)
    large, small = ((sizes * part).sum(1, True) / part.sum(1, True).clamp(min=1) for part in (is_large, ~is_large))
    return torch.where(is_large, large, small) * values.sign()
