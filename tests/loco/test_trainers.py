"""Trainers that diverge, lag, die, join or have wrong clocks."""

import os
import shutil
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import pulse_cli
from pulse_cli import ConflictError, InputError, PulseError, TimedOutError
from pulse_cli.loco.next_buffer import NextBuffer
from tests.support.cli import pulse
from tests.support.files import contents, flip, only
from tests.support.runs import IN_STEP, bits, forget_cache, merge_of, play, pulled, start, train

pytestmark = pytest.mark.in_a_ram_disk


GATES = {"the paper's gate": {}, "in step": {"send": 0.05, **IN_STEP}, "the default": {"send": None}}


@pytest.fixture(params=GATES)
def gate(request):
    return GATES[request.param]


def everywhere(value):
    return lambda weights: weights | {"layer.weight": np.full((40, 40), value, np.float32)}


def in_one_weight(value):
    return lambda weights: weights | {"layer.bias": weights["layer.bias"] + np.float32([0, value, 0])}


def late(push):
    with pytest.raises(ConflictError, match="already merged") as raised:
        push()
    return raised.value.detail


@pytest.mark.parametrize(
    "change", [everywhere(1e6), everywhere(1e38), everywhere(0), in_one_weight(1e6), in_one_weight(0.1)]
)
@pytest.mark.parametrize(("names", "healthy_rounds"), [("ab", 0), ("ab", 2), ("abc", 0)])
def test_a_diverged_shard_never_reaches_the_model_and_its_trainer_can_go_on(
    gate, change, names, healthy_rounds, caplog
):
    for url in ("calm", "run"):
        shutil.rmtree("state", ignore_errors=True)
        start(url, list(names), **gate, **{"quorum": 1, "deadline": 0} if url == "calm" else {})
        for _ in range(healthy_rounds):
            merge_of(url, names)
        for name in names[1:]:
            train(url, name)()
        if url == "run":
            train(url, "a", change=change)()
        result = pulse_cli.loco_merge(url, publish=f"{url}-stream")
    assert "diverged" in result.left_out["a"]
    assert "a is refused" in caplog.text
    assert bits(pulled("run")) == bits(pulled("calm"))
    assert pulse_cli.log("run-stream").versions[-1].digest == pulse_cli.log("calm-stream").versions[-1].digest

    assert train("run", "a")().dropped_round == healthy_rounds + 1
    assert merge_of("run", names[1:]).contributors == list(names)


def test_if_all_diverge_the_run_stops_until_they_are_accepted_or_given_up(gate):
    start(**gate)
    merge_of("run")
    good = bits(pulled("run"))
    with pytest.raises(PulseError, match=r"a is refused.*diverged") as raised:
        merge_of("run", size=1e-2)
    assert "rewind_to=1" in raised.value.hint
    shutil.copytree("run", "accepting")
    pulse_cli.loco_set("accepting", outlier_factor=0)
    assert pulse_cli.loco_merge("accepting").contributors == ["a", "b"]
    pulse_cli.loco_set("run", rewind_to=1)
    assert bits(pulled("run")) == good
    assert merge_of("run").round == 3


def test_an_idle_peer_and_a_warm_up_are_no_divergence(gate):
    start(**gate)
    for size in (1e-7, 1e-4, 3e-4, 5e-4, 7e-4, 9e-4):
        train("run", "a", size)()
        train("run", "b", 0)()
        assert pulse_cli.loco_merge("run").left_out == {}


