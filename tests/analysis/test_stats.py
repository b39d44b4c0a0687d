from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pulse_cli
from examples.simulated import save


def test_the_counts_are_exact():
    weights, files = np.repeat(np.uint16([0x3F80, 0xBD00]), 500), []  # 1 and -2^-5
    for number, (places, ulps) in enumerate([([], 0), (range(30), 1), (range(490, 500), 4)]):
        weights[[500 + place for place in places]] += ulps
        tensors = {"layers.10.w": ("BF16", weights[500:]), "layers.2.w": ("BF16", weights[:500])}
        files.append(save(Path(f"{number}.safetensors"), tensors))
    result = pulse_cli.stats(files, bandwidth=8000, plot="stats.png")
    assert [(step.density, step.cumulative_density) for step in result.steps] == [(0.03, 0.03), (0.01, 0.04)]
    assert result.steps[0].sync_seconds == result.steps[0].patch_bytes / 1000
    assert [(layer.name, layer.density) for layer in result.layers] == [("layers.2", 0), ("layers.10", 0.04)]
    assert [(group.exponent, group.density) for group in result.exponents] == [(-5, 0.04), (0, 0)]
    assert [(group.ulps, group.share) for group in result.step_sizes] == [("1", 0.75), ("3-4", 0.25)]
    assert Path("stats.png").read_bytes().startswith(b"\x89PNG")


def test_a_stream_gives_what_its_checkpoints_give(steps):
    with pytest.raises(pulse_cli.InputError, match="no stream"):
        pulse_cli.stats(steps[0])
    sizes = [pulse_cli.push(step, "stream").patch_bytes for step in steps]
    of_stream, of_files = pulse_cli.stats("stream", last=3), pulse_cli.stats(steps[1:])
    assert replace(of_stream, steps=[]) == replace(of_files, steps=[])
    assert [step.patch_bytes for step in of_stream.steps] == sizes[2:]


@pytest.mark.parametrize(("rate", "is_stochastic"), [(1e-6, True), (1e-6, False), (1e-4, False)])
def test_stochastic_rounding_is_named(rate, is_stochastic):
    draws, files = np.random.default_rng(0), []
    masters = 0.02 * draws.standard_normal(100_000, np.float32)
    for name in "ab":
        masters += rate * draws.standard_normal(len(masters), np.float32)
        noise = draws.integers(1 << 16, size=len(masters), dtype=np.uint32) if is_stochastic else 1 << 15
        rounded = ((masters.view(np.uint32) + noise) >> 16).astype(np.uint16)
        files.append(save(Path(f"{name}.safetensors"), {"w": ("BF16", rounded)}))
    assert any("stochastically" in note for note in pulse_cli.stats(files).notes) == is_stochastic
