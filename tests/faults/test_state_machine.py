"""Whatever happens to a stream, a pull gives exactly a pushed version, or an error."""

import contextlib
import os
import tempfile
from pathlib import Path

from hypothesis import settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import pulse_cli
from examples.simulated import Simulation
from tests.support.faults import run_with_fault
from tests.support.files import contents, flip

FAULTS = st.one_of(st.just(10**9), st.integers(1, 90))
URLS = st.sampled_from(["stream", "mirror"])


class Life(RuleBasedStateMachine):
    @initialize()
    def start(self):
        os.chdir(tempfile.mkdtemp(dir=self.home))
        self.simulation, self.pushed, self.is_damaged = Simulation(width=24, lr=1e-4), {}, False
        self.push(1, 1, 0, 10**9)

    def attempt(self, operation, nth):
        with contextlib.suppress(pulse_cli.PulseError):
            run_with_fault(operation, nth, "kill", ".")

    @rule(
        advance=st.sampled_from([1, 1, 5, 0, -2]), shards=st.integers(1, 3), anchor_every=st.integers(0, 3), nth=FAULTS
    )
    def push(self, advance, shards, anchor_every, nth):
        step = max(max(self.pushed, default=0) + advance, 0)
        folder = self.simulation.step().save(Path(tempfile.mkdtemp(dir=".")), shards)
        self.pushed.setdefault(step, []).append(contents(folder))
        self.attempt(
            lambda: pulse_cli.push(folder, "stream", step=step, rewind=advance < 1, anchor_every=anchor_every), nth
        )

    @rule(url=URLS, keep_last=st.integers(1, 3), nth=FAULTS)
    def prune(self, url, keep_last, nth):
        self.attempt(lambda: pulse_cli.prune(url, keep_last=keep_last, grace=0), nth)

    @rule(nth=FAULTS)
    def mirror(self, nth):
        self.attempt(lambda: pulse_cli.mirror("stream", "mirror"), nth)

    @rule(
        top=st.sampled_from(["stream", "mirror", "dest"]),
        place=st.integers(0, 1000),
        spoil=st.sampled_from([flip, os.remove]),
    )
    def damage(self, top, place, spoil):
        if files := sorted(file for file in Path(top).rglob("*") if file.is_file() and file.stat().st_size):
            spoil(files[place % len(files)])
            self.is_damaged |= top != "dest"

    @rule(url=URLS, version=st.one_of(st.none(), st.integers(1, 6)), in_place=st.booleans(), nth=FAULTS)
    def pull(self, url, version, in_place, nth):
        def pull():
            result = pulse_cli.pull(url, "dest", version=version, in_place=in_place)
            assert contents("dest") in self.pushed[result.step]

        self.attempt(pull, nth)

    @rule()
    def without_damage_all_is_there(self):
        if not self.is_damaged:
            for url in ("stream", "mirror") if Path("mirror/versions/0000000001.json").exists() else ["stream"]:
                pulse_cli.verify(url)
            result = pulse_cli.pull("stream", "dest")
            assert contents("dest") in self.pushed[result.step]


def test_a_pull_gives_a_pushed_version_or_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    Life.home, lives = tmp_path, int(os.environ.get("PULSE_TEST_LIVES", 40))
    run_state_machine_as_test(Life, settings=settings(max_examples=lives, stateful_step_count=30))
