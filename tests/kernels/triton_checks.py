"""Holds the Triton kernels to the reference: python -m tests.kernels.triton_checks cpu|cuda|compile.

It is a program, because Triton chooses between interpreter and compiler when it is imported.
"""

import itertools
import sys
from unittest import mock

import numpy as np
import torch

from pulse_cli.kernels import devices, loco_reference, triton_kernels
from pulse_cli.kernels.loco_reference import MOST_STEPS, Gate, Gated, Grid
from tests.kernels.test_buckets import check_steps

draws = np.random.default_rng(0)


def check_compact_and_scatter(device):
    cases = itertools.product([1, 33, 4096, 9001], [np.uint8, np.int16, np.int32, np.int64, "cast"], [0, 0.02, 1])
    for size, kind, share in cases:
        source = draws.integers(0, 256, 8 * size, np.uint8).view(np.int32 if kind == "cast" else kind)[:size]
        new = loco_reference.bf16_bits(source.view(np.float32)).view(np.int16) if kind == "cast" else source
        old = new ^ (draws.random(size) < share).astype(new.dtype)
        mirror = torch.tensor(old, device=device)
        indices, values = triton_kernels.compact(torch.tensor(source, device=device), mirror)
        assert np.array_equal(indices.cpu(), np.flatnonzero(old != new)), (size, kind, share)
        if len(indices):
            triton_kernels.scatter(mirror, indices, values)
        assert np.array_equal(mirror.cpu(), new), (size, kind, share)


def check_gate(device):
    scales = np.float32([[0.02], [1e-5], [1e-5]]) * np.float32([1, 1e-35]).repeat(1250)  # half are subnormal
    theta, move, before = draws.standard_normal((3, 2500), np.float32) * scales
    for settings in itertools.starmap(Gate, itertools.product([1.0, 6.3], [0, 2, 23], [True, False], [True, False])):
        buffer, out = before.copy(), Gated(np.empty_like(theta), *np.empty((2, len(theta)), np.uint16))
        loco_reference.gate(settings, theta, theta - move, buffer, out)
        tensors = [torch.tensor(array, device=device) for array in (theta, theta - move, before)]
        assert triton_kernels.gate(settings, *tensors).cpu().numpy().tobytes() == out.sent.tobytes(), settings
        assert tensors[2].cpu().numpy().tobytes() == buffer.tobytes(), settings
        tensors[1][-1] = float("inf")
        assert triton_kernels.gate(settings, *tensors) is None
    for grid in (Grid(2.0**-15, 2.0**15), Grid(float(np.float32(3.1e-5)), 1 / 3.1e-5), Grid(2.0**-99, 2.0**99)):
        buffer, steps = before.copy(), np.empty(len(theta), np.int32)
        loco_reference.round_to_grid(grid, theta, theta - move, buffer, steps)
        tensors = [torch.tensor(array, device=device) for array in (theta, theta - move, before)]
        assert triton_kernels.round_to_grid(grid, *tensors).cpu().numpy().tobytes() == steps.tobytes(), grid
        assert tensors[2].cpu().numpy().tobytes() == buffer.tobytes(), grid
        tensors[1][-1] = float("nan")
        assert triton_kernels.round_to_grid(grid, *tensors) is None


def check_buckets(device):
    with mock.patch.multiple(devices, is_on_host=lambda _: False, uses_triton=lambda _: True, BUCKET=1000):
        check_steps(device)
    assert not devices._triton_failures


def check_past_32_bits():
    source, mirror = torch.zeros((2, 2**32 + 5), dtype=torch.uint8, device="cuda")
    source[-2] = 7
    indices, values = triton_kernels.compact(source, mirror)
    triton_kernels.scatter(mirror, indices, values)
    assert (indices.tolist(), int(mirror[-2])) == ([2**32 + 3], 7)


def check_compiles():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    k = triton_kernels
    kinds = [("*i32", "*i16", True), *((kind, kind, False) for kind in ("*u8", "*i16", "*i32", "*i64"))]
    launches = [
        (k.gate_weights, ["*fp32"] * 4 + ["*i32", "i64", "fp32", bits, True, flag, k.BLOCK])
        for bits, flag in [(0, True), (22, False)]
    ]
    launches.append(
        (k.round_weights, ["*fp32"] * 3 + ["*i32", "*i32", "i64", "fp32", "fp32", 1.0 * MOST_STEPS, k.BLOCK])
    )
    for source, own, is_cast in kinds:
        launches.append((k.mark_changes, [source, own, "*i32", "*i32", "i64", is_cast, k.WORDS]))
        launches.append((k.gather_changes, [source, "*i32", "*i64", "*i64", own, is_cast, k.WORDS]))
        launches.append((k.scatter_values, [own, "*i64", own, "i64", k.BLOCK]))
    for (function, arguments), architecture in itertools.product(launches, (80, 90)):
        named = dict(zip(function.arg_names, arguments, strict=True))
        constants = {name: value for name, value in named.items() if not isinstance(value, str)}
        source = ASTSource(function, named | dict.fromkeys(constants, "constexpr"), constants)
        built = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options={"enable_fp_fusion": False})
        assert built.asm["cubin"]
        assert "fma.rn.f32" not in built.asm["ptx"]


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        check_compiles()
    else:
        check_compact_and_scatter(sys.argv[1])
        check_gate(sys.argv[1])
        check_buckets(sys.argv[1])
    if sys.argv[1] == "cuda":
        check_past_32_bits()
