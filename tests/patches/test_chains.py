import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import pulse_cli
from examples.simulated import Simulation, save
from pulse_cli.checkpoints.checkpoint import Checkpoint
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.formats.layout import BLOCK
from pulse_cli.formats.patch import JoinedPatch, Patch
from pulse_cli.patches import layers
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.patches.views import patched
from pulse_cli.pools import Threads
from tests.support.files import contents, flip


def peak_of(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_chain_takes_little_more_memory_than_one_patch(monkeypatch):
    monkeypatch.setattr(layers, "_BYTES_IN_MEMORY", 0)
    simulation = Simulation(layers=300, width=16, lr=1e-5)
    saves = [simulation.step().save(Path(f"step-{step}")) for step in range(8)]
    patches = [f"{step}.pulse" for step in range(1, 8)]
    for saved in saves:
        pulse_cli.push(saved, "stream", anchor_every=100)
    for base, target, patch in zip(saves, saves[1:], patches, strict=False):
        pulse_cli.diff(base, target, patch)

    def peaks(count):
        pulse_cli.pull("stream", f"pulled-{count}", version=1)
        pull, pulling = peak_of(lambda: pulse_cli.pull("stream", f"pulled-{count}", version=1 + count, threads=1))
        _, applying = peak_of(lambda: pulse_cli.apply(saves[0], patches[:count], f"out-{count}", threads=1))
        assert pull.patches == count
        assert contents(f"pulled-{count}") == contents(f"out-{count}") == contents(saves[count])
        return np.array([pulling, applying])

    one = peaks(1)
    assert max(peaks(7) / one) < 1.5


SIZES = st.sampled_from([0, 2, 5000, BLOCK // 2 - 1, BLOCK // 2, BLOCK // 2 + 300, BLOCK + 7])


@settings(max_examples=15)
@given(st.lists(st.tuples(SIZES, st.sampled_from([0, 3, None])), min_size=3, max_size=6), st.sampled_from([0, 1 << 20]))
def test_a_tensor_may_shrink_grow_and_be_replaced_along_a_chain(steps, budget):
    random, weights = np.random.default_rng(0), np.zeros(0, np.uint16)
    with tempfile.TemporaryDirectory(dir=".") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "_BYTES_IN_MEMORY", budget)
        for number, (size, changes) in enumerate(steps):
            weights = np.pad(weights[:size], (0, max(size - len(weights), 0)))
            if changes is None or not number:
                weights = random.integers(0, 1 << 16, size, np.uint16)
            elif size:
                weights[random.integers(0, size, changes)] += 1
            last = save(Path(folder, f"{number}.safetensors"), {"w": ("BF16", weights)})
            if number:
                pulse_cli.diff(f"{folder}/{number - 1}.safetensors", last, f"{folder}/{number}.pulse")
        pulse_cli.apply(f"{folder}/0.safetensors", sorted(Path(folder).glob("*.pulse")), f"{folder}/out")
        assert contents(f"{folder}/out") == contents(last)


def test_a_tensor_that_is_resized_by_each_of_a_thousand_patches():
    bits = np.random.default_rng(0).integers(0, 1 << 16, 500, np.uint16)
    short, long = (save(Path(f"{size}.safetensors"), {"w": ("BF16", bits[:size])}) for size in (498, 500))
    pulse_cli.diff(short, long, "grow")
    pulse_cli.diff(long, short, "shrink")
    pulse_cli.apply(short, ["grow", "shrink"] * 500 + ["grow"], "out")
    assert contents("out") == contents(long)


def test_a_damaged_patch_is_refused_though_the_base_is_already_past_it(steps):
    for number in range(3):
        pulse_cli.diff(steps[number], steps[number + 1], f"{number}.pulse")
    flip("1.pulse")
    with pytest.raises(pulse_cli.DamagedError, match=r"1\.pulse"):
        pulse_cli.apply(steps[3], [f"{number}.pulse" for number in range(3)], "out")


def test_lanes_are_read_as_one_patch_though_their_files_sort_otherwise():
    def opened(data):
        return Patch(lambda offset, size: bytes(data[offset : offset + size]), len(data), "lane")

    weights = {"b": np.arange(BLOCK // 2 + 9).astype(np.uint16), "a": np.arange(70, dtype=np.uint16)}
    stored = [bytearray(), bytearray()]
    for data, (name, bits) in zip(stored, weights.items(), strict=True):
        save(Path(name, f"{name}.safetensors"), {name: ("BF16", bits)})
        encode_patch(None, open_checkpoint(name), data.extend, Threads())
    lanes, whole = list(map(opened, stored)), b"".join(stored)
    joined = JoinedPatch(lanes, lambda offset, size: whole[offset : offset + size], "both", lanes[0].manifest.target)
    tensors = patched(Checkpoint("nothing"), joined).tensors()
    assert {name: read_all(tensors[name].content) for name in weights} == {n: w.tobytes() for n, w in weights.items()}