def test_a_rewind_brings_back_weights_and_momentum(gate):
    start(**gate, outlier_factor=0, snapshot_every=3)
    for _ in range(2):
        merge_of("run")
    shutil.copytree("run", "calm")
    pulse_cli.loco_set("calm", one_download=False)  # a rewind empties the merge's buffer too
    pulse_cli.loco_merge("run", publish="stream")
    merge_of("run", change=everywhere(1e6))
    merge_of("run")
    from_before = train("run", "a")
    for _ in range(2):
        status = pulse_cli.loco_set("run", rewind_to=2, outlier_factor=16)
        assert (status.round, status.rewound_to) == (5, 2)
    assert "rewound" in late(from_before)
    assert pulse_cli.loco_merge("run", publish="stream").published == [5]

    assert train("run", "a", 0)().dropped_round == 4
    train("run", "b", 0)()
    pulse_cli.loco_merge("run")
    shutil.rmtree("state")
    for name in "ab":
        train("calm", name, 0, reset_buffer=True)()
    pulse_cli.loco_merge("calm")
    forget_cache()
    assert bits(pulled("run")) == bits(pulled("calm")) != bits(pulled("run", 5))
    assert [one.round for one in pulse_cli.log("run").rounds if one.abandoned] == [3, 4]
    assert pulse_cli.verify("run", deep=True).head == 6
    pulse_cli.loco_set("run", overlap=0)
    pulse_cli.prune("run", keep_last=1, grace=0)
    with pytest.raises(InputError, match="keeps rounds 5 to 6"):
        pulse_cli.loco_set("run", rewind_to=1)


@pytest.mark.parametrize("lost_rounds", [1, 2, 3])
@pytest.mark.parametrize("rounds_away", [0, 3])
def test_trainers_go_on_after_the_store_is_restored(gate, lost_rounds, rounds_away):
    start(**gate, quorum=1, deadline=0)
    merge_of("run")
    shutil.copytree("run", "backup")
    for _ in range(lost_rounds):
        merge_of("run")
    shutil.rmtree("run")
    shutil.copytree("backup", "run")
    for _ in range(rounds_away):
        merge_of("run", "b", size=2e-5)
    for _ in range(3):
        assert merge_of("run", size=2e-5).contributors == ["a", "b"]
    pulse_cli.verify("run", deep=True)


@pytest.mark.parametrize("lag", [1, 3])
def test_each_update_of_a_slow_trainer_is_merged_once(gate, lag):
    start(**gate, quorum=1, deadline=0, snapshot_every=2)
    for _ in range(3):
        push = train("run", "b")
        for _ in range(lag):
            merge_of("run", "a")
        for _ in range(2):
            assert "will take it" in late(push)
        assert pulse_cli.loco_merge("run").status == "waiting"
        pulse_cli.prune("run", keep_last=1, grace=0)
        result = merge_of("run", "a")
        assert (result.contributors, result.late) == (["a", "b"], {"b": [result.round - lag]})
        assert not push().pushed
    merge_of("run", "a")
    assert sum("b" in one.contributors for one in pulse_cli.log("run").rounds) == 3
    forget_cache()
    pulse_cli.verify("run", deep=True)


def test_a_trainer_with_a_late_and_a_timely_shard_counts_as_one():
    start(gate=False, outer_lr=1, momentum=0, quorum=1, deadline=0)
    push = train("run", "b", 0, in_one_weight(1e-3))
    merge_of("run", "a", size=0)
    late(push)
    before = pulled("run")["layer.bias"]
    train("run", "b", 0, in_one_weight(2e-3))()
    merge_of("run", "a", size=0)
    np.testing.assert_allclose(pulled("run")["layer.bias"] - before, [0, 1.5e-3, 0], atol=1e-8)


def test_a_shard_that_loses_its_round_while_it_is_gated_is_not_lost(gate, monkeypatch):
    start(**gate, quorum=1, deadline=0)
    train("run", "a")()
    push, commit = train("run", "b"), NextBuffer.commit

    def overtaken(self):
        with monkeypatch.context() as other_machine:
            other_machine.setenv("PULSE_CACHE_DIR", "other")
            pulse_cli.loco_merge("run")
        return commit(self)

    with mock.patch.object(NextBuffer, "commit", overtaken):
        late(push)
    result = train("run", "b")()
    assert (result.returned_round, pulse_cli.loco_merge("run").late) == ((None, {"b": [1]}) if gate else (1, {}))


