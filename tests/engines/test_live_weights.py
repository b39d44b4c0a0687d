"""Loaders of every habit. After an update, the model must equal one that has loaded the new version itself."""

import contextlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pulse_cli import PulseError
from pulse_cli.engines.inside.live_weights import LiveWeights, NeedsReloadError
from pulse_cli.formats.layout import tensor as spec
from pulse_cli.kernels.deltas import Delta
from pulse_cli.kernels.devices import bits_of

SHAPES = {"w": (6, 8), "large": (40, 50)}


class Model(torch.nn.Module):
    def __init__(self, load, finish=None, dtype=torch.bfloat16):
        super().__init__()
        self.p = torch.nn.Parameter(torch.zeros(3, 12, 12, dtype=dtype), requires_grad=False)
        self.large = torch.nn.Parameter(torch.zeros(SHAPES["large"], dtype=torch.bfloat16), requires_grad=False)
        self.load, self.finish, self.loaded = load, finish, []

    def load_weights(self, weights):
        for name, tensor in weights:
            self.loaded.append(name)
            self.load(self, tensor) if name == "w" else self.large.data.copy_(tensor)

    def reload(self, folder):
        getattr(self, "p", self.large).data.zero_()
        self.load_weights(load_file(folder / "model.safetensors").items())
        if self.finish:
            self.finish(self)

    def bits(self):
        tensors = {**vars(self), **self._parameters}
        return {name: bits_of(t).tolist() for name, t in tensors.items() if isinstance(t, torch.Tensor)}


@pytest.fixture
def versions():
    """Three folders. Half of the weights change each time, and one becomes NaN."""
    torch.manual_seed(0)
    weights, folders = {name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}, []
    for number in range(3):
        weights = {name: w.where(torch.rand(w.shape) < 0.5, w + 1) for name, w in weights.items()}
        weights["large"][0, number] = torch.nan
        (folder := Path(str(number))).mkdir()
        save_file(weights, folder / "model.safetensors")
        folders.append(folder)
    return folders


def changes_between(old, new):
    old, new = (load_file(folder / "model.safetensors") for folder in (old, new))
    for name, shape in SHAPES.items():
        before, after = (bits_of(weights[name]).numpy().view(np.uint16).ravel() for weights in (old, new))
        indices = np.flatnonzero(before != after)
        yield spec(name, "U16", shape), Delta(indices, after[indices]), before[indices]


def started(model, folder):
    live = LiveWeights(model, lambda weights: model.load_weights(weights))
    live.reload(lambda: model.reload(folder), folder, folder.name)
    return live


def prepare(live, old, new):
    live.prepare(changes_between(old, new), new, old.name, new.name)


def corner(model, tensor):
    model.p[0, :6, :8].copy_(tensor)


def aside_and_then_in(model, tensor):
    aside = torch.zeros_like(model.p)
    aside[1, 2:8, 1:9].copy_(tensor)
    model.p.data.copy_(aside)


def overwritten_in_place(model, tensor):
    corner(model, tensor)
    model.p.mul_(2)


def unseen(model, tensor):
    bits_of(model.p.data).numpy()[0, :6, :8] = np.frombuffer(bytes(tensor.untyped_storage()), np.int16).reshape(6, 8)


def reversed_unseen(model):
    bits = bits_of(model.p.data).numpy()
    bits[:] = bits[:, ::-1].copy()


KERNELS = torch.library.Library("engine", "FRAGMENT")
KERNELS.define("handle(Tensor weight) -> int")
KERNELS.impl("handle", lambda weight: weight.data_ptr(), "CompositeImplicitAutograd")  # as vLLM's for oneDNN


