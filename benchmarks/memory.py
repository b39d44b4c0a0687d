"""Peak memory of a long chain of patches, and of a subscriber on a dense step. The weights are simulated.

python -m benchmarks.memory TENSORS PATCHES    # one size of chain, printed
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import pulse_cli
from benchmarks import report
from benchmarks.timing import PULSE, THREADS, assert_same, peak_bytes, scratch
from examples.simulated import bf16, save
from pulse_cli.commands.text import size

_WEIGHTS = 1 << 27

# It prints what its process grows by from an idle model to the end of a step. VmHWM is Linux's peak of resident memory.
_SUBSCRIBER = """import re, sys, torch
from pathlib import Path
from safetensors import safe_open
from pulse_cli.torch import Subscriber

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

stream, target, tensors, weights, threads = *sys.argv[1:3], *map(int, sys.argv[3:])
model = {f"w{number}": torch.ones(weights // tensors, dtype=torch.bfloat16) for number in range(tensors)}
idle = kilobytes("VmRSS")
with Subscriber(stream, threads=threads) as subscriber:
    subscriber.sync(model, version=1)
    subscriber.sync(model)
print(1024 * (kilobytes("VmHWM") - idle))
with safe_open(target, "pt") as file:
    assert all(torch.equal(file.get_tensor(n).view(torch.int16), w.view(torch.int16)) for n, w in model.items())"""


def _series(folder: Path, tensors: int, weights: int, share: float, patches: int) -> Path:
    """A stream whose only anchor is its first version, which is also pulled into `first`. Gives the last version."""
    random, latest = np.random.default_rng(0), folder / "latest"
    bits = bf16(0.02 * random.standard_normal((tensors, weights // tensors), np.float32))
    for number in range(patches + 1):
        bits += random.random(bits.shape, np.float32) < share
        save(latest / "model.safetensors", {f"w{row}": ("BF16", values) for row, values in enumerate(bits)})
        pulse_cli.push(latest, folder / "stream", anchor_every=patches + 2)
        if not number:
            pulse_cli.pull(folder / "stream", folder / "first")
    return latest


def _patch_files(folder: Path) -> list[Path]:
    """The stream's patches in order. Each is small enough to be one part."""
    files = sorted((folder / "stream" / "objects").glob("*-patch*"))
    return [Path(shutil.copy(file, folder / f"{number}.pulse")) for number, file in enumerate(files)]


def _subscriber_bytes(stream: Path, target: Path, tensors: int, weights: int) -> int:
    arguments = [stream, target / "model.safetensors", tensors, weights, THREADS]
    return int(subprocess.check_output([sys.executable, "-c", _SUBSCRIBER, *map(str, arguments)]))


def _chain_peaks(tensors: int, patches: int) -> dict[str, int]:
    weights = 512 * tensors
    with scratch() as folder:
        target, stream = _series(folder, tensors, weights, 0.01, patches), folder / "stream"
        files = _patch_files(folder)
        assert len(files) == patches
        pulled = shutil.copytree(first := folder / "first", folder / "pulled", symlinks=True)
        peaks = {
            "`pull`": peak_bytes(PULSE, "pull", stream, pulled, "--threads", THREADS),
            "`apply`": peak_bytes(PULSE, "apply", first, *files, "-o", folder / "applied", "--threads", THREADS),
            "`Subscriber`": _subscriber_bytes(stream, target, tensors, weights),
        }
        assert_same(target, pulled)
        assert_same(target, folder / "applied")
    return peaks


def chain_rows(tensors: int, patches: int) -> list[list[str]]:
    one, many = _chain_peaks(tensors, 1), _chain_peaks(tensors, patches)
    return [
        [what, f"{tensors:,}", str(patches), size(one[what]), size(many[what]), f"**{many[what] / one[what]:.2f}x**"]
        for what in one
    ]


def dense_row(tensors: int, weights: int = _WEIGHTS) -> list[str]:
    cells = []
    for share in (0.05, 0.15, 0.5, 1):
        with scratch() as folder:
            target = _series(folder, tensors, weights, share, 1)
            cells.append(f"{_subscriber_bytes(folder / 'stream', target, tensors, weights) / weights:.1f}")
    return [f"{weights / 1e6:.0f} million, in {tensors}", *cells]


def _chain_table(rows: list[list[str]]) -> str:
    return report.table(["what", "tensors", "patches", "one patch", "the chain", "ratio"], rows)


def measure() -> str:
    chains = _chain_table(chain_rows(2_000, 200) + chain_rows(20_000, 50))
    heads = ["BF16 weights, and tensors", "5% changed", "15%", "50%", "all"]
    dense = report.table(heads, [dense_row(128), dense_row(1)])
    return f"{chains}\n\nA subscriber's peak over a full load and one step, in bytes a weight:\n\n{dense}"


if __name__ == "__main__":
    print(_chain_table(chain_rows(*map(int, sys.argv[1:]))))
