import numpy as np
from hypothesis import given, strategies as st

from pulse_cli.kernels.choice import available
from pulse_cli.kernels.deltas import Delta

SHARES = st.lists(st.sampled_from([0, 0.01, 0.1, 0.15, None]), min_size=1, max_size=8)


@given(st.integers(0, 2**32), st.integers(1, 3000), st.sampled_from([1, 2, 4, 8]), SHARES, st.integers(0, 8))
def test_deltas_merge_in_any_grouping_and_stay_within_the_size_of_their_run(seed, size, width, shares, cut):
    random = np.random.default_rng(seed)

    def words(count):
        return random.integers(0, 256, count * width, np.uint8).view(f"<{random.choice(['i', 'u'])}{width}")

    base = words(size).view(f"<u{width}")
    wanted, deltas = base.copy(), []
    for share in shares:
        indices = np.flatnonzero(random.random(size) < (2 if share is None else share))
        values = words(len(indices))
        wanted[indices] = values.view(wanted.dtype)
        deltas.append(Delta.whole(values) if share is None else Delta(indices, values))
    before = [delta.values.tobytes() for delta in deltas]

    def all_of(group):
        total = Delta(np.empty(0, np.int64), words(0))
        for delta in group:
            total = total.then(delta, size)
        return total

    total = all_of(deltas[:cut]).then(all_of(deltas[cut:]), size)
    assert total.nbytes <= max(base.nbytes + size // 8 + 1, *(delta.nbytes for delta in deltas))
    assert before == [delta.values.tobytes() for delta in deltas]
    for kernel in available().values():
        result = base.copy().view(np.uint8)
        for offset in range(0, len(result), 1024):
            kernel.write(total, result[offset : offset + 1024], offset)
        assert result.tobytes() == wanted.tobytes()