PLAIN = {
    "fused": {"load": corner},
    "a rank's rows": {"load": lambda m, t: m.p[2, :3, :8].copy_(t.narrow(0, 3, 3))},
    "a rank's columns": {"load": lambda m, t: m.p[2, :6, :4].copy_(t[:, 4:])},
    "every other column": {"load": lambda m, t: m.p[2, ::2, 1:9:2].copy_(t[:, 1::2])},
    "transposed": {"load": lambda m, t: m.p[1, :8, :6].copy_(t.t())},
    "permuted by a reshape": {"load": lambda m, t: corner(m, t.view(3, 2, 8).transpose(0, 1).reshape(6, 8))},
    "twice": {"load": lambda m, t: [m.p[expert, :6, :8].copy_(t) for expert in (0, 2)]},
    "loaded aside": {"load": aside_and_then_in},
    "widened": {"load": corner, "dtype": torch.float32},
    "rounded on the way": {"load": lambda m, t: corner(m, t.to(torch.float8_e4m3fn)), "dtype": torch.float32},
    "FP8": {"load": corner, "dtype": torch.float8_e4m3fn},
    "padded": {"load": lambda m, t: (corner(m, t), m.p[1:].fill_(0))},
    "cached": {"load": corner, "finish": lambda m: setattr(m, "cache", m.p[0].t().contiguous())},
}
TRANSFORMED = {
    "computed": {"load": lambda m, t: corner(m, -t.float().exp())},
    "broadcast": {"load": lambda m, t: m.p[:, :6, :8].copy_(t)},
    "read as other bits": {"load": lambda m, t: corner(m, t.view(torch.int16))},
    "changed in place": {"load": overwritten_in_place},
}
BEYOND_REACH = {
    "derived after the load": {"load": corner, "finish": lambda m: setattr(m, "absorbed", m.p[0] * 3)},
    "derived into a list": {"load": corner, "finish": lambda m: setattr(m, "absorbed", [m.p[0] * 3])},
    "repacked after the load": {"load": corner, "finish": lambda m: m.p.data.copy_(m.p.flip(1))},
    "repacked by a kernel": {"load": corner, "finish": reversed_unseen},
    "packed behind a handle": {"load": corner, "finish": lambda m: torch.ops.engine.handle(m.p)},
    "read into a number": {"load": corner, "finish": lambda m: setattr(m, "scale", m.p.max().item())},
    "kept as it came": {"load": lambda m, t: setattr(m.p, "data", t)},
    "read into a list": {"load": corner, "finish": lambda m: setattr(m, "scales", m.p[0, 0].tolist())},
    "read through numpy": {"load": lambda m, t: (corner(m, t), setattr(m, "most", t.float().numpy().max()))},
    "copied unseen": {"load": unseen},
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("habit", PLAIN | TRANSFORMED)
def test_changes_land_where_the_loader_puts_them(versions, habit, mode):
    with mode():
        model, fresh = (Model(**(PLAIN | TRANSFORMED)[habit]) for _ in range(2))
        live = started(model, versions[0])
        model.loaded.clear()
        for old, new in pairwise(versions):
            before = model.bits()
            prepare(live, old, new)
            assert model.bits() == before
            live.commit(new.name)
            fresh.reload(new)
            assert (model.bits(), live.digest) == (fresh.bits(), new.name)
    assert model.loaded == ([] if habit in PLAIN else ["w", "w"])


@pytest.mark.parametrize("habit", BEYOND_REACH)
def test_what_a_scatter_would_leave_stale_needs_a_reload(versions, habit):
    model, fresh = (Model(**BEYOND_REACH[habit]) for _ in range(2))
    live = started(model, versions[0])
    fresh.reload(versions[0])
    with pytest.raises(NeedsReloadError):
        prepare(live, *versions[:2])
    assert model.bits() == fresh.bits()


def test_a_reload_that_packs_only_one_of_two_tied_layers_is_refused(versions):
    model = Model(corner, lambda m: torch.ops.engine.handle(m.p))
    live = LiveWeights(model, lambda weights: model.load_weights(weights))
    with live.first_load():
        model.reload(versions[0])
        torch.ops.engine.handle(model.p)
    with pytest.raises(PulseError, match="cannot reload this model exactly"):
        live.reload(lambda: model.reload(versions[1]), versions[1], "1")


def test_a_commit_that_fails_is_undone(versions):
    live = started(model := Model(**TRANSFORMED["computed"]), versions[0])
    prepare(live, *versions[:2])
    before, model.load = model.bits(), lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        live.commit("1")
    assert (model.bits(), live.digest) == (before, None)


def test_a_tensor_of_another_rank_is_skipped(versions):
    model = Model(lambda *_: None)
    del model.p
    live = started(model, versions[0])
    prepare(live, *versions[:2])
    live.commit("1")
    assert model.bits() == {"large": bits_of(load_file("1/model.safetensors")["large"]).tolist()}


@pytest.mark.parametrize("way", ["through the loader", "past the loader"])
def test_weights_that_someone_else_has_replaced_get_no_changes(versions, way):
    live = started(model := Model(corner), versions[0])
    if way == "through the loader":
        model.reload(versions[2])
        assert live.digest is None
    else:
        model.large.data.copy_(load_file("2/model.safetensors")["large"])
    with pytest.raises(NeedsReloadError):
        prepare(live, *versions[:2])


def test_a_reload_between_the_check_and_the_pause_is_noticed(versions):
    live = started(model := Model(corner), versions[0])
    prepare(live, *versions[:2])
    model.reload(versions[2])
    with pytest.raises(NeedsReloadError):
        live.commit("1")


def test_the_places_are_learnt_anew_after_a_change_of_dtype(versions):
    for folder in versions[1:]:
        weights = load_file(file := folder / "model.safetensors")
        save_file({name: tensor.half() for name, tensor in weights.items()}, file, {"step": folder.name})
    model, fresh = Model(corner), Model(corner)
    live = started(model, versions[0])
    live.reload(lambda: model.reload(versions[1]), versions[1], "1")
    prepare(live, *versions[1:])
    live.commit("2")
    fresh.reload(versions[2])
    assert model.bits() == fresh.bits()


def doubled(model):
    model.derived = 2 * model.p


def transposed(model):
    model.derived = model.p.transpose(1, 2).contiguous()


def scaled_in_place(model):
    model.p.data.mul_(2)


@pytest.mark.parametrize("derive", [doubled, transposed, scaled_in_place])
@pytest.mark.parametrize("can_renew", [True, False])
def test_what_only_the_first_load_derives_is_renewed_or_refused(versions, derive, can_renew):
    model = Model(corner)
    live = LiveWeights(model, lambda weights: model.load_weights(weights), lambda: can_renew and derive(model))
    with live.first_load():
        model.reload(versions[0])
        derive(model)
    if not can_renew:
        with pytest.raises(PulseError, match=r"cannot reload this model exactly.* of w$"):
            live.reload(lambda: model.reload(versions[1]), versions[1], "1")
        assert live.digest is None
        return
    for folder in versions[1:]:
        live.reload(lambda: model.reload(folder), folder, folder.name)  # noqa: B023
        (fresh := Model(corner, derive)).reload(folder)
        assert model.bits() == fresh.bits()
