"""Formats can grow: old data opens, and new data says so."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import pytest
import xxhash

import pulse_cli
from pulse_cli.formats.container import FIRST_PAYLOAD, ContainerWriter, read_table
from pulse_cli.formats.errors import DamagedError, NewerFormatError
from pulse_cli.formats.patch import PATCH, Patch
from pulse_cli.formats.records import FORMAT, seal, unseal
from pulse_cli.formats.shard import SHARD, Shard
from tests.support.cli import pulse

GOLDEN = Path(__file__).parents[1] / "golden/1"


@dataclass(frozen=True)
class Old:
    KIND: ClassVar[str] = "Thing"
    number: int


@dataclass(frozen=True)
class Typed:
    KIND: ClassVar[str] = "Thing"
    number: int = 0
    time: float = 0.0
    flag: bool = False
    names: dict[str, str] = field(default_factory=dict)
    sizes: list[list[int]] = field(default_factory=list)


def enveloped(record, format=1):
    content = {"format": format, "kind": "Thing", "record": record}
    checksum = xxhash.xxh3_128_hexdigest(json.dumps(content, separators=(",", ":"), sort_keys=True).encode())
    return json.dumps(content | {"checksum": checksum, "signature": None}).encode()


def reader(data):
    return lambda at, size: data[at : at + size], len(data), "it"


def rewritten(kind, data, format=1, change=bytes):
    table, end, _ = read_table(kind, *reader(data))
    writer = ContainerWriter(kind, (out := io.BytesIO()).write, format)
    writer.add(data[FIRST_PAYLOAD:end])
    writer.finish(change(table))
    return out.getvalue()


def test_a_field_with_a_default_is_optional_and_unknown_to_nobody():
    assert seal(Typed(number=3)) == seal(Old(3))
    assert unseal(seal(Old(3)), Typed, "") == Typed(number=3)
    grown = Typed(3, 0.5, True, {"\udc80": "\udcff"}, [[1]])
    assert (unseal(seal(grown), Old, ""), unseal(seal(grown), Typed, "")) == (Old(3), grown)


def test_a_record_of_a_later_release_is_refused_and_those_of_earlier_ones_open():
    assert json.loads(seal(Old(3)))["format"] == FORMAT
    assert {unseal(enveloped({"number": 3}, format), Old, "") for format in range(1, FORMAT + 1)} == {Old(3)}
    with pytest.raises(NewerFormatError):
        unseal(enveloped({"number": 3}, FORMAT + 1), Old, "")


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "number": [-1, 2**63, 1.0, True, "1", None],
        "time": [True, "1", 10**400],
        "flag": [0, "true"],
        "names": [[], {"a": 1}],
        "sizes": [[1], [[-1]], [[0.5]], {}],
    }.items(),
)
def test_a_value_of_the_wrong_type_or_range_is_damage(name, values):
    for value in values:
        with pytest.raises(DamagedError, match="malformed"):
            unseal(enveloped({name: value}), Typed, "")


@pytest.mark.parametrize("format", [0, -1, "2", None])
def test_a_format_that_no_release_has_is_damage(format):
    with pytest.raises(DamagedError):
        unseal(enveloped({"number": 1}, format), Old, "")


@pytest.mark.parametrize(("kind", "opened", "files"), [(PATCH, Patch, "*.pulse"), (SHARD, Shard, "run/shards/*")])
def test_containers_are_read_up_to_the_readers_own_format(kind, opened, files):
    data = min(GOLDEN.glob(files)).read_bytes()
    assert opened(*reader(data)).format == read_table(kind._replace(newest=9), *reader(data)).format == 1
    with pytest.raises(NewerFormatError):
        opened(*reader(rewritten(kind, data, kind.newest + 1)))
    with pytest.raises(DamagedError):
        opened(*reader(rewritten(kind, data, 0)))


def with_new_mode(table):
    at = len(table) - 5 * len(Patch(*reader((GOLDEN / "context.pulse").read_bytes())).modes)
    return table[:at] + b"\x63" + table[at + 1 :]


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.replace(b'"context"', b'"neural"'),
        lambda table: table.replace(b'["same"', b'["moved"'),
        with_new_mode,
    ],
    ids=["codec", "row", "mode"],
)
def test_what_a_later_release_added_to_a_patch_is_newer_and_not_damaged(change):
    Path("later.pulse").write_bytes(data := rewritten(PATCH, (GOLDEN / "context.pulse").read_bytes(), 1, change))
    message = pulse("apply", GOLDEN / "base", "later.pulse", "-o", "out", code=2).stderr
    assert "newer format" in message
    assert "upgrade pulse" in message
    with pytest.raises(pulse_cli.DamagedError):
        Patch(*reader(data[:-1] + bytes([data[-1] ^ 1])), checksum=False)
