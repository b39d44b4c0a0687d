"""The short cuts for many tensors give what the plain ways give, and refuse the same."""

import dataclasses
import gc
import json
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, strategies as st

import pulse_cli
from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.checkpoints.parses import Parses
from pulse_cli.formats.fields import compact_json, parse_json, table_json
from pulse_cli.formats.layout import Spec, tensor
from pulse_cli.formats.safetensors import standard_header

PADDING = b" " * 100_000


@given(st.text(st.characters(max_codepoint=0x7E)) | st.text(st.characters()), st.integers(0, 1 << 63))
@example("".join(map(chr, range(0x7F))), 0)
@example("\x7f", 0)
@example("\ud800", 0)
def test_a_long_table_has_the_bytes_of_a_short_one(name, size):
    table = {name: [Spec(name, "BF16", (size, 2), size), None]}
    assert table_json(table, rows=1_000_000) == compact_json(table)


@pytest.mark.parametrize(
    "text",
    [
        *(b'"\\ud800"', b"[NaN, 1e999]", b"[1.0, -0, 36893488147419103233]", b'{"a": 1, "b": 2, "a": 3}'),
        *(b'"\xff"', b'"\n"', b"[1,]", b"01", b"{} x", b"\xef\xbb\xbf{}", b"[" * 20_000),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_a_long_text_is_read_as_a_short_one(text):
    def outcome(text):
        try:
            return repr(parse_json(text))
        except ValueError as error:
            return str(error)

    assert outcome(text + PADDING) == outcome(text)


@pytest.mark.parametrize(
    "fault",
    [
        *({"shape": shape} for shape in ([True, 4], [1.0, 4], [-1, -4], [1, 5], "14", [1] * 64 + [4], [[1], 4])),
        *({"dtype": dtype} for dtype in ("", 8, ["U8"], "U16")),
        *({"data_offsets": offsets} for offsets in ([4.0, 8], [4, 8, 12], [4], [8, 4], [3, 7], "48")),
    ],
    ids=str,
)
def test_one_bad_entry_among_its_like_is_refused(fault):
    def inspect(changes):
        entries = {
            name: {"dtype": "U8", "shape": [1, 4], "data_offsets": [4 * n, 4 * n + 4]} for n, name in enumerate("abc")
        }
        entries["b"] |= changes
        text = json.dumps(entries).encode()
        Path("x.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(12))
        return pulse_cli.inspect("x.safetensors")

    assert len(inspect({}).tensors) == 3
    with pytest.raises(pulse_cli.InputError, match="cannot use"):
        inspect(fault)


def test_a_parse_is_shared_by_equal_bytes_and_goes_with_its_files():
    parses, files = Parses(set), [InputFile(Path(__file__)) for _ in range(3)]
    first = weakref.ref(parses.of(files[0], b"same"))
    assert parses.of(files[1], b"same") is first()
    assert parses.of(files[2], b"other") == set(b"other")
    del files[0]
    assert first() is not None
    del files[0]
    gc.collect()
    assert first() is None


def test_a_patch_lists_its_tensors_on_demand_as_a_frozen_result():
    for name, value in (("a", 0), ("b", 1)):
        header = standard_header([tensor("w", "U8", (4,))])
        Path(f"{name}.safetensors").write_bytes(header + bytes([0, 0, 0, value]))

    def unread():
        return pulse_cli.diff("a.safetensors", "b.safetensors", "patch")

    info = unread()
    [change] = info.tensors
    assert (change.name, change.elements, change.changed, change.is_new) == ("w", 4, 1, False)
    assert info.tensors is info.tensors
    assert {change} == set(unread().tensors)
    assert info == unread() == pickle.loads(pickle.dumps(unread())) == dataclasses.replace(unread())
    assert dataclasses.asdict(unread())["tensors"] == [dataclasses.asdict(change)]
    for result, name in ((change, "changed"), (info, "tensors")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(result, name, None)


def test_a_long_table_takes_names_of_a_subclass_of_str():
    names = list(np.array(["a", "b"]))
    assert table_json(names, 10**6) == b'["a","b"]'
