"""Holds the Triton kernels to the reference: python -m tests.kernels.triton_checks cpu|cuda|compile.

It is a program, because Triton chooses between interpreter and compiler when it is imported.
"""

import itertools
import sys
from unittest import mock

import numpy as np
import torch

from pulse_cli.kernels import devices, loco_reference, triton_kernels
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
    launches = []
    for source, own, is_cast in kinds:
        launches.append((k.mark_changes, [source, own, "*i32", "*i32", "i64", is_cast, k.WORDS]))
        launches.append((k.gather_changes, [source, "*i32", "*i64", "*i64", own, is_cast, k.WORDS]))
        launches.append((k.scatter_values, [own, "*i64", own, "i64", k.BLOCK]))
    for (function, arguments), architecture in itertools.product(launches, (80, 90)):
        named = dict(zip(function.arg_names, arguments, strict=True))
        constants = {name: value for name, value in named.items() if not isinstance(value, str)}
        source = ASTSource(function, named | dict.fromkeys(constants, "constexpr"), constants)
        built = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
        assert built.asm["cubin"]


if __name__ == "__main__":
    if sys.argv[1] == "compile":
        check_compiles()
    else:
        check_compact_and_scatter(sys.argv[1])
        check_buckets(sys.argv[1])
    if sys.argv[1] == "cuda":
        check_past_32_bits()
