"""Input past a limit is refused before it is expanded."""

import io
import json
import pickle
import struct
import sys
import tracemalloc
from pathlib import Path

import pytest
import xxhash
import zstandard
from hypothesis import given, strategies as st

import pulse_cli
from benchmarks.timing import peak_bytes
from pulse_cli.checkpoints.listing import list_files
from pulse_cli.formats import limits, pickles, torch_zip
from pulse_cli.formats.container import ContainerWriter
from pulse_cli.formats.fields import parse_json
from pulse_cli.formats.patch import PATCH
from pulse_cli.formats.paths import check_paths
from tests.support.cli import COMMAND, pulse


def safetensors(text, claimed=None):
    return "x.safetensors", (claimed or len(text)).to_bytes(8, "little") + text


def patch(files):
    manifest = {"codec": "context", "base": None, "target": {"weights": "", "files": ""}, "removed": [], "files": files}
    ContainerWriter(PATCH, (out := io.BytesIO()).write).finish(json.dumps(manifest).encode() + b"\n" + bytes(16))
    return "x.pulse", out.getvalue()


def bomb():
    frame = zstandard.compress(bytes(limits.MANIFEST_BYTES + 1), 1)
    body = PATCH.magic + b"\1\0\0\0" + frame + len(frame).to_bytes(8, "little")
    return "x.pulse", body + xxhash.xxh3_128_digest(body)


def zip_of_members(count):
    directory = (b"PK\1\2" + bytes(42)) * count
    return b"PK\3\4" + directory + struct.pack("<4s8xII2x", b"PK\5\6", len(directory), 4)


CASES = {
    "header size": lambda: safetensors(b"{}", limits.HEADER_BYTES + 1),
    "tensor count": lambda: safetensors(b"{%b}" % (b'"":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},' * 1_900_000)),
    "junk in a header": lambda: safetensors(b'{"x":[%b[]]}' % (b"[]," * 10_000_000)),
    "junk in metadata": lambda: safetensors(b'{"__metadata__":{"x":[%b{}]}}' % (b'{"\\"":0},' * 3_000_000)),
    "zip members": lambda: ("x.pt", zip_of_members(limits.TENSORS + 1)),
    "gguf count": lambda: ("x.gguf", b"GGUF\3\0\0\0" + (2**60).to_bytes(8, "little") + bytes(100)),
    "decompressed size": bomb,
    "declared size": lambda: patch({"a": [["new", "w", "U8", [2**60], 2**60]]}),
    "segment count": lambda: patch({"a": [["literal", 0]] * (3 * limits.TENSORS + 1)}),
    "file count": lambda: patch({str(number): [] for number in range(limits.FILES + 1)}),
}


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is in Linux's units")
@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_in_little_memory(case):
    name, data = CASES[case]()
    Path(name).write_bytes(data)
    assert "limit" in pulse("inspect", name, code=2).stderr
    assert peak_bytes("sh", "-c", '! "$@" 2>&1', "sh", *COMMAND, "inspect", name) < 200e6


def test_junk_in_a_manifest_is_not_expanded():
    with pytest.raises(pulse_cli.DamagedError, match="limit"):
        pulse_cli.inspect(io.BytesIO(patch({"a": [[]] * 1_000_000})[1]))


@given(st.lists(st.text('\\"[{,:a'), min_size=1))
def test_marks_inside_strings_are_no_values(strings):
    text = json.dumps(strings).encode()
    assert parse_json(text, len(strings)) == strings
    with pytest.raises(ValueError, match="limit"):
        parse_json(text, len(strings) - 1)


def test_metadata_may_hold_megabytes_of_json_as_a_string():
    name, data = safetensors(json.dumps({"__metadata__": {"tags": json.dumps([["a"]] * 700_000)}}).encode())
    Path(name).write_bytes(data)
    assert pulse_cli.inspect(name).digest


@pytest.mark.parametrize("junk", [b"}" * 101, b"]" * 101, b"N" + b"\x94" * 101, b"N" * 1001, b"(" * 1001 + b"N"])
def test_a_pickle_of_junk_is_given_up(junk, monkeypatch):
    pickles.outline(junk + b".")
    monkeypatch.setattr(limits, "PICKLE_OBJECTS", 100)
    monkeypatch.setattr(limits, "PICKLE_OPCODES", 1000)
    with pytest.raises(ValueError, match="limit"):
        pickles.outline(junk + b".")


def traced_peak(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_name_is_not_copied_for_each_use():
    name = pickle.dumps("x" * 100_000, 2)[:-1]  # which is memo 0
    assert traced_peak(lambda: pickles.outline(name + b"h\0h\0\x93" * 1000 + b".")) < 2e6
    assert traced_peak(lambda: check_paths(["x" * 100_000 + "/a" * 63])) < 2e6


def test_items_of_a_distributed_checkpoint_cannot_all_be_the_same_bytes():
    with pytest.raises(ValueError, match="overlap"):
        torch_zip.read_distcp_layout(lambda _, size: bytes(size), 100, [torch_zip.Item("w", 0, 100)] * 2)


def tangle(levels):
    """The lowest folder is reached in 2 ** levels ways."""
    Path("top/0").mkdir(parents=True)
    for level in range(1, levels + 1):
        Path(f"top/{level}").mkdir()
        for name in "ab":
            Path(f"top/{level}/{name}").symlink_to(f"../{level - 1}")
    return Path("top")


def test_a_tangle_of_links_is_read_once():
    (tangle(30) / "file").touch()
    assert list_files(Path("top")) == ["file"]
    Path("top/0/file").touch()
    with pytest.raises(pulse_cli.InputError, match="number of files"):
        list_files(Path("top"))


def test_files_are_listed_under_every_link_to_them():
    (tangle(1) / "0/file").touch()
    assert list_files(Path("top")) == ["0/file", "1/a/file", "1/b/file"]
