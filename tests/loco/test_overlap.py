"""Trainers that go on before their rounds are merged."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import pulse_cli
from pulse_cli import ConflictError, InputError
from tests.support.cli import pulse
from tests.support.files import flip, only
from tests.support.runs import bits, forget_cache, initial, merge_of, pulled, sent_by, start, train

pytestmark = pytest.mark.in_a_ram_disk


def ahead(rounds, names="ab", **options):
    for _ in range(rounds):
        for name in names:
            train("run", name, **options)()


def pull(name="a", **options):
    return pulse_cli.loco_pull("run", f"start-{name}", trainer=name, state="state", **options)


def test_a_start_follows_its_equations_bit_for_bit():
    model = initial(shapes={"w": (20_000,)})
    start(model=model, send=None, outer_lr=0.5)
    lr, mu, lookahead = np.float32([0.5, 0.9, 3])

    def stepped(theta, momentum, keys):
        for gradient in (sent_by(key, len(theta)) for key in keys):
            momentum = mu * momentum + gradient
            theta = theta - lr * (gradient + mu * momentum)
        return theta, momentum

    ahead(4)
    assert [pulse_cli.loco_merge("run", round=number).merged for number in (1, 2)] == [[1], [2]]
    own = sorted(Path("state/a/shards").iterdir())
    parts = {path.name for path in Path("state").glob("*/shards/*")}
    merged = sorted(path for path in Path("run/shards").iterdir() if path.name not in parts)
    state = stepped(model["w"], np.zeros(20_000, np.float32), merged)
    assert pulled("run")["w"].tobytes() == state[0].tobytes()
    result, unsent = pull(), load_file(only(Path("state/a/buffers").glob("*-buffer-*")))["w"]
    assert (result.round, result.unmerged) == (4, 2)
    wanted = stepped(*state, own[2:])[0] - lookahead * unsent
    assert load_file("start-a/model.safetensors")["w"].tobytes() == wanted.tobytes()


def test_a_trainer_stops_at_the_overlap_and_one_merge_closes_and_publishes_all():
    start(send=None, overlap=2)
    ahead(3)
    with pytest.raises(InputError, match=r"round 1 .* is not merged"):
        pull()
    result = pulse_cli.loco_merge("run", publish="stream")
    assert (result.round, result.merged, result.published, result.late) == (3, [1, 2, 3], [0, 1, 2, 3], {})
    assert (pull().round, pull().unmerged) == (3, 0)
    assert pulse_cli.verify("run", deep=True).head == 3


def test_a_second_pull_gives_the_first_answer_whatever_has_happened_since():
    start(send=None, snapshot_every=1)
    ahead(3)
    shutil.copytree("run", "calm")
    push, first = train("run", "a"), pull()
    pulse_cli.loco_merge("run")
    pulse_cli.loco_set("run", outer_lr=0.1, lookahead=1, overlap=3)
    pulse_cli.prune("run", keep_last=1, grace=0)
    shutil.rmtree("start-a")
    forget_cache()
    assert pull().digest == first.digest
    shutil.copytree("state", "calm-state")
    pulse_cli.loco_push("a4", "calm", trainer="a", state="calm-state")
    push()
    (ours, theirs) = (max(Path(state, "a/shards").iterdir()) for state in ("state", "calm-state"))
    assert np.array_equal(sent_by(ours, 3603), sent_by(theirs, 3603))


@pytest.mark.parametrize("how", ["rewind", "restore"])
def test_what_was_delivered_ahead_falls_with_the_rounds_before_it(how):
    start(send=None)
    merge_of("run")
    shutil.copytree("run", "backup")
    merge_of("run")
    ahead(3)
    push = train("run", "a")
    if how == "rewind":
        pulse_cli.loco_set("run", rewind_to=1)
    else:
        shutil.rmtree("run")
        shutil.copytree("backup", "run")
    head = pulse_cli.loco_status("run").round
    assert pulse_cli.loco_merge("run").status == "waiting"
    with pytest.raises(ConflictError, match="dropped"):
        push()
    assert pull().round == head
    assert bits(load_file("start-a/model.safetensors")) == bits(pulled("run", 1))
    ahead(3, size=2e-5)
    assert pulse_cli.loco_merge("run").merged == [head + 1, head + 2, head + 3]


def test_nothing_that_was_trained_on_from_a_diverged_shard_is_merged():
    start(send=None)
    merge_of("run")
    train("run", "a", change=lambda weights: weights | {"layer.bias": np.float32([0, 1e3, 0])})()
    ahead(2, "a")
    spoilt = train("run", "a")
    ahead(3, "b")
    assert pulse_cli.loco_merge("run").merged == [2, 3, 4]
    assert [(one.contributors, "diverged" in one.left_out["a"]) for one in pulse_cli.log("run", last=3).rounds] == [
        (["b"], True)
    ] * 3
    with pytest.raises(ConflictError, match="dropped"):
        spoilt()
    assert merge_of("run").contributors == ["a", "b"]
    assert abs(pulled("run")["layer.bias"]).max() < 1


def test_the_deadline_of_an_early_shard_runs_from_the_rounds_opening():
    start(send=None, quorum=1)
    ahead(2, "a")
    for record in Path("run/deliveries").iterdir():
        os.utime(record, (time.time() - 700,) * 2)
    ahead(1, "b")
    assert pulse_cli.loco_merge("run", fail_if_overdue=True).merged == [1]


def test_a_guess_needs_one_sound_copy_of_the_shard():
    start(send=None)
    ahead(1)
    first, own = pull(), only(Path("state/a/shards").iterdir())
    flip(own)
    shutil.rmtree("start-a")
    assert pull().digest == first.digest
    flip(Path("run/shards", own.name))
    shutil.rmtree("start-a")
    with pytest.raises(pulse_cli.DamagedError, match="state"):
        pull()


def test_a_trainer_with_a_new_state_goes_on_beside_its_old_late_shard():
    start(send=None, quorum=1, deadline=0)
    late = train("run", "b")
    merge_of("run", "a")
    with pytest.raises(ConflictError, match="will take it"):
        late()
    shutil.rmtree("state/b")
    ahead(1, "b", reset_buffer=True)
    ahead(1, "b")
    assert pulse_cli.loco_merge("run").merged == [2, 3]


@pytest.mark.parametrize(
    ("damaged", "mended_by"), [("deliveries", "going on"), ("deliveries", "a repeat"), ("shards", "a repeat")]
)
def test_damage_to_an_early_round_costs_none_of_the_later(damaged, mended_by):
    start(trainers="a", send=None)
    (first := train("run", "a"))()
    ahead(2, "a")
    flip(min(Path("run", damaged).iterdir()))
    with pytest.raises(pulse_cli.DamagedError):
        pulse_cli.loco_merge("run")
    result = first() if mended_by == "a repeat" else train("run", "a")()
    assert (result.round, result.dropped_round) == (1 if mended_by == "a repeat" else 4, None)
    assert pulse_cli.loco_merge("run").merged[:3] == [1, 2, 3]


def test_one_merge_closes_what_was_delivered_before_the_overlap_was_lowered():
    start(send=None)
    ahead(3)
    pulse_cli.loco_set("run", overlap=0)
    assert pulse_cli.loco_merge("run").merged == [1, 2, 3]


def test_the_commands_need_no_round_and_no_flags():
    start("template")
    pulse("loco-init", "model", "run", "--trainers", "a")
    status, own = pulse_cli.loco_status("run"), ("--trainer", "a", "--state", "state")
    assert (status.send, status.overlap, status.one_download) == (0.04, 4, True)
    for number in (1, 2):
        train("run", "a")
        assert f"round {number}," in pulse("loco-push", f"a{number}", "run", *own).stdout
    assert "2 ahead of the merge" in pulse("loco-pull", "run", "start-a", *own).stdout
    assert pulse("loco-merge", "run").stdout.count("merged") == 2
    status = pulse_cli.loco_set("run", send=0)
    assert (status.overlap, status.one_download) == (0, False)


@pytest.mark.parametrize("settings", [{"send": 0}, {"gate": False}, {"gate_gain": 1}, {"value_bits": 3}])
def test_the_papers_gate_has_nothing_of_this(settings):
    status = start(**{"send": None} | settings)
    assert (status.send, status.overlap, status.one_download, status.outer_lr) == (None, 0, False, 0.7)
    with pytest.raises(InputError, match="need the rounding gate"):
        pulse_cli.loco_set("run", overlap=1)


def test_a_run_keeps_the_defaults_that_it_began_with():
    first = start(send=0)
    assert start(send=None) == first
    with pytest.raises(ConflictError):
        start(send=0.04)


def test_one_merge_of_many_rounds_does_not_make_a_late_shard_too_stale():
    start(send=None, quorum=1, deadline=0)
    push = train("run", "b")
    ahead(5, "a")
    assert pulse_cli.loco_merge("run").round == 5
    with pytest.raises(ConflictError, match="will take it"):
        push()
    assert merge_of("run", "a").late == {"b": [1]}
