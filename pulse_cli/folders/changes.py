"""What a pull changed in the tensors, kept for the engines that hold the version before."""

from typing import NamedTuple

import numpy as np


class TensorChanges(NamedTuple):
    """The bits before and after, as unsigned integers as wide as the dtype, at rising flat indices."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    indices: np.ndarray
    old: np.ndarray
    new: np.ndarray
