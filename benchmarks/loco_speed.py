"""Gate and merge against the same maths in plain torch, on 106M weights and two trainers."""

import functools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

import pulse_cli
from benchmarks import report
from benchmarks.loco_tasks import Addition
from benchmarks.timing import PULSE, THREADS, peak_bytes, race, remove, run, scratch
from pulse_cli.commands.text import size
from pulse_cli.formats.pages import PAGE
from pulse_cli.formats.shard import Coding
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Gate, Grid, OuterStep
from pulse_cli.kernels.scratch import Scratch
from pulse_cli.loco.gate import PageGate, grid_for, sizes_of_update, visible_bits
from pulse_cli.pools import all_of

SHARE = 0.04

Tensors = dict[str, torch.Tensor]


def _torch_gate(theta: Tensors, trained: Tensors, buffer: Tensors) -> list[tuple[torch.Tensor, torch.Tensor]]:
    sent = []
    for name, weights in theta.items():
        update = buffer[name].add_(weights - trained[name])
        indices = ((weights - update).bfloat16() != weights.bfloat16()).nonzero().flatten()
        sent.append((indices, update[indices]))
        update[indices] = 0
    return sent


def _torch_rounding(theta: Tensors, trained: Tensors, buffer: Tensors) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """It may take its step from a sample, where pulse counts every weight."""
    updates = [buffer[name].add_(weights - trained[name]) for name, weights in theta.items()]
    step, sent = 2 * torch.cat([update[::97] for update in updates]).abs().quantile(1 - SHARE), []
    for update in updates:
        indices = (update.abs() > step / 2).nonzero().flatten()
        sent.append((indices, (update[indices] / step).round() * step))
        update[indices] -= sent[-1][1]
    return sent


def _torch_merge(theta: Tensors, momentum: Tensors, shards: list[list[tuple[torch.Tensor, torch.Tensor]]]) -> None:
    for name, *sent in zip(theta, *shards, strict=True):
        gradient = torch.zeros_like(theta[name])
        for indices, values in sent:
            gradient.index_add_(0, indices, values)
        momentum[name].mul_(0.9).add_(gradient.div_(len(shards)))
        theta[name].sub_(gradient.add_(momentum[name], alpha=0.9), alpha=0.7)


def _in_memory(theta: Tensors, trained: Tensors, is_rounding: bool) -> list[list[str]]:
    buffer, momentum = ({name: torch.zeros_like(value) for name, value in theta.items()} for _ in range(2))
    sides = [torch.cat(list(side.values())).numpy() for side in (theta, trained, buffer, momentum)]
    pages = [[side[start : start + PAGE] for side in sides] for start in range(0, len(sides[0]), PAGE)]
    visible = Scratch()

    def on_pages(work: Callable[[int], Any]) -> list[Any]:
        return all_of(work, range(len(pages)), THREADS)

    def context(number: int) -> tuple[Callable[[], Any], int]:
        return functools.cache(partial(visible_bits, pages[number][0], visible)), len(pages[number][0])

    def gate(is_coded: bool) -> tuple[Coding, list[Any]]:
        settings: Gate | Grid = Gate(1, 0, True, False)
        if is_rounding:
            settings = grid_for(np.sum(on_pages(lambda number: sizes_of_update(*pages[number][:3])), 0), SHARE)
        page_gate, coding = PageGate(settings), Coding(0, settings.step if is_rounding else None)

        def split(number: int) -> Any:
            sent = page_gate.split(*pages[number][:3])
            return coding.encode(sent, *context(number)) if is_coded else sent

        return coding, on_pages(split)

    def decode(number: int) -> list[Delta]:
        shared = context(number)
        return [coding.decode(blocks[number], *shared) for _ in range(2)]

    def merge(shards_of: Callable[[int], list[Delta]], number: int) -> None:
        settings = OuterStep(0, 0.9, 2)  # rate 0 keeps the blocks valid
        kernel().outer_step(settings, shards_of(number), pages[number][0], pages[number][3])

    def clear() -> None:
        sides[2][:] = 0
        torch._foreach_zero_(list(buffer.values()))

    gates = {"maths": partial(gate, False), "coded": partial(gate, True)}
    gates["torch"] = partial(_torch_rounding if is_rounding else _torch_gate, theta, trained, buffer)
    (coding, blocks), shard = gate(True), gates["torch"]()
    sent = on_pages(decode)
    merges = {"maths": partial(on_pages, partial(merge, sent.__getitem__))}
    merges["coded"] = partial(on_pages, partial(merge, decode))
    merges["torch"] = partial(_torch_merge, theta, momentum, [shard] * 2)
    name = f"send {SHARE:.0%}" if is_rounding else "the paper's gate"
    return [
        [
            f"{name}: {what}",
            f"{s['torch']:.2f} s",
            f"{s['torch'] / s['maths']:.1f}x",
            f"**{s['torch'] / s['coded']:.1f}x**",
        ]
        for what, s in (("gate", race(gates, 5, clear)), ("merge of two", race(merges, 7)))
    ]


def _commands(folder: Path) -> str:
    url = folder / "run"
    pulse_cli.loco_init(folder / "theta.safetensors", url, trainers="a,b", overlap=0, one_download=False)
    push = [
        PULSE,
        "loco-push",
        folder / "trained.safetensors",
        url,
        "--round",
        1,
        "--state",
        folder / "state",
        "--trainer",
    ]
    peak, pushed = peak_bytes(*push, "a"), race({"": partial(run, *push, "b")}, 1, remove)[""]
    peak = max(peak, peak_bytes(PULSE, "loco-merge", shutil.copytree(url, folder / "copy")))
    merged = race({"": partial(run, PULSE, "loco-merge", url)}, 1, partial(remove, folder / "cache"))[""]
    return (
        f"As whole commands of the rounding gate, with their reading, hashing and writing, "
        f"`loco-push` takes {pushed:.1f} s and `loco-merge` {merged:.1f} s, in at most {size(peak)} of memory."
    )


def _two_rounds() -> list[Tensors]:
    task = Addition(0)
    weights, rounds = task.initial(), []
    for _ in range(2):
        weights = task.train(0, weights)
        rounds.append({name: value.flatten().clone() for name, value in weights.items()})
    return rounds


def measure() -> str:
    """The update is that of a second round of GRPO, since the first starts from weights that are exact in BF16."""
    torch.set_num_threads(THREADS)
    theta, trained = _two_rounds()
    with scratch() as folder:
        save_file(theta, folder / "theta.safetensors")
        save_file(trained, folder / "trained.safetensors")
        commands = _commands(folder)
    return (
        report.table(
            ["in memory", "torch", "pulse's speed, same maths", "with shard coding, which torch lacks"],
            [*_in_memory(theta, trained, True), *_in_memory(theta, trained, False)],
        )
        + f"\n\n{commands}"
    )
