"""Whatever happens to a stream, a pull gives exactly the version that it asked for, or an error."""

import contextlib
import os
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import pulse_cli
from examples.simulated import Simulation
from tests.support.faults import run_with_fault
from tests.support.files import contents, flip

NEVER = 10**9
FAULTS = st.one_of(st.just(NEVER), st.integers(1, 90))
STORES = ["stream", "mirror"]
URLS = st.sampled_from(STORES)


def records(url):
    """The bytes of each version's record, by number. They tell versions apart without pulse's help."""
    return {int(file.stem): file.read_bytes() for file in Path(url).glob("versions/*.json")}


class Life(RuleBasedStateMachine):
    stop = None

    @initialize()
    def start(self):
        os.chdir(tempfile.mkdtemp(dir=self.home))
        self.simulation, self.step = Simulation(width=24, lr=1e-4), 0
        self.pushed = {}  # the step and the files of each record that a push has made
        self.rollbacks = set()
        self.damaged, self.backups, self.is_restored = set(), {}, False
        self.push(1, 1, 0, NEVER)
        self.back_up("stream")
        self.stop = threading.Event()
        self.follower = pulse_cli.follow("stream", "follower", interval=0.01, stop=self.stop)
        self.follow()

    def teardown(self):
        if self.stop:
            self.follower.close()

    def attempt(self, operation, nth):
        with contextlib.suppress(pulse_cli.PulseError):
            run_with_fault(operation, nth, "kill", ".")

    def follow(self):
        """The one follower of this life goes to a head that it has not seen."""
        patience = threading.Timer(30, self.stop.set)
        patience.start()
        result = next(self.follower, None)
        patience.cancel()
        assert result, "the follower stays behind"
        self.check_holds("follower", "stream", max(records("stream")), result)
        assert pulse_cli.status("stream", "follower").ready

    def check_holds(self, dest, url, version, result):
        assert result.version == version
        assert (result.step, contents(dest)) == self.pushed[records(url)[version]]

    @rule(
        advance=st.sampled_from([1, 1, 5, 0, -2]), shards=st.integers(1, 3), anchor_every=st.integers(0, 3), nth=FAULTS
    )
    def push(self, advance, shards, anchor_every, nth):
        step, before = max(self.step + advance, 0), records("stream")
        last = max(before, default=0)
        is_held = before.get(last) in self.rollbacks and not Path(f"stream/resumes/{last:010}.json").exists()
        folder = self.simulation.step().save(Path(tempfile.mkdtemp(dir=".")), shards)
        self.attempt(
            lambda: pulse_cli.push(folder, "stream", step=step, rewind=advance < 1, anchor_every=anchor_every), nth
        )
        made = [record for number, record in records("stream").items() if number not in before]
        assert not (made and is_held and advance >= 1)
        assert len(made) == 1 or (not made and (nth != NEVER or "stream" in self.damaged or (is_held and advance >= 1)))
        for record in made:
            self.pushed[record], self.is_restored = (step, contents(folder)), False
        self.step = max(self.step, step)

    @rule(at=st.integers(1, 6), nth=FAULTS)
    def tag(self, at, nth):
        self.attempt(lambda: pulse_cli.tag("stream", "stable", version=at), nth)

    @rule(at=st.integers(1, 6), nth=FAULTS)
    def roll_back(self, at, nth):
        before = records("stream")
        self.attempt(lambda: pulse_cli.rollback("stream", version=at), nth)
        for record in (record for number, record in records("stream").items() if number not in before):
            self.pushed[record], self.is_restored = self.pushed[before[at]], False
            self.rollbacks.add(record)
            self.step = max(self.step, self.pushed[record][0])

    @rule(nth=FAULTS)
    def resume(self, nth):
        self.attempt(lambda: pulse_cli.resume("stream"), nth)

    @rule(url=URLS)
    def a_tag_can_always_be_pulled(self, url):
        if url not in self.damaged and self.head_of(url) and Path(url, "tags/0000000001.json").exists():
            result = pulse_cli.pull(url, "tagged", tag="stable")
            self.check_holds("tagged", url, result.version, result)

    @rule(url=URLS, keep_last=st.integers(1, 3), nth=FAULTS)
    def prune(self, url, keep_last, nth):
        self.attempt(lambda: pulse_cli.prune(url, keep_last=keep_last, grace=0), nth)

    @rule(nth=FAULTS)
    def mirror(self, nth):
        self.attempt(lambda: pulse_cli.mirror("stream", "mirror"), nth)
        if "stream" in self.damaged:  # the mirror may have skipped what it could not copy
            self.damaged.add("mirror")

    @rule(top=st.sampled_from([*STORES, "dest"]), place=st.integers(0, 1000), spoil=st.sampled_from([flip, os.remove]))
    def damage(self, top, place, spoil):
        if files := sorted(file for file in Path(top).rglob("*") if file.is_file() and file.stat().st_size):
            spoil(files[place % len(files)])
            self.damaged.add(top)

    @rule(url=URLS)
    def back_up(self, url):
        if Path(url).exists() and url not in self.damaged:
            self.backups[url] = shutil.copytree(url, tempfile.mkdtemp(dir="."), dirs_exist_ok=True)

    @rule(url=URLS)
    def restore(self, url):
        if url in self.backups:
            shutil.rmtree(url)
            shutil.copytree(self.backups[url], url)
            self.damaged.discard(url)
            self.is_restored |= url == "stream"

    @rule(is_restored_first=st.booleans(), anchor_every=st.integers(0, 3))
    def the_trainer_pushes_on_and_followers_go_along(self, is_restored_first, anchor_every):
        if is_restored_first:
            self.restore("stream")
            self.ready_means_the_heads_weights()
        if "stream" not in self.damaged:
            self.push(1, 1, anchor_every, NEVER)
            self.follow()
            self.without_damage_all_is_there()

    @rule(
        url=URLS, by=st.sampled_from(["", "version", "step"]), at=st.integers(1, 6), in_place=st.booleans(), nth=FAULTS
    )
    def pull(self, url, by, at, in_place, nth):
        def pull():
            result = pulse_cli.pull(url, "dest", in_place=in_place, **{by: at} if by else {})
            if by:
                assert getattr(result, by) == at
            is_head = not by and url not in self.damaged
            self.check_holds("dest", url, self.head_of(url) if is_head else result.version, result)
            self.damaged.discard("dest")

        self.attempt(pull, nth)

    def head_of(self, url):
        """A mirror that skips pruned versions copies their records last, and shows nothing new before that."""
        numbers = records(url)
        return next((number for number in sorted(numbers) if number + 1 not in numbers), None) if 1 in numbers else None

    @rule()
    def without_damage_all_is_there(self):
        for url in STORES:
            if url not in self.damaged and self.head_of(url):
                pulse_cli.verify(url)
        if "stream" not in self.damaged:
            head = self.head_of("stream")
            # Until the trainer pushes on, a folder that is ahead of a restored store only goes back on purpose.
            result = pulse_cli.pull("stream", "dest", version=head if self.is_restored else None)
            self.check_holds("dest", "stream", head, result)
            self.damaged.discard("dest")
            assert pulse_cli.status("stream", "dest").ready

    @invariant()
    def ready_means_the_heads_weights(self):
        """`status` reads no weights, so it cannot see a flipped byte in the folder."""
        for url in STORES:
            for dest in ("dest", "follower"):
                if self.head_of(url) and not {url, dest} & self.damaged and pulse_cli.status(url, dest).ready:
                    assert contents(dest) == self.pushed[records(url)[self.head_of(url)]][1]


@pytest.mark.in_a_ram_disk
def test_a_pull_gives_a_pushed_version_or_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    Life.home, lives = tmp_path, int(os.environ.get("PULSE_TEST_LIVES", 25))
    run_state_machine_as_test(Life, settings=settings(max_examples=lives, stateful_step_count=30))
