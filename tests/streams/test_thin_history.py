"""`keep_every` keeps old steps in little room, and nothing but `drop_thin` takes them away."""

import itertools
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import pulse_cli
from examples.simulated import Simulation
from pulse_cli.formats.records import seal
from pulse_cli.stores.folder import FolderBackend
from pulse_cli.stores.opening import open_store
from pulse_cli.streams import thinning
from pulse_cli.streams.stream import PrunedError, Stream
from tests.support import runs
from tests.support.cli import pulse
from tests.support.faults import run_with_fault
from tests.support.files import contents, flip, only

pytestmark = pytest.mark.in_a_ram_disk

SPARSE, DENSE = 1e-6, 1e-3  # learning rates at which an anchor costs as much as about ten patches, and about two


class Trainer:
    """Unless it goes back, its steps are its version numbers."""

    def __init__(self, lr):
        self._simulation, self.step, self.saves = Simulation(layers=1, width=64, lr=lr), 0, {}

    def push(self, steps, anchor_every=2, **options):
        for self.step in steps:
            save = self._simulation.step().save(Path("save"))
            pulse_cli.push(save, "stream", step=self.step, anchor_every=anchor_every, **options)
            self.saves[self.step] = contents(save)
        return self

    def assert_pulls(self, steps, url="stream", **options):
        for step in steps:
            shutil.rmtree("dest", ignore_errors=True)
            pulse_cli.pull(url, "dest", step=step, **options)
            assert contents("dest") == self.saves[step]


def prune(url="stream", keep_last=1, **options):
    return pulse_cli.prune(url, keep_last=keep_last, grace=0, **options)


def kept(url="stream"):
    return [version.version for version in pulse_cli.log(url).versions if not version.pruned]


def anchors(url="stream"):
    return sorted(int(file.name[:10]) for file in Path(url, "objects").glob("*anchor*"))


def test_the_multiples_stay_and_the_rest_goes():
    trainer = Trainer(DENSE).push(range(1, 16))
    before = contents("stream")
    planned = prune(keep_every=6, dry_run=True)
    assert contents("stream") == before
    result = prune(keep_every=6)
    assert result == replace(planned, dry_run=False)
    assert (kept(), anchors()) == ([5, 6, 11, 12, 15], [5, 11, 15])
    older = [file for file in Path("stream/objects").iterdir() if int(file.name[:10]) < 15]
    assert result.spared_bytes == sum(file.stat().st_size for file in older)
    trainer.assert_pulls([6, 12, 15])
    with pytest.raises(PrunedError, match="multiples of 6"):
        trainer.assert_pulls([8])
    assert pulse_cli.verify("stream", deep=True).earlier == 4
    flip(only(Path("stream/objects").glob("*06-patch*")))
    with pytest.raises(pulse_cli.DamagedError, match="version 6"):
        pulse_cli.verify("stream")


@pytest.mark.parametrize("pushes_between_prunes", [1, 13])
def test_cheap_patches_take_the_place_of_anchors(pushes_between_prunes, caplog):
    """Each multiple ends a chain here, so its own chain and anchor would be the whole stream."""
    trainer = Trainer(SPARSE)
    for start in range(1, 14, pushes_between_prunes):
        trainer.push(range(start, start + pushes_between_prunes))
        prune(keep_every=4)
    assert anchors() == [3, 13]
    trainer.assert_pulls([4, 8, 12])
    assert not caplog.records
    pulse_cli.verify("stream", deep=True)


def test_patches_that_waited_for_a_multiple_in_vain_go():
    trainer = Trainer(SPARSE).push([0, 1, 2])
    prune(keep_every=100)
    assert kept() == [1, 2, 3]
    trainer.push(range(3, 25))
    prune()
    assert kept() == [1, 25]


@pytest.mark.parametrize(("limit", "value"), [("_MOST_PATCHES", 5), ("_MOST_ANCHORS_WORTH", 0.5)])
def test_a_chain_is_bounded(monkeypatch, limit, value):
    monkeypatch.setattr(thinning, limit, value)
    trainer = Trainer(SPARSE).push(range(1, 14))
    prune(keep_every=2)
    assert 2 < len(anchors()) < 7
    trainer.assert_pulls(range(2, 14, 2))


