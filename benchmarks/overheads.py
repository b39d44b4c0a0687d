"""What pulse spends beside the weights: on each tensor, and on starting."""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.timing import THREADS, TREE, assert_same, race, scratch
from pulse_cli.formats.layout import tensor
from pulse_cli.formats.safetensors import in_standard_order, standard_header

CHANGED = 0.01
SHAPE = (32, 64)
TENSORS_A_SHARD = 5000


def _name(number: int) -> str:
    layer, expert, projection = number // 768, number // 3 % 256, ("gate", "up", "down")[number % 3]
    return f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj.weight"


def save_steps(base: Path, target: Path, tensors: int) -> None:
    """Two sharded saves of simulated experts in BF16, one step apart."""
    random, homes = np.random.default_rng(0), {}
    starts = range(0, tensors, TENSORS_A_SHARD)
    base.mkdir()
    target.mkdir()
    for number, start in enumerate(starts, 1):
        shard = f"model-{number:05}-of-{len(starts):05}.safetensors"
        names = [_name(place) for place in range(start, min(start + TENSORS_A_SHARD, tensors))]
        homes |= dict.fromkeys(names, shard)
        header = standard_header(in_standard_order(tensor(name, "BF16", SHAPE) for name in names), b'{"format":"pt"}')
        floats = 0.02 * random.standard_normal((len(names), *SHAPE), np.float32)
        words = (floats.view(np.uint32) >> 16).astype(np.uint16).ravel()
        (base / shard).write_bytes(header + words.tobytes())
        words[random.integers(len(words), size=int(CHANGED * len(words)))] ^= 1
        (target / shard).write_bytes(header + words.tobytes())
    for save in (base, target):
        (save / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}, indent=2, sort_keys=True))


def _python(work: Path, *arguments: Any) -> float:
    """Runs Python on this checkout's code, with bytecode as an installed package has it. Gives the CPU seconds."""
    settings = {"PYTHONPYCACHEPREFIX": f"{work}/bytecode", "PYTHONDONTWRITEBYTECODE": "", "OPENBLAS_NUM_THREADS": "1"}
    environment = {**os.environ, **settings, "PYTHONPATH": str(TREE), "PULSE_CACHE_DIR": f"{work}/cache"}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, *map(str, arguments)]
    subprocess.run(command, cwd=TREE, env=environment, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _pulse(work: Path, *arguments: Any) -> float:
    return _python(work, "-m", "pulse_cli", *arguments, "--threads", THREADS)


def _verbs(work: Path, base: Path, target: Path) -> dict[str, float]:
    """The CPU seconds of one step, for a publisher and a subscriber that hold the step before."""
    pulse, stream, pulled = partial(_pulse, work), work / "stream", work / "pulled"
    pulse("push", base, stream)
    pulse("pull", stream, pulled)
    seconds = {
        "diff": pulse("diff", base, target, "-o", work / "patch"),
        "push": pulse("push", target, stream),
        "pull": pulse("pull", stream, pulled),
    }
    assert_same(pulled, target)
    return seconds


def _many_tensors(folder: Path, tensors: int) -> str:
    save_steps(base := folder / "base", target := folder / "target", tensors)
    rows = [(f"`{verb}`", f"{seconds:.1f} s") for verb, seconds in _verbs(folder, base, target).items()]
    return report.table([f"{tensors:,} simulated tensors of 4 KB", "CPU time"], rows)


def _start_up(folder: Path) -> str:
    save_steps(folder / "one", folder / "two", 3)
    files = [next(save.glob("*.safetensors")) for save in (folder / "one", folder / "two")]
    rivals: dict[str, Callable[[], object]] = {
        "imports": lambda: _python(folder, "-c", "import numpy, typer"),
        "diff": lambda: _python(folder, "-m", "pulse_cli", "diff", *files, "-o", folder / "tiny.pulse"),
    }
    seconds = race(rivals, 15)
    times = [f"{1000 * seconds[rival]:.0f} ms" for rival in rivals]
    ratio = f"**{seconds['diff'] / seconds['imports']:.2f}x**"
    return report.table(["importing numpy and typer", "`pulse diff` of two tiny files", "ratio"], [(*times, ratio)])


def measure(tensors: int = 140_000) -> str:
    with scratch() as folder:
        return f"{_many_tensors(folder, tensors)}\n\n{_start_up(folder)}"
