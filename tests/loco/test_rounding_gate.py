import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch

import pulse_cli
from pulse_cli import ConflictError, InputError
from pulse_cli.formats.shard import Shard
from pulse_cli.kernels.choice import available
from tests.support.cli import pulse
from tests.support.files import contents, only
from tests.support.runs import IN_STEP, bits, forget_cache, initial, merge_of, play, pulled, save, start, train, trained

pytestmark = pytest.mark.in_a_ram_disk


def model(size=20_000):
    return initial(shapes={"w": (size,)})


def step_of(trainer):
    data = only(Path("state", trainer, "shards").iterdir()).read_bytes()
    return np.float32(Shard(lambda at, size: data[at : at + size], len(data), "").coding.step)


def buffer_of(trainer):
    return load_file(only(Path("state", trainer, "buffers").glob("*buffer*")))["w"]


@pytest.mark.parametrize("size", [1e-6, 1e-2], ids=["a rate of RL", "a rate at which all would show in BF16"])
def test_it_follows_its_equations_bit_for_bit(size):
    start(model=model(), send=0.04, **IN_STEP)
    lr, mu, ahead = np.float32([0.7, 0.9, 3])
    theta = model()["w"]
    momentum, buffers = np.zeros_like(theta), {name: np.zeros_like(theta) for name in "ab"}
    for number in range(1, 5):
        total = np.zeros_like(theta)
        for name in "ab":
            result = train("run", name, size)()
            begun, reached = (
                load_file(f"{folder}/model.safetensors")["w"] for folder in (f"start-{name}", f"{name}{number}")
            )
            assert begun.tobytes() == (theta - ahead * buffers[name]).tobytes()
            update, step = (begun - reached) + buffers[name], step_of(name)
            assert step / 2 == pytest.approx(np.quantile(abs(update), 0.96), rel=0.01)
            sent = np.round((update - buffer_of(name)) / step) * step
            assert abs(update - sent).max() <= 0.5001 * step
            buffers[name], total = update - sent, total + sent
            assert buffer_of(name).tobytes() == buffers[name].tobytes()
            assert result.density == pytest.approx(0.04, rel=0.05)
        momentum = mu * momentum + total / 2
        theta = theta - lr * (total / 2 + mu * momentum)
        pulse_cli.loco_merge("run")
        assert pulled("run")["w"].tobytes() == theta.tobytes()


def test_every_kernel_any_threads_and_an_empty_disk_give_the_same_bytes(monkeypatch):
    results = []
    for threads, name in enumerate(available(), 1):
        monkeypatch.setenv("PULSE_KERNEL", name)
        shutil.rmtree("state", ignore_errors=True)
        start(name, model=initial(shapes={"w": (2**21 + 70_000,), "v": (9,)}), send=0.1)
        for _ in range(2):
            forget_cache()
            merge_of(name, threads=threads)
        results.append((sorted(contents(f"{name}/shards").values()), bits(pulled(name))))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("share", [0.005, 0.02, 0.04, 0.2])
def test_positions_and_steps_are_within_five_percent_of_their_entropy(share):
    weights = model(1 << 20)
    start(trainers="a", model=weights, send=share, outer_lr=1, momentum=0)
    moved = weights | {
        "w": weights["w"] + np.float32(1e-4) * np.random.default_rng(0).standard_t(4, 1 << 20).astype("f4")
    }
    result = pulse_cli.loco_push(save("a", moved), "run", trainer="a", round=1, state="state")
    pulse_cli.loco_merge("run")
    counts = np.unique(np.round((weights["w"] - pulled("run")["w"]) / step_of("a")) + 0, return_counts=True)[1]
    assert 8 * result.shard_bytes < -1.05 * (counts * np.log2(counts / counts.sum())).sum()


