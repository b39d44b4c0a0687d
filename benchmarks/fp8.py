"""The FP8 view of the typical pair: its patch against the BF16 patch, and its speed against plain torch."""

import io
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import load_file

import pulse_cli
from benchmarks import report
from benchmarks.timing import PULSE, THREADS, peak_bytes, race, scratch
from benchmarks.workloads import pair
from pulse_cli.commands.text import size


def _in_torch(folder: Path) -> dict[str, torch.Tensor]:
    """Only the quantising: it compares nothing, and writes no patch."""
    state = load_file(folder / "model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        rows, columns = state[name].shape
        padded = torch.nn.functional.pad(state[name], (0, -columns % 128, 0, -rows % 128)).float()
        tiles = padded.view(len(padded) // 128, 128, -1, 128)
        largest = tiles.abs().amax((1, 3), keepdim=True)
        multipliers = torch.where(largest > 0, 448 / largest, 1)
        values = (tiles * multipliers).clamp(-448, 448).to(torch.float8_e4m3fn)
        state[name] = values.view(padded.shape)[:rows, :columns].contiguous()
        state[f"{name}_scale_inv"] = 1 / multipliers[:, 0, :, 0]
    return state


def _assert_same_bits(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> None:
    assert first.keys() == second.keys()
    assert all(torch.equal(first[name].view(torch.uint8), second[name].view(torch.uint8)) for name in first)


def _row(view: str, info: pulse_cli.PatchInfo) -> list[str]:
    projections = Counter[str]()
    for tensor in info.tensors:
        if "_proj." in tensor.name:
            projections.update(bytes=tensor.patch_bytes, changed=tensor.changed, elements=tensor.elements)
    sizes = info.patch_bytes, projections["bytes"], info.patch_bytes - projections["bytes"]
    return [view, *map(size, sizes), f"{projections['changed'] / projections['elements']:.2%}"]


def measure() -> str:
    base, target = pair("typical")
    torch.set_num_threads(THREADS)
    with scratch() as folder:
        plain, quantised = (
            pulse_cli.diff(base, target, folder / "patch", cast=cast, force=True) for cast in (None, "fp8")
        )
        pulse_cli.apply(base, folder / "patch", folder / "out")
        _assert_same_bits(load_file(folder / "out/model.safetensors"), _in_torch(target))
        peak = peak_bytes(PULSE, "diff", base, target, "-o", folder / "patch", "--cast", "fp8", "--threads", THREADS)
    rivals = {
        "pulse": lambda: pulse_cli.diff(base, target, io.BytesIO(), cast="fp8", threads=THREADS),
        "torch": lambda: [_in_torch(side) for side in (base, target)],
    }
    seconds = race(rivals)
    heads = ["View", "Patch", "Projections", "All else", "Projections' weights changed"]
    return (
        f"{report.table(heads, [_row('BF16', plain), _row('FP8', quantised)])}\n\n"
        f"The FP8 patch is {plain.patch_bytes / quantised.patch_bytes:.1f}x smaller. The whole `diff` takes"
        f" {seconds['pulse']:.2f} s, and the command peaks at {size(peak)}. Plain torch takes {seconds['torch']:.2f} s,"
        f" or {seconds['torch'] / seconds['pulse']:.1f}x as long, only to quantise both sides to the same bytes."
    )
