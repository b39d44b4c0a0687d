from itertools import pairwise

import numpy as np
import pytest
import torch

from pulse_cli.kernels.choice import available
from pulse_cli.kernels.fp8_reference import multipliers_for, tile_count

KERNELS = pytest.mark.parametrize("kernel", available().values(), ids=available())
EVERY_BF16 = np.arange(1 << 16, dtype=np.uint16)


def floats(halves):
    return torch.from_numpy(halves).view(torch.bfloat16).float()


@KERNELS
@pytest.mark.parametrize("multiplier", [1.0, 448 / 0.37, 3.0, 2.0**-9, 448 * 2.0**100])
def test_every_value_rounds_as_in_torch(kernel, multiplier):
    out, values = np.empty(1 << 16, np.uint8), floats(EVERY_BF16)
    kernel.quantise(EVERY_BF16, 0, 1 << 16, np.full(512, multiplier, np.float32), out)
    expected = (values * multiplier).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    finite = values.isfinite().numpy()
    assert np.array_equal(out[finite], expected[finite])
    assert np.array_equal(out[~finite], 0x7F | EVERY_BF16[~finite] >> 15 << 7)


@KERNELS
@pytest.mark.parametrize("shape", [(1, 1), (300, 1), (1, 300), (128, 128), (129, 257), (260, 127)])
def test_runs_cut_anywhere_give_what_each_tile_gives_alone(kernel, shape):
    random, (rows, columns) = np.random.default_rng(sum(shape)), shape
    ceilings = random.integers(1, 0x8000, (tile_count(rows), tile_count(columns)))
    ceilings = ceilings.repeat(128, 0).repeat(128, 1)[:rows, :columns]
    magnitudes = np.maximum(ceilings - random.integers(0, 2500, shape), 0)
    matrix = (magnitudes | random.integers(0, 2, shape) << 15).astype(np.uint16)
    matrix.flat[random.integers(0, matrix.size, 3)] = 0x7F80, 0xFF80, 0xFFFF
    cuts = np.unique([0, *random.integers(0, matrix.size, 7), matrix.size]).tolist()
    runs = [slice(*ends) for ends in pairwise(cuts)]

    maxima, out = np.zeros((tile_count(rows), tile_count(columns)), np.uint16), np.empty(shape, np.uint8)
    for run in runs:
        kernel.raise_maxima(matrix.ravel()[run], run.start, columns, maxima.ravel())
    multipliers = multipliers_for(maxima)
    for run in runs:
        kernel.quantise(matrix.ravel()[run], run.start, columns, multipliers.ravel(), out.ravel()[run])

    for row, column in np.ndindex(maxima.shape):
        tile = np.s_[128 * row : 128 * row + 128, 128 * column : 128 * column + 128]
        values = floats(matrix[tile].copy())
        assert floats(maxima)[row, column] == values.nan_to_num(0, 0, 0).abs().max()
        scaled = torch.where(values.isfinite(), values * multipliers[row, column].item(), torch.nan).copysign(values)
        assert np.array_equal(out[tile], scaled.to(torch.float8_e4m3fn).view(torch.uint8))


def test_every_finite_maximum_has_a_finite_scale():
    multipliers = multipliers_for(EVERY_BF16[:0x7F80])
    assert multipliers[0] == 1
    assert np.isfinite(multipliers).all()
    assert np.isfinite(448 / multipliers).all()


@pytest.mark.parametrize("name", list(available())[1:])
def test_c_refuses_a_run_beyond_its_tiles(name):
    with pytest.raises(ValueError, match="kernel called without"):
        available()[name].raise_maxima(EVERY_BF16[:2], 128 * 200 - 1, 200, np.zeros(2, np.uint16))
