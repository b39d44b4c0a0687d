import pickle

import numpy as np

from pulse_cli.kernels.deltas import Delta
from pulse_cli.patches.tensor_changes import Changes


def test_changes_arrive_as_they_were_sent():
    def sparse(indices, dtype):
        return Delta(np.array(indices, np.int64), np.arange(len(indices)).astype(dtype))

    sent = Changes(
        few=sparse([1, 5], np.int16),
        none=sparse([], np.int16),
        many=sparse(range(100_000), np.int16),
        whole=Delta.whole(np.arange(3, dtype=np.int16)),
        more=sparse([0], np.int16),
        far=sparse([7, 1 << 32], np.int32),
    )

    def described(bundle):
        return {name: [(part.dtype, part.tobytes()) for part in delta[:2]] for name, delta in bundle.items()}

    assert described(pickle.loads(pickle.dumps(sent))) == described(sent)