@pytest.mark.parametrize("damaged", ["objects/*05-patch*", "objects/*03-anchor*", "versions/*05.json"])
def test_an_anchor_stays_if_the_way_around_it_is_damaged(damaged):
    trainer = Trainer(SPARSE).push(range(1, 12))
    flip(only(Path("stream").glob(damaged)))
    prune(keep_every=4)
    trainer.assert_pulls([8])


def test_only_drop_thin_takes_away_what_was_kept():
    trainer = Trainer(DENSE).push(range(1, 9), anchor_every=1)
    prune(keep_every=3)
    trainer.push(range(9, 11), anchor_every=1)
    assert prune().keep_every == 3
    trainer.push(range(11, 17), anchor_every=1)
    prune(keep_every=6)
    pulse_cli.tag("stream", "best", step=3)
    assert kept() == [3, 6, 9, 12, 16]
    prune(keep_every=6, drop_thin=True)
    assert kept() == anchors() == [3, 6, 12, 16]
    assert prune(drop_thin=True).keep_every is None
    assert kept() == anchors() == [3, 16]
    trainer.assert_pulls([3])


def test_tags_in_a_thin_history_outlive_it():
    trainer = Trainer(SPARSE).push(range(1, 14))
    pulse_cli.tag("stream", "before", step=10)
    prune(keep_every=4)
    pulse_cli.tag("stream", "after", step=6)
    prune()
    assert anchors() == [3, 9, 13]
    prune(drop_thin=True)
    assert kept() == [3, 4, 5, 6, 9, 10, 13]
    trainer.assert_pulls([6, 10])
    pulse_cli.verify("stream", deep=True)


def test_a_repeated_step_keeps_what_a_pull_gives_and_what_the_head_comes_from():
    trainer = Trainer(DENSE).push([10, 11, 12, 20, 21, 25, 30], anchor_every=1)
    trainer.push([15, 16, 20, 21, 22, 23], anchor_every=1, rewind=True)
    shutil.copytree("stream", "rewound")
    prune("rewound", keep_every=10)
    assert kept("rewound") == [1, 7, 10, 13]
    trainer.assert_pulls([10, 20, 30], "rewound")

    pulse_cli.rollback("stream", version=6)
    trainer.push([26], anchor_every=1, rewind=True)
    prune(keep_every=10)
    assert kept() == [1, 4, 7, 10, 15]


def test_steps_that_miss_every_multiple_are_refused():
    Trainer(DENSE).push([0, 99, 199, 299], anchor_every=1)
    before = contents("stream")
    with pytest.raises(pulse_cli.InputError, match="none of the steps from 0 to 199"):
        prune(keep_every=100)
    assert contents("stream") == before
    assert prune(keep_every=1000).deleted


@pytest.mark.parametrize("was_signed", [False, True])
def test_a_reader_of_a_new_key_keeps_its_anchor(was_signed):
    for name in ("old", "new"):
        pulse_cli.keygen(name)
    trainer = Trainer(SPARSE).push(range(1, 5), sign_key="old" if was_signed else None)
    if was_signed:
        pulse_cli.rekey("stream", "new", force=True)
    trainer.push(range(5, 12), sign_key="new")
    prune(keep_every=2)
    assert anchors() == [1, 5, 11]
    trainer.assert_pulls([6, 8, 10], trust="new.pub")


@pytest.mark.parametrize("lr", [SPARSE, DENSE])
def test_a_new_mirror_gets_the_thin_history_and_keeps_it(lr):
    trainer = Trainer(lr).push(range(1, 14))
    prune(keep_every=4)
    pulse_cli.mirror("stream", "mirror")
    assert not prune("mirror").deleted
    assert contents("mirror/objects") == contents("stream/objects")
    trainer.assert_pulls([4, 8, 12], "mirror")
    prune("mirror", drop_thin=True)
    pulse_cli.mirror("stream", "mirror")
    assert kept("mirror") == anchors("mirror") == [13]


def test_a_mirror_that_leaps_a_gap_keeps_its_own_steps():
    trainer = Trainer(DENSE).push(range(1, 9))
    pulse_cli.mirror("stream", "mirror")
    prune("mirror", keep_last=100, keep_every=4)
    trainer.push(range(9, 14))
    prune()
    pulse_cli.mirror("stream", "mirror")
    prune("mirror")
    assert kept("mirror") == [3, 4, 7, 8, 13]
    trainer.assert_pulls([4, 8], "mirror")


