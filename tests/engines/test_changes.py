"""The changes that a pull records are exactly those between the two versions."""

from pathlib import Path

import numpy as np
import pytest

import pulse_cli
from examples.simulated import save
from pulse_cli.folders.changes import ChangesFile, NeedsReloadError
from pulse_cli.folders.in_place import InPlaceFolder
from pulse_cli.folders.pulled_folder import PulledFolder
from pulse_cli.pools import Threads
from pulse_cli.replicas.follower import Follower
from pulse_cli.streams.stream import opened_stream

pytestmark = pytest.mark.in_a_ram_disk

LAYOUT = {
    "large": ("BF16", np.uint16, 2_300_001),
    "next": ("BF16", np.uint16, 7),
    "empty": ("BF16", np.uint16, 0),
    "still": ("BF16", np.uint16, 70_000),
    "scales": ("F32", np.uint32, 500),
    "rewritten": ("F16", np.uint16, 300),
    "odd": ("F8_E4M3", np.uint8, 1001),
    "after": ("BF16", np.uint16, 900),
}


def pulled(folder):
    with opened_stream("stream", None, ()) as stream, folder.locked():
        follower = Follower(stream, folder, Threads(2))
        follower.commit(fetched := follower.stage_version(follower.select(None, None, is_waiting=False)))
    return fetched.version.weights


def push(tensors, **options):
    save(Path("model/model.safetensors"), {name: (LAYOUT[name][0], bits) for name, bits in tensors.items()})
    pulse_cli.push("model", "stream", **options)


def stepped(tensors, random):
    moved = {name: bits + (random.random(bits.shape) < 0.01) for name, bits in tensors.items()}
    moved["large"][[0, -1]] += 1
    return moved | {"still": tensors["still"], "rewritten": random.integers(1 << 14, size=300, dtype=np.uint16)}


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def first(random):
    return {name: random.integers(100, size=size, dtype=kind) for name, (_, kind, size) in LAYOUT.items()}


@pytest.mark.parametrize("patches", [1, 2])
@pytest.mark.parametrize("kind", [PulledFolder, InPlaceFolder])
def test_they_lead_from_the_old_bits_to_the_new(first, random, kind, patches):
    folder, last = kind("dest", Threads(2), records_changes=True), first
    push(first)
    base = pulled(folder)
    for _ in range(patches):
        push(last := stepped(last, random))
    changes = ChangesFile(folder.changes, pulled(folder))
    assert changes.base_digest == base
    held = {name: bits.copy() for name, bits in first.items()}
    for (name, _, shape, _), (indices, new, _), old in changes:
        assert (shape, old.tolist()) == (held[name].shape, held[name][indices].tolist())
        assert (old != new).all()
        held[name][indices] = new
    assert {name: bits.tobytes() for name, bits in held.items()} == {n: bits.tobytes() for n, bits in last.items()}


@pytest.mark.parametrize("kind", [PulledFolder, InPlaceFolder])
def test_there_are_none_between_other_tensors_or_for_another_version(first, kind):
    folder = kind("dest", Threads(2), records_changes=True)
    push(first)
    base = pulled(folder)
    push(first | {"after": first["after"].reshape(30, 30)})
    with pytest.raises(NeedsReloadError, match="shapes"):
        ChangesFile(folder.changes, pulled(folder))
    with pytest.raises(NeedsReloadError, match="no changes were recorded"):
        ChangesFile(folder.changes, base)
