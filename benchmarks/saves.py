"""Trainers' saves against the transformers save, and against verl's merge script. It needs `make test-engines`."""

import sys
from functools import partial
from pathlib import Path

import pulse_cli
from benchmarks import report
from benchmarks.timing import PULSE, THREADS, peak_bytes, race, remove, run, scratch
from benchmarks.workloads import pair
from pulse_cli.commands.text import size
from tests.real_engines.real_vllm import ENVIRONMENT

_WAYS = {"verl-8": "verl, 8 ranks", "distributed": "distributed", "deepspeed": "ZeRO-3", "lightning": "Lightning"}
_LAYERS = 182  # of the typical model, which make 2.7 GB in FP32


def _save(way: str, *places: Path) -> None:
    run(sys.executable if way == "deepspeed" else ENVIRONMENT / "bin/python", "-m", "benchmarks.savers", way, *places)


def _patches(folder: Path) -> list[list[str]]:
    base, target = pair("typical")
    usual, rows = pulse_cli.diff(base, target, folder / "patch"), []
    for way, title in _WAYS.items():
        saves = folder / f"{way}-base", folder / f"{way}-target"
        _save(way, base, saves[0], target, saves[1])
        patch = pulse_cli.diff(*saves, folder / "patch", cast="bf16", files=target, force=True)
        assert patch.target_digest == usual.target_digest
        rows.append([title, size(patch.patch_bytes), f"**{patch.patch_bytes / usual.patch_bytes:.3f}x**"])
        remove(*saves)
    return rows


def _deepened(source: Path, out: Path) -> Path:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(source)
    state, layers = model.state_dict(), model.config.num_hidden_layers
    for name in [name for name in state if name.startswith("model.layers.")]:
        _, _, number, rest = name.split(".", 3)
        state |= {f"model.layers.{n}.{rest}": state[name].roll(n) for n in range(int(number), _LAYERS, layers)}
    model.config.num_hidden_layers = _LAYERS
    model.save_pretrained(out, state_dict=state)
    AutoTokenizer.from_pretrained(source).save_pretrained(out)
    return out


def _push_and_merge(folder: Path) -> list[list[str]]:
    models = [_deepened(step, folder / f"deep-{number}") for number, step in enumerate(pair("typical"))]
    first, few, many = folder / "global_step_1", folder / "8/global_step_2", folder / "80/global_step_2"
    _save("verl-8", models[0], first, models[1], few)
    _save("verl-80", models[1], many)
    stream, merged = folder / "stream", folder / "merged"

    def push(save: Path) -> list[object]:
        return [PULSE, "push", save, stream, "--cast", "bf16", "--threads", THREADS]

    def start_again() -> None:
        remove(stream, merged, folder / "cache")
        run(*push(first))

    script = [ENVIRONMENT / "bin/python", "-m", "verl.model_merger", "merge", "--backend", "fsdp"]
    commands = {
        "`push --cast bf16`, 8 ranks": push(few),
        "the same, 80 ranks": push(many),
        "verl's merge script, 8 ranks": [*script, "--local_dir", few / "actor", "--target_dir", merged],
    }
    peaks: dict[str, int] = {}
    rivals = {name: partial(lambda n, c: peaks.update({n: peak_bytes(*c)}), name, c) for name, c in commands.items()}
    seconds = race(rivals, 3, start_again)
    merge = seconds["verl's merge script, 8 ranks"]
    return [[name, f"{time:.1f} s", f"**{time / merge:.2f}x**", size(peaks[name])] for name, time in seconds.items()]


def measure() -> str:
    with scratch() as folder:
        patches = report.table(
            ["the typical pair, saved by", "patch", "against the transformers save"], _patches(folder)
        )
        times = report.table(
            ["a step of 2.7 GB in FP32", "time", "against the script", "peak memory"], _push_and_merge(folder)
        )
    return f"{patches}\n\n{times}"
