"""The merged shard, and the merge's own buffer."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import pulse_cli
from pulse_cli import DamagedError
from pulse_cli.formats.loco import Round
from pulse_cli.formats.records import seal, unseal
from tests.support.files import flip, only
from tests.support.runs import bits, forget_cache, initial, merge_of, pulled, sent_by, start, train

pytestmark = pytest.mark.in_a_ram_disk

SIZE = 200_000


def record(number):
    return unseal(Path(f"run/rounds/{number:010}.json").read_bytes(), Round, "")


@pytest.mark.parametrize("names", ["a", "ab", "abcdefgh"])
def test_it_follows_its_equations_and_is_as_large_as_one_trainers(names):
    start(trainers=list(names), model=initial(shapes={"w": (SIZE,)}), send=None, snapshot_every=4)
    carry, up, down = np.zeros(SIZE, np.float32), 0, 0
    for number in range(1, 5):
        result = merge_of("run", names)
        merged, total = record(number), np.zeros_like(carry)
        for delivery in merged.contributors:
            total += sent_by(Path("run", delivery.shard.key), SIZE)
        carry = (total / np.float32(len(names)) + carry) - sent_by(Path("run", merged.merged.shard.key), SIZE)
        assert abs(carry).max() <= 0.5001 * merged.merged.step * (len(names) > 1)
        up, down = up + result.shard_bytes / len(names), down + result.download_bytes
    assert only(Path("run/snapshots").glob("*carry*")).read_bytes().endswith(carry.tobytes())
    assert down == pytest.approx(up, rel=0.25)


def test_a_trainer_needs_none_of_the_parts():
    start(send=None)
    for _ in range(2):
        merge_of("run")
    wanted = bits(pulled("run"))
    for delivery in [*record(1).contributors, *record(2).contributors]:
        Path("run", delivery.shard.key).unlink()
    forget_cache()
    assert bits(pulled("run", dest="other")) == wanted


@pytest.mark.parametrize("harm", ["an empty disk", "a damaged cache", "a damaged snapshot"])
def test_every_route_to_the_buffer_gives_the_same_bits(harm, tmp_path, monkeypatch):
    monkeypatch.setenv("PULSE_CACHE_DIR", str(tmp_path / "cache"))
    for url in ("calm", "run"):
        shutil.rmtree("state", ignore_errors=True)
        forget_cache()
        start(url, send=None, snapshot_every=2)
        for number in range(5):
            if url == "run" and number and harm == "a damaged cache":
                flip(only(Path("cache").glob("**/carry/*")))
            elif url == "run":
                forget_cache()
            if url == "run" and number == 4 and harm == "a damaged snapshot":
                flip(max(Path("run/snapshots").glob("*carry*")))
            merge_of(url)
    assert bits(pulled("run")) == bits(pulled("calm"))


def test_a_buffer_that_is_lost_stops_the_merge_until_a_rewind():
    start(send=None)
    merge_of("run")
    flip(Path("run", record(1).contributors[0].shard.key))
    forget_cache()
    with pytest.raises(DamagedError, match="buffer after round 1") as raised:
        merge_of("run")
    assert "rewind_to=1" in raised.value.hint
    pulse_cli.loco_set("run", rewind_to=1)
    assert merge_of("run").round == 3


def test_a_buffer_that_is_given_up_is_reported(caplog):
    start(send=None)
    merge_of("run")
    pulse_cli.loco_set("run", one_download=False)
    result = merge_of("run")
    assert result.download_bytes == result.shard_bytes
    assert "the merge's buffer after round 1 is dropped" in caplog.text


def test_a_deep_check_finds_a_merged_shard_that_is_not_of_its_parts():
    start(trainers="a,b,c", send=None)
    merge_of("run", "abc")
    for name in "abc":
        train("run", name)()
    pulse_cli.loco_merge("run")
    pulse_cli.verify("run", deep=True)
    first = record(1)
    Path("run/rounds/0000000001.json").write_bytes(seal(replace(first, contributors=first.contributors[:2])))
    with pytest.raises(DamagedError, match="merged shard of round 1"):
        pulse_cli.verify("run", deep=True)
