import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_torch, save_file as save_torch

import pulse_cli
from pulse_cli import ConflictError, DamagedError, InputError, TimedOutError, WrongBaseError, disk
from pulse_cli.checkpoints.contents import read_all
from pulse_cli.folders.cache import cache_root
from pulse_cli.kernels.choice import available
from pulse_cli.loco.cache import opened_cache
from pulse_cli.loco.global_weights import global_weights
from pulse_cli.loco.next_buffer import NextBuffer
from pulse_cli.loco.run import opened_run
from pulse_cli.pools import Threads
from tests.support.files import contents, flip, only
from tests.support.runs import bits, forget_cache, initial, play, pulled, save, start, trained

pytestmark = pytest.mark.in_a_ram_disk

FLOATS = [name for name, value in initial().items() if value.dtype == np.float32]


@pytest.mark.parametrize("settings", [{"value_bits": 23}, {"gate": False}, {"value_bits": 23, "gate_gain": 7}])
def test_it_is_the_papers_algorithm(settings):
    start(**settings)
    theta = {name: torch.tensor(initial()[name]) for name in FLOATS}
    errors = {(trainer, name): torch.zeros_like(theta[name]) for trainer in "ab" for name in FLOATS}
    optimizer = torch.optim.SGD(theta.values(), lr=0.7, momentum=0.9, nesterov=True)
    for number in range(1, 6):
        play("run", number)
        for name, weights in theta.items():
            weights.grad = torch.zeros_like(weights)
            for trainer in "ab":
                update = weights - load_torch(f"{trainer}{number}/model.safetensors")[name] + errors[trainer, name]
                shows = (weights - settings.get("gate_gain", 1) * update).bfloat16() != weights.bfloat16()
                sent = update * shows if settings.get("gate", True) else update
                errors[trainer, name] = update - sent
                weights.grad += sent / 2
        optimizer.step()
        pulse_cli.loco_merge("run")
        ours = pulled("run")
        for name, weights in theta.items():  # torch fuses a multiply and an add, so the last bit may differ
            np.testing.assert_allclose(ours[name], weights, rtol=2e-7, atol=1e-11)
            weights.copy_(torch.from_numpy(ours[name]))
        assert ours["steps"] == 7


def test_both_forms_every_kernel_and_an_empty_disk_give_the_same_bits(monkeypatch):
    start(snapshot_every=2)
    for number in (1, 2, 3):
        play("run", number)
        pulse_cli.loco_merge("run")
    expected = bits(pulled("run"))
    for name in available():
        monkeypatch.setenv("PULSE_KERNEL", name)
        start(name)
        for number in (1, 2, 3):
            forget_cache()
            assert pulse_cli.loco_merge(name, {t: f"{t}{number}" for t in "ba"}, round=number).status == "merged"
        forget_cache()
        assert bits(pulled(name)) == expected


def test_tensors_larger_than_a_page_in_any_sharding():
    draws = np.random.default_rng(0)
    model = {
        name: draws.standard_normal(size, np.float32)
        for name, size in {"a": 5, "big": 2**22 + 77, "c": 2**21, "d": 1}.items()
    }
    start(trainers="a", model=model, gate=False, outer_lr=1, momentum=0)
    Path("sharded").mkdir()
    for name, value in model.items():
        save_file({f"module.{name}": value * 2}, f"sharded/{9 - len(name)}{name}.safetensors")
    pulse_cli.loco_merge("run", {"a": "sharded"}, round=1)
    assert bits(pulled("run")) == bits({name: value * 2 for name, value in model.items()})


def test_a_round_closes_with_all_or_with_a_quorum_after_the_deadline():
    start(trainers="a,b,c", quorum=2)
    with pytest.raises(TimedOutError, match="a, b, c"):
        pulse_cli.loco_merge("run", wait=0.05)
    play("run", 1, "ab")
    assert pulse_cli.loco_merge("run").waiting_for == ["c"]
    pulse_cli.loco_set("run", deadline=0)
    assert pulse_cli.loco_merge("run", dry_run=True).status == "ready"
    assert [trainer.delivered for trainer in pulse_cli.loco_status("run").trainers] == [True, True, False]
    assert pulse_cli.loco_merge("run").left_out == {"c": "late"}
    assert pulse_cli.loco_merge("run", round=1).status == "already_merged"

    pulse_cli.loco_set("run", add="d", remove=["b", "c"], quorum=0)
    play("run", 2, "ad")
    assert pulse_cli.loco_merge("run").contributors == ["a", "d"]
    for wrong in (
        {"remove": "nobody"},
        {"quorum": 3},
        {"add": "../x"},
        {"value_bits": 24},
        {"outer_lr": float("nan")},
        {},
    ):
        with pytest.raises(InputError):
            pulse_cli.loco_set("run", **wrong)


