import numpy as np
import pytest
from hypothesis import given, strategies as st

from examples.simulated import Simulation
from pulse_cli.kernels import dense
from pulse_cli.kernels.choice import available
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.loco_reference import MOST_STEPS, SIZE_BINS, Gate, Gated, Grid, OuterStep
from pulse_cli.kernels.words import BF16, DecodeError, word_format

KERNELS = list(available().values())
DTYPES = ["BF16", "F16", "F32", "F8_E4M3", "F8_E5M2", "U8", "I16", "I64"]
SEEDS = st.integers(0, 2**32)
SIZES = st.sampled_from([1, 2, 63, 64, 65, 1000, 16383, 16384, 16385, 50_000])


def changed_words(seed, size, words, share, far):
    draws = np.random.default_rng(seed)
    base = draws.integers(0, 256, size * words.width, np.uint8)
    steps = draws.integers(1, 2 ** (8 * words.width) if far else 3, size) * draws.choice([-1, 1], size)
    return base, (base.view(words.unsigned) + steps * (draws.random(size) < share)).astype(words.unsigned).view(
        np.uint8
    )


def test_the_c_kernels_are_built():
    assert "portable" in available()


@given(
    SEEDS, SIZES, st.sampled_from(DTYPES), st.sampled_from([0, 0.001, 0.02, 0.4, 0.9, 1]), st.booleans(), st.booleans()
)
def test_every_kernel_gives_the_same_bytes_and_decodes_them(seed, size, dtype, share, far, with_steps):
    words = word_format(dtype)
    base, target = changed_words(seed, size, words, share, far)
    expected = np.flatnonzero(base.view(words.unsigned) != target.view(words.unsigned))
    ((payload, count),) = {kernel.encode(base, target, words, with_steps=with_steps) for kernel in KERNELS}
    assert count == len(expected)
    for kernel in KERNELS:
        assert np.array_equal(kernel.differences(base, target, words.width), expected)
        mirror, new = base.view(words.unsigned).copy(), target.view(words.unsigned)
        indices, values = kernel.changes(mirror, new, 2**33, True)
        assert (indices - 2**33).tolist() == expected.tolist()
        assert (values.tobytes(), mirror.tobytes()) == (new[expected].tobytes(), new.tobytes())
        if payload and with_steps:
            kernel.decode(base, payload, words, out := np.empty_like(base))
            kernel.decode(same := base.copy(), payload, words, same)
            assert out.tobytes() == same.tobytes() == target.tobytes()
            positions, values, _ = kernel.decode_changes(base, payload, words)
            assert (positions.dtype, values.dtype) == (np.uint32, new.dtype)
            assert (positions.tolist(), values.tolist()) == (expected.tolist(), new[expected].tolist())
        elif payload:
            assert np.array_equal(kernel.positions(base, payload, words), expected)


def test_every_kernel_agrees_on_a_whole_block_of_weights():
    simulation = Simulation(layers=1, width=1024, lr=1e-5)
    base, target = (simulation.step().tensors()["layers.0.weight"][1].view(np.uint8).ravel() for _ in range(2))
    ((payload, count),) = {kernel.encode(base, target, BF16) for kernel in KERNELS}
    assert 8 * len(payload) < 7 * count
    for kernel in KERNELS:
        kernel.decode(base, payload, BF16, out := np.empty_like(base))
        assert out.tobytes() == target.tobytes()


@given(SEEDS, st.integers(0, 10**6), st.integers(1, 255))
def test_every_kernel_treats_a_damaged_payload_alike(seed, place, flip):
    base, target = changed_words(seed, 3000, BF16, 0.05, far=False)
    payload = bytearray(KERNELS[0].encode(base, target, BF16)[0])
    payload[place % len(payload)] ^= flip

    def outcome(kernel):
        try:
            kernel.decode(base, bytes(payload), BF16, out := np.empty_like(base))
        except DecodeError:
            return None
        return out.tobytes()

    def outcome_of_changes(kernel):
        try:
            kernel.write(kernel.decode_changes(base, bytes(payload), BF16), out := base.copy())
        except DecodeError:
            return None
        return out.tobytes()

    assert len({*map(outcome, KERNELS), *map(outcome_of_changes, KERNELS)}) == 1


@given(SEEDS, SIZES, st.sampled_from([1, 2, 4]), st.sampled_from([1, 4, 256]))
def test_dense_blocks_round_trip(seed, size, width, symbols):
    data = np.random.default_rng(seed).integers(0, symbols, size * width, np.uint8)
    dense.decompress(dense.compress(data, width), width, out := np.empty_like(data))
    assert out.tobytes() == data.tobytes()


