import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, strategies as st

import pulse_cli
from examples.simulated import Simulation, save
from pulse_cli.formats.layout import DTYPE_BITS
from pulse_cli.kernels.choice import available
from tests.support.files import contents, round_trip


def raw_file(path, tensors, dress=lambda text: text):
    """`tensors` has name, dtype, shape and bytes."""
    header, end = {}, 0
    for name, dtype, shape, data in tensors:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + len(data)]}
    text = dress(json.dumps(dict(reversed(header.items())))).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + b"".join(data for *_, data in tensors))
    return path


TENSORS = st.tuples(st.sampled_from([*DTYPE_BITS, "F3_FUTURE"]), st.sampled_from([[4], [0, 8], [3, 4], [40, 100]]))
DRESSES = [
    str,
    "  \n{}".format,
    "{}     ".format,
    lambda text: '{"__metadata__":null' + (text[1:] if text == "{}" else "," + text[1:]),
]


@pytest.mark.in_a_ram_disk
@given(st.data(), st.sampled_from(["context", "plain"]))
def test_any_dtypes_layouts_and_changes_round_trip(data, codec):
    draws = np.random.default_rng(data.draw(st.integers(0, 2**32)))

    def made(name, dtype, shape):
        return name, dtype, shape, draws.bytes(int(np.prod(shape)) * DTYPE_BITS.get(dtype, 24) // 8)

    def nudged(name, dtype, shape, bits):
        return (
            name,
            dtype,
            shape,
            (np.frombuffer(bits, np.uint8) + (draws.random(len(bits)) < 0.02).astype(np.uint8)).tobytes(),
        )

    base = [
        made(name, *kind) for name, kind in data.draw(st.dictionaries(st.text(max_size=4), TENSORS, max_size=5)).items()
    ]
    fates = [lambda *tensor: tensor, nudged, lambda name, *_: made(name, *data.draw(TENSORS)), lambda *_: None]
    target = [
        *filter(None, (data.draw(st.sampled_from(fates))(*tensor) for tensor in base)),
        made("added one", "BF16", []),
    ]
    raw_file("a.safetensors", base, data.draw(st.sampled_from(DRESSES)))
    raw_file("b.safetensors", data.draw(st.permutations(target)), data.draw(st.sampled_from(DRESSES)))
    round_trip("a.safetensors", "b.safetensors", codec=codec)


def test_nan_payloads_and_signed_zeros_survive():
    special = np.array([0, 0x8000, 0x7FC0, 0x7FC1, 0xFFFF, 0x7F80, 0xFF80, 1, 0x8001], np.uint16)
    base, target = np.zeros((2, 10_000), np.uint16)
    base[:81], target[:81] = special.repeat(9), np.tile(special, 9)
    info = round_trip(
        save(Path("a.safetensors"), {"w": ("BF16", base)}), save(Path("b.safetensors"), {"w": ("BF16", target)})
    )
    assert info.changed == 72


def test_every_kernel_and_thread_count_writes_the_same_patch(monkeypatch):
    simulation = Simulation(layers=2, width=1500)
    base, target = simulation.save(Path("a")), simulation.step().save(Path("b"))
    patches = set()
    for name, threads in zip([*available(), "portable"], [1, 2, 3, 7, 16], strict=False):
        monkeypatch.setenv("PULSE_KERNEL", name)
        pulse_cli.diff(base, target, patch := io.BytesIO(), threads=threads)
        patches.add(patch.getvalue())
    assert len(patches) == 1
    assert round_trip(base, target).bits_per_change < 8


def test_resharding_costs_nothing_and_any_sharding_of_the_base_serves():
    simulation = Simulation()
    whole, sharded = simulation.save(Path("whole")), simulation.save(Path("sharded"), shards=3)
    assert round_trip(whole, sharded).patch_bytes < 900
    pulse_cli.diff(whole, target := simulation.step().save(Path("target"), shards=2), "patch")
    pulse_cli.apply(sharded, "patch", "out")
    assert contents("out") == contents(target)


@pytest.mark.parametrize("codec", ["context", "plain"])
def test_a_chain_applies_at_once(steps, codec):
    for number in range(4):
        pulse_cli.diff(steps[number], steps[number + 1], f"{number}.pulse", codec=codec)
    for start in (0, 2):
        pulse_cli.apply(steps[start], [f"{number}.pulse" for number in range(4)], "out", force=True)
        assert contents("out") == contents(steps[4])


def test_a_plain_patch_gives_positions_and_values_without_its_base():
    simulation = Simulation()
    old, base = simulation.tensors(), simulation.save(Path("a"))
    pulse_cli.diff(base, simulation.step().save(Path("b")), "patch", codec="plain")
    for change in pulse_cli.changes("patch"):
        old[change.name][1].ravel()[change.indices] = change.values
    assert all(np.array_equal(old[name][1], bits) for name, (_, bits) in simulation.tensors().items())


def test_a_dense_change_costs_no_more_than_the_compressed_tensors():
    base, target = (Simulation(width=300, seed=seed).save(Path(str(seed))) for seed in (0, 1))
    info = round_trip(base, target)
    assert info.patch_bytes < len(zstandard.compress(contents(target / "model.safetensors"), 3))
    assert "another model" in info.notes[0]


@pytest.mark.parametrize(
    ("dtype", "kind"), [("F16", np.uint16), ("F32", np.uint32), ("F8_E4M3", np.uint8), ("U8", np.uint8)]
)
def test_other_dtypes_are_sparse_too(dtype, kind):
    draws = np.random.default_rng(0)
    bits = draws.integers(0, np.iinfo(kind).max, 200_000, kind)
    base = save(Path("a.safetensors"), {"w": (dtype, bits)})
    target = save(Path("b.safetensors"), {"w": (dtype, bits + (draws.random(len(bits)) < 0.01).astype(kind))})
    assert round_trip(base, target).bits_per_change < 13


def test_side_files_travel_and_a_large_unchanged_one_does_not(steps):
    base, target = steps[:2]
    for folder in (base, target):
        (folder / "tokenizer.json").write_bytes(np.random.default_rng(0).bytes(500_000))
    (base / "old.txt").write_text("gone")
    (target / "sub folder/模型").mkdir(parents=True)
    (target / "sub folder/模型/é $(x).txt").write_text("new")
    (target / "empty").touch()
    assert round_trip(base, target).patch_bytes < 2000

    pulse_cli.diff(base, target, "patch")
    (base / "tokenizer.json").unlink()
    with pytest.raises(pulse_cli.WrongBaseError, match=r"tokenizer\.json"):
        pulse_cli.apply(base, "patch", "out")
    assert "tokenizer.json" not in pulse_cli.diff(base, target, "other", exclude="token*").files


def test_a_cache_snapshot_of_links_gives_plain_files(steps):
    for name, step in zip("ab", steps, strict=False):
        for folder in (name, f"{name}-hop"):
            Path(folder).mkdir()
        for file in step.iterdir():
            file.chmod(0o444)
            Path(f"{name}-hop", file.name).symlink_to(file)
            Path(name, file.name).symlink_to(f"../{name}-hop/{file.name}")
    pulse_cli.diff("a", "b", "patch")
    pulse_cli.apply("a", "patch", "out")
    assert contents("out") == contents(steps[1])
    assert not any(file.is_symlink() for file in Path("out").iterdir())


def test_a_cast_patch_applies_to_the_view_and_to_the_masters():
    simulation = Simulation()
    masters, view = simulation.save(Path("f0"), 2, "F32"), simulation.save(Path("h0"), 2)
    simulation.step().save(Path("f1"), 2, "F32")
    assert "cast='bf16'" in pulse_cli.diff(masters, "f1", "patch").notes[0]
    pulse_cli.diff(masters, "f1", "patch", cast="bf16", force=True)
    for base in (masters, view):
        pulse_cli.apply(base, "patch", "out", force=True)
        assert contents("out") == contents(simulation.save(Path("h1"), 2))

    pulse_cli.diff(masters, "f1", "patch", cast="bf16", keep="layers.1.*", force=True)
    pulse_cli.apply(masters, "patch", "out", force=True)
    assert [t.name for t in pulse_cli.inspect("out").tensors if t.dtype == "F32"] == ["layers.1.weight"]


@pytest.mark.parametrize("change", ["module.", "_orig_mod.", "padded", "lm_head"])
def test_prefixes_a_padded_vocabulary_and_a_duplicated_head_stay_small(change):
    simulation = Simulation(width=300)
    base, tensors = save(Path("a.safetensors"), simulation.tensors()), simulation.step().tensors()
    usual, first = round_trip(base, save(Path("b.safetensors"), tensors)).patch_bytes, tensors["layers.0.weight"][1]
    if change == "padded":
        tensors["layers.0.weight"] = "BF16", np.concatenate([first, np.zeros((20, 300), np.uint16)])
    elif change == "lm_head":
        tensors["lm_head.weight"] = "BF16", first
    else:
        tensors = {change + name: tensor for name, tensor in tensors.items()}
    assert round_trip(base, save(Path("b.safetensors"), tensors)).patch_bytes < 1.2 * usual


def test_consolidated_beside_shards_and_slices_that_share_names():
    runs = [Simulation(width=200, seed=seed) for seed in (0, 1)]
    for folder in (Path("a"), Path("b")):
        runs[0].step().save(folder, shards=2)
        save(folder / "consolidated.safetensors", runs[0].tensors())
        save(folder / "rank-1.safetensors", runs[1].step().tensors())
    assert round_trip("a", "b").ratio > 100


def test_no_names_in_common_is_explained():
    tensors = Simulation().tensors()
    other = {f"x{number}": ("BF16", bits[1:]) for number, (_, bits) in enumerate(tensors.values())}
    assert (
        "no tensor name"
        in round_trip(save(Path("a.safetensors"), tensors), save(Path("b.safetensors"), other)).notes[0]
    )


def test_any_large_file_that_changed_in_place_is_sparse():
    data = np.random.default_rng(0).integers(0, 256, 3_000_000, np.uint8)
    data.tofile("a.onnx_data")
    data[::500] += 1
    data.tofile("b.onnx_data")
    assert round_trip("a.onnx_data", "b.onnx_data").ratio > 100


def test_a_hundred_thousand_tensors():
    bits = np.random.default_rng(0).integers(0, 2**16, (100_000, 32), np.uint16)
    base = save(Path("a.safetensors"), {f"experts.{number}.w": ("BF16", row) for number, row in enumerate(bits)})
    bits[::100, 3] += 1
    target = save(Path("b.safetensors"), {f"experts.{number}.w": ("BF16", row) for number, row in enumerate(bits)})
    assert round_trip(base, target).patch_bytes < 1_000_000


def test_a_tensor_of_more_than_2_to_the_32_elements():
    size = 2**32 + 1000
    text = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [size], "data_offsets": [0, size]}}).encode()
    for name, last in (("a", b"\0"), ("b", b"\7")):
        with Path(f"{name}.safetensors").open("wb") as file:  # holes, which take no room
            file.write(len(text).to_bytes(8, "little") + text)
            file.seek(size - 1, 1)
            file.write(last)
    assert pulse_cli.diff("a.safetensors", "b.safetensors", "patch").changed == 1
    pulse_cli.apply("a.safetensors", "patch", in_place=True)
    with Path("a.safetensors").open("rb") as file:
        file.seek(-2, 2)
        assert file.read() == b"\0\7"


def test_a_base_that_is_already_the_target_is_no_error(steps):
    pulse_cli.diff(steps[0], steps[1], "patch")
    assert pulse_cli.apply(shutil.copytree(steps[1], "copy"), "patch", "out").already_target
    assert contents("out") == contents(steps[1])


def test_many_ranks_in_a_renamed_folder_and_a_renamed_file():
    for rank in range(16):
        simulation, other = Simulation(layers=1, seed=rank), np.random.default_rng(0).bytes(200_000)
        for side in "ab":
            save(Path(side, f"step-{side}", f"rank-{rank}.safetensors"), simulation.step().tensors())
            Path(side, f"{side}.onnx").write_bytes(other + side.encode())
    assert round_trip("a", "b").ratio > 100
