import pickle

import numpy as np

from pulse_cli.kernels.deltas import Delta
from pulse_cli.torch.groups.bundles import Bundle


def test_a_bundle_arrives_as_it_was_sent():
    def sparse(indices, dtype):
        return Delta(np.array(indices, np.int64), np.arange(len(indices)).astype(dtype))

    sent = Bundle(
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
