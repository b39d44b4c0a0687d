"""The native batches against the general path, which goes block by block."""

import contextlib
import io
import os
import shutil
from itertools import chain, pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import pulse_cli
from examples.simulated import save
from pulse_cli import disk, pools
from pulse_cli.checkpoints import hashing, recipes
from pulse_cli.checkpoints.checkpoint import Checkpoint, Segment
from pulse_cli.checkpoints.contents import Memory, RoundedToBf16, read_all
from pulse_cli.checkpoints.reading import open_checkpoint
from pulse_cli.formats.digests import block_digest
from pulse_cli.formats.errors import InputError
from pulse_cli.formats.layout import BLOCK, tensor
from pulse_cli.formats.patch import Patch
from pulse_cli.kernels.choice import kernel
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.words import BF16, BYTE, DecodeError, as_bytes
from pulse_cli.patches import coder
from pulse_cli.patches.encoding import encode_patch
from pulse_cli.patches.non_finite import NonFiniteSearch
from pulse_cli.patches.updates import element_type, folded, in_memory
from pulse_cli.patches.views import patched
from pulse_cli.pools import Threads
from tests.support.files import contents

pytestmark = pytest.mark.skipif(kernel().name == "numpy", reason="the C extension is not built")

WORDS = {"BF16": np.uint16, "F32": np.uint32, "F8_E4M3": np.uint8, "I64": np.uint64}
TENSORS = [("BF16", BLOCK + 77), ("F32", BLOCK // 2 + 5), ("F8_E4M3", 70001), ("I64", 900), ("BF16", 0), ("BF16", 1)]
TENSORS += [("BF16", 40000), ("BF16", 33), ("F32", 5000), ("BF16", 50000), ("BF16", 60000), ("BF16", 3000)]


def without_batches():
    return mock.patch.object(type(kernel()), "batches", return_value=None)


def saves(count):
    """Simulated steps. Among the tensors, one never changes, one is mostly zeros, and one is replaced each time."""
    random = np.random.default_rng(0)

    def noise(dtype, size):
        return as_bytes(random.bytes(size * WORDS[dtype]().itemsize)).view(WORDS[dtype]).copy()

    weights = {f"t{number:02}": (dtype, noise(dtype, size)) for number, (dtype, size) in enumerate(TENSORS)}
    weights["t11"][1][:] = 0
    for step in range(count):
        for name, (dtype, words) in weights.items():
            if name == "t10":
                words[:] = noise(dtype, len(words))
            elif name != "t09" and len(words):
                words[random.integers(0, len(words), len(words) // 100 + 1)] += 1
        save(Path(f"step-{step}/a.safetensors"), dict(list(weights.items())[:7]))
        save(Path(f"step-{step}/b.safetensors"), dict(list(weights.items())[7:]))
    return [Path(f"step-{step}") for step in range(count)]


@pytest.mark.parametrize("cast", [None, "bf16"])
def test_batches_give_the_same_patch_and_do_most_of_the_work(cast):
    base, target = saves(2)
    with without_batches():
        pulse_cli.diff(base, target, "general", cast=cast)
    with mock.patch.object(coder, "encode_block", side_effect=AssertionError):
        pulse_cli.diff(base, target, "native", cast=cast, threads=3)
    assert contents("native") == contents("general")


@pytest.mark.parametrize("budget", [recipes.MOST_PAYLOAD_BYTES, 30000])
def test_a_chain_is_written_and_applied_in_place(budget, monkeypatch):
    monkeypatch.setattr(recipes, "MOST_PAYLOAD_BYTES", budget)
    steps = saves(4)
    patches = [f"{number}.pulse" for number in range(3)]
    for base, target, patch in zip(steps, steps[1:], patches, strict=False):
        pulse_cli.diff(base, target, patch)
    for count in (1, 3):
        with mock.patch.object(hashing, "block_digest", wraps=block_digest) as general:
            pulse_cli.apply(steps[0], patches[:count], f"out-{count}")
        assert general.call_count <= (4 if budget > BLOCK else 10)  # of 16 blocks, and what overwrites its source
        pulse_cli.apply(shutil.copytree(steps[0], f"own-{count}"), patches[:count], in_place=True)
        assert contents(f"out-{count}") == contents(f"own-{count}") == contents(steps[count])


@pytest.fixture
def tight(monkeypatch):
    """Long batches of small files, and buffers that are full at once."""
    monkeypatch.setattr(pools, "_BATCH_BYTES", 1 << 16)
    monkeypatch.setattr(pools, "_LONG_BATCHES_A_THREAD", 1)
    monkeypatch.setattr(coder, "_MOST_HELD", 1000)
    for name in ("_FULL_BYTES", "_FULL_CHANGES", "_WRITTEN_AT_ONCE"):
        monkeypatch.setattr(f"pulse_cli.kernels.native_batches.{name}", 1000)


def test_calls_that_stop_early_give_the_same_bytes(tight):
    base, target = saves(2)
    with without_batches():
        pulse_cli.diff(base, target, "general")
    pulse_cli.diff(base, target, "patch", threads=2)
    assert contents("patch") == contents("general")
    pulse_cli.apply(base, "patch", "out", threads=1)
    pulse_cli.apply(base, "patch", in_place=True, threads=1)
    assert contents("out") == contents(base) == contents(target)


@pytest.mark.parametrize("way", [contextlib.nullcontext, without_batches])
def test_a_long_edit_is_resumed_and_a_dense_block_is_journaled_whole(way):
    words = np.random.default_rng(0).integers(1, 60000, 3 * BLOCK + 99, np.uint16)
    base = save(Path("base.safetensors"), {"w": ("BF16", words)})
    words[::1000] += 1
    words[3 * BLOCK // 2 : 2 * BLOCK] += 1  # every word of one block, which is still best coded sparse
    pulse_cli.diff(base, target := save(Path("target.safetensors"), {"w": ("BF16", words)}), "patch")
    with mock.patch.object(disk, "edit_at", side_effect=ZeroDivisionError), pytest.raises(ZeroDivisionError):
        pulse_cli.apply(base, "patch", in_place=True, threads=1)
    (edits,) = Path().glob(".pulse-journal*/edits")
    assert BLOCK < edits.stat().st_size < 1.1 * BLOCK
    with way(), mock.patch.object(disk, "edit_at", wraps=disk.edit_at) as edit_at:
        assert pulse_cli.apply(base, "patch", in_place=True).already_target
    assert sorted(call.args[2] for call in edit_at.call_args_list) == [BLOCK, 2 * BLOCK + 198, 3 * BLOCK]
    assert contents(base) == contents(target)


def test_a_native_write_that_fails_says_that_it_is_not_done():
    data, batches = np.ones(100, np.uint8), kernel().batches()
    Path("file").write_bytes(bytes(100))
    with Path("file").open("rb") as file:
        assert batches.write([((data, 0, 100, False), BYTE, ())], (file.fileno(), 0)) == []
        assert not batches.edit((file.fileno(), 0), 100, Delta(np.array([5], np.uint32), data[:1]))
    with pytest.raises(OSError, match="cut off"):
        disk.edit_at(Path("file"), 50, 100, Delta(np.array([5], np.uint32), data[:1]))
    assert Path("file").read_bytes() == bytes(100)


@pytest.mark.parametrize("way", [contextlib.nullcontext, without_batches])
@pytest.mark.parametrize("count", [1, 2])
def test_a_copy_in_memory_takes_its_deltas_from_the_decoder(count, way):
    steps = saves(count + 1)
    old, new = (open_checkpoint(steps[number]).tensors() for number in (0, -1))
    target = base = in_memory(open_checkpoint(steps[0]), Checkpoint("nothing"), Threads(2))
    for before, after in pairwise(steps):
        pulse_cli.diff(before, after, "patch", force=True)
        data = Path("patch").read_bytes()
        target = patched(target, Patch(lambda at, size, data=data: data[at : at + size], len(data), ""))
    with way(), mock.patch.object(hashing, "block_digest", wraps=block_digest) as general:
        found = in_memory(target, base, Threads(2))
    assert (general.call_count <= 2) == (way is not without_batches)
    for name, (spec, content, _) in found.tensors().items():
        before, after = (as_bytes(read_all(side[name].content)).view(element_type(spec)) for side in (old, new))
        if len(after) > 1 and name != "t10":
            assert (content.delta.indices.dtype, content.delta.values.dtype) == (np.int64, after.dtype)
            assert np.array_equal(content.delta.indices, np.flatnonzero(before != after))
    assert found.tensors()["t10"].content.delta.is_whole
    assert hashing.fingerprint_of(folded(found), Threads(1)) == target.expected


@pytest.mark.parametrize("place", [0, 2049, 4098])
@pytest.mark.parametrize(
    ("dtype", "unsigned", "largest", "bad"),
    [
        ("BF16", "<u2", 0x7F7F, 0xFF80),
        ("F16", "<u2", 0x7BFF, 0x7C00),
        ("F32", "<u4", 0x7F7F_FFFF, 0x7F80_0000),
        ("F64", "<u8", 0x7FEF << 48, 0xFFF0 << 48),
        ("F8_E4M3", "u1", 0x7E, 0xFF),
        ("F8_E5M2", "u1", 0x7B, 0x7C),
        ("F8_E4M3FNUZ", "u1", 0x7F, 0x80),
    ],
)
def test_one_new_nan_is_found_in_any_place(dtype, unsigned, largest, bad, place):
    def holding(words):
        return Checkpoint("", {"": [Segment(tensor("w", dtype, words.shape), Memory(words.view(np.uint8)))]})

    base = np.random.default_rng(0).integers(1, 100, 4099).astype(unsigned)
    for value, found in ((largest, None), (bad, (1, 1, ("w",)))):
        target, search = base.copy(), NonFiniteSearch()
        target[place] = value
        encode_patch(holding(base), holding(target), io.BytesIO().write, Threads(1), search=search)
        assert search.result() == (found and type(search.result())(*found))


def test_memory_is_rounded_as_by_the_general_path():
    floats = Memory(as_bytes(np.random.default_rng(0).bytes(2 * BLOCK + 70004)))
    view = Checkpoint("", {"": [Segment(tensor("w", "BF16", (floats.size // 4,)), RoundedToBf16(floats))]})
    with without_batches():
        general = hashing.scan(view, Threads(1), "")
    assert hashing.scan(view, Threads(1), "") == general


def test_a_damaged_payload_stops_a_batch_or_decodes_as_it_does_alone():
    random, batches = np.random.default_rng(0), kernel().batches()
    base = as_bytes(random.bytes(40002))
    target = base.copy()
    target[random.integers(0, len(base), 300)] ^= 1
    sound, outcomes = kernel().encode(base, target, BF16)[0], set()
    for _ in range(500):
        payload = bytearray(sound[: random.choice([len(sound), len(sound), random.integers(1, len(sound))])])
        payload[random.integers(len(payload))] ^= 1 << random.integers(8)
        recipe = ((base, 0, len(base), False), BF16, (bytes(payload),))
        scanned = batches.scan([recipe, recipe], keep=True, list_changes=True)
        outcomes.add(scanned is None)
        try:
            kernel().decode(base, bytes(payload), BF16, target)
        except DecodeError:
            assert scanned is None
        else:
            assert scanned.data.tobytes() == 2 * target.tobytes()
            replayed = np.tile(base, 2).view(np.uint16)
            replayed[scanned.changes.indices] = scanned.changes.values
            assert replayed.tobytes() == scanned.data.tobytes()
    assert outcomes == {True, False}


@pytest.mark.parametrize("layers", [0, 1, 2, 3])
def test_a_block_past_4_gb_is_hashed_and_listed_as_its_chain_leaves_it(layers):
    random = np.random.default_rng(0)
    steps = [as_bytes(random.bytes(70002)).view(np.uint16)]
    for _ in range(layers):
        steps.append(steps[-1] ^ (random.random(len(steps[0])) < 0.1))  # which undoes some earlier changes
    blocks = [step.view(np.uint8) for step in steps]
    payloads = tuple(kernel().encode(old, new, BF16)[0] for old, new in pairwise(blocks))
    with Path("sparse-file").open("wb") as file:
        file.seek(offset := 2**32 + 1)
        file.write(blocks[0])
    both = [((place, at, 70002, False), BF16, payloads) for place, at in ((b"sparse-file", offset), (blocks[0], 0))]
    for keep in (False, True):
        scanned = kernel().batches().scan(both, keep=keep, list_changes=keep)
        assert scanned.digests == 2 * [block_digest(blocks[-1])]
    old, new = np.tile(steps[0], 2), np.tile(steps[-1], 2)
    assert scanned.data.tobytes() == new.tobytes()
    assert scanned.changes.indices.tolist() == np.flatnonzero(old != new).tolist()
    assert scanned.changes.values.tolist() == new[old != new].tolist()


@pytest.mark.parametrize("origin", [(-1, 4, False), (98, 4, False), (0, 60, True), (0, 0, False), (0, 3, True)])
def test_a_recipe_may_not_reach_past_its_memory(origin):
    with pytest.raises(ValueError, match="kernel called without"):
        kernel().batches().scan([((np.zeros(100, np.uint8), *origin), BYTE, ())], keep=True, list_changes=False)


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, BLOCK)])
def test_a_file_that_goes_or_shrinks_is_named_and_no_descriptor_stays_open(harm):
    base, target = map(open_checkpoint, saves(2))
    harm("step-1/a.safetensors")
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    with pytest.raises(InputError, match="changed while it was read"):
        hashing.scan(target, Threads(2), "")
    with pytest.raises(InputError, match="changed while it was read"):
        encode_patch(base, target, io.BytesIO().write, Threads(2))
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_long_batches_give_each_block_once_and_in_order():
    sizes, reports = [0, 3, 301 * BLOCK + 1, BLOCK], []
    workers = Threads(1, lambda phase, done, total: reports.append(done))
    with workers.batches("", sizes, list, may_be_long=True) as results:
        assert list(chain.from_iterable(results)) == [(1, 0), *((2, number) for number in range(302)), (3, 0)]
    assert len(reports) < 30
    assert reports[-1] == sum(sizes)


@pytest.mark.parametrize("threads", [1, 3])
def test_work_that_stops_early_gets_each_block_once_and_then_short_batches(threads):
    worked, lengths, reports = [], [], []

    def work(batch):
        lengths.append(len(batch))
        worked.extend(done := batch if batch[-1][1] < 200 else batch[:3])
        return done

    workers = Threads(threads, lambda phase, done, total: reports.append(done))
    with workers.batches("", [2000 * BLOCK], work, may_be_long=True) as results:
        assert list(chain.from_iterable(results)) == sorted(worked) == [(0, number) for number in range(2000)]
    assert lengths[0] > 40
    assert max(lengths[20:]) == 4
    assert reports == sorted(reports)
    assert reports[-1] == 2000 * BLOCK
