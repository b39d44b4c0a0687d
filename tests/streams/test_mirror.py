"""A mirror equals its source, in whatever order anchors, tags, prunes and failures come."""

import random
import shutil
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli.stores.opening import open_store
from pulse_cli.stores.store import Store
from pulse_cli.streams.mirror import _Relay
from pulse_cli.streams.stream import Stream
from tests.support.faults import run_with_fault
from tests.support.files import contents

pytestmark = pytest.mark.in_a_ram_disk


class Source:
    """Its steps are its version numbers. An anchor can be held back, as that of a slow or second publisher is."""

    def __init__(self):
        self.saves, self.held_back, self._simulation = {}, {}, Simulation(width=16)

    def push(self, *, anchor=False, late=False):
        number = len(self.saves) + 1
        self.saves[number] = self._simulation.step().save(Path(f"ckpt/{number}"))
        pulse_cli.push(self.saves[number], "source", step=number, anchor_every=int(anchor))
        if late:
            self.hold_back(number)

    def hold_back(self, number):
        if (record := Path(f"source/anchors/{number:010}.json")).exists():
            self.held_back[record] = record.read_bytes()
            record.unlink()

    def finish_anchors(self):
        while self.held_back:
            Path.write_bytes(*self.held_back.popitem())

    def assert_is_mirrored(self):
        for ledger in ("versions", "tags"):
            assert records("mirror", ledger) == records("source", ledger)
        assert pulse_cli.verify("mirror").head == len(self.saves)
        source, mirror = (Stream(open_store(url)) for url in ("source", "mirror"))
        for number in self.saves:
            if source.horizons.current().keeps(number) and mirror.horizons.current().keeps(number):
                assert mirror.anchors.raw(number) == source.anchors.raw(number)
        wanted = {None: len(self.saves)} | {name: tag.version for name, tag in source.tags().tags.items()}
        for tag, number in wanted.items():
            shutil.rmtree("dest", ignore_errors=True)
            pulse_cli.pull("mirror", "dest", tag=tag)
            assert contents("dest") == contents(self.saves[number])


def records(url, ledger):
    return {file.name: file.read_bytes() for file in Path(url, ledger).glob("*.json")}


def mirror():
    return pulse_cli.mirror("source", "mirror")


def prune(url, keep_last=1):
    return pulse_cli.prune(url, keep_last=keep_last, grace=0)


@pytest.fixture(params=["once", "following"])
def sync(request):
    """One pass, of a new process or of a relay that lives on."""
    return (
        mirror if request.param == "once" else _Relay(*(Stream(open_store(u)) for u in ("source", "mirror")), None).sync
    )


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_events_leaves_an_equal_mirror(sync, seed):
    draws, source = random.Random(seed), Source()

    def tag():
        horizon = Stream(open_store("source")).horizons.current()
        pulse_cli.tag("source", draws.choice("ab"), version=draws.choice([n for n in source.saves if horizon.keeps(n)]))

    def check():
        sync()
        source.assert_is_mirrored()

    events = {
        lambda: source.push(anchor=draws.random() < 0.4, late=draws.random() < 0.4): 8,
        source.finish_anchors: 2,
        tag: 4,
        lambda: prune("source", draws.randint(1, 3)): 3,
        lambda: Path("mirror/versions/0000000001.json").exists() and prune("mirror", draws.randint(1, 3)): 3,
        lambda: run_with_fault(sync, draws.randint(20, 200), "error", "."): 4,
        check: 2,
    }
    source.push()
    for event in draws.choices(list(events), list(events.values()), k=40):
        event()
    source.finish_anchors()
    check()


@pytest.mark.parametrize("was_counted_on", [False, True])
def test_an_anchor_that_comes_after_later_versions_is_copied(sync, was_counted_on):
    source = Source()
    source.push()
    source.push(anchor=True, late=not was_counted_on)
    for _ in range(3):
        source.push()
    source.hold_back(2)
    sync()
    source.finish_anchors()
    assert sync().copied_bytes
    assert "0000000002.json" in records("mirror", "anchors")
    source.assert_is_mirrored()


@pytest.mark.parametrize("ledger", ["versions", "tags"])
def test_a_gap_that_a_failure_left_is_filled(sync, ledger, monkeypatch):
    """Records 1, 2 and 4 are there without a hint, so a search by doubling leaps over the third."""
    source, create = Source(), Store.create

    def failing(store, key, data):
        if key == f"{ledger}/0000000003.json":
            raise pulse_cli.StoreError("full")
        return create(store, key, data)

    for number in range(1, 5):
        source.push(anchor=number == 4)
        pulse_cli.tag("source", "latest")
        if number == 2:
            sync()
    prune("source")
    with monkeypatch.context() as patch:
        patch.setattr(Store, "create", failing)
        with pytest.raises(pulse_cli.StoreError):
            sync()
    Path("mirror", ledger, "latest").unlink()
    sync()
    source.assert_is_mirrored()


def test_the_pins_of_tags_that_have_moved_end():
    source = Source()
    for _ in range(4):
        source.push()
        pulse_cli.tag("source", "canary")
        mirror()
    assert [pin.version for pin in Stream(open_store("mirror")).horizons.current().pins] == [4]


def test_a_tag_that_a_slow_prune_has_deleted_comes_back(sync, monkeypatch):
    source, deletions = Source(), []
    for number in range(1, 4):
        source.push(anchor=number == 3)
    sync()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "delete", lambda _, key: deletions.append(key))
        prune("mirror")
    pulse_cli.tag("source", "stable", version=2)
    sync()
    for key in deletions:
        Path("mirror", key).unlink()
    assert sync().copied_bytes
    source.assert_is_mirrored()


def test_a_hold_and_its_end_reach_the_mirror(sync):
    source = Source()
    for _ in range(3):
        source.push()
    pulse_cli.rollback("source", step=2)
    pulse_cli.resume("source")
    pulse_cli.rollback("source", step=1)
    sync()
    assert pulse_cli.log("mirror").held
    pulse_cli.resume("source")
    assert sync().copied_bytes
    assert not sync().copied_bytes
    assert not pulse_cli.log("mirror").held
    assert len(records("mirror", "resumes")) == 2
    assert records("mirror", "resumes") == records("source", "resumes")


def test_a_handover_reaches_the_mirror_before_what_the_new_key_has_signed(sync, steps, monkeypatch):
    created, create = [], Store.create
    for name in ("old", "new", "newest"):
        pulse_cli.keygen(name)
    pulse_cli.push(steps[0], "source", sign_key="old")
    sync()
    pulse_cli.rekey("source", "new", sign_key="old")
    pulse_cli.push(steps[1], "source", sign_key="new")
    pulse_cli.tag("source", "stable", sign_key="new")
    monkeypatch.setattr(Store, "create", lambda store, key, data: created.append(key) or create(store, key, data))
    sync()
    assert created[0] == "keys/0000000001.json"
    pulse_cli.pull("mirror", "dest", tag="stable", trust="old.pub")
    assert contents("dest") == contents(steps[1])
    pulse_cli.rekey("source", "newest", sign_key="new")
    sync()
    assert contents("mirror/keys") == contents("source/keys")
