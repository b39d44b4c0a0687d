"""Gate and merge against the same maths in plain torch, on 135M weights and two trainers."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import pulse_cli
from benchmarks import report
from benchmarks.timing import PULSE, THREADS, peak_bytes, race, remove, run, scratch
from benchmarks.workloads import checkpoint
from pulse_cli.commands.text import size
from pulse_cli.formats.pages import PAGE
from pulse_cli.formats.shard import decode_page, encode_page
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import Gate, OuterStep
from pulse_cli.loco.gate import PageGate, Sent, visible_bits
from pulse_cli.workers import all_of

Tensors = dict[str, torch.Tensor]


def _torch_gate(theta: Tensors, trained: Tensors, buffer: Tensors) -> list[tuple[torch.Tensor, torch.Tensor]]:
    sent = []
    for name, weights in theta.items():
        update = buffer[name].add_(weights - trained[name])
        indices = ((weights - update).bfloat16() != weights.bfloat16()).nonzero().flatten()
        sent.append((indices, update[indices]))
        update[indices] = 0
    return sent


def _torch_merge(theta: Tensors, momentum: Tensors, shards: list[list[tuple[torch.Tensor, torch.Tensor]]]) -> None:
    for name, *sent in zip(theta, *shards, strict=True):
        gradient = torch.zeros_like(theta[name])
        for indices, values in sent:
            gradient.index_add_(0, indices, values)
        momentum[name].mul_(0.9).add_(gradient.div_(len(shards)))
        theta[name].sub_(gradient.add_(momentum[name], alpha=0.9), alpha=0.7)


def _in_memory(theta: Tensors, trained: Tensors) -> list[list[str]]:
    buffer, momentum = ({name: torch.zeros_like(value) for name, value in theta.items()} for _ in range(2))
    sides = [torch.cat(list(side.values())).numpy() for side in (theta, trained, buffer, momentum)]
    pages = [[side[start : start + PAGE] for side in sides] for start in range(0, len(sides[0]), PAGE)]
    page_gate = PageGate(Gate(1, 0, True, False))

    def gate(number: int) -> Sent:
        return page_gate.split(*pages[number][:3])

    def merge(number: int, shards: list[Delta]) -> None:
        kernel().outer_step(OuterStep(0, 0.9), shards, pages[number][0], pages[number][3])  # rate 0 keeps blocks valid

    def decode(number: int) -> list[Delta]:
        visible = visible_bits(pages[number][0], page_gate.visible)
        return [decode_page(visible, blocks[number], 0) for _ in range(2)]

    def on_pages(work: Callable[[int], Any]) -> Callable[[], list[Any]]:
        return partial(all_of, work, range(len(pages)), THREADS)

    def clear() -> None:
        sides[2][:] = 0
        torch._foreach_zero_(list(buffer.values()))

    gates = {"maths": on_pages(gate), "coded": on_pages(lambda number: encode_page(*gate(number), 0))}
    gates["torch"] = partial(_torch_gate, theta, trained, buffer)
    blocks, shard = gates["coded"](), gates["torch"]()
    sent = on_pages(decode)()
    merges = {"maths": on_pages(lambda n: merge(n, sent[n])), "coded": on_pages(lambda n: merge(n, decode(n)))}
    merges["torch"] = partial(_torch_merge, theta, momentum, [shard] * 2)
    return [
        [what, f"{s['torch']:.2f} s", f"**{s['torch'] / s['maths']:.1f}x**", f"{s['torch'] / s['coded']:.1f}x"]
        for what, s in (("gate", race(gates, 7, clear)), ("merge of two", race(merges, 7)))
    ]


def _commands(folder: Path) -> str:
    url = folder / "run"
    pulse_cli.loco_init(folder / "theta.safetensors", url, trainers="a,b")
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
        f"As whole commands, with their reading, hashing and writing, `loco-push` takes {pushed:.1f} s and "
        f"`loco-merge` {merged:.1f} s, in at most {size(peak)} of memory."
    )


def measure() -> str:
    """The update is that of 8 real steps. The masters are simulated: each lies anywhere within its BF16 value."""
    torch.set_num_threads(THREADS)
    old, new = (load_file(checkpoint("lr-6e-6", step) / "model.safetensors") for step in (24, 32))
    theta = {
        name: value.float().flatten() * (1 + (torch.rand(value.numel()) - 0.5) / 512) for name, value in old.items()
    }
    trained = {name: theta[name] + (new[name].float() - old[name].float()).flatten() for name in old}
    with scratch() as folder:
        save_file(theta, folder / "theta.safetensors")
        save_file(trained, folder / "trained.safetensors")
        commands = _commands(folder)
    return (
        report.table(
            ["in memory", "torch", "pulse's speed, same maths", "with shard coding, which torch lacks"],
            _in_memory(theta, trained),
        )
        + f"\n\n{commands}"
    )
