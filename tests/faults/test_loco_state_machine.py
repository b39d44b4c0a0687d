"""Whatever happens to a run, all that a trainer computed is merged, buffered, pending, or reported as dropped.

Each trainer moves a tensor of its own. With no momentum and a rate of 1, the weights then show what was merged of it.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from safetensors.numpy import load_file

import pulse_cli
from pulse_cli.formats.shard import Shard
from pulse_cli.kernels.loco_reference import bf16_bits
from pulse_cli.waiting import NotYetError
from tests.support import runs
from tests.support.faults import run_with_fault

NEVER, NAMES, SIZE = 10**9, "abc", 300
FAULTS = st.one_of(st.just(NEVER), st.just(NEVER), st.integers(1, 110))
TRAINERS = st.sampled_from(NAMES)


def records(folder):
    """Read without pulse's help."""
    return [json.loads(file.read_text())["record"] for file in sorted(Path(folder).glob("*.json"))]


def flat(tensors):
    return np.concatenate([tensors[name] for name in NAMES]).astype(np.float64)


class Books:
    """Of one trainer. Shards go by their keys."""

    def __init__(self):
        self.computed, self.dropped, self.buffer = np.zeros((3, len(NAMES) * SIZE))
        self.sent, self.commits, self.unsettled, self.push = {}, 0, [], None