def test_overlapping_merges_step_once_and_repeated_pushes_consume_the_buffer_once(monkeypatch, tmp_path):
    for url in ("calm", "run"):
        start(url)
    monkeypatch.setattr("pulse_cli.loco.cache.cache_folder", lambda *_: None)  # so that no lock takes turns
    with ThreadPoolExecutor(4) as pool:
        for number in (1, 2, 3):
            for name in "ab":
                checkpoint = save(name, trained(pulled("calm"), [number, ord(name)]))
                pushes = [
                    pool.submit(pulse_cli.loco_push, checkpoint, "run", trainer=name, round=number) for _ in range(4)
                ]
                assert len({push.result().buffer_norm for push in pushes}) == 1
            merges = pool.map(lambda _: pulse_cli.loco_merge("run").status, range(4))
            assert list(merges).count("merged") == 1
            assert not pulse_cli.loco_push("a", "run", trainer="a", round=number).pushed
            pulse_cli.loco_merge("calm", {"a": "a", "b": "b"}, round=number)
    assert bits(pulled("run")) == bits(pulled("calm"))
    with pytest.raises(ConflictError, match="other weights"):
        pulse_cli.loco_push("b", "run", trainer="a", round=3)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"layer.bias": np.float32([0, np.nan, 0])}, InputError, r"NaN.*layer\.bias"),
        ({"layer.bias": np.float32([0, np.inf, 0])}, InputError, r"infinity.*layer\.bias"),
        ({"layer.bias": np.zeros(4, np.float32)}, WrongBaseError, r"layer\.bias is \[4\]"),
        ({"layer.bias": np.zeros(3, np.int32)}, WrongBaseError, r"layer\.bias is missing"),
        ({"head": np.zeros(3, np.float32)}, WrongBaseError, "head is not in the run"),
        ({"layer.bias": np.zeros(3, np.float16)}, InputError, "too coarse"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(change, error, cause):
    start(deadline=0)
    checkpoints, before = {"a": save("a", trained(initial(), 0)), "b": save("b", initial() | change)}, contents("run")
    with pytest.raises(error, match=cause):
        pulse_cli.loco_push("b", "run", trainer="b", round=1)
    with pytest.raises(error, match=f"b is refused.*{cause}"):
        pulse_cli.loco_merge("run", checkpoints, round=1)
    assert contents("run") == before
    pulse_cli.loco_set("run", quorum=1)
    assert list(pulse_cli.loco_merge("run", checkpoints, round=1).left_out) == ["b"]


def test_a_damaged_shard_is_refused_and_can_be_pushed_again():
    start()
    play("run", 1)
    flip(Path("run/shards", only(Path("state/b/shards").iterdir()).name))
    with pytest.raises(DamagedError, match="b is refused"):
        pulse_cli.loco_merge("run")
    play("run", 1, "b")
    assert pulse_cli.loco_merge("run").contributors == ["a", "b"]


def test_a_shard_for_other_weights_is_left_out():
    start("other", model=initial(seed=1))
    play("other", 1, "b")
    shutil.rmtree("state")
    start(quorum=1)
    play("run", 1, "a")
    for folder in ("shards", "deliveries"):
        shutil.copytree(f"other/{folder}", f"run/{folder}", dirs_exist_ok=True)
    assert "other weights" in pulse_cli.loco_merge("run").left_out["b"]


@pytest.mark.parametrize(
    "lose",
    [
        lambda: shutil.rmtree("state"),
        lambda: only(Path("state/a").rglob("*-buffer-*")).unlink(),
        lambda: flip(only(Path("state/a").rglob("*-buffer-*"))),
        lambda: (shutil.rmtree("state"), shutil.copytree("backup", "state")),
    ],
)
def test_a_lost_buffer_is_an_error_until_it_is_reset(lose):
    start(trainers="a")
    for number in (1, 2):
        play("run", number, "a")
        pulse_cli.loco_merge("run")
        if number == 1:
            shutil.copytree("state", "backup")
    lose()
    with pytest.raises(DamagedError) as raised:
        play("run", 3, "a")
    assert "reset_buffer=True" in raised.value.hint
    assert pulse_cli.loco_push("a3", "run", trainer="a", round=3, state="state", reset_buffer=True).pushed
    pulse_cli.loco_merge("run")
    assert play("run", 4, "a")[0].pushed


def test_missing_momentum_is_replayed_or_an_error_and_never_zero():
    start(snapshot_every=2)
    for number in (1, 2, 3):
        play("run", number)
        pulse_cli.loco_merge("run")
    expected = bits(pulled("run"))
    flip(only(Path(os.environ["PULSE_CACHE_DIR"]).rglob("*momentum*")))
    shutil.copytree("run", "pruned")
    assert pulse_cli.prune("pruned", keep_last=1, grace=0).first_kept == 2
    for url in ("run", "pruned"):
        momentum = only(Path(url).rglob("*momentum*"))
        assert sorted(load_file(momentum)) == sorted(FLOATS)
        momentum.unlink()
        with pytest.raises(DamagedError, match="momentum"):
            pulse_cli.verify(url)
    play("run", 4)
    assert pulse_cli.loco_merge("run").status == "merged"
    forget_cache()
    with pytest.raises(DamagedError, match="momentum"):
        pulled("pruned", dest="other")
    assert bits(pulled("run", 3, "other")) == expected


def test_weights_whose_pages_are_lost_after_they_were_verified_come_by_the_next_route():
    start(trainers="a")
    play("run", 1, "a")
    pulse_cli.loco_merge("run")
    expected = pulled("run")["embed.weight"].tobytes()
    with opened_run("run", None) as run, opened_cache(run, Threads()) as cache:
        weights = global_weights(cache, run.head(), "F32")
        flip(only(Path(os.environ["PULSE_CACHE_DIR"]).rglob("*-weights-*")))
        assert read_all(weights.tensors()["embed.weight"].content) == expected


@pytest.mark.parametrize(
    "command",
    [
        lambda: pulse_cli.loco_pull("run", "dest", wait=0.2),
        lambda: pulse_cli.loco_merge("run", wait=0.2),
        lambda: pulse_cli.loco_merge("run", {"a": "a1"}, round=1, wait=0.2),
        lambda: pulse_cli.loco_merge("run", publish="stream", wait=0.2),
    ],
)
def test_the_wait_for_another_process_on_this_machine_ends_in_time_and_says_why(command):
    start(trainers="a")
    play("run", 1, "a")
    cache = only(Path(os.environ["PULSE_CACHE_DIR"]).rglob("round.json")).parent
    with disk.locked(cache), pytest.raises(TimedOutError, match="another process is using"):
        command()


def test_a_bf16_trainer_that_does_not_move_sends_nothing():
    start(trainers="a", trainer_dtype="bf16")
    pulse_cli.loco_pull("run", "dest")
    weights = load_torch("dest/model.safetensors")
    assert weights["layer.weight"].dtype == torch.bfloat16
    save_torch({name: value.float() if name in FLOATS else value for name, value in weights.items()}, "a.safetensors")
    result = pulse_cli.loco_push("a.safetensors", "run", trainer="a", round=1)
    assert (result.density, result.buffer_norm) == (0, 0)


@pytest.mark.parametrize("has_head_at_start", [False, True])
def test_tied_weights_stay_tied_however_they_are_saved(has_head_at_start):
    def with_head(tensors):
        return tensors | {"head.weight": tensors["embed.weight"]}

    start(model=with_head(initial()) if has_head_at_start else initial())
    pulse_cli.loco_merge(
        "run", {"a": save("a", trained(initial(), 1)), "b": save("b", with_head(trained(initial(), 2)))}, round=1
    )
    weights = bits(pulled("run"))
    assert (
        weights.get("head.weight", weights["embed.weight"])
        == weights["embed.weight"]
        != bits(initial())["embed.weight"]
    )


def test_each_round_is_published_also_after_a_crash():
    start()
    for number, publish in ((1, "stream"), (2, None), (3, None)):
        play("run", number)
        pulse_cli.loco_merge("run", publish=publish)
    assert pulse_cli.loco_merge("run", publish="stream").published == [2, 3]
    for number in range(4):
        pulse_cli.pull("stream", "worker", step=number)
        served, exact = load_torch("worker/model.safetensors"), pulled("run", number)
        assert all(torch.equal(served[name], torch.tensor(exact[name]).bfloat16()) for name in FLOATS)


def test_a_url_holds_one_run_or_one_stream():
    assert start() == start()
    pulse_cli.push("model", "stream")
    for conflict in (lambda: start(trainers="z"), lambda: start("stream"), lambda: pulse_cli.push("model", "run")):
        with pytest.raises(ConflictError):
            conflict()
    for wrong in ({"trainer": "z", "round": 1}, {"trainer": "a", "round": 2}):
        with pytest.raises(InputError):
            pulse_cli.loco_push("model", "run", **wrong)
    with pytest.raises(InputError, match="need `round`"):
        pulse_cli.loco_merge("run", {"a": "model"})


def test_a_stream_that_cannot_take_the_round_is_noticed_before_the_merge():
    start(trainers="a")
    play("run", 1, "a")
    pulse_cli.push("model", "ahead", step=50)
    for stream in ("ahead", "run"):
        with pytest.raises(ConflictError):
            pulse_cli.loco_merge("run", publish=stream)
    assert pulse_cli.loco_status("run").round == 0
    with pytest.raises(InputError, match="LoCo run"):
        pulse_cli.status("run", "pulled")


def test_tensors_that_have_parted_do_not_stand_in_for_each_other():
    start(trainers="a", model=(model := initial() | {"other.bias": initial()["layer.bias"]}))
    pulse_cli.loco_merge("run", {"a": save("a", initial())}, round=1)
    pulse_cli.loco_merge("run", {"a": save("a", trained(model, 0, 1e-2))}, round=2)
    with pytest.raises(WrongBaseError, match="not tied"):
        pulse_cli.loco_merge("run", {"a": save("a", initial())}, round=3)


def test_of_two_states_that_race_as_one_trainer_only_one_counts(monkeypatch):
    start(trainers="a")
    push = partial(pulse_cli.loco_push, save("a", trained(initial(), 0)), "run", trainer="a")
    stage = NextBuffer.stage

    def overtaken(*arguments):
        monkeypatch.setattr(NextBuffer, "stage", stage)
        monkeypatch.setenv("PULSE_CACHE_DIR", "other-machine")  # or it would wait for this push's lock
        push(round=1, state="winner")
        return stage(*arguments)

    monkeypatch.setattr(NextBuffer, "stage", overtaken)
    with pytest.raises(ConflictError):
        push(round=1, state="loser")
    pulse_cli.loco_merge("run")
    save("a", trained(pulled("run"), 1))
    shutil.copytree("run", "backup")
    assert push(round=2, state="loser").dropped_round == 1
    shutil.rmtree("run")
    Path("backup").rename("run")
    assert push(round=2, state="winner").pushed


@pytest.mark.parametrize("record", ["deliveries/0000000001-a.json", "trainers/a.json"])
def test_pushing_again_mends_a_damaged_record(record):
    start(trainers="a")
    play("run", 1, "a")
    flip(Path("run", record))
    assert pulse_cli.loco_status("run").open_round == 1
    play("run", 1, "a")
    assert pulse_cli.loco_merge("run").status == "merged"


def test_a_reset_replaces_a_shard_that_can_never_be_delivered():
    start(trainers="a")
    play("run", 1, "a")
    shutil.rmtree("run/deliveries")
    flip(only(Path("state/a/shards").iterdir()))
    with pytest.raises(DamagedError):
        play("run", 1, "a")
    assert pulse_cli.loco_push("a1", "run", trainer="a", round=1, state="state", reset_buffer=True).pushed


def test_tidying_the_cache_deletes_only_what_pulse_wrote():
    start()
    play("run", 1)
    pulse_cli.loco_merge("run")
    (folder,) = (cache_root() / "runs").glob("*/")
    page, part = f"{9:010}-{'a' * 16}-weights-00000.safetensors", f"{'a' * 64}.0"
    stale = [folder / "snapshots" / page, folder / "downloads" / part]
    theirs = [folder / name for name in ("snapshots/results.csv", "downloads/results.csv", "downloads/data/1.0")]
    theirs.append(folder / "downloads" / f"{'b' * 64}.0" / "results.csv")
    for file in stale + theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("text")
    play("run", 2)
    pulse_cli.loco_merge("run")
    assert [file for file in stale + theirs if file.exists()] == theirs