def test_past_the_staleness_an_update_is_dropped_aloud(gate):
    start(**gate, quorum=1, deadline=0, max_staleness=1)
    push = train("run", "b")
    merge_of("run", "a")
    late(push)
    flip(Path("run/shards", only(Path("state/b/shards").iterdir()).name))
    assert "late shard of round 1" in merge_of("run", "a").left_out["b"]
    result = train("run", "b")()
    assert (result.dropped_round, result.dropped_norm > 0) == (1, True)
    pulse_cli.loco_merge("run")
    push = train("run", "b")
    for _ in range(2):
        merge_of("run", "a")
    assert "too stale, and is dropped" in late(push)


def pass_the_deadline():
    for record in Path("run/deliveries").iterdir():
        os.utime(record, (time.time() - 700,) * 2)


@pytest.mark.parametrize("sign_of_life", ["a pull", "a late push", "a push in time"])
def test_a_dead_trainer_costs_one_deadline_and_is_waited_for_once_it_is_back(sign_of_life):
    start(trainers="a,b,c", quorum=2)
    push = train("run", "c")
    assert merge_of("run").waiting_for == ["c"]
    pass_the_deadline()
    assert pulse_cli.loco_merge("run").left_out == merge_of("run").left_out == {"c": "late"}
    assert [trainer.absent for trainer in pulse_cli.loco_status("run").trainers] == [False, False, True]
    if sign_of_life == "a pull":
        train("run", "c")
    elif sign_of_life == "a late push":
        late(push)
    else:
        shutil.rmtree("state/c")
        play("run", 3, "c")
        merge_of("run")
    assert merge_of("run").waiting_for == ["c"]


def test_a_round_past_its_deadline_without_a_quorum_is_not_silent():
    start(trainers="a,b,c", quorum=2)
    assert not merge_of("run", "a").overdue
    assert pulse("loco-merge", "run", "--quiet", "--fail-if-overdue").stderr == ""
    pass_the_deadline()
    done = pulse("loco-merge", "run", "--quiet")
    assert "waiting for b, c" in done.stderr
    with pytest.raises(TimedOutError, match="b, c"):
        pulse_cli.loco_merge("run", fail_if_overdue=True)
    assert "overdue" in pulse("loco-status", "run").stdout


@pytest.mark.parametrize("skew", [-900, 86400])
@pytest.mark.parametrize("whose", ["the trainer's", "the merge's"])
def test_only_the_stores_clock_counts(skew, whose):
    start(quorum=1)
    push, now = train("run", "a"), time.time

    def clock_of(who):
        return mock.patch("time.time", side_effect=lambda: now() + skew * (who == whose))

    with clock_of("the trainer's"):
        push()
    for status in ("waiting", "merged"):
        with clock_of("the merge's"):
            assert pulse_cli.loco_merge("run").status == status
        pass_the_deadline()


def test_an_open_run_takes_whoever_delivers_until_they_are_removed(gate):
    start(trainers="a", open=True, **gate)
    assert merge_of("run", "xa").contributors == ["a", "x"]
    assert merge_of("run", "a").waiting_for == ["x"]
    pass_the_deadline()
    assert pulse_cli.loco_merge("run").left_out == {"x": "late"}
    assert merge_of("run", "a").left_out == {}
    assert merge_of("run", "yxa").contributors == ["a", "x", "y"]
    pulse_cli.loco_set("run", remove="x")
    before = contents("run")
    for name in ("x", "A", "../z"):
        with pytest.raises(InputError, match="has no trainer"):
            pulse_cli.loco_push("model", "run", trainer=name, round=5)
    assert contents("run") == before
    pulse_cli.loco_set("run", open=False)
    assert merge_of("run", "a").contributors == ["a"]


