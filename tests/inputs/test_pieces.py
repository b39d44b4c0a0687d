import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

from pulse_cli.checkpoints import pieces
from pulse_cli.checkpoints.contents import InputFile
from pulse_cli.checkpoints.pieces import Piece, assembled, cut


def in_pieces(whole, edges, order):
    """A grid of boxes, each stored with its axes in this order."""
    found, data = [], b""
    for box in itertools.product(*map(itertools.pairwise, edges)):
        part = np.ascontiguousarray(whole[tuple(slice(*side) for side in box)].transpose(order))
        view = part.transpose(np.argsort(order))
        found.append(
            ([side[0] for side in box], view.shape, [step // 4 for step in view.strides], len(data), part.nbytes)
        )
        data += part.tobytes()
    Path("data").write_bytes(data)
    file = InputFile(Path("data"))
    return [Piece(tuple(start), shape, tuple(steps), file.part(*place)) for start, shape, steps, *place in found]


@given(st.data())
def test_any_range_of_any_grid_has_the_bytes_of_the_whole(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=4)))
    whole = np.arange(np.prod(shape), dtype=np.uint32).reshape(shape)
    edges = [[0, *sorted(data.draw(st.lists(st.integers(0, size), max_size=2))), size] for size in shape]
    boxes = in_pieces(whole, edges, data.draw(st.permutations(range(len(shape)))))
    first, end = sorted(data.draw(st.tuples(*[st.integers(0, whole.size)] * 2)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_LONGEST_READ", data.draw(st.sampled_from([8, 1 << 20])))
        run = cut(assembled(shape, 4, boxes[::-1] + boxes), 4 * first, 4 * (end - first))
        run.read_into(0, found := np.empty(run.size, np.uint8))
    assert found.tobytes() == whole.reshape(-1)[first:end].tobytes()


def test_pieces_must_cover_the_tensor_once():
    left, right = in_pieces(np.zeros((2, 4), np.uint32), [[0, 2], [0, 2, 4]], (0, 1))
    for boxes, why in [
        ([left], "hold 4 of its 8"),
        ([left, right._replace(start=(0, 1))], "overlap"),
        ([left, right._replace(start=(0, 3))], "outside"),
    ]:
        with pytest.raises(ValueError, match=why):
            assembled((2, 4), 4, boxes)