def test_weights_that_stand_still_do_not_count_and_equal_updates_are_sent():
    weights = {"idle": np.ones(9000, np.float32), "w": np.ones(1000, np.float32)}
    for url, moved, density in [
        ("still", weights, 0),
        ("some", weights | {"w": trained(weights, 0, 1e-3)["w"]}, 0.01),
        ("equal", weights | {"w": weights["w"] + np.float32(3 / 1024)}, 0.1),
    ]:
        start(url, "a", weights, send=0.1)
        result = pulse_cli.loco_push(save("a", moved), url, trainer="a", round=1)
        assert result.density == pytest.approx(density, rel=0.05)
        assert pulse_cli.loco_merge(url).status == "merged"


def test_a_push_never_guesses_where_the_trainer_started():
    start(send=0.04, overlap=0)
    play("run", 1)  # with no buffer yet, there is only one start
    pulse_cli.loco_merge("run")
    before = contents("run"), contents("state")
    with pytest.raises(InputError, match="does not say where round 2 was started") as raised:
        play("run", 2, "a")
    assert "trainer='a'" in raised.value.hint
    with pytest.raises(InputError, match="does not say where"):
        pulse_cli.loco_push("a2", "run", trainer="a", round=2, state="mistyped", reset_buffer=True)
    assert (contents("run"), contents("state")) == before

    push = train("run", "a")
    first = contents("start-a")
    pulse_cli.loco_set("run", lookahead=1)
    assert pulse_cli.loco_pull("run", "start-a", trainer="a", state="state").lookahead == 3
    assert contents("start-a") == first
    push()
    with pytest.raises(InputError, match=r"round 2 .* is not merged"):
        train("run", "a")
    with pytest.raises(InputError, match="already pushed round 1"):
        pulse_cli.loco_pull("run", "start-b", trainer="b", state="state", round=0)
    assert bits(pulled("run", dest="start-a")) == bits(pulled("run"))


def test_a_start_whose_buffer_has_been_replaced_is_refused():
    start(send=0.04, quorum=1, deadline=0)
    merge_of("run")
    for_second = train("run", "a")
    merge_of("run", "b")
    for_third = train("run", "a")
    with pytest.raises(ConflictError, match="already merged"):
        for_second()
    with pytest.raises(ConflictError, match="is gone"):
        for_third()


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_trainer_that_does_not_move_adds_nothing_whichever_gate_it_meets(dtype):
    """The run changes its gate between each pull and its push."""
    start(trainers="a", model=model(), outer_lr=1, momentum=0, trainer_dtype=dtype)
    pulse_cli.loco_pull("run", "start")
    first = load_torch("start/model.safetensors")["w"].float().numpy()
    moved = trained({"w": first}, 0, 1e-4)["w"]
    for number, send in enumerate([0.1, 0.1, 0, 0.05, 0], 1):
        pulse_cli.loco_pull("run", "start", trainer="a", state="state")
        pulse_cli.loco_set("run", send=send)
        checkpoint = save("a", model() | {"w": moved}) if number == 1 else "start"
        pulse_cli.loco_push(checkpoint, "run", trainer="a", round=number, state="state")
        pulse_cli.loco_merge("run")
        theta = load_file(only(Path(pulse_cli.cache().path).rglob("*-weights-*")))["w"]
        np.testing.assert_allclose(model()["w"] - theta + buffer_of("a"), first - moved, atol=3e-8, rtol=0)


def test_a_trainer_that_pulled_before_the_gate_was_changed_keeps_its_round():
    start()
    play("run", 1)
    pulse_cli.loco_merge("run")
    pulse_cli.loco_set("run", send=0.04)
    assert play("run", 2)[0].density == pytest.approx(0.04, rel=0.1)


def test_the_flags():
    save("model", initial())
    init = ["loco-init", "model", "run", "--trainers", "a"]
    for wrong in ("--send 4", "--send 101%", "--send x", "--send 4% --no-gate", "--send 0 --lookahead 2"):
        pulse(*init, *wrong.split(), code=2)
    assert "gain 1" in pulse(*init, "--send", "0").stdout
    assert "rounding, sends 4%, lookahead 3" in pulse("loco-set", "run", "--send", "4%").stdout
    pulse("loco-pull", "run", "dest", "--state", "state", code=2)
    assert "gain 1" in pulse("loco-set", "run", "--send", "0").stdout