def test_the_log_shows_each_round():
    start(quorum=1, deadline=0, send=0.04)
    push = train("run", "b")
    merge_of("run", "a")
    late(push)
    result = merge_of("run", "a")
    first, second = pulse_cli.log("run", last=2).rounds
    assert (first.left_out, second.contributors, second.shard_bytes) == ({"b": "late"}, ["a", "b"], result.shard_bytes)
    assert all(0 < shard.peak < shard.norm for shard in second.shards)
    printed = pulse("log", "run").stdout
    assert "late from round 1" in printed
    assert "round 1 left out b" in printed


def test_a_push_for_another_round_than_the_one_that_was_handed_out_is_refused(gate):
    start(**gate, quorum=1, deadline=0)
    push = train("run", "b")
    merge_of("run", "a")
    with pytest.raises(ConflictError, match="start of round 1, and not of round 2"):
        push(round=2)


def test_other_weights_for_a_round_of_long_ago_are_refused(gate):
    start(**gate)
    for _ in range(3):
        merge_of("run")
    assert not pulse_cli.loco_push("a1", "run", trainer="a", round=1, state="state").pushed
    with pytest.raises(ConflictError, match="other weights for round 1"):
        pulse_cli.loco_push("a3", "run", trainer="a", round=1, state="state")


def test_a_checkpoint_that_comes_too_late_is_warned_of(caplog):
    start(quorum=1, deadline=0)
    merge_of("run", "a")
    assert pulse_cli.loco_merge("run", {"b": "a1"}, round=1).status == "already_merged"
    assert "the checkpoint of b is not used" in caplog.text


def test_last_rounds_checkpoint_is_refused_unless_the_run_is_back_at_its_start():
    start(quorum=1, deadline=0)
    play("run", 1, "a")
    pulse_cli.loco_merge("run")
    before = sorted(Path("state").rglob("*.*"))
    with pytest.raises(InputError, match="these very weights in round 1"):
        pulse_cli.loco_push("a1", "run", trainer="a", round=2, state="state")
    assert sorted(Path("state").rglob("*.*")) == before
    assert pulse_cli.loco_merge("run").status == "waiting"
    pulse_cli.loco_set("run", rewind_to=0)
    assert pulse_cli.loco_push("a1", "run", trainer="a", round=3, state="state").pushed


def test_a_late_shard_gives_no_lookahead_and_outlives_a_lost_state():
    start(send=0.05, **IN_STEP, quorum=1, deadline=0)
    push = train("run", "b")
    merge_of("run", "a")
    late(push)
    assert pulse_cli.loco_pull("run", "start", trainer="b", state="state").lookahead == 0
    shutil.rmtree("state/b")
    assert train("run", "b", reset_buffer=True)().dropped_norm > 0
    assert pulse_cli.loco_merge("run").late == {"b": [1]}


def test_after_a_restore_to_the_middle_of_a_round_trainers_wait_and_the_stream_is_mended(gate):
    start(**gate)
    train("run", "a")()
    shutil.copytree("run", "backup")
    train("run", "b")()
    pulse_cli.loco_merge("run")
    merge_of("run")
    pulse_cli.loco_merge("run", publish="stream")
    shutil.rmtree("run")
    Path("backup").rename("run")
    with pytest.raises(InputError, match=r"round 1 .* is not merged"):
        train("run", "a")
    merge_of("run", "b", size=2e-5)
    merge_of("run")
    assert pulse_cli.loco_merge("run", publish="stream").published == [2]
    pulse_cli.loco_merge("run", publish="fresh")
    assert pulse_cli.log("stream").versions[-1].digest == pulse_cli.log("fresh").versions[-1].digest


def test_an_open_run_fails_if_all_diverge_and_names_the_guests_that_closing_it_drops(caplog):
    start(trainers="a", open=True)
    merge_of("run", "ag")
    with pytest.raises(PulseError, match="diverged"):
        merge_of("run", "ag", size=1e-2)
    pulse_cli.loco_set("run", open=False)
    assert "the buffer of g" in caplog.text