@pytest.mark.parametrize(("seed", "lr"), [(0, SPARSE), (1, 1e-5), (2, 1e-4), (3, DENSE)])
def test_no_order_of_events_loses_a_step(seed, lr):
    draws, trainer = random.Random(seed), Trainer(lr).push([1])
    prune(keep_every=3)
    pulse_cli.mirror("stream", "mirror")
    prune("mirror", keep_every=3)
    events = {
        lambda: trainer.push([trainer.step + 1], anchor_every=int(draws.random() < 0.5)): 8,
        lambda: pulse_cli.tag("stream", "best", version=draws.choice(kept())): 1,
        lambda: run_with_fault(prune, draws.randint(10, 80), "error", "."): 3,
        lambda: prune(keep_every=3, drop_thin=True): 1,
        lambda: prune("mirror"): 1,
        lambda: run_with_fault(lambda: pulse_cli.mirror("stream", "mirror"), draws.randint(20, 300), "error", "."): 1,
    }
    for event in draws.choices(list(events), list(events.values()), k=40):
        event()
    pulse_cli.mirror("stream", "mirror")
    for url in ("stream", "mirror"):
        prune(url)
        pulse_cli.verify(url)
        trainer.assert_pulls(range(3, trainer.step + 1, 3), url)


def test_a_prune_that_is_killed_anywhere_is_finished_by_the_next():
    trainer = Trainer(SPARSE).push(range(1, 8))
    shutil.copytree("stream", "whole")
    prune("whole", keep_every=2)
    assert anchors("whole") == [1, 7]
    for nth in itertools.count(1):
        shutil.rmtree("cut", ignore_errors=True)
        shutil.copytree("stream", "cut")
        if not run_with_fault(lambda: prune("cut", keep_every=2), nth, "kill", "cut"):
            break
        if list(Path("cut").glob("horizons/*.json")):
            pulse_cli.verify("cut")
            trainer.assert_pulls([6], "cut")
            prune("cut")
            assert all(contents(f"cut/{name}") == contents(f"whole/{name}") for name in ("objects", "anchors"))
        else:
            assert anchors("cut") == anchors()


def test_a_later_prune_reads_only_what_it_passes(monkeypatch):
    Trainer(DENSE).push([1, 2], anchor_every=1)
    stream = Stream(open_store("stream"))
    last, anchor = stream.versions.get(2), stream.anchors.get(2)
    for number in range(3, 1001):
        chain = {"anchor_due": number % 10 == 0, "chain_length": number % 10}
        last = replace(last, number=number, step=number, id=f"{number:016x}", parent=last.id, **chain)
        Path("stream", stream.versions.key(number)).write_bytes(seal(last))
        if last.anchor_due:
            own = replace(anchor, number=number, version_id=last.id)
            Path("stream", stream.anchors.key(number)).write_bytes(seal(own))
    stream.versions.hint(1000)
    objects = shutil.copytree("stream/objects", "objects")  # which all these versions share
    prune(keep_last=11, keep_every=20)
    shutil.copytree(objects, "stream/objects", dirs_exist_ok=True)
    keys, read = [], FolderBackend.read
    monkeypatch.setattr(FolderBackend, "read", lambda backend, key, at: keys.append(key) or read(backend, key, at))
    assert prune().first_kept == 1000
    assert len(keys) < 60
    assert kept() == list(range(20, 1001, 20))


def test_the_command():
    Trainer(DENSE).push(range(1, 6))
    shown = pulse("prune", "stream", "--keep-last", 1, "--grace", 0, "--keep-every", 2).stdout
    assert "the steps that are multiples of 2" in shown
    assert "the steps that are multiples of 2" in pulse("log", "stream").stdout
    assert "--drop-thin" in pulse("prune", "stream", "--keep-last", 1, "--keep-every", 0, code=2).stderr


@pytest.mark.parametrize("options", [{"keep_every": 2}, {"drop_thin": True}])
def test_a_run_is_refused(options):
    runs.start()
    with pytest.raises(pulse_cli.InputError, match="a run keeps no thin history"):
        prune("run", **options)
