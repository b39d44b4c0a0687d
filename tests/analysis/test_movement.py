"""Weights here are small integers and scales are powers of two, so that every sum is exact in any order."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import pulse_cli
from pulse_cli.analysis.values import floats
from tests.support.cli import pulse, pulse_json

FP8 = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
}


def saved(*checkpoints):
    for number, tensors in enumerate(checkpoints):
        save_file(tensors, f"{number}.safetensors")
    return [f"{number}.safetensors" for number in range(len(checkpoints))]


def walk(shape, low=-4, high=5, share=0.05):
    """Three tensors, each of which differs from the one before in a few places."""
    draws = torch.Generator().manual_seed(len(shape))
    values = [torch.randint(low, high, shape, generator=draws).float()]
    for _ in range(2):
        others = torch.randint(low, high, shape, generator=draws).float()
        values.append(torch.where(torch.rand(shape, generator=draws) < share, others, values[-1]))
    return values


def distance(old, new):
    return math.sqrt((new.double() - old.double()).square().sum()) / math.sqrt(old.double().square().sum())


def assert_moved(layer, values):
    assert layer.movement == (distance(values[0], values[1]) + distance(values[1], values[2])) / 2
    assert layer.cumulative_movement == distance(values[0], values[2]) > 0


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_byte_has_its_value(dtype):
    expected = torch.arange(256, dtype=torch.uint8).view(FP8[dtype]).float().nan_to_num(math.nan, math.nan, math.nan)
    assert np.array_equal(floats(np.arange(256, dtype=np.uint8), dtype), expected.numpy(), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn])
def test_layers_and_steps_have_the_norms_of_their_tensors(dtype):
    parts = {"layers.0.a": walk((50, 30)), "layers.0.b": walk((70,)), "layers.1.a": walk((2, 3, 40))}
    result = pulse_cli.stats(saved(*({name: part[at].to(dtype) for name, part in parts.items()} for at in range(3))))
    whole = [torch.cat([part[at].flatten() for part in parts.values()]) for at in range(3)]
    assert_moved(result.layers[0], [values[:1570] for values in whole])
    assert_moved(result.layers[1], parts["layers.1.a"])
    assert [step.movement for step in result.steps] == [distance(*whole[:2]), distance(*whole[1:])]
    assert [step.cumulative_movement for step in result.steps] == [distance(whole[0], new) for new in whole[1:]]
    assert not result.notes


@pytest.mark.parametrize(
    ("name", "shape", "grid", "tile"),
    [
        ("weight_scale_inv", (1600, 1400), (13, 11), (128, 128)),  # in two blocks, with short tiles at the edges
        ("weight_scale_inv", (3, 130, 200), (3, 2, 2), (1, 128, 128)),
        ("weight_scale", (20, 30), (20, 1), (1, 30)),
        ("weight_scale", (20, 30), (20,), (1, 30)),
        ("weight_scale", (20, 30), (), (20, 30)),
        ("scale", (20, 96), (20, 3), (1, 32)),
    ],
)
def test_fp8_weights_move_with_their_scales(name, shape, grid, tile):
    words, scales = walk(shape), [2**powers for powers in walk(grid, -3, 3, share=0.5)]
    if name == "scale":
        stored = [scale.to(torch.float8_e8m0fnu) for scale in scales]
    else:
        stored = scales = [2 * scales[0], *scales[1:]]
    checkpoints = [
        {"m.weight": weight.to(torch.float8_e4m3fn), f"m.{name}": scale, "m.input_scale": torch.tensor(100.0 * at)}
        for at, (weight, scale) in enumerate(zip(words, stored, strict=True))
    ]
    values = []
    for weight, scale in zip(words, scales, strict=True):
        spread = scale.reshape(grid + (1,) * (len(shape) - len(grid)))
        for axis, length in enumerate(tile):
            spread = spread.repeat_interleave(length, axis).narrow(axis, 0, shape[axis])
        values.append(weight * spread)
    assert_moved(pulse_cli.stats(saved(*checkpoints)).layers[0], values)


def test_any_number_of_threads_gives_the_same_bits():
    draws = torch.Generator().manual_seed(0)
    files = saved(*({"w": torch.randn(1_200_000, generator=draws)} for _ in range(3)))
    assert pulse_cli.stats(files, threads=1) == pulse_cli.stats(files, threads=3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e5m2])
def test_nan_and_infinity_add_nothing(dtype):
    old, new = [3, 4, math.nan, -math.inf, 0, 0, math.inf], [3, 5, 1, -math.inf, math.nan, math.inf, -math.inf]
    scale = {"m.weight_scale": torch.tensor(2.0)}
    result = pulse_cli.stats(saved(*({"m.weight": torch.tensor(v).to(dtype)} | scale for v in (old, new))))
    assert result.layers[0].movement == result.steps[0].cumulative_movement == 0.2
    assert result.steps[0].non_finite


def test_the_largest_and_the_least_weights_do_not_overflow():
    old = {"huge": torch.tensor([2.0**127]), "tiny": torch.tensor([2.0**-149])}
    result = pulse_cli.stats(saved(old, {name: -values for name, values in old.items()}))
    assert [layer.movement for layer in result.layers] == [2, 2]


def test_what_has_no_measure_is_said_to_have_none():
    def checkpoint(value):
        fp8 = torch.full((4, 6), value).to(torch.float8_e4m3fn)
        return {
            "a.weight": torch.full((4,), value + 1),
            "from_zero.weight": torch.full((4,), value),
            "odd.weight": fp8,
            "odd.weight_scale": torch.ones(3, 5),
            "packed.weight": torch.full((4,), int(value), dtype=torch.int8),
            "packed.weight_scale": torch.tensor(value + 1),
            "still.weight": torch.zeros(4),
        }

    files = saved(checkpoint(0.0), checkpoint(1.0))
    result = pulse_json("stats", *files, "--plot", "stats.svg")
    assert [layer["movement"] for layer in result["layers"]] == [1, None, None, None, 0]
    assert result["notes"][-1].endswith(("odd.weight, packed.weight", "packed.weight, odd.weight"))
    assert "moved" in Path("stats.svg").read_text()
    rows = {line.split()[0]: line.split()[-2:] for line in pulse("stats", *files).stdout.splitlines() if line}
    assert (rows["a"], rows["odd"], rows["still"]) == (["1.00e+00"] * 2, ["-"] * 2, ["0"] * 2)
