"""The index arithmetic, against NumPy's own indexing."""

import numpy as np
import pytest
import torch

from pulse_cli.kernels.deltas import Delta
from pulse_cli.weights.conversions import traced
from pulse_cli.weights.slices import Slice, assembled
from pulse_cli.weights.tensors import Named

SHAPE = (6, 4, 5)
ROWS, MIDDLE, COLUMNS = (((0, size),) for size in SHAPE)
COVERS = {
    "rows": [(((0, 4),), MIDDLE, COLUMNS), (((4, 6),), MIDDLE, COLUMNS), ((), MIDDLE, COLUMNS)],
    "columns": [(ROWS, MIDDLE, ((0, 1),)), (ROWS, MIDDLE, ((1, 5),))],
    "runs along two axes": [
        (rows, MIDDLE, columns)
        for rows in [((0, 1), (3, 5)), ((1, 3), (5, 6))]
        for columns in [((0, 2), (4, 5)), ((2, 4),)]
    ],
}


@pytest.mark.parametrize("name", COVERS)
def test_slices_take_their_own_changes_and_give_them_back(name):
    numbers, slices = np.arange(120).reshape(SHAPE), [Slice(SHAPE, runs) for runs in COVERS[name]]
    changed = np.flatnonzero(np.random.default_rng(0).random(120) < 0.3)
    sparse, whole = Delta(changed, changed + 1000), Delta.whole(numbers.ravel())
    for part in slices:
        own = numbers[np.ix_(*([at for run in runs for at in range(*run)] for runs in part.runs))].ravel()
        assert part.cut(whole).values.tolist() == own.tolist()
        assert part.cut(sparse).indices.tolist() == np.flatnonzero(np.isin(own, changed)).tolist()
        assert (part.cut(sparse).values - 1000).tolist() == own[np.isin(own, changed)].tolist()
    for delta in (sparse, whole):
        back = assembled([(part, part.cut(delta)) for part in slices])
        assert (back.indices.tolist(), back.values.tolist()) == (delta.indices.tolist(), delta.values.tolist())


def test_a_conversion_that_only_cuts_and_turns_is_learnt_as_views():
    def convert(state):
        return {"even": state["w"][:, ::2].t().contiguous(), "odd": state["w"][:, 1::2].contiguous()}

    held = torch.arange(24.0).view(4, 6)
    (group,) = traced(convert, {"w": 0}, [Named(["w"], held)])
    views = [view.within(held.numpy()).tolist() for view in group.views]
    assert not group.tiles
    assert views == [convert({"w": held})[piece.names[0]].tolist() for piece in group.pieces]
    (partial,) = traced(lambda state: {"even": state["w"][:, ::2]}, {"w": 0}, [Named(["w"], held)])
    assert not partial.views