@pytest.mark.parametrize("kernel", KERNELS, ids=list(available()))
def test_rounding_to_bf16_is_torchs(kernel):
    import torch

    tails = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    floats = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | tails).ravel().view(np.float32)
    kernel.round_to_bf16(floats.view(np.uint8), out := np.empty(2 * len(floats), np.uint8))
    expected = torch.from_numpy(floats).bfloat16().view(torch.uint16).numpy()
    assert np.array_equal(out.view(np.uint16), np.where(np.isnan(floats), 0xFFFF, expected))


@given(SEEDS, SIZES, st.sampled_from([1.0, 7.0, 0.3]), st.integers(0, 23), st.booleans(), st.booleans())
def test_gate_and_outer_step_give_the_same_bits_and_lose_nothing(seed, size, gain, value_bits, is_gated, from_bf16):
    theta, move, before = np.random.default_rng(seed).standard_normal((3, size), np.float32) * np.float32(
        [[0.02], [1e-5], [1e-5]]
    )
    results = set()
    for kernel in KERNELS:
        buffer, out = before.copy(), Gated(np.empty_like(theta), *np.empty((2, size), np.uint16))
        assert kernel.gate(Gate(gain, value_bits, is_gated, from_bf16), theta, theta - move, buffer, out)
        if not from_bf16:
            assert np.array_equal(out.sent + buffer, (theta - (theta - move)) + before)
        assert not (out.sent.view(np.uint32) << (9 + value_bits) if value_bits < 23 else np.zeros(1)).any()
        weights, momentum = theta.copy(), move.copy()
        shards = [
            Delta(np.flatnonzero(sent).astype(np.uint32), sent[sent != 0]) for sent in (out.sent, 0 * move, buffer)
        ]
        assert kernel.outer_step(OuterStep(0.7, 0.9, 2), shards, weights, momentum)
        results.add(b"".join(array.tobytes() for array in (buffer, *out, weights, momentum)))
    assert len(results) == 1


@pytest.mark.parametrize("kernel", KERNELS, ids=list(available()))
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_scatter_writes_only_its_indices_and_checks_them(kernel, width):
    words, indices = np.zeros(1000, f"<u{width}"), np.arange(0, 1000, 7)
    kernel.scatter(words, indices, np.full(len(indices), 9, words.dtype))
    assert np.array_equal(np.flatnonzero(words == 9), indices)
    with pytest.raises((ValueError, IndexError)):
        kernel.scatter(words, np.array([1000]), words[:1])


@given(SEEDS, SIZES, st.sampled_from([1e-7, 3e-5, 2.0**-99]), st.sampled_from([1.0, 1e-35, 1e30]))
def test_the_rounding_gate_gives_the_same_bits_and_leaves_at_most_half_a_step(seed, size, step, scale):
    scales = np.float32([[0.02], [1e-5], [1e-5]]) * np.float32(scale)
    start, move, before = np.random.default_rng(seed).standard_normal((3, size), np.float32) * scales
    grid, update, results = Grid(float(np.float32(step)), 1 / step), (start - (start - move)) + before, set()
    for kernel in KERNELS:
        buffer, steps, counts = before.copy(), np.empty(size, np.int32), np.zeros(SIZE_BINS, np.uint32)
        kernel.count_sizes(start, start - move, buffer, counts)
        assert kernel.round_to_grid(grid, start, start - move, buffer, steps)
        assert (abs(buffer) <= 0.501 * step + 1e-6 * abs(update))[abs(steps) < MOST_STEPS].all()
        assert counts.sum() == size
        results.add(buffer.tobytes() + steps.tobytes() + counts.tobytes())
        for wild in (np.nan, np.inf):
            assert not kernel.round_to_grid(grid, start, np.full_like(start, wild), buffer.copy(), steps)
    assert len(results) == 1


@given(
    SEEDS, st.sampled_from([1, 70, 65536, 140000]), st.sampled_from([0, 0.04, 0.7, 1]), st.sampled_from([1, 9, 2**30])
)
def test_lists_of_steps_round_trip_with_the_same_bytes_and_damage_is_met_alike(seed, words, share, largest):
    draws = np.random.default_rng(seed)
    positions = np.flatnonzero(draws.random(words) < share).astype(np.uint32)
    steps = (draws.integers(1, largest + 1, len(positions)) * draws.choice([-1, 1], len(positions))).astype(np.int32)
    (payload,) = {kernel.encode_steps(Delta(positions, steps), words) for kernel in KERNELS}
    damaged = bytearray(payload)
    damaged[draws.integers(len(payload))] ^= 1 << int(draws.integers(8))

    def outcome(kernel, data):
        try:
            return b"".join(array.tobytes() for array in kernel.decode_steps(data, words)[:2])
        except DecodeError:
            return None

    assert {outcome(kernel, payload) for kernel in KERNELS} == {positions.tobytes() + steps.tobytes()}
    assert len({outcome(kernel, bytes(damaged)) for kernel in KERNELS}) == 1