class Life(RuleBasedStateMachine):
    @initialize(send=st.sampled_from([0, 0.1, 0.1]), staleness=st.integers(0, 3), overlap=st.integers(0, 2))
    def start(self, send, staleness, overlap):
        os.chdir(tempfile.mkdtemp(dir=self.home))
        model = runs.initial(shapes=dict.fromkeys(NAMES, (SIZE,)))
        options = {"outer_lr": 1, "momentum": 0, "quorum": 1, "deadline": 0, "snapshot_every": 2}
        options |= {"overlap": overlap} if send else {}
        runs.start(trainers=list(NAMES), model=model, send=send, max_staleness=staleness, **options)
        self.books, self.draws = {name: Books() for name in NAMES}, np.random.default_rng(0)
        self.weights, self.merged, self.backup = [flat(model)], np.zeros(len(NAMES) * SIZE), None
        self.settled = {}  # before a restore, which may bring their deliveries back
        self.carries = [self.merged.copy()]  # the merge's buffer after each round
        for name in NAMES:
            self.train(name, False)

    def attempt(self, operation, nth, *allowed):
        with contextlib.suppress(*allowed):
            run_with_fault(operation, nth, "kill", ".")

    @rule(name=TRAINERS, diverges=st.sampled_from([False] * 7 + [True]))
    def train(self, name, diverges):
        with contextlib.suppress(NotYetError):
            result = pulse_cli.loco_pull("run", "start", trainer=name, state="state")
            number, base = result.round + 1, self.weights[result.round - result.unmerged]
            begun = load_file("start/model.safetensors")
            move = self.draws.standard_normal(SIZE, np.float32) * np.float32(4 if diverges else 2e-5)
            reached = begun | {name: begun[name] + move}
            folder = runs.save(tempfile.mkdtemp(dir="."), reached)
            self.books[name].push = folder, number, flat(begun) - flat(reached), base

    @rule(name=TRAINERS, nth=FAULTS, reset=st.sampled_from([False] * 7 + [True]))
    def push(self, name, nth, reset):
        books = self.books[name]
        folder, number, update, base = books.push
        self.caplog.clear()
        options = {"trainer": name, "round": number, "state": "state", "reset_buffer": reset}
        errors = [pulse_cli.ConflictError, *[pulse_cli.InputError] * (number > len(self.weights))]
        self.attempt(lambda: pulse_cli.loco_push(folder, "run", **options), nth, *errors)
        commits = records(f"state/{name}/commits")
        if len(commits) > books.commits:
            books.computed += update
            self.enter(name, commits[-1], base)

    def enter(self, name, commit, base):
        books, said = self.books[name], self.caplog.text
        if "the buffer after" in said:
            books.dropped += books.buffer
        rounds = map(int, re.findall(r"the shard of round (\d+) is dropped", said))
        for number in rounds:
            (key,) = [one["shard"]["key"] for one in books.unsettled if one["round"] == number]
            books.dropped += books.sent[key]
        books.commits, books.unsettled = commit["number"], [*commit.get("pending", []), commit["delivery"]]
        books.buffer = flat(load_file(next(Path("state", name, "buffers").glob(f"*{commit['id']}-buffer-*"))))
        key = commit["delivery"]["shard"]["key"]
        data = Path("state", name, key).read_bytes()
        shard = Shard(lambda at, size: data[at : at + size], len(data), "")
        sent = shard.page(0, lambda: bf16_bits(base.astype(np.float32)), len(base))
        books.sent[key] = np.zeros(len(base))
        books.sent[key][sent.indices] = sent.values

    @rule(name=TRAINERS)
    def train_push_and_merge(self, name):
        self.train(name, False)
        self.push(name, NEVER, False)
        self.merge(NEVER)

    @rule(name=TRAINERS)
    def run_ahead(self, name):
        for _ in range(2):
            self.train(name, False)
            self.push(name, NEVER, False)

    @rule(nth=FAULTS)
    def merge(self, nth):
        def merge():
            try:
                pulse_cli.loco_merge("run")
            except pulse_cli.PulseError as error:
                if "diverged" not in str(error):
                    raise

        self.attempt(merge, nth)
        self.read_new_rounds()

    @rule(back=st.integers(0, 2), nth=FAULTS)
    def rewind(self, back, nth):
        number = max(len(self.weights) - 1 - back, 0)
        self.attempt(lambda: pulse_cli.loco_set("run", rewind_to=number), nth, pulse_cli.InputError)
        self.read_new_rounds()

    def read_new_rounds(self):
        for merged in records("run/rounds")[len(self.weights) - 1 :]:
            self.weights.append(flat(runs.pulled("run", merged["number"])))
            if "rewound_to" in merged:
                assert np.array_equal(self.weights[-1], self.weights[merged["rewound_to"]])
            trainers = {delivery["trainer"] for delivery in merged["contributors"]}
            mean, carry = self.weights[-2] - self.weights[-1], np.zeros_like(self.merged)
            if "merged" in merged:
                parts = [self.books[one["trainer"]].sent[one["shard"]["key"]] for one in merged["contributors"]]
                mean, carry = sum(parts) / len(trainers), self.carries[-1] + sum(parts) / len(trainers) - mean
                assert np.linalg.norm(carry) == pytest.approx(merged["merged"]["carry_norm"], abs=1e-7)
            self.merged += len(trainers) * mean
            self.merged -= sum(self.settled.get(one["shard"]["key"], 0) for one in merged["contributors"])
            self.carries.append(carry)

    @rule(send=st.sampled_from([0, 0.05, 0.3]), overlap=st.integers(0, 2), one_download=st.booleans())
    def change_the_gate(self, send, overlap, one_download):
        pulse_cli.loco_set("run", send=send, **{"overlap": overlap, "one_download": one_download} if send else {})

    @rule(nth=FAULTS)
    def prune(self, nth):
        self.attempt(lambda: pulse_cli.prune("run", keep_last=1, grace=0), nth)
        runs.forget_cache()
        pulse_cli.verify("run", deep=True)

    @rule()
    def back_up(self):
        self.backup = shutil.copytree("run", tempfile.mkdtemp(dir="."), dirs_exist_ok=True), len(self.weights)

    @rule()
    def restore(self):
        """What the lost rounds had merged is lost with them, so the books start anew."""
        if self.backup:
            shutil.rmtree("run")
            shutil.copytree(self.backup[0], "run")
            del self.weights[self.backup[1] :], self.carries[self.backup[1] :]
            self.merged += self.unaccounted()
            unsettled = {one["shard"]["key"] for books in self.books.values() for one in books.unsettled}
            self.settled = {
                key: sent for books in self.books.values() for key, sent in books.sent.items() if key not in unsettled
            }
            for name in NAMES:
                self.train(name, False)

    def unaccounted(self):
        taken = {one["shard"]["key"] for merged in records("run/rounds") for one in merged["contributors"]}
        rest = -self.merged
        for books in self.books.values():
            keys = {one["shard"]["key"] for one in books.unsettled} - taken
            rest = rest + books.computed - books.dropped - books.buffer - sum(books.sent[key] for key in keys)
        return rest

    @invariant()
    def the_books_balance_and_nothing_diverged_is_merged(self):
        largest = max(abs(books.computed).max() + abs(books.dropped).max() for books in self.books.values())
        assert abs(self.unaccounted()).max() < 1e-7 + 1e-6 * largest
        assert abs(self.weights[-1]).max() < 0.2


@pytest.mark.in_a_ram_disk
def test_nothing_is_lost_or_counted_twice(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    Life.home, Life.caplog, lives = tmp_path, caplog, int(os.environ.get("PULSE_TEST_LIVES", 25))
    run_state_machine_as_test(
        Life, settings=settings(max_examples=lives, stateful_step_count=40, phases=[Phase.generate])
    )
