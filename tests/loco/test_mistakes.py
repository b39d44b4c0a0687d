"""Checkpoints that would spoil a run in silence."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch

import pulse_cli
from pulse_cli import ConflictError, InputError, WrongBaseError
from tests.support.runs import forget_cache, initial, merge_of, save, start, train, trained

pytestmark = [pytest.mark.in_a_ram_disk, pytest.mark.parametrize("send", [0, None], ids=["the paper's", "the default"])]

STATISTICS = ["bn.running_var", "mlp.gate.e_score_correction_bias", "own.average"]


def through(dtype, weights):
    floats = {name: value for name, value in weights.items() if value.dtype == np.float32}
    return weights | {name: torch.from_numpy(value).to(dtype).float().numpy() for name, value in floats.items()}


def push(weights, **options):
    return pulse_cli.loco_push(save("trained", weights), "run", trainer="a", state="state", **options)


@pytest.mark.parametrize("round", [2, None])
def test_a_trainer_that_forgot_to_pull_is_refused(send, round):
    start(send=send)
    merge_of("run")
    with pytest.raises((InputError, ConflictError)) as raised:
        push(trained(load_file("a1/model.safetensors"), 0), round=round)
    assert "pull" in raised.value.hint
    assert merge_of("run").round == 2


def test_last_rounds_checkpoint_is_refused_after_a_pull(send):
    start(send=send)
    train("run", "a", 1e-3)()
    if send == 0:
        merge_of("run", "b", size=1e-3)
    train("run", "a")
    with pytest.raises(InputError, match="these very weights"):
        push(load_file("a1/model.safetensors"))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weights: through(torch.bfloat16, trained(weights, 0)),
        lambda weights: through(torch.float16, trained(weights, 0, 1e-3)),
        lambda weights: trained(through(torch.bfloat16, weights), 0),
    ],
    ids=["saved through BF16", "trained in FP16", "masters made from a BF16 start"],
)
def test_rounded_masters_are_refused(send, spoil):
    start(send=send)
    with pytest.raises(InputError, match="rounded to half precision"):
        push(spoil(initial()))
    assert push(trained(initial(), 0)).pushed


@pytest.mark.parametrize("has_it_from_the_start", [False, True])
def test_what_is_trained_in_another_kind_of_file_is_refused(send, has_it_from_the_start):
    head = {"v_head.weight": torch.randn(1, 64)}
    if has_it_from_the_start:
        torch.save(head, save("model", initial()) / "value_head.bin")
    start(send=send)
    torch.save({"v_head.weight": head["v_head.weight"] + 1}, file := save("trained", initial()) / "value_head.bin")
    with pytest.raises(WrongBaseError, match=r"value_head\.bin"):
        push(trained(initial(), 0))
    torch.save(head if has_it_from_the_start else {"copy": torch.from_numpy(initial()["layer.weight"])}, file)
    assert push(initial()).pushed


@pytest.mark.parametrize("trainer_dtype", ["fp32", "bf16"])
def test_statistics_are_averaged_and_never_stepped(send, trainer_dtype):
    frozen = np.float32([0.1234567, 7.654321, 1e-3])
    model = initial() | dict.fromkeys(STATISTICS, np.ones(3, np.float32)) | {"frozen.running_mean": frozen}
    start(trainers="a,b,c", model=model, send=send, average="own.*", trainer_dtype=trainer_dtype, snapshot_every=2)
    for number in (1, 2, 3):
        for name, value in zip("abc", (1, 2, 6), strict=True):
            pulse_cli.loco_pull("run", name, trainer=name, state="state")
            weights = {key: own.float().numpy() for key, own in load_torch(f"{name}/model.safetensors").items()}
            weights |= dict.fromkeys(STATISTICS, np.full(3, value / 64 / number**2 * 9, np.float32))
            del weights["steps"]
            pulse_cli.loco_push(save("trained", weights), "run", trainer=name, state="state")
        pulse_cli.loco_merge("run")
        forget_cache()
        pulse_cli.loco_pull("run", "result")
        merged = load_torch("result/model.safetensors")
        assert {value for name in STATISTICS for value in merged[name].tolist()} == {27 / 64 / number**2}
    assert Path(max(Path("run/snapshots").glob("*weights*"))).read_bytes().count(frozen.tobytes()) == 1
    pulse_cli.verify("run", deep=True)


def test_a_prune_during_a_push_is_a_conflict(send):
    start(send=send, quorum=1, deadline=0, snapshot_every=1, max_staleness=9)
    slow = train("run", "b")
    for _ in range(6):
        merge_of("run", "a")
    forget_cache()
    once = [lambda: pulse_cli.prune("run", keep_last=1, grace=0)]
    with pytest.raises(ConflictError, match="pruned"):
        slow(progress=lambda *_: once and once.pop()())
    assert train("run", "b")().round == 7


@pytest.mark.parametrize("why", ["too stale", "rewound"])
def test_a_checkpoint_that_was_dropped_is_refused_after_a_pull_too(send, why):
    start(send=send, quorum=1, deadline=0, max_staleness=0 if why == "too stale" else 4)
    merge_of("run", size=1e-3)
    slow = train("run", "a")
    merge_of("run", "b", size=1e-3)
    if why == "rewound":
        pulse_cli.loco_set("run", rewind_to=0)
    with pytest.raises(ConflictError, match="dropped"):
        slow()
    anew = train("run", "a")
    with pytest.raises(InputError, match="these very weights"):
        push(load_file("a2/model.safetensors"))
    assert anew().pushed


def test_a_pull_names_an_earlier_start_that_was_never_pushed(send, caplog):
    start(send=send, quorum=1, deadline=0)
    merge_of("run")
    train("run", "a")
    merge_of("run", "b")
    assert "never pushed" not in caplog.text
    train("run", "a")
    assert "round 2 was started, and never pushed" in caplog.text
