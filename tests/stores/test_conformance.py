"""One suite for every store."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pulse_cli
from pulse_cli.formats.stream import PART_BYTES
from pulse_cli.stores.backend import MissingError
from pulse_cli.stores.downloads import Downloads
from pulse_cli.stores.objects import ObjectWriter, Uploads, is_sound
from pulse_cli.stores.opening import open_store
from tests.support import runs
from tests.support.files import contents


@pytest.fixture
def stores(place):
    with open_store(place.url, place.options) as writer, open_store(place.read_url, place.options) as reader:
        yield writer, reader


def test_put_get_list_and_delete(stores):
    writer, reader = stores
    assert (reader.get("a/b"), reader.size("a/b"), writer.objects("a")) == (None, None, {})
    for data in (b"first", b"0123456789"):
        writer.put("a/b", data)
        assert (reader.get("a/b"), reader.size("a/b")) == (data, len(data))
    assert b"".join(reader.chunks("a/b", 4)) == b"456789"
    assert (writer.objects("a"), writer.folders()) == ({"b": 10}, ["a"])
    for _ in range(2):
        writer.delete("a/b")
    with pytest.raises(MissingError):
        list(reader.chunks("a/b"))


def test_stat_gives_the_size_and_the_stores_time(stores):
    writer, _ = stores
    assert writer.stat("a/b") is None
    writer.put("a/b", b"first")
    assert writer.stat("a/b").size == 5
    assert abs(writer.stat("a/b").time - time.time()) < 600


def test_of_racing_creates_one_wins(stores):
    writer, reader = stores
    writer.check_exclusive()
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: writer.create("a/key", b"%d" % number), range(8)))
    assert won.count(True) == 1
    assert writer.create("a/key", reader.get("a/key"))
    assert reader.get("a/key") == b"%d" % won.index(True)


def test_an_object_of_several_parts(stores, tmp_path):
    writer, reader = stores
    data = np.random.default_rng(0).bytes(PART_BYTES + 5000)
    with Uploads(writer) as uploads:
        (parts := ObjectWriter(uploads, "objects/big")).write(data)
        stored = parts.finish()
    assert is_sound(reader, stored)
    (read,) = Downloads(reader, tmp_path / "downloads", lambda *_: None).fetch([stored])
    assert read(0, len(data)) == data


def test_a_stream(place, steps):
    options = {"storage_options": place.options}
    for number, step in enumerate(steps):
        pulse_cli.push(step, place.url, anchor_every=3, **options)
        assert pulse_cli.pull(place.read_url, "dest", **options).patches == min(number, 1)
        assert contents("dest") == contents(step)
    assert pulse_cli.prune(place.url, keep_last=1, grace=0, **options).first_kept == 4
    assert pulse_cli.verify(place.read_url, deep=True, **options).head == 5
    pulse_cli.mirror(place.read_url, "mirror", **options)
    pulse_cli.pull("mirror", "late")
    assert contents("late") == contents(steps[-1])


def test_a_patch_at_a_url(place, steps):
    options = {"storage_options": place.options}
    written = pulse_cli.diff(steps[0], steps[1], f"{place.url}/1.pulse", **options)
    assert pulse_cli.inspect(f"{place.read_url}/1.pulse", **options) == written
    pulse_cli.apply(steps[0], f"{place.read_url}/1.pulse", "out", **options)
    assert contents("out") == contents(steps[1])


def test_a_loco_run(place):
    options, pulls = {"storage_options": place.options}, []
    for url, read_url in ((place.url, place.read_url), ("local", "local")):
        pulse_cli.loco_init(
            runs.save("model", runs.initial()), url, trainers="a", snapshot_every=1, overlap=0, **options
        )
        pulse_cli.loco_merge(url, {"a": runs.save("a", runs.trained(runs.initial(), 1))}, round=1, **options)
        assert pulse_cli.prune(url, keep_last=1, grace=0, **options).first_kept == 1
        assert pulse_cli.verify(read_url, deep=True, **options).kind == "run"
        pulls.append(runs.bits(runs.pulled(read_url, **options)))
    assert pulls[0] == pulls[1] != runs.bits(runs.initial())
